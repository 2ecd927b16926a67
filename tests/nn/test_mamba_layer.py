import pytest
import torch
from helpers import assert_close
from torch.nn import functional

from numba_rnn.nn import Mamba


@pytest.fixture(autouse=True)
def seeded_and_exact():
    torch.manual_seed(0)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def by_the_paper(weights, x):
    """The block as a loop, from a state_dict alone."""
    u, z = functional.linear(x, weights["in_proj.weight"], weights.get("in_proj.bias")).chunk(2, -1)
    kernel, states = weights["conv1d.weight"], weights["A_log"].shape[1]
    u = functional.conv1d(u.mT, kernel, weights["conv1d.bias"], padding=kernel.shape[2] - 1, groups=len(kernel))
    u = functional.silu(u.mT[:, : x.shape[1]])
    dt, B, C = (u @ weights["x_proj.weight"].T).tensor_split([-2 * states, -states], -1)
    dt = functional.softplus(dt @ weights["dt_proj.weight"].T + weights["dt_proj.bias"])
    h, ys = 0, []
    for t in range(x.shape[1]):
        h = (-dt[:, t, :, None] * weights["A_log"].exp()).exp() * h + (dt * u)[:, t, :, None] * B[:, t, None]
        ys.append((h * C[:, t, None]).sum(-1))
    y = (torch.stack(ys, 1) + weights["D"] * u) * functional.silu(z)
    return functional.linear(y, weights["out_proj.weight"], weights.get("out_proj.bias"))


def test_state_dict_has_the_names_and_shapes_of_mamba_ssm():
    assert {name: tuple(value.shape) for name, value in Mamba(24).state_dict().items()} == {
        "A_log": (48, 16),
        "D": (48,),
        "in_proj.weight": (96, 24),
        "conv1d.weight": (48, 1, 4),
        "conv1d.bias": (48,),
        "x_proj.weight": (34, 48),
        "dt_proj.weight": (48, 2),
        "dt_proj.bias": (48,),
        "out_proj.weight": (24, 48),
    }


def test_initialisation():
    layer = Mamba(64, d_state=3, dt_min=0.01, dt_max=0.2, dt_init="constant", dtype=torch.bfloat16)
    dt = functional.softplus(layer.dt_proj.bias.float())
    assert 0.0095 < dt.min() < 0.012 and 0.17 < dt.max() < 0.21
    assert (layer.dt_proj.weight == 0.5).all() and (layer.D == 1).all()
    assert_close(layer.A_log.exp(), torch.tensor([1.0, 2, 3]).expand(128, 3))
    assert layer.A_log.dtype == layer.D.dtype == torch.float32


@pytest.mark.parametrize("options", [{}, dict(d_conv=1, d_state=4, expand=1, dt_rank=3, bias=True)])
def test_matches_the_paper(device, options):
    layer, x = Mamba(6, **options, device=device), torch.randn(2, 9, 6, device=device)
    weights = {name: value.double().requires_grad_() for name, value in layer.state_dict().items()}
    y, expected = layer(x)[0], by_the_paper(weights, x.double())
    (y.square().sum() + expected.square().sum()).backward()
    assert_close(y, expected)
    assert_close({name: p.grad for name, p in layer.named_parameters()}, {name: w.grad for name, w in weights.items()})


@pytest.mark.parametrize("d_conv", [1, 4])
def test_the_shapes_of_the_state(d_conv):
    layer = Mamba(6, d_conv=d_conv)
    for edges in ([0, 2, 9], [0, 0], [0]):
        _, (conv, ssm) = layer(torch.randn(1, edges[-1], 6), cu_seqlens=edges)
        assert (conv.shape, ssm.shape) == ((len(edges) - 1, 12, d_conv - 1), (len(edges) - 1, 12, 16))


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda: Mamba(0), ValueError, "d_model is 0; expected a positive integer"),
        (lambda: Mamba(4, dt_rank="full"), ValueError, "dt_rank is 'full'"),
        (lambda: Mamba(4, dt_init="zeros"), ValueError, "dt_init is 'zeros'"),
        (lambda: Mamba(4, dt_min=1.0), ValueError, "dt_min is 1.0"),
        (
            lambda: Mamba(4)(torch.ones(3, 4)),
            ValueError,
            r"x has shape \(3, 4\); expected \(batch, time, d_model = 4\)",
        ),
        (lambda: Mamba(4)(torch.ones(2, 3, 4), torch.ones(2, 8, 16)), TypeError, r"expected the pair \(conv, ssm\)"),
        (lambda: Mamba(4)(torch.ones(2, 3, 4), (torch.ones(2, 8, 4), None)), ValueError, r"state\[0\] has shape"),
    ],
)
def test_bad_argument(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()
