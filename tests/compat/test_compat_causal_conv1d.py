"""causal-conv1d's functions, against torch's convolution."""

import pytest
import torch
from helpers import assert_close
from torch.nn import functional

from numba_rnn.compat.causal_conv1d import causal_conv1d_fn, causal_conv1d_update


@pytest.fixture
def case(device):
    torch.manual_seed(0)
    x, weight, bias = (torch.randn(shape, device=device) for shape in ((3, 5, 12), (5, 4), (5,)))
    expected = functional.conv1d(x.double(), weight[:, None].double(), bias.double(), padding=3, groups=5)
    return x, weight, bias, functional.silu(expected[..., :12])


def test_in_two_pieces(case):
    x, weight, bias, expected = case
    room = x.new_empty(3, 3, 5).mT
    head, state = causal_conv1d_fn(x[..., :7], weight, bias, None, None, True, room, "swish")
    tail = causal_conv1d_fn(x[..., 7:].mT.contiguous().mT, weight, bias, initial_states=state, activation="silu")
    assert state is room
    assert_close(torch.cat([head, tail], 2), expected)


def test_seq_idx(case):
    x, weight, bias, expected = case
    numbers = torch.tensor([[0] * 12, [0] * 5 + [1] * 7, [1] * 9 + [-1] * 3], dtype=torch.int32, device=x.device)
    expected[1, :, 5:] = causal_conv1d_fn(x[1:2, :, 5:], weight, bias, activation="silu")
    expected[2, :, 9:] = 0
    assert_close(causal_conv1d_fn(x, weight, bias, numbers, activation="silu"), expected)


@pytest.mark.parametrize("size", [3, 4, 7])
@pytest.mark.parametrize("ring", [False, True])
def test_update(case, size, ring):
    x, weight, bias, expected = case
    state, ys, done = x.new_zeros(3, 5, size), [], 0
    for piece in x.split([1, 2, 1, 8], 2):
        written = torch.arange(3, device=x.device) + done if ring else None
        y = causal_conv1d_update(piece.squeeze(2), state, weight, bias, "silu", written)
        ys.append(y.reshape(piece.shape))
        done += piece.shape[2]
    assert_close(torch.cat(ys, 2), expected)
    assert state[1].equal(x[1, :, -size:].roll(13 if ring else 0, 1))


@pytest.mark.parametrize("rows", [[4, -1, 0], [-1, -1, -1]])
def test_update_of_a_pool(case, rows):
    x, weight, bias, expected = case
    pool = x.new_zeros(6, 5, 4)
    indices = torch.tensor(rows, device=x.device)
    y = causal_conv1d_update(x, pool, weight, bias, "silu", conv_state_indices=indices)
    assert_close(y, expected * (indices >= 0)[:, None, None])
    assert all(pool[row].equal(x[rows.index(row), :, -4:] if row in rows else 0 * pool[row]) for row in range(6))
    assert pool.count_nonzero() == 20 * sum(row >= 0 for row in rows)


def test_bad_arguments_change_nothing(case):
    x, weight, bias, _ = case
    state = x.new_zeros(3, 5, 4)
    with pytest.raises(ValueError, match=r"conv_state has shape \(3, 5, 2\); expected \(3, 5, at least 3\)"):
        causal_conv1d_update(x, state[..., :2], weight)
    with pytest.raises(ValueError, match="conv_state_indices holds 3"):
        causal_conv1d_update(x, state, weight, conv_state_indices=torch.arange(1, 4, device=x.device))
    with pytest.raises(ValueError, match="bias has shape"):
        causal_conv1d_update(x, state, weight, bias[1:])
    assert not state.any()
