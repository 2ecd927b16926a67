"""The causal convolution on each back end, on both sides of each patch's and chunk's edge."""

import numpy as np
import pytest
from helpers import CONV, assert_close, assert_passes, assert_repeats, every_backend, to_torch

import numba_rnn as nr
from numba_rnn._bench.accuracy import compare

both_orders = pytest.mark.parametrize("time_last", [False, True])


def test_the_reference_by_hand():
    x, weight, state = np.array([[[1.0], [2]]]), np.array([[100.0, 10, 1]]), np.array([[[7.0, 8]]])
    y, final = CONV.reference.forward(x, weight, np.array([0.5]), initial_state=state)
    assert y.ravel().tolist() == [781.5, 812.5] and final.ravel().tolist() == [1, 2]


@every_backend
@both_orders
@pytest.mark.parametrize("time", [0, 1, 2, 7, 9, 16, 17, 33, 256, 257])
def test_lengths(backend, time_last, time):
    arguments = CONV.arguments(2, time, 4, initial_state=True, time_last=time_last)
    assert_passes(compare(CONV, arguments, backend))


@every_backend
@pytest.mark.parametrize(("batch", "channels"), [(0, 4), (1, 0), (1, 1), (1, 129), (1, 516)])
def test_channels(backend, batch, channels):
    assert_passes(compare(CONV, CONV.arguments(batch, 5, channels), backend))


@every_backend
@both_orders
@pytest.mark.parametrize("width", [1, 2, 5, 16, 32])
def test_widths_with_sequences_shorter_than_the_state(backend, time_last, width):
    options = dict(width=width, initial_state=True, time_last=time_last)
    assert_passes(compare(CONV, CONV.arguments(1, 50, 2, **options, cu_seqlens=[0, 3, 3, 50], reverse=True), backend))
    assert_passes(compare(CONV, CONV.arguments(1, 40, 2, **options), backend))


@every_backend
@both_orders
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_types_with_no_bias_and_no_activation(backend, time_last, dtype):
    arguments = CONV.arguments(2, 40, 8, dtype=dtype, time_last=time_last, activation=None)
    assert_passes(compare(CONV, arguments | dict(bias=None), backend))
    assert nr.causal_conv1d(**arguments)[1].dtype.name == dtype


@every_backend
@both_orders
def test_several_patches_in_a_thread(backend, time_last, card):
    card(multiprocessors=0)
    assert_passes(compare(CONV, CONV.arguments(1, 2104 if time_last else 300, 2, time_last=time_last), backend))


@pytest.mark.parametrize("backend", ["cpu", "emulator"])
@pytest.mark.parametrize("part", [np.s_[..., :8], np.s_[..., 1:9], np.s_[..., ::2], np.s_[:, ::-1, 8:]])
def test_a_view_is_read_in_place(backend, part):
    arguments = CONV.arguments(2, 20, 8)
    arguments["x"] = CONV.arguments(2, 20, 16)["x"][part]
    assert_passes(compare(CONV, arguments, backend))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(weight=np.ones((3, 4))), r"weight has shape \(3, 4\); expected \(channels, width\) = \(2, 4\)"),
        (dict(weight=np.ones((2, 0))), "weight has a width of 0; expected 1 to 32"),
        (dict(weight=np.ones((2, 33))), "weight has a width of 33"),
        (dict(bias=np.ones(3)), "bias has shape"),
        (dict(initial_state=np.ones((1, 2, 4))), r"initial_state .* \(seqs, channels, width - 1\) = \(1, 2, 3\)"),
        (dict(activation="relu"), "activation is 'relu'; expected None, 'silu' or 'swish'"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises(ValueError, match=message):
        nr.causal_conv1d(**CONV.arguments(1, 5, 2) | change)


@pytest.mark.gpu
@both_orders
def test_same_bits_again_on_a_side_stream_and_in_a_graph(time_last):
    cases = [to_torch(CONV.arguments(3, 3000, 260, time_last=time_last, seed=seed), "cuda") for seed in range(2)]
    assert_repeats(CONV, *cases)


@pytest.mark.gpu
@pytest.mark.parametrize(("shape", "time_last"), [((70_000, 32, 1024), False), ((3, 2**20, 704), True)])
def test_over_two_billion_values(shape, time_last):
    import torch

    small = to_torch(CONV.arguments(1, 16, shape[2], dtype="bfloat16"), "cuda")
    x = torch.zeros((shape[0], shape[2], shape[1]) if time_last else shape, dtype=torch.bfloat16, device="cuda")
    x = x.mT if time_last else x
    x[-1:, -16:] = small["x"].detach()
    y, state = nr.causal_conv1d(**small | dict(x=x.requires_grad_()))
    d_y = torch.zeros_like(y)
    d_y[-1:, -16:] = 1
    d_x, d_weight = torch.autograd.grad(y, [x, small["weight"]], d_y)
    expected, expected_state = nr.causal_conv1d(**small)
    gradients = torch.autograd.grad(expected.sum(), [small["x"], small["weight"]])
    found = y[-1:, -16:], state[-1:], d_x[-1:, -16:], d_weight
    assert_close(dict(enumerate(found)), dict(enumerate([expected, expected_state, *gradients])))
