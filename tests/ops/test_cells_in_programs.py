"""A cell as a part of a program: compiled, copied, pickled and freed, with a step that changes."""

import copy
import functools
import gc
import pickle
import weakref

import numpy as np
import pytest
import torch
from helpers import assert_close, every_backend

import numba_rnn as nr
from numba_rnn import math


def decayed(rate, state, x, r, p):
    return (rate * state[0] + x[0],)


class Forgetful(torch.nn.Module):
    def __init__(self, cell=None):
        super().__init__()
        self.rate, self.cell = 1.0, cell or nr.recurrence()(self.step)

    def step(self, state, x, r, p):
        return decayed(self.rate if self.training else 0.0, state, x, r, p)

    def forward(self, x):
        return self.cell(x, backend="reference")[0].flatten()


ONES = torch.ones(1, 3, 1, 1)


def sums(rate):
    return [1, 1 + rate, 1 + rate + rate**2]


@pytest.fixture(params=["eager", "compiled"])
def prepare(request):
    torch.compiler.reset()
    if request.param == "eager":
        return lambda model: model
    return functools.partial(torch.compile, backend="aot_eager", fullgraph=True)


def test_each_layer_runs_its_own_cell(prepare):
    for rate in (1.0, 0.5, 0.25):
        for step in (functools.partial(decayed, rate), lambda *arguments, rate=rate: decayed(rate, *arguments)):
            assert prepare(Forgetful(nr.recurrence()(step)))(ONES).tolist() == sums(rate)


def test_a_call_runs_the_step_as_it_is_then(prepare):
    model = Forgetful()
    run = prepare(model)
    for model.rate in (1.0, 0.5, 0.25):
        assert run(ONES).tolist() == sums(model.rate)
    model.eval()
    assert run(ONES).tolist() == sums(0)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_a_model_has_a_cell_of_its_own(duplicate):
    model = Forgetful()
    model(ONES)
    twin = duplicate(model)
    twin.rate = 0.5
    assert (model(ONES).tolist(), twin(ONES).tolist()) == (sums(1), sums(0.5))
    assert duplicate(Forgetful(nr.recurrence()(functools.partial(decayed, 2))))(ONES).tolist() == sums(2)
    assert duplicate(nr.cells.gru) is nr.cells.gru


def test_a_cell_is_freed_with_its_model():
    model = Forgetful()
    model(ONES)
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


def on(backend):
    return "cuda" if backend == "cuda" else "cpu"


@every_backend
@pytest.mark.parametrize("unread", [lambda state, x: math.sqrt(x * x), lambda state, x: (state + 1e30) * (x + 1e30)])
def test_a_part_that_no_loss_reads_spoils_no_gradient(backend, unread):
    cell = nr.recurrence(states=2)(lambda state, x, r, p: (state[0] + x[0], unread(state[1], x[0])))
    x = torch.zeros(1, 3, 1, 1, device=on(backend), requires_grad=True)
    assert torch.autograd.grad(cell(x, backend=backend)[0].sum(), x)[0].flatten().tolist() == [3, 2, 1]


@every_backend
def test_sums_keep_their_order(backend):
    rounded = nr.recurrence()(lambda state, x, r, p: ((x[0] + 1.5 * 2**23) - 1.5 * 2**23,))
    x = torch.tensor([0.3, 1.7, -2.2], device=on(backend)).view(1, 3, 1, 1)
    assert rounded(x, backend=backend)[0].flatten().tolist() == [0, 2, -2]


@every_backend
def test_a_delay_line_of_thirty_states(backend):
    cell = nr.recurrence(states=30)(lambda state, x, r, p: (state[-1] + x[0], *state[:-1]))
    x = torch.ones(1, 32, 1, 1, device=on(backend), requires_grad=True)
    y, _ = cell(x, backend=backend)
    assert y.flatten().tolist() == [1] * 30 + [2, 2]
    assert torch.autograd.grad(y.sum(), x)[0].flatten().tolist() == [2, 2] + [1] * 30
    with pytest.raises(NotImplementedError, match="30 parts runs only in an ordinary eager call"):
        torch.func.grad(lambda x: cell(x)[0].sum())(x)


def test_a_step_of_thousands_of_operations():
    def step(state, x, r, p):
        h = state[0]
        for _ in range(3000):
            h = h + 2**-10
        return (math.tanh(h) * x[0],)

    y, _ = nr.recurrence()(step)(np.ones((1, 1, 1, 1)), backend="reference")
    assert_close(y.ravel(), np.tanh([3000 / 1024]), "float64")


@pytest.mark.parametrize("convert", [float, np.float32, np.array, torch.tensor])
def test_a_direct_step_counts_comparisons_as_the_op_does(convert):
    @nr.recurrence(states=2)
    def cell(state, x, r, p):
        return (x[0] > 0) + (x[0] > 1) - (x[0] > 5), ~(x[0] > 3)

    _, final = cell(np.full((1, 1, 1, 1), 2.0), backend="reference")
    found = cell.step((0, 0), (convert(2.0),), (), ())
    assert [float(part) for part in found] == [part.item() for part in final] == [2, 1]


@pytest.mark.parametrize(
    ("cell", "inputs", "gates", "count", "error", "message"),
    [
        (nr.cells.lstm, 4, 4, 2, TypeError, "parameters was given.*initial_state="),
        (nr.cells.slstm, 4, 4, 2, TypeError, "parameters was given"),
        (nr.cells.gru, 4, 4, 0, ValueError, "x has 4"),
        (nr.cells.gru, 3, 4, 0, ValueError, "r has 4"),
        (nr.cells.gru, 3, 3, 2, ValueError, "p has 2"),
        (nr.cells.lif, 2, 1, 2, ValueError, "x has 2"),
        (nr.cells.lif, 1, 2, 2, ValueError, "r has 2"),
    ],
)
def test_a_cell_refuses_what_it_would_ignore(cell, inputs, gates, count, error, message):
    with pytest.raises(error, match=message):
        cell(np.ones((2, 3, inputs, 4)), np.ones((gates, 1, 4, 4)), np.ones((count, 4)))
