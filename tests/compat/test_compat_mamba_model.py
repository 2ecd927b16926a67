"""mamba-ssm's layer, norms and language model, and `install`."""

import concurrent.futures
import json
import weakref

import pytest
import safetensors.torch
import torch
import transformers
from helpers import assert_close, run_python
from torch.nn import functional

from numba_rnn import nn
from numba_rnn.compat import mamba
from numba_rnn.compat.mamba._generation import sample


@pytest.fixture(autouse=True)
def seeded_and_exact():
    torch.manual_seed(0)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def small(device="cpu", **settings):
    config = mamba.MambaConfig(d_model=16, n_layer=2, vocab_size=45, **settings)
    return mamba.MambaLMHeadModel(config, dict(initializer_range=0.5), device), torch.randint(45, (2, 9), device=device)


@pytest.mark.parametrize("cg", [False, True])
def test_logits_and_greedy_text_are_those_of_transformers(device, cg):
    config = transformers.MambaConfig(
        vocab_size=48, hidden_size=16, num_hidden_layers=2, initializer_range=0.5, tie_word_embeddings=False
    )
    theirs = transformers.MambaForCausalLM(config).to(device).eval()
    ours, tokens = small(device, tie_embeddings=False)
    ours.load_state_dict(
        {name.replace("embeddings", "embedding"): value for name, value in theirs.state_dict().items()}
    )
    assert_close(ours(tokens).logits, theirs(tokens).logits)
    text = theirs.generate(tokens, attention_mask=torch.ones_like(tokens), max_length=30, eos_token_id=None)
    assert ours.generate(tokens, 30, cg=cg).equal(text) and len(text[:, 9:].unique()) > 3


@pytest.mark.parametrize("settings", [{}, dict(rms_norm=False, d_intermediate=20, residual_in_fp32=False)])
@torch.no_grad()
def test_a_cache_continues_with_any_number_of_tokens_and_starts_afresh(device, settings):
    model, tokens = small(device, **settings)
    cache = mamba.InferenceParams(9, 2)
    for _ in range(2):
        cache.reset(9, 2)
        logits = []
        for piece in tokens.split([2, 1, 5, 1], 1):
            logits.append(model(piece, inference_params=cache).logits)
            cache.seqlen_offset += piece.shape[1]
        assert_close(torch.cat(logits, 1), model(tokens).logits)
    assert model(tokens, num_last_tokens=2).logits.shape == (2, 2, 48)


@torch.no_grad()
def test_the_layer_s_step_and_its_wide_state(device):
    native, layer, x = nn.Mamba(8, device=device), mamba.Mamba(8, device=device), torch.randn(2, 6, 8, device=device)
    layer.load_state_dict(native.state_dict())
    conv, ssm = layer.allocate_inference_cache(2, 6)
    ys = [layer.step(piece, conv, ssm)[0] for piece in x.split([1, 3, 1, 1], 1)]
    expected, (_, expected_ssm) = native(x)
    found = dict(whole=layer(x), steps=torch.cat(ys, 1), conv=conv, ssm=ssm)
    assert_close(found, dict(whole=expected, steps=expected, conv=layer.in_proj(x)[:, 2:, :16].mT, ssm=expected_ssm))
    layer.conv1d.register_forward_hook(lambda *_: None)
    assert_close(layer(x), expected)
    with pytest.raises(ValueError, match="layer_idx is None"):
        layer(x, mamba.InferenceParams(6, 2))


def test_checkpoints(tmp_path):
    model, tokens = small(d_intermediate=20, ssm_cfg=dict(d_state=4))
    model.save_pretrained(tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["config.json", "pytorch_model.bin"]
    names = torch.load(tmp_path / "pytorch_model.bin").keys()
    assert {"backbone.embedding.weight", "backbone.layers.1.mlp.fc2.weight", "backbone.norm_f.weight"} < names
    loaded = mamba.MambaLMHeadModel.from_pretrained(str(tmp_path))
    assert (
        loaded(tokens).logits.equal(model(tokens).logits) and loaded.lm_head.weight is loaded.backbone.embedding.weight
    )
    for settings, error, message in [
        (dict(hidden_size=4), ValueError, "not in that of transformers"),
        (dict(d_model=4, ssm_cfg=dict(layer="S4")), NotImplementedError, "S4"),
    ]:
        (tmp_path / "config.json").write_text(json.dumps(settings))
        with pytest.raises(error, match=message):
            mamba.MambaLMHeadModel.from_pretrained(tmp_path)
    with pytest.raises(FileNotFoundError, match="absent"):
        mamba.MambaLMHeadModel.from_pretrained(tmp_path / "absent")


def save_weights(model, folder, name, without=()):
    """As other tools save them. An index gets two shards."""
    (folder / "pytorch_model.bin").unlink()
    weights = {key: each.clone() for key, each in model.state_dict().items() if key not in without}
    whole = name.removesuffix(".index.json")
    places = {key: whole if name == whole else f"{i % 2}-{whole}" for i, key in enumerate(weights)}
    (folder / name).write_text(json.dumps(dict(weight_map=places)))
    for shard in set(places.values()):
        save = safetensors.torch.save_file if "safetensors" in name else torch.save
        save({key: each for key, each in weights.items() if places[key] == shard}, folder / shard)
    return folder / shard


@pytest.mark.parametrize("name", ["pytorch_model.bin", "model.safetensors"])
@pytest.mark.parametrize("index", ["", ".index.json"])
@pytest.mark.parametrize("without", [(), ["lm_head.weight"], ["backbone.embedding.weight"]])
def test_checkpoints_as_people_save_them(tmp_path, name, index, without):
    model, tokens = small()
    model.config.use_cache = False
    model.save_pretrained(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(config.read_text(), "utf-8-sig", newline="\r\n")
    shard = save_weights(model, tmp_path, name + index, without)
    loaded = mamba.MambaLMHeadModel.from_pretrained(tmp_path)
    assert loaded(tokens).logits.equal(model(tokens).logits) and vars(loaded.config) == vars(model.config)

    for file in (shard, config):
        file.write_bytes(file.read_bytes()[:-40])
        with pytest.raises(ValueError, match=f"{file.name} is cut short"):
            mamba.MambaLMHeadModel.from_pretrained(tmp_path)
        file.unlink()
        with pytest.raises(FileNotFoundError, match=f"has no .*{file.name}"):
            mamba.MambaLMHeadModel.from_pretrained(tmp_path)


def test_two_embeddings_never_overwrite_each_other(tmp_path):
    model, tokens = small(tie_embeddings=False)
    with pytest.raises(ValueError, match="differ, but the model ties them"):
        small()[0].load_state_dict(model.state_dict())
    del model.config.tie_embeddings
    model.save_pretrained(tmp_path)
    assert mamba.MambaLMHeadModel.from_pretrained(tmp_path)(tokens).logits.equal(model(tokens).logits)


def test_graphs_are_freed_with_their_last_reference():
    model, tokens = small()
    graphs = mamba.update_graph_cache(model, None, len(tokens), 0, 5)
    graphs.run(tokens[:, :1], torch.zeros_like(tokens[:, :1]), 0)
    steps = [weakref.ref(step) for step in graphs._steps.values()]
    del graphs
    assert [step() for step in steps] == [None]


@pytest.mark.gpu
def test_generating_from_graphs_keeps_no_memory():
    model, tokens = small("cuda")
    held = []
    for _ in range(40):
        model.generate(tokens, 13, cg=True)
        held.append(torch.cuda.memory_reserved())
    assert held[-1] <= held[3]


@pytest.mark.gpu
def test_threads_generate_from_graphs_at_once():
    model, tokens = small("cuda")
    expected = model.generate(tokens, 20)

    def generate(i):
        return model.generate(tokens, 20, top_k=1 + i % 2, cg=i % 3 > 0).cpu()

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert all(text.equal(expected.cpu()) for text in list(pool.map(generate, range(24)))[::2])


@pytest.mark.parametrize(
    ("limits", "allowed"),
    [
        ((1, 0, 0), [2]),
        ((2, 0, 0), [0, 2]),
        ((0, 0.85, 0), [0, 2, 3]),
        ((0, 0, 0.5), [0, 2]),
        ((0, 0, 0), [0, 1, 2, 3]),
    ],
)
def test_sampling(limits, allowed):
    logits = torch.tensor([0.3, 0.05, 0.5, 0.15]).log().expand(999, 4)
    assert sample(logits, *limits, 1.0).unique().tolist() == allowed


def test_generation_s_options():
    model, tokens = small()
    taught = torch.cat([tokens, torch.tensor([[3, 7, 7], [7, 7, 5]])], 1)
    found = model.generate(
        tokens, 20, return_dict_in_generate=True, output_scores=True, teacher_outputs=taught, eos_token_id=7
    )
    assert found.sequences.equal(taught[:, :11])
    assert_close(torch.stack(found.scores, 1), model(taught[:, :10]).logits[:, 8:])
    text = model.generate(tokens[:, :1], 6, repetition_penalty=1e9, vocab_size=45)
    assert all(len(row.unique()) == 6 for row in text) and text.max() < 45


@pytest.mark.parametrize("time", [1, 3])
@pytest.mark.parametrize("rms", [False, True])
@torch.no_grad()
def test_norms(device, time, rms):
    x, residual = torch.randn(2, 2, time, 8, device=device)
    x, weight = x.bfloat16(), torch.randn(8, device=device)
    total = x.double() + residual
    centred = total if rms else total - total.mean(2, keepdim=True)
    y, found = mamba.layer_norm_fn(x, weight, None, residual, eps=0.5, prenorm=True, is_rms_norm=rms)
    assert (y.dtype, found.dtype) == (torch.bfloat16, torch.float32)
    assert_close(
        dict(y=y, total=found), dict(y=centred * (centred.square().mean(2, True) + 0.5).rsqrt() * weight, total=total)
    )
    assert mamba.RMSNorm(8, device=device)(x, prenorm=True, residual_in_fp32=True)[1].dtype == torch.float32
    with pytest.raises(NotImplementedError, match="x1"):
        mamba.rms_norm_fn(x, weight, None, x1=x)


def test_the_gated_norm():
    x, z = torch.randn(2, 3, 8)
    for before in (False, True):
        groups = (x if before else x * functional.silu(z)).view(3, 2, 4)
        expected = (groups * (groups.square().mean(2, True) + 1e-5).rsqrt()).view(3, 8) * (
            functional.silu(z) if before else 1
        )
        assert_close(mamba.GatedRMSNorm(8, group_size=4, norm_before_gate=before)(x, z), expected)


@pytest.mark.parametrize("extra", [None, "B_proj_bias", "C", "complex"])
def test_mamba_inner_fn(device, extra):
    layer, x = nn.Mamba(8, d_state=4, device=device), torch.randn(2, 6, 8, device=device, requires_grad=True)
    xz, A = layer.in_proj(x).mT.contiguous(), -layer.A_log.exp()
    u = functional.silu(
        functional.conv1d(xz[:, :16], layer.conv1d.weight, layer.conv1d.bias, padding=3, groups=16)[..., :6]
    )
    dt, B, C = layer.x_proj(u.mT).split([1, 4, 4], 2)
    options = {}
    if extra == "B_proj_bias":
        B, options = B + 1, dict(B_proj_bias=torch.ones(4, device=device))
    if extra == "complex":
        A, B, C = (torch.complex(each[..., ::2], each[..., 1::2]) for each in (A, B, C))
    B, C = B.mT, C.mT
    if extra == "C":
        C = options["C"] = torch.randn(16, 4, device=device)
    delta = (dt @ layer.dt_proj.weight.T).mT
    expected = layer.out_proj(
        mamba.selective_scan_ref(u, delta, A, B, C, layer.D, xz[:, 16:], layer.dt_proj.bias, True).mT
    )
    weights = layer.conv1d.weight, layer.conv1d.bias, layer.x_proj.weight, layer.dt_proj.weight, layer.out_proj.weight
    found = mamba.mamba_inner_fn(xz, *weights, None, A, D=layer.D, delta_bias=layer.dt_proj.bias, **options)
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(y.square().sum(), x, retain_graph=True)[0] for y in (found, expected)))


def test_state_update_of_a_pool_in_mamba_2_s_form(device):
    pool, x, dt, B, C = (
        torch.randn(shape, device=device) for shape in ((5, 4, 3, 6), (2, 4, 3), (2, 4, 1), (2, 2, 6), (2, 2, 6))
    )
    A, rows, expected = -torch.rand(4, 1, 1, device=device), torch.tensor([3, 1], device=device), pool.clone()
    expected[rows] = (dt[..., None] * A).exp() * pool[rows] + (dt * x)[..., None] * B.repeat_interleave(2, 1)[
        :, :, None
    ]
    y = mamba.selective_state_update(pool, x, dt.expand(2, 4, 3), A.expand(4, 3, 6), B, C, state_batch_indices=rows)
    assert_close(
        dict(y=y, pool=pool), dict(y=(expected[rows] * C.repeat_interleave(2, 1)[:, :, None]).sum(3), pool=expected)
    )


@pytest.mark.slow
def test_install_serves_upstream_s_imports_and_transformers():
    code = """
import numba_rnn.compat, torch
numba_rnn.compat.install()
numba_rnn.compat.install()
from causal_conv1d import causal_conv1d_fn, causal_conv1d_update
from mamba_ssm.modules.mamba2 import Mamba2
from mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined, mamba_split_conv1d_scan_combined
from mamba_ssm import Mamba, Mamba2, MambaLMHeadModel, mamba_inner_fn, selective_scan_fn
from mamba_ssm.models.mixer_seq_simple import _init_weights, create_block
from mamba_ssm.modules.mamba_simple import Block
from mamba_ssm.ops.triton.layernorm import RMSNorm, layer_norm_fn, rms_norm_fn
from mamba_ssm.ops.triton.layernorm_gated import RMSNorm as Gated
from mamba_ssm.utils.generation import InferenceParams
import mamba_ssm.ops.triton.selective_state_update, transformers
print(tuple(Block(8, Mamba, norm_cls=RMSNorm)(torch.ones(2, 5, 8))[0].shape), Gated.__name__)
sizes, tokens = dict(vocab_size=9, hidden_size=8, num_hidden_layers=1), torch.ones(1, 4, dtype=torch.long)
heads = dict(num_heads=2, head_dim=8, n_groups=1)
for config in transformers.MambaConfig(**sizes), transformers.Mamba2Config(**sizes, **heads):
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.train()(tokens, labels=tokens, use_cache=False).loss.backward()
    print(tuple(model.eval().generate(tokens, min_new_tokens=2, max_new_tokens=2).shape))
"""
    result = run_python(code)
    assert result.stdout == "(2, 5, 8) GatedRMSNorm\n(1, 6)\n(1, 6)\n", result.stderr


def test_install_leaves_the_real_package_alone(tmp_path):
    (tmp_path / "mamba_ssm.py").write_text("real = True")
    code = "import mamba_ssm, numba_rnn.compat as c; c.install(); print(mamba_ssm.real, 'causal_conv1d' in sys.modules)"
    result = run_python(code, cwd=tmp_path)
    assert result.stdout == "True False\n" and "mamba_ssm is imported already" in result.stderr


@pytest.mark.parametrize("is_rms_norm", [False, True])
@pytest.mark.parametrize("norm_before_gate", [False, True])
@pytest.mark.parametrize("has_bias", [False, True])
def test_the_gated_norms_as_functions(is_rms_norm, norm_before_gate, has_bias):
    (x, z), (weight, bias) = torch.randn(2, 5, 6), torch.randn(2, 6)
    groups = (x if norm_before_gate else x * functional.silu(z)).view(5, 2, 3)
    groups = groups if is_rms_norm else groups - groups.mean(2, keepdim=True)
    expected = (groups / (groups.square().mean(2, keepdim=True) + 0.1).sqrt()).view(5, 6) * weight + has_bias * bias
    found = mamba.layernorm_fn(x, weight, bias if has_bias else None, z, 0.1, 3, norm_before_gate, is_rms_norm)
    assert_close(found, expected * functional.silu(z) if norm_before_gate else expected)
    with pytest.raises(ValueError, match="group_size is 4"):
        mamba.rmsnorm_fn(x, weight, None, group_size=4)


def test_install_serves_the_helpers_that_programs_import(tmp_path):
    model, tokens = small()
    model.save_pretrained(tmp_path)
    generated = model.generate(tokens, 10, return_dict_in_generate=True)
    assert generated["sequences"] is generated[0] is generated.sequences
    result = run_python(f"""
import torch, numba_rnn.compat
numba_rnn.compat.install()
from mamba_ssm.ops.triton.layernorm_gated import LayerNorm
from mamba_ssm.utils.generation import sample
from mamba_ssm.utils.hf import load_config_hf, load_state_dict_hf
weights = load_state_dict_hf({str(tmp_path)!r}, dtype=torch.float64)
print(load_config_hf({str(tmp_path)!r})["d_model"], weights["lm_head.weight"].dtype)
print(sample(LayerNorm(3)(torch.tensor([[1.0, 5, 2]]))).item())
""")
    assert result.stdout.split() == ["16", "torch.float64", "1"], result.stderr
