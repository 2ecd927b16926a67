"""The module that stands in for EvNN's."""

import copy

import pytest
import torch
from helpers import assert_close, same_bits

import numba_rnn as nr
from numba_rnn.compat.evnn import EGRU

TRAINED = "kernel", "recurrent_kernel", "bias", "recurrent_bias", "thr"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def weights_of(layer):
    return [getattr(layer, name) for name in TRAINED]


@pytest.mark.parametrize("batch_first", [False, True])
def test_results_state_and_lengths(device, batch_first):
    layer, lengths = EGRU(3, 8, batch_first, weight_initialization_gain=3).to(device), torch.tensor([9, 4])
    x, start = torch.randn(2, 9, 3, device=device), torch.rand(1, 2, 8, device=device)
    expected, _ = nr.egru(x, *weights_of(layer), initial_state=(start[0], None, None), lengths=lengths)
    y, rest = layer(x if batch_first else x.transpose(0, 1), start, lengths)
    assert y.is_contiguous() and expected.y.any() and not expected.h[1, 4:].any()
    assert same_bits([each if batch_first else each.transpose(0, 1) for each in (y, *rest)], expected)


def test_an_evnn_state_dict_loads_and_its_settings_count():
    shapes = dict(zip(TRAINED, [(3, 24), (8, 24), (24,), (24,), (8,)], strict=True))
    stored = {name: torch.rand(shape) - (name != "thr") / 2 for name, shape in shapes.items()}
    stored |= dict(dampening_factor=torch.tensor([0.25]), pseudo_derivative_support=torch.tensor([2.0]))
    layer, x = EGRU(3, 8, batch_first=True), torch.randn(2, 9, 3)
    layer.load_state_dict(stored | dict(_max_norm=torch.tensor([0.5])))

    def agrees(layer, **settings):
        expected = nr.egru(x, *weights_of(layer), pseudo_derivative_support=2.0, **settings)[0].y
        return same_bits(*(torch.autograd.grad(y.sum(), weights_of(layer)) for y in (layer(x)[0], expected)))

    assert agrees(layer, dampening_factor=0.25, max_grad_norm=0.5) and not agrees(layer, dampening_factor=0.25)
    layer.grad_clip_norm(False)
    assert agrees(copy.deepcopy(layer), dampening_factor=0.25) and layer.state_dict()["_max_norm"] == -1
    layer.dampening_factor.fill_(1)
    assert agrees(layer, dampening_factor=1.0)
    layer.grad_clip_norm()
    assert layer.state_dict()["_max_norm"] == 2  # EvNN's default


def test_initial_values_and_bounded_thresholds():
    layer = EGRU(200, 400, thr_mean=0.2, weight_initialization_gain=2)
    assert layer.kernel.std().item() == pytest.approx(2 * (2 / 1400) ** 0.5, rel=0.02) and not layer.bias.any()
    assert layer.thr.mean().item() == pytest.approx(0.2, abs=0.03)
    layer.thr.data[:2] = torch.tensor([-1, 2])
    before = layer.thr.clone()
    layer.reset_parameters()
    assert layer.thr.equal(before)
    sum(layer(torch.randn(2, 1, 200))[0].sum() for _ in range(2)).backward()
    assert layer.thr[:2].tolist() == [0, 1]


def test_zoneout_and_dropconnect_act_in_training_alone():
    layer, x = EGRU(3, 40, batch_first=True, dropout=0.5, zoneout=0.25), torch.randn(8, 30, 3)
    layer.thr.data.fill_(0.05)
    y, (h, fired, _) = layer(x)
    y.sum().backward()
    held = ((y + h * (1 - fired))[:, 1:] == h[:, :-1]).float().mean().item()
    assert held == pytest.approx(0.25, abs=0.03)
    assert (layer.recurrent_kernel.grad == 0).float().mean().item() == pytest.approx(0.5, abs=0.05)
    assert layer.eval()(x)[0].equal(nr.egru(x, *weights_of(layer), zoneout=0.25)[0].y)


def test_native_weights_are_those_of_torch_gru():
    """With thresholds of 1 nothing fires, so that one step from y = 0 is a GRU's from h = 0."""
    gru, layer, x = torch.nn.GRU(3, 8), EGRU(3, 8), torch.randn(1, 5, 3)
    layer.from_native_weights(*gru.parameters(), torch.ones(8))
    assert_close(layer(x)[1][0], gru(x)[0])
    assert same_bits(layer.to_native_weights(), [*gru.parameters(), layer.thr])
    assert layer.recurrent_kernel[:, :8].equal(gru.weight_hh_l0[8:16].T)

    before = copy.deepcopy(layer.state_dict())
    with pytest.raises(ValueError, match=r"thr has shape \(9,\); expected \(8,\)"):
        layer.from_native_weights(*torch.nn.GRU(3, 8).parameters(), torch.ones(9))
    assert same_bits(layer.state_dict().values(), before.values())


def test_compiles_whole():
    layer, x = EGRU(3, 8, grad_clip=0.5), torch.randn(6, 2, 3)
    assert torch.compile(layer, fullgraph=True, backend="aot_eager")(x)[1][0].equal(layer(x)[1][0])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: EGRU(3, 8, zoneout=2), "zoneout is 2; expected a rate from 0 to 1"),
        (lambda: EGRU(3, 8, dropout=-1), "dropout is -1"),
        (lambda: EGRU(3, 0), "hidden_size is 0"),
        (lambda: EGRU(3, 8, thr_mean=1), "thr_mean is 1"),
        (lambda: EGRU(3, 8)(torch.ones(5, 2, 4)), r"input has shape .* \(time, batch, input_size = 3\)"),
        (lambda: EGRU(3, 8)(torch.ones(5, 2, 3), torch.ones(2, 8)), r"state has shape \(2, 8\); .* = \(1, 2, 8\)"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(ValueError, match=message):
        make()
