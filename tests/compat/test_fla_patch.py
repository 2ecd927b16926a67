"""`compat.fla.patch()` on fla's own models, against the plain references that fla ships.

fla imports Triton, whose presence changes what torch does. So these tests run in a process of their own.
"""

import importlib
import importlib.util
import os
import subprocess
import sys

import pytest
import torch
from torch.nn import functional as F

from numba_rnn import nn
from numba_rnn.compat import fla as ours

needs_fla = pytest.mark.skipif(not importlib.util.find_spec("fla"), reason="they run in a process of their own")
SIZES = dict(vocab_size=50, hidden_size=32, num_hidden_layers=2, num_heads=2, initializer_range=0.2, hidden_ratio=1)
MODELS = dict(
    gated_deltanet=("GatedDeltaNet", "gated_delta_rule", dict(head_dim=8, expand_v=1)),
    kda=("KDA", "kda", dict(head_dim=8)),
    delta_net=("DeltaNet", "delta_rule", {}),
    gla=("GLA", "gla", dict(use_short_conv=True)),
    gsa=("GSA", "gsa", dict(num_slots=4)),
)


@pytest.mark.skipif("FLA" not in os.environ, reason="`./run test` installs it")
@pytest.mark.slow
def test_in_a_process_with_fla():
    environment = dict(os.environ, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    environment["PYTHONPATH"] = environment.pop("FLA")
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", __file__], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0 and " passed" in result.stdout, result.stdout + result.stderr


def plain_op(op):
    """fla's reference, under the keywords with which its layer calls the op."""
    naive = importlib.import_module(f"fla.ops.{op}.naive")

    def run(q, k, v, g=None, gk=None, s=None, beta=None, A_log=None, dt_bias=None, scale=None, **given):
        if given.get("use_qk_l2norm_in_kernel"):
            q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
        if given.get("use_gate_in_kernel"):
            g = -A_log.exp().view(-1, *[1] * (g.ndim - 3)) * F.softplus(g + dt_bias.view(g.shape[2:]))
        beta = beta.sigmoid() if given.get("use_beta_sigmoid_in_kernel") else beta
        if op == "delta_rule":
            return naive.delta_rule_recurrence(*(x.transpose(1, 2) for x in (q, k, v, beta)))[0].transpose(1, 2), None
        others = dict(gla=dict(gk=gk if g is None else g), gsa=dict(s=s, g=g, scale=scale)).get(
            op, dict(g=g, beta=beta)
        )
        return getattr(naive, f"naive_recurrent_{op}")(q, k, v, **others)

    return run


def plain_convolution(x, weight, bias=None, activation=None, **_):
    y = F.conv1d(F.pad(x.mT, (weight.shape[1] - 1, 0)), weight[:, None], bias, groups=len(weight)).mT
    return F.silu(y) if activation else y, None


def plain_gated_norm(x, g, weight, bias, activation, eps, **_):
    return F.rms_norm(x, x.shape[-1:], weight, eps) * g.sigmoid() * (1 if activation == "sigmoid" else g)


@needs_fla
@pytest.mark.parametrize("family", MODELS)
def test_training_and_generating(device, family, monkeypatch):
    import fla

    name, op, settings = MODELS[family]
    torch.manual_seed(0)
    config = getattr(fla.models, f"{name}Config")(**SIZES | settings, eos_token_id=None)
    model = getattr(fla.models, f"{name}ForCausalLM")(config).to(device)
    tokens = torch.randint(3, 50, (2, 70), device=device)
    layer = sys.modules[type(model.model.layers[0].attn).__module__]

    def results():
        loss, logits = model.train()(tokens, labels=tokens).loss, model(tokens).logits
        torch.testing.assert_close(loss, F.cross_entropy(logits[:, :-1].mT, tokens[:, 1:]), rtol=1e-3, atol=0)
        return logits, *torch.autograd.grad(loss, list(model.parameters()))

    with ours.patch(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        found = results()
        mask = (torch.arange(9, device=device) >= torch.tensor([[0], [4]], device=device)).long()
        text = model.eval().generate(
            tokens[:, :9], attention_mask=mask, min_new_tokens=4, max_new_tokens=4, do_sample=False
        )
        with monkeypatch.context() as plain:
            for form in ("chunk", "fused_recurrent"):
                plain.setattr(layer, f"{form}_{op}", plain_op(op))
            for module in (layer, sys.modules["fla.modules.causal_conv1d.ops"]):
                plain.setattr(module, "causal_conv1d", plain_convolution, raising=False)
            plain.setattr(sys.modules["fla.modules.norm.fused_norm_gate"], "rms_norm_gated", plain_gated_norm)
            torch.testing.assert_close(found, results(), rtol=2e-3, atol=2e-4)
            for row, first in ((0, 0), (1, 4)):
                logits = model(text[row : row + 1, first:], use_cache=False).logits
                assert logits[0, 8 - first : -1].argmax(-1).equal(text[row, 9:])


@needs_fla
@pytest.mark.parametrize("options", [dict(num_v_heads=4, expand_v=2), dict(safe_gate=True, lower_bound=-3.0)])
def test_our_kimi_layer_loads_fla_s(device, options):
    import fla

    theirs, layer = (
        each.KimiDeltaAttention(16, head_dim=4, num_heads=2, **options).to(device) for each in (fla.layers, nn)
    )
    layer.load_state_dict(theirs.state_dict())
    x = torch.randn(2, 9, 16, device=device)
    with ours.patch():
        torch.testing.assert_close(layer(x)[0], theirs(x)[0])


@needs_fla
def test_undoing_and_a_function_that_was_bound_before():
    import fla.layers.kda as layer

    theirs, own = layer.chunk_kda, ours.chunk_kda
    q, k, v, g = torch.rand(4, 1, 5, 2, 4)
    with ours.patch():
        assert layer.chunk_kda is not theirs
        assert theirs(q, k, v, -g, g[..., 0])[0].equal(own(q, k, v, -g, g[..., 0])[0])
    assert layer.chunk_kda is theirs and ours.chunk_kda is own
