"""`GraphedStep` and `inplace=True` against the plain loop, on the states that programs really have."""

import collections
import copy

import pytest
import torch

from numba_rnn import nn

Pair = collections.namedtuple("Pair", "first second")


def two_sums(x, state):
    return state[0] + state[1], Pair(state[0] + x, state[1] / 2 - x)


def reordered(x, state):
    return state["a"] - state["b"], dict(b=state["b"] + x, a=state["a"] / 2 + 1)


def assigned(x, state):
    state["a"] = state["a"] * state["rate"] + x
    return state["a"], state


def delayed(x, state):
    return state, x


def summed_in_place(x, state):
    return state.add_(x), state


def swapped_views(x, state):
    return state[0] + x, (state[1].T, state[0].T + 1)


@pytest.mark.parametrize(
    ("function", "start"),
    [
        (two_sums, lambda x: (x, x)),
        (two_sums, lambda x: [x, x[:]]),
        (two_sums, lambda x: Pair(x[:1].expand(2, 2), x + 1)),
        (reordered, lambda x: dict(a=x, b=x + 1)),
        (assigned, lambda x: dict(a=x, rate=0.5)),
        (delayed, lambda x: x),
        (summed_in_place, lambda x: x),
        (swapped_views, lambda x: (x, 2 * x)),
    ],
)
def test_it_equals_the_plain_loop(device, function, start):
    first, *xs = torch.randn(5, 2, 2, device=device)
    step, state, expected = nn.GraphedStep(function, start(first.clone())), start(first.clone()), []
    for x in xs:
        y, state = function(x, state)
        expected.append(y.clone())
    torch.testing.assert_close([step(x) for x in xs], expected)
    torch.testing.assert_close(step.state, state)


@pytest.mark.parametrize(
    ("before", "after", "error", "message"),
    [
        (0, 1, ValueError, r"state\[1\] changes from 0 to 1"),
        (None, torch.ones(1), ValueError, "changes from None to a tensor"),
        ([], [None], ValueError, "the new state has the parts"),
        (torch.ones(1, dtype=int), torch.ones(1), ValueError, "cannot hold"),
        (object(), None, TypeError, r"state\[1\] is object"),
    ],
)
def test_a_state_that_cannot_change_in_place_is_refused_whole(before, after, error, message):
    total = torch.zeros(1)
    with pytest.raises(error, match=message):
        nn.GraphedStep(lambda x, state: (x, (state[0] + x, after)), (total, before))(torch.ones(1))
    assert total.item() == 0


@torch.no_grad()
def test_inplace_refuses_only_parts_that_truly_share_memory(device):
    layer, x = nn.LSTM(4, 4, device=device), torch.randn(2, 1, 4, device=device)
    both = torch.zeros(2, 8, device=device)
    with pytest.raises(ValueError, match=r"state\[0\] and state\[1\] share memory"):
        layer(x, (both[:, :4], both[:, 3:7]), inplace=True)
    layer(x, both.chunk(2, 1), inplace=True)
    torch.testing.assert_close(both.chunk(2, 1), layer(x)[1])


def new_state(layer, step):
    step.state = tuple(torch.randn_like(part) for part in step.state)


def new_weights(layer, step):
    layer.load_state_dict({name: 2 * each for name, each in layer.state_dict().items()}, assign=True)


def moved(layer, step):
    layer.double().float().out_proj.weight.mul_(2)


def new_child(layer, step):
    layer.out_proj = torch.nn.Linear(16, 8, device=layer.D.device)


@pytest.mark.parametrize("change", [new_state, new_weights, moved, new_child])
@torch.no_grad()
def test_it_follows_what_is_replaced(device, change):
    layer, x = nn.Mamba(8, device=device), torch.randn(2, 1, 8, device=device)
    step = nn.GraphedStep(lambda x, state: layer(x, state, inplace=True), layer(x)[1])
    for _ in range(2):
        step(x)
    old_memory = [each.data for each in layer.parameters()]  # so that nothing new takes its place
    change(layer, step)
    for _ in range(3):
        expected = layer(x, copy.deepcopy(step.state))
        torch.testing.assert_close((step(x), step.state), expected)
    del old_memory


@pytest.mark.gpu
def test_a_capture_that_fails_leaves_torch_usable_and_the_state_as_it_was():
    x, stream = torch.ones(1, device="cuda"), torch.cuda.current_stream()
    step = nn.GraphedStep(lambda x, total: (x * x.item(), total + x), torch.zeros_like(x))
    with pytest.raises(RuntimeError, match="captur"):
        step(x)
    assert torch.cuda.current_stream() == stream and step.state.item() == 0
    assert torch.rand(99, device="cuda").std().item() > 0.1
    step = nn.GraphedStep(lambda x, total: (torch.rand_like(x), total + x), torch.zeros_like(x))
    assert len({step(x).item() for _ in range(4)}) == step.state.item() == 4
