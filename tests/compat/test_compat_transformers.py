"""The patch, on the real transformers and small random models."""

import os
import subprocess
import sys

import pytest
import torch
import transformers
from helpers import assert_close
from transformers.models.falcon_mamba import modeling_falcon_mamba
from transformers.models.mamba import modeling_mamba

from numba_rnn._runtime import caches, execute
from numba_rnn._runtime.torch import private
from numba_rnn.compat.transformers import patch, patched, unpatch

both_families = pytest.mark.parametrize("family", ["Mamba", "FalconMamba"])
every_family = pytest.mark.parametrize("family", ["Mamba", "FalconMamba", "Jamba", "Zamba"])
HEADS = dict(intermediate_size=16, num_attention_heads=2, num_key_value_heads=2)
SETTINGS = dict(
    Jamba=dict(
        HEADS, num_hidden_layers=3, attn_layer_period=3, attn_layer_offset=1, num_experts=1, num_experts_per_tok=1
    ),
    Zamba=dict(HEADS, num_hidden_layers=5, attn_layer_period=2, attn_layer_offset=1),
    Lfm2=dict(HEADS, layer_types=["conv", "full_attention"]),
)


@pytest.fixture(autouse=True)
def restored():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield
    unpatch()


@pytest.fixture
def lengths_scanned(monkeypatch):
    seen, run = [], execute.forward

    def forward(call, *arguments, **keywords):
        seen.extend([call.inputs.u.shape[1]] if call.op.name == "selective_scan" else [])
        return run(call, *arguments, **keywords)

    monkeypatch.setattr(execute, "forward", forward)
    caches.clear()
    monkeypatch.setattr(private, "TensorGuards", None)  # no fast paths, so that every call is seen
    return seen


def small(family, device):
    torch.manual_seed(0)
    settings = dict(vocab_size=50, hidden_size=16, num_hidden_layers=2, initializer_range=0.5) | SETTINGS.get(
        family, {}
    )
    model = getattr(transformers, f"{family}ForCausalLM")(getattr(transformers, f"{family}Config")(**settings))
    return model.to(device), torch.randint(3, 50, (2, 24), device=device)


def training_results(model, tokens):
    output = model.train()(tokens, labels=tokens, use_cache=False)
    return dict(enumerate([output.logits, *torch.autograd.grad(output.loss, list(model.parameters()))]))


@both_families
def test_training_agrees(device, family, lengths_scanned):
    model, tokens = small(family, device)
    expected = training_results(model, tokens)
    with patch():
        assert_close(training_results(model, tokens), expected)
    training_results(model, tokens)
    assert lengths_scanned == [24, 24]


@both_families
def test_generation_agrees(device, family, lengths_scanned):
    model, tokens = small(family, device)
    mask = (torch.arange(24) >= torch.tensor([[0], [5]])).long().to(device)
    options = dict(
        min_new_tokens=6, max_new_tokens=6, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    expected = model.eval().generate(tokens, attention_mask=mask, **options)
    patch()
    found = model.generate(tokens, attention_mask=mask, **options)
    is_fused = device == "cuda" and family == "Mamba"  # its token then takes kernels of its own
    single_tokens = [] if is_fused else [1] * 10
    assert found.sequences.equal(expected.sequences) and lengths_scanned == [24, 24, *single_tokens]
    assert_close(torch.stack(found.logits), torch.stack(expected.logits))


@both_families
def test_bfloat16_is_no_less_accurate_than_before(device, family):
    model, tokens = small(family, device)
    exact = model.bfloat16().float()(tokens).logits
    unpatched = (model.bfloat16()(tokens).logits - exact).norm()
    patch()
    assert (model(tokens).logits - exact).norm() < 1.5 * unpatched
    assert all(value.isfinite().all() for value in training_results(model, tokens).values())
    assert model.eval().generate(tokens, min_new_tokens=3, max_new_tokens=3).shape == (2, 27)


@pytest.mark.parametrize("family", SETTINGS)
def test_other_families_agree(device, family):
    model, tokens = small(family, device)
    options = dict(min_new_tokens=3, max_new_tokens=3, do_sample=False)
    logits, text = model.eval()(tokens).logits, model.generate(tokens, **options)
    with patch():
        assert family.lower() in patched()
        torch.testing.assert_close(model(tokens).logits, logits, atol=1e-3, rtol=1e-3)
        assert model.generate(tokens, **options).equal(text)
    assert patched() == {}


@every_family
@torch.no_grad()
def test_several_tokens_onto_a_cache_equal_one_long_call(device, family):
    model, tokens = small(family, device)
    for name, parameter in model.eval().named_parameters():
        if name.endswith("A_log"):
            parameter -= 6  # a long memory, so that a dropped state shows
    name = "past_key_values" if family in SETTINGS else "cache_params"
    whole = model(tokens).logits
    with patch():
        cache = getattr(model(tokens[:, :16], use_cache=True), name)
        rest = model(tokens[:, 16:], use_cache=True, **{name: cache}).logits
    torch.testing.assert_close(rest, whole[:, 16:], atol=2e-3, rtol=2e-3)


def test_a_mask_and_a_hook_keep_their_effect_in_training():
    model, tokens = small("Mamba", "cpu")
    mixer, mask = model.train().backbone.layers[0].mixer, (torch.arange(24) >= torch.tensor([[0], [5]])).long()
    torch.nn.init.normal_(mixer.conv1d.bias)
    for options in (dict(attention_mask=mask), {}):
        expected = model(tokens, use_cache=False, **options).logits
        with patch():
            assert_close(model(tokens, use_cache=False, **options).logits, expected)
        mixer.x_proj.register_forward_hook(lambda module, given, result: 2 * result)


def test_mamba_ssm_s_fused_path_is_turned_off(monkeypatch):
    monkeypatch.setattr(modeling_mamba, "mamba_inner_fn", lambda *_, **__: 1 / 0)
    model, tokens = small("Mamba", "cpu")
    model.backbone.layers[0].mixer.x_proj.register_forward_hook(lambda *_: None)
    with patch():
        training_results(model, tokens)
    with pytest.raises(ZeroDivisionError):
        training_results(model, tokens)


def test_patching_twice_and_undoing():
    before = dict(vars(modeling_mamba))
    patch()
    with patch():
        pass
    assert vars(modeling_mamba) != before
    unpatch()
    unpatch()
    assert vars(modeling_mamba) == before


@pytest.mark.parametrize(
    ("module", "name", "value", "message"),
    [
        ("transformers", "__version__", "4.57.1", r"transformers 4\.57\.1: it is not a release of version 5"),
        (
            modeling_falcon_mamba.__name__,
            "mamba_selective_scan",
            None,
            r"it has no .*falcon_mamba\.mamba_selective_scan",
        ),
        (modeling_falcon_mamba.__name__, "mamba_selective_state_update", lambda state: 0, "has other parameters"),
    ],
)
def test_a_release_that_is_not_understood(monkeypatch, module, name, value, message):
    before = dict(vars(modeling_mamba))
    monkeypatch.setattr(sys.modules[module], name, value)
    with pytest.raises(RuntimeError, match=f"{message}.* Nothing was changed"):
        patch()
    assert vars(modeling_mamba) == before


@pytest.mark.skipif("OLDEST_TRANSFORMERS" not in os.environ, reason="`./run test` installs it")
@pytest.mark.slow
def test_the_oldest_supported_release():
    environment = dict(os.environ, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    environment["PYTHONPATH"] = environment.pop("OLDEST_TRANSFORMERS")
    files = [__file__, os.path.join(os.path.dirname(__file__), "test_transformers_families.py")]
    code = f"import pytest, transformers; print(transformers.__version__); exit(pytest.main([*{files!r}, '-q']))"
    result = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert result.returncode == 0 and result.stdout.startswith("5.17."), result.stdout + result.stderr
