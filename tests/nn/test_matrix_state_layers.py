"""`Mamba2` and `GatedDeltaNet`, against their papers' formulas on a `state_dict` with upstream's names."""

import copy

import pytest
import torch
from helpers import assert_close
from torch.nn import functional

from numba_rnn.nn import GatedDeltaNet, Mamba2


@pytest.fixture(autouse=True)
def seeded_and_exact():
    torch.manual_seed(0)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def convolved(weights, name, x):
    kernel, bias = weights[f"{name}.weight"], weights.get(f"{name}.bias")
    y = functional.conv1d(x.mT, kernel, bias, padding=kernel.shape[2] - 1, groups=len(kernel))
    return functional.silu(y.mT[:, : x.shape[1]])


def normed(x, width):
    return functional.rms_norm(x.unflatten(-1, (-1, width)), (width,), eps=1e-5).flatten(-2)


def mamba2_by_the_paper(layer, weights, x):
    heads, inner, groups = layer.nheads, layer.d_ssm, layer.ngroups
    mlp, states = layer.d_inner - inner, groups * layer.d_state
    z0, x0, z, xbc, dt = (x @ weights["in_proj.weight"].T).split([mlp, mlp, inner, inner + 2 * states, heads], -1)
    u, B, C = convolved(weights, "conv1d", xbc).split([inner, states, states], -1)
    B, C = (each.unflatten(2, (groups, 1, -1)).repeat_interleave(heads // groups, 2) for each in (B, C))
    u = u.unflatten(2, (heads, -1))
    dt = functional.softplus(dt + weights["dt_bias"]).clamp(*layer.dt_limit)[..., None, None]
    h, ys = 0, []
    for t in range(x.shape[1]):
        h = (-dt[:, t] * weights["A_log"].exp()[:, None, None]).exp() * h + dt[:, t] * u[:, t, ..., None] * B[:, t]
        ys.append((h * C[:, t]).sum(-1))
    y, gate = (torch.stack(ys, 1) + weights["D"].view(heads, -1) * u).flatten(2), functional.silu(z)
    if layer.rmsnorm:
        y = normed(y, inner // groups) * gate if layer.norm_before_gate else normed(y * gate, inner // groups)
    y = y * (weights["norm.weight"] if layer.rmsnorm else gate)
    return torch.cat([functional.silu(z0) * x0, y], -1) @ weights["out_proj.weight"].T


def delta_net_by_the_paper(layer, weights, x):
    def projected(name):
        return x @ weights[f"{name}_proj.weight"].T

    def by_head(name, size):
        y = projected(name)
        y = convolved(weights, f"{name}_conv1d", y) if layer.use_short_conv else functional.silu(y)
        y = y.unflatten(2, (-1, size))
        return y.repeat_interleave(layer.num_v_heads // y.shape[2], 2)

    q, k = (y * (y.square().sum(3, True) + 1e-6).rsqrt() for y in (by_head(name, layer.head_dim) for name in "qk"))
    v = by_head("v", layer.head_v_dim)
    decay = (-weights["A_log"].exp() * functional.softplus(projected("a") + weights["dt_bias"])).exp()
    beta = projected("b").sigmoid() * (2 if layer.allow_neg_eigval else 1)
    h, outputs = k.new_zeros(*k[:, 0].shape, layer.head_v_dim), []
    for t in range(x.shape[1]):
        h = decay[:, t, :, None, None] * h
        error = v[:, t, :, None] - k[:, t, :, None] @ h
        h = h + k[:, t, ..., None] * beta[:, t, :, None, None] * error
        outputs.append((q[:, t, :, None] @ h)[:, :, 0] * layer.head_dim**-0.5)
    o = (normed(torch.stack(outputs, 1), layer.head_v_dim) * weights["o_norm.weight"]).flatten(2)
    return (o * functional.silu(projected("g")) if layer.use_gate else o) @ weights["o_proj.weight"].T


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (Mamba2, dict(headdim=4, ngroups=2)),
        (Mamba2, dict(headdim=4, d_ssm=8, D_has_hdim=True, norm_before_gate=True, dt_limit=(0.01, 0.05))),
        (Mamba2, dict(headdim=4, rmsnorm=False, d_conv=1, conv_bias=False)),
        (GatedDeltaNet, dict(num_heads=2, num_v_heads=4, conv_bias=True)),
        (GatedDeltaNet, dict(num_heads=1, expand_v=0.5, use_gate=False, use_short_conv=False, allow_neg_eigval=True)),
    ],
)
def test_matches_the_paper(device, kind, options):
    layer = kind(8, **options, **(dict(d_state=4) if kind is Mamba2 else dict(head_dim=4)), device=device)
    for parameter in layer.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    x = torch.randn(2, 9, 8, device=device)
    weights = {name: value.double().requires_grad_() for name, value in layer.state_dict().items()}
    by_the_paper = mamba2_by_the_paper if kind is Mamba2 else delta_net_by_the_paper
    y, expected = layer(x)[0], by_the_paper(layer, weights, x.double())
    (y.square().sum() + expected.square().sum()).backward()
    assert_close(y, expected)
    assert_close({name: p.grad for name, p in layer.named_parameters()}, {name: w.grad for name, w in weights.items()})


def shapes_of(layer):
    return {name: tuple(value.shape) for name, value in layer.state_dict().items()}


def test_state_dict_has_the_names_and_shapes_of_mamba_ssm():
    assert shapes_of(Mamba2(64)) == {
        "dt_bias": (2,),
        "A_log": (2,),
        "D": (2,),
        "in_proj.weight": (514, 64),
        "conv1d.weight": (384, 1, 4),
        "conv1d.bias": (384,),
        "norm.weight": (128,),
        "out_proj.weight": (64, 128),
    }


def test_state_dict_has_the_names_and_shapes_of_fla():
    projections = dict(q=(1536, 2048), k=(1536, 2048), v=(3072, 2048), a=(6, 2048), b=(6, 2048), g=(3072, 2048))
    assert shapes_of(GatedDeltaNet(device="meta")) == {
        "A_log": (6,),
        "dt_bias": (6,),
        **{f"{name}_proj.weight": shape for name, shape in projections.items()},
        **{f"{name}_conv1d.weight": (projections[name][0], 1, 4) for name in "qkv"},
        "o_norm.weight": (512,),
        "o_proj.weight": (2048, 3072),
    }


@pytest.mark.parametrize("layout", [{}, dict(cu_seqlens=[0, 3, 70]), dict(lengths=[61], reverse=True)])
def test_the_fused_layer_equals_its_children_called_one_by_one(device, layout):
    layer = Mamba2(8, d_state=4, headdim=4, ngroups=2, device=device)
    unfused = copy.deepcopy(layer)
    unfused.norm.register_forward_hook(lambda *_: None)
    x = torch.randn(1, 70, 8, device=device, requires_grad=True)
    start = [torch.randn_like(part).requires_grad_() for part in layer(x, **layout)[1]]

    def results(model):
        y, state = model(x, start, **layout)
        loss = sum(each.square().sum() for each in (y, *state))
        return dict(enumerate([y, *state, *torch.autograd.grad(loss, [x, *start, *model.parameters()])]))

    assert_close(results(layer), results(unfused))


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda: Mamba2(8, headdim=5), ValueError, "headdim is 5; expected it to divide"),
        (lambda: Mamba2(8, headdim=4, ngroups=3), ValueError, "ngroups is 3"),
        (lambda: Mamba2(8, d_state=513), ValueError, "d_state is 513; expected at most 512"),
        (lambda: Mamba2(8, process_group=object()), NotImplementedError, "process_group"),
        (lambda: GatedDeltaNet(8, num_heads=4, num_v_heads=6), ValueError, "num_heads is 4"),
        (lambda: GatedDeltaNet(8, head_dim=3, expand_v=0.5), ValueError, r"expand_v \* head_dim is 1.5"),
    ],
)
def test_bad_argument(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()
