"""What only a real GPU can show of `scan`, with a step of each kind."""

import itertools
from types import SimpleNamespace

import pytest
import torch
from helpers import assert_close, assert_repeats, training_step
from torch.nn import functional as F

import numba_rnn as nr
from numba_rnn import steps

pytestmark = pytest.mark.gpu
HEADS, SIZE = 2, 16


def normalised_cell(h, x, q, gate, weight):
    h = F.layer_norm(x.flatten(1) + h.flatten(1) @ weight, (HEADS * SIZE,)).view(h.shape).tanh() * gate + q
    return h, h


def linear(h, x, q, gate, weight):
    h = gate * h + x
    return h * q, h


def rwkv7(h, x, q, gate, weight):
    return steps.rwkv7(h, q, -gate, q * gate, x, -q / 4, q * gate / 4)


def m2rnn(h, x, q, gate, weight):
    return steps.m2rnn(h, q, q * gate, x, gate[..., 0], weight=weight[:, :SIZE].reshape(HEADS, SIZE, SIZE))


every_step = pytest.mark.parametrize("step", [normalised_cell, linear, rwkv7, m2rnn])


def entry_of(step):
    def function(x, q, gate, weight):
        shape = (SIZE, x.shape[3]) if step in (rwkv7, m2rnn) else (SIZE,)
        start = x.new_zeros(1, HEADS, *shape, dtype=torch.float32)
        return nr.scan(step, start, x, q, gate, parameters=dict(weight=weight))

    return SimpleNamespace(function=function, activations=("x", "q", "gate"))


def arguments(step, batch, time, seed=0):
    """The chunked form pads its keys, so only wide values let it reach two billion elements in a card's memory."""
    torch.manual_seed(seed)
    x, q = (torch.randn(batch, time, HEADS, size) / 2 for size in (256 if step is rwkv7 else SIZE, SIZE))
    timed = dict(x=x, q=q, gate=torch.rand_like(q))
    weight = torch.randn(HEADS * SIZE, HEADS * SIZE) / 16
    return {name: each.bfloat16().cuda() for name, each in (timed | dict(weight=weight)).items()}


@every_step
def test_repeats_side_stream_and_graph_replay(step):
    cases = [arguments(step, 9, 200, seed) for seed in range(2)]
    for case, name in itertools.product(cases, ("x", "q", "gate", *["weight"] * (step in (normalised_cell, m2rnn)))):
        case[name].requires_grad_()
    assert_repeats(entry_of(step), *cases)


@every_step
@pytest.mark.parametrize("is_huge", [False, True], ids=["many", "two_billion"])
def test_copies_of_one_sequence(step, is_huge):
    """Over 65,535 of them, or so many that the last lies beyond 2 ** 31 elements."""
    torch.cuda.empty_cache()
    needed = 100 if is_huge else 40
    if torch.cuda.mem_get_info()[0] < needed * 2**30:
        pytest.skip(f"needs {needed} GiB of free GPU memory")
    small = arguments(step, 1, 520 if is_huge else 17)
    copies = 2**31 // small["x"].numel() + 2 if is_huge else 70_000

    def last_results(copies):
        x = small["x"].repeat(copies, 1, 1, 1).requires_grad_()
        return dict(enumerate(each[-1:].double() for each in training_step(entry_of(step), small | dict(x=x))))

    found = last_results(copies)
    torch.cuda.empty_cache()
    assert_close(found, last_results(1), operand="bfloat16")
