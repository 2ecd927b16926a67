"""The mixers that the patch runs whole: what still takes effect in them, and what compiles."""

import functools

import pytest
import torch
import transformers
from test_transformers_families import FAMILIES, assert_within, packed, small, training_results

from numba_rnn.compat.transformers import _mixers, patch, patched
from numba_rnn.nn import _gated_norm, _mixing

one_of_each_kind = pytest.mark.parametrize("family", ["mamba2", "qwen3_5", "kimi_linear"])
MASK = (torch.arange(24) >= torch.tensor([[0], [5]])).long()


@pytest.fixture(autouse=True)
def exact():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def mixer_of(model):
    return next(each for each in model.modules() if hasattr(each, "conv1d"))


def test_every_family_is_recognised():
    with patch():
        assert [name for name, replaced in patched().items() if name in FAMILIES and replaced[0].islower()] == []


def test_a_mixer_that_reads_something_new_keeps_the_swapped_functions(monkeypatch):
    reads = _mixers.attributes_read
    monkeypatch.setattr(_mixers, "attributes_read", lambda function: reads(function) | {"new_multiplier"})
    model, tokens = small("mamba2", "cpu")
    expected = training_results(model, tokens)
    with patch():
        assert "Mamba2Mixer" not in patched()["mamba2"] and "mamba2_chunk_scan" in patched()["mamba2"]
        assert_within(training_results(model, tokens), expected)


@pytest.mark.parametrize("family", ["mamba2", "olmo_hybrid", "qwen3_5"])
def test_the_one_autograd_function_of_a_gpu(family, monkeypatch):
    call = _gated_norm.Norm.call
    monkeypatch.setattr(_mixing, "has_kernel", lambda *_: True)
    monkeypatch.setattr(_gated_norm.Norm, "call", lambda *arguments: call(*arguments)._replace(backend="emulator"))
    model, tokens = small(family, "cpu")
    expected = training_results(model, tokens[:, :8], attention_mask=MASK[:, :8])
    with patch():
        assert_within(training_results(model, tokens[:, :8], attention_mask=MASK[:, :8]), expected)


@one_of_each_kind
def test_hooks_and_other_libraries_patches_take_effect(device, family):
    model, tokens = small(family, device)
    mixer = mixer_of(model)
    norm = next(each for name, each in mixer.named_children() if "norm" in name)
    norm.forward = lambda x, gate, own=norm.forward: 2 * own(x, gate).tanh()
    for child in mixer.children():
        if child is not norm and child is not mixer.conv1d:
            child.register_forward_hook(lambda module, given, result: 0.7 * result)
    expected = training_results(model, tokens, attention_mask=MASK.to(device))
    with patch():
        assert_within(training_results(model, tokens, attention_mask=MASK.to(device)), expected)


@one_of_each_kind
def test_lora_and_offloading(device, family):
    peft, accelerate = pytest.importorskip("peft"), pytest.importorskip("accelerate")
    model, tokens = small(family, device)
    targets = {name for name, each in mixer_of(model).named_children() if type(each) is torch.nn.Linear} - {"out_proj"}
    model = peft.inject_adapter_in_model(peft.LoraConfig(target_modules=targets, init_lora_weights=False), model)
    expected = training_results(model, tokens)
    with patch():
        assert_within(training_results(model, tokens), expected)
        with torch.no_grad():
            assert_within([accelerate.cpu_offload(model, device)(tokens, use_cache=False)[0]], expected[:1])


@pytest.mark.slow
@pytest.mark.parametrize("family", ["mamba", "mamba2", "qwen3_5", "kimi_linear"])
def test_a_token_compiles_whole_with_a_static_cache(device, family):
    torch.compiler.reset()
    model, tokens = small(family, device)
    generate = functools.partial(model.eval().generate, tokens, min_new_tokens=5, max_new_tokens=5, do_sample=False)
    expected = generate()
    config = transformers.CompileConfig(
        fullgraph=True, backend="cudagraphs" if device == "cuda" else "eager", mode=None
    )
    config._compile_all_devices = True
    with patch():
        assert generate(cache_implementation="static", compile_config=config).equal(expected)
    assert hasattr(model, "_compiled_call")


@pytest.mark.slow
@pytest.mark.parametrize("family", ["mamba2", "qwen3_5"])
def test_seq_idx_compiles_whole(family):
    torch.compiler.reset()
    model, tokens = small(family, "cpu")
    mixer, x = mixer_of(model), torch.randn(2, 24, 16, requires_grad=True)
    with patch():
        compiled = torch.compile(mixer, fullgraph=True, backend="aot_eager")
        for lengths in ([5, 19, 24], [24, 3, 6, 15]):
            seq_idx = packed(tokens, lengths)[1]["seq_idx"]
            found, expected = (each(x, seq_idx=seq_idx) for each in (compiled, mixer))
            assert_within(*([y, *torch.autograd.grad(y.sin().sum(), x)] for y in (found, expected)))


SIZES = dict(vocab_size=50, num_hidden_layers=2, initializer_range=0.2)
ATTENTION = dict(SIZES, hidden_size=16, intermediate_size=16, num_attention_heads=2, num_key_value_heads=2)
OTHERS = dict(
    minimax=(
        "MiniMax",
        dict(ATTENTION, block_size=8, num_local_experts=2, layer_types=["full_attention", "linear_attention"]),
    ),
    recurrent_gemma=("RecurrentGemma", dict(ATTENTION, num_hidden_layers=3, lru_width=16, w_init_variance_scale=1.0)),
    xlstm=("xLSTM", dict(SIZES, hidden_size=128, num_heads=2, chunk_size=8, mode="train", return_last_states=True)),
)


@pytest.mark.parametrize("family", OTHERS)
def test_the_families_whose_recurrence_is_a_method(device, family):
    name, settings = OTHERS[family]
    torch.manual_seed(0)
    model = getattr(transformers, f"{name}ForCausalLM")(getattr(transformers, f"{name}Config")(**settings)).to(device)
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    tokens = torch.randint(3, 50, (2, 24), device=device)
    generate = functools.partial(model.generate, tokens, min_new_tokens=3, max_new_tokens=3, do_sample=False)
    expected = training_results(model, tokens)
    model.eval().config.mode = "inference"
    text = generate()
    with patch():
        assert patched()[family][0].startswith(name)
        assert generate().equal(text)
        model.config.mode = "train"
        assert_within(training_results(model, tokens), expected)
