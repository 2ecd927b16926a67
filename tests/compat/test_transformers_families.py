"""The patch, on a small random model of each family that has Mamba-2's scan or the delta rule."""

import functools
import importlib.util
from pathlib import Path

import pytest
import torch
import transformers

from numba_rnn._runtime import caches, execute
from numba_rnn._runtime.torch import private
from numba_rnn.compat.transformers import patch, patched
from numba_rnn.compat.transformers._other_recurrences import METHODS

# A family takes those of these that its configuration has.
SMALL = dict(
    vocab_size=50, hidden_size=16, intermediate_size=16, num_hidden_layers=2, initializer_range=0.2,
    num_attention_heads=2, num_key_value_heads=2, head_dim=8, pad_token_id=0, bos_token_id=1, eos_token_id=2,
    num_heads=4, state_size=4, ssm_state_size=4, n_groups=2, chunk_size=8, n_mamba_heads=4, mamba_num_heads=4,
    mamba_head_dim=8, mamba_n_heads=4, mamba_n_groups=2, mamba_d_state=4, mamba_d_ssm=32, mamba_chunk_size=8,
    linear_key_head_dim=4, linear_value_head_dim=8, linear_num_key_heads=2, linear_num_value_heads=4,
    linear_head_dim=4, linear_num_heads=2, kv_lora_rank=8, qk_rope_head_dim=4, qk_nope_head_dim=4, v_head_dim=8,
    num_experts=2, num_local_experts=2, n_routed_experts=2, num_experts_per_tok=2, n_group=1, topk_group=1,
    moe_intermediate_size=8, shared_expert_intermediate_size=8, shared_intermediate_size=8, hc_lowrank=4,
    indexer_n_heads=2, indexer_kv_heads=1, indexer_head_dim=8, indexer_budget=64, indexer_compress_ratio=4,
    layer_types=["linear_attention", "full_attention"],
)  # fmt: skip
FAMILIES = dict(
    mamba2=("Mamba2", {}),
    bamba=("Bamba", dict(attn_layer_indices=[1])),
    falcon_h1=("FalconH1", {}),
    granitemoehybrid=("GraniteMoeHybrid", {}),
    nemotron_h=("NemotronH", dict(layers_block_type=["mamba", "attention"])),
    zamba2=("Zamba2", dict(layers_block_type=["mamba", "hybrid"])),
    lara_mini=("LaraMini", {}),
    olmo_hybrid=("OlmoHybrid", {}),
    qwen3_5=("Qwen3_5", {}),
    qwen3_5_moe=("Qwen3_5Moe", {}),
    qwen3_next=("Qwen3Next", {}),
    qwen4=("Qwen4", {}),
    qwen4_exp=("Qwen4Exp", {}),
    qwen4_moe=("Qwen4Moe", {}),
    bailing_hybrid=("BailingHybrid", {}),
    glm5_next=("Glm5Next", dict(q_lora_rank=8, qk_rope_head_dim=0, index_head_dim=8, index_n_heads=2, head_dim=0)),
    kimi_linear=("KimiLinear", {}),
)
OTHERS = dict(
    mamba=("Mamba", {}),
    falcon_mamba=("FalconMamba", {}),
    jamba=("Jamba", dict(attn_layer_period=2, attn_layer_offset=1, use_mamba_kernels=False)),
    zamba=("Zamba", dict(num_hidden_layers=3, layers_block_type=["mamba", "hybrid", "hybrid"], n_mamba_heads=2)),
    lfm2=("Lfm2", dict(layer_types=["conv", "full_attention"])),
)
RECURRENCES = {
    "The selective scan": "mamba_selective_scan",
    "Mamba-2's scan": "mamba2_chunk_scan",
    "The gated delta rule": "torch_chunk_gated_delta_rule",
    "The delta rule with a gate for each key": "chunk_kimi_delta_attention",
}


@pytest.fixture(autouse=True)
def exact():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture
def ops_run(monkeypatch):
    seen, run = set(), execute.forward
    monkeypatch.setattr(execute, "forward", lambda call, *a, **k: seen.add(call.op.name) or run(call, *a, **k))
    caches.clear()
    monkeypatch.setattr(private, "TensorGuards", None)  # no fast paths, so that every call is seen
    return seen


def small(family, device):
    if not importlib.util.find_spec(f"transformers.models.{family}"):
        pytest.skip(f"transformers {transformers.__version__} has no {family}")
    name, settings = (FAMILIES | OTHERS)[family]
    kind = getattr(transformers, f"{name}ForCausalLM", None) or getattr(transformers, f"{name}TextModel")
    config = getattr(transformers, f"{name}TextConfig", kind.config_class)
    torch.manual_seed(0)
    model = kind(config(**{key: SMALL[key] for key in SMALL if key in config.__dataclass_fields__} | settings))
    for key, parameter in model.named_parameters():
        if key.endswith("A_log"):
            parameter.data -= 4  # a long memory, so that a dropped state shows
    return model.to(device), torch.randint(3, 50, (2, 24), device=device)


def assert_within(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).abs().max() <= 1e-4 * max(1, theirs.abs().max())


def training_results(model, tokens, **keywords):
    logits = model.train()(tokens, use_cache=False, **keywords)[0]
    loss = torch.nn.functional.cross_entropy(logits.mT, tokens % logits.shape[2])
    return logits, *torch.autograd.grad(
        loss, [p for p in model.parameters() if p.requires_grad], materialize_grads=True
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_training_generating_and_a_cache(device, family, ops_run):
    model, tokens = small(family, device)
    mask = (torch.arange(24) >= torch.tensor([[0], [5]])).long().to(device)
    generate = functools.partial(
        model.generate if model.can_generate() else lambda *_, **__: tokens,  # GLM's text model has no head
        tokens, attention_mask=mask, min_new_tokens=4, max_new_tokens=4, do_sample=False,
    )  # fmt: skip
    expected = training_results(model, tokens, attention_mask=mask)
    with torch.no_grad():
        whole, text = model.eval()(tokens)[0], generate()

    with patch():
        assert_within(training_results(model, tokens, attention_mask=mask), expected)
        recurrences = {name for name in ops_run if not name.startswith(("gated_norm", "scan_"))}
        assert recurrences in ({"causal_conv1d", "ssd"}, {"causal_conv1d", "gated_delta_rule"})
        model.eval()
        assert generate().equal(text)
        with torch.no_grad():
            cache, pieces = {}, []
            for steps in torch.arange(24, device=device).split([16, 1, 7]):
                places = dict(position_ids=steps[None]) if family == "bamba" else {}  # or it would count from 0
                output = model(tokens[:, steps], use_cache=True, **cache, **places)
                cache = {name: output[name] for name in ("cache", "cache_params", "past_key_values") if name in output}
                pieces.append(output[0])
    assert_within([torch.cat(pieces, 1)], [whole])


def packed(tokens, lengths):
    """The samples of rows that are cut to those lengths, and each form of their boundaries."""
    sizes = torch.tensor(lengths, device=tokens.device)
    samples = tokens.flatten().split(lengths)
    forms = dict(
        seq_idx=torch.arange(len(lengths)).to(sizes).repeat_interleave(sizes).view_as(tokens).int(),
        cu_seq_lens_q=torch.nn.functional.pad(sizes.cumsum(0), (1, 0)).int(),
        position_ids=torch.cat([torch.arange(length) for length in lengths]).to(sizes).view_as(tokens),
    )
    return samples, forms


@pytest.mark.parametrize("family", FAMILIES | OTHERS)
@torch.no_grad()
def test_packed_samples_stay_apart_with_any_form_of_boundaries(device, family):
    model, tokens = small(family, device)
    is_sparse = family.startswith(("qwen4", "glm5"))  # that attention takes packed samples in one row only
    tokens = tokens.view(1, -1) if is_sparse else tokens
    samples, forms = packed(tokens, [5, 2, 17, 11, 13])
    alone = torch.cat([model.eval()(each[None], use_cache=False)[0] for each in samples], 1).view(*tokens.shape, -1)
    with patch():
        if family == "glm5_next" and transformers.__version__.startswith("5.17."):
            with pytest.raises(NotImplementedError, match="attention cannot keep packed samples apart"):
                model(tokens, **forms)
            return
        for given in (forms, *({name: forms[name]} for name in forms)):
            assert_within([model(tokens, use_cache=False, **given)[0]], [alone])
        assert_within([model(tokens[:1], seq_idx=forms["seq_idx"][:1])[0]], [alone[:1]])


@pytest.mark.parametrize("family", ["mamba", "mamba2", "jamba", "qwen3_5"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_layers_keep_the_boundaries_of_their_own_call(family, reentrant):
    model, tokens = small(family, "cpu")
    batches = [packed(tokens, lengths) for lengths in ([5, 19, 24], [24, 9, 15])]

    def gradients(results):
        model.zero_grad()
        sum(each[0].sin().sum() for each in results).backward()
        return [each.grad for each in model.parameters() if each.grad is not None]

    expected = gradients([model.train()(each[None], use_cache=False) for samples, _ in batches for each in samples])
    model.gradient_checkpointing_enable(dict(use_reentrant=reentrant))
    with patch():
        assert_within(gradients([model(tokens, seq_idx=forms["seq_idx"]) for _, forms in batches]), expected)


def test_boundaries_that_cannot_be_kept():
    model, tokens = small("jamba", "cpu")
    with patch():
        with pytest.raises(ValueError, match="attention lets packed samples see each other"):
            model(tokens, seq_idx=tokens, use_cache=True)
        with pytest.raises(ValueError, match=r"cu_seq_lens_q is \[0, 5, 24\]; expected .* = 48"):
            model(tokens, cu_seq_lens_q=torch.tensor([0, 5, 24]))
        with pytest.raises(ValueError, match="seq_idx has shape"):
            model(tokens, seq_idx=tokens[:, 1:])


def test_the_manual_s_table_of_families():
    """If it fails, its message is the table to put there."""
    manual = (Path(__file__).parents[2] / "docs/transformers.md").read_text("utf-8")
    assert "| Families in transformers " in manual
    release = transformers.__version__.rpartition(".")[0]
    if f"| Families in transformers {release} |" not in manual:
        pytest.skip(f"the table is not that of transformers {release}")
    with patch():
        families = patched()
    rows = {title: [each for each in families if name in families[each]] for title, name in RECURRENCES.items()}
    assert {each for title in list(rows)[1:] for each in rows[title]} == FAMILIES.keys()
    rows["Their own: linear attention, a linear scan and the mLSTM"] = sorted(METHODS)
    rows["Only a causal convolution"] = [each for each in families if not any(each in row for row in rows.values())]
    table = "".join(f"| {title} | {', '.join(f'`{each}`' for each in row)} |\n" for title, row in rows.items())
    assert table in manual, table


def test_an_input_that_was_packed_once_is_not_taken_for_packed_again():
    model, tokens = small("mamba", "cpu")
    x = torch.randn(*tokens.shape, 16, requires_grad=True)

    def gradient(**keywords):
        return torch.autograd.grad(model.train()(inputs_embeds=x, use_cache=False, **keywords)[0].sin().sum(), x)

    expected = gradient()
    model.gradient_checkpointing_enable(dict(use_reentrant=False))
    with patch():
        gradient(seq_idx=packed(tokens, [5, 19, 24])[1]["seq_idx"])
        assert_within(gradient(), expected)
