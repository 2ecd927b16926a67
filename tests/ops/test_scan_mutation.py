"""A step that changes an array in place gives what its loop gives, or is refused by name."""

import functools
import itertools

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import numba_rnn as nr
from numba_rnn._ops.scan import rehearsal

# Each sets `y`. `w` is closed over, `p` is a named parameter, and the input `fixed` broadcasts over time.
EQUALS = {
    "y = 2 * h; z = y; z **= 2; z %= 0.3": "(2 * h) ** 2 % 0.3",
    "y = 2 * h; z = y; z //= 0.1": "(2 * h).detach() // 0.1",
    "y = h > 0.5; z = y; z |= x > 0.5; z &= x < 0.9; z ^= h < 0.2": "((h > 0.5) | (x > 0.5)) & (x < 0.9) ^ (h < 0.2)",
    "y = 2 * h; z = y.clone(); z += 1": "2 * h",
    "y = F.relu(h - x, inplace=True); y = y.double(); y += 1": "(h - x).relu() + 1",
    "s = 1 * w; y = h * s; s[1:].mul_(3); y = y + x * s": "h * w + x * w * torch.tensor([1, 3, 3, 3])",
    "s = torch.ones(3, 4); y = h * s; s[1] = 3; y = y + x * s": "h + x * torch.tensor([[1], [3], [1]])",
    "y = h * w; s = torch.ones(4); s.mul_(2); y = y + s * w": "h * w + 2 * w",
    "w.data.clamp_(0, 0.5); y = h * w": "h * (w + (w.clamp(0, 0.5) - w).detach())",
}
STALE = [
    "y = 2 * h; y.data.clamp_(0, 1)",
    "y = 2 * h; y.detach().clamp_(0, 1)",
    "y = 2 * h; y.double().add_(1)",
    "y = 2 * h; y.repeat(1, 1).add_(1)",
    "y = 2 * h; y[:, ::3].add_(1)",
    "y = 2 * h.view(-1, 2, 2); y.diagonal(0, 1, 2).add_(1)",
    "y = 2 * h; torch.einsum('bi->ib', y).add_(1)",
]
LASTING = ["w.data += 1; y = h * w", "y = h * w.exp(); w.data[0] *= 0.9", "p *= 0.9; y = h", "fixed += 1; y = h"]
LASTING_IN_NUMPY = ["w += 1; y = h * w", "s = np.ones(4); y = h * s; s *= 0.5; y = y + x * s"]


def results(statements, backend):
    torch.manual_seed(0)
    given = [torch.rand(shape, dtype=torch.float64, requires_grad=True) for shape in ((3, 4), (3, 3, 4), (4,), (4,))]
    h, x, w, p = (each.detach().numpy() if statements in LASTING_IN_NUMPY else each for each in given)
    names = dict(torch=torch, F=F, np=np, w=w)
    source = f"def step(h, x, fixed, p): global w; {statements}; return y, (h + x) / 2"
    exec(compile(source, statements, "exec"), names)
    y, h = nr.scan(names["step"], h, x, x[:, :1], parameters=dict(p=p), backend=backend)
    return y, torch.autograd.grad(y.sum() + h.sum(), given, materialize_grads=True)


@pytest.mark.parametrize("statements", EQUALS)
def test_it_equals_a_loop_that_changes_nothing(statements):
    expected = results(f"y = {EQUALS[statements]}", "loop")
    torch.testing.assert_close(results(statements, "reference"), expected)


@pytest.mark.parametrize("statements", STALE)
def test_an_array_whose_view_has_changed_is_refused(statements):
    with pytest.raises(TypeError, match="after changing a view of it in place"):
        results(statements, "reference")


@pytest.mark.parametrize("statements", LASTING + LASTING_IN_NUMPY)
def test_a_change_that_would_last_to_the_next_step_is_refused(statements):
    with pytest.raises(TypeError, match=r"changes in place an array .* keep what must last in the state"):
        results(statements, "reference")


@pytest.mark.slow
def test_a_tensor_is_used_as_it_was_when_compiled():
    def step(h, x):
        scale = torch.ones(2)
        h = h * scale
        scale *= 2
        h = h + x * scale
        h **= 2
        return h, h

    def run(x):
        return nr.scan(step, x[:, 0], x, backend="reference")[0]

    torch.compiler.reset()
    y = torch.compile(run, fullgraph=True, backend="eager")(torch.ones(3, 2, 2))
    assert y[0, :, 0].tolist() == [9, 121]


def counters():
    """Each gives the number of its earlier calls."""

    class Clock(torch.nn.Module):
        calls = -1

        def forward(self):
            self.calls += 1
            return self.calls

    class Slotted:
        __slots__ = ("__calls",)

        def __init__(self):
            self.__calls = np.int64(-1)

        def __call__(self):
            self.__calls += 1
            return self.__calls

    def in_a_closure():
        nonlocal calls
        calls += 1
        return calls

    def by_a_list(seen=[]):  # noqa: B006
        seen.append(None)
        return len(seen) - 1

    calls, iterators = -1, (itertools.count(), iter(range(999)), (n for n in range(999)))
    return [Clock(), in_a_closure, by_a_list, *(functools.partial(next, each) for each in iterators), Slotted()]


@pytest.mark.parametrize("which", range(7))
def test_a_counter_that_shows_late_is_refused(which):
    rehearsal._rehearsed.clear()
    tick = counters()[which]

    def step(h, x):
        h = h + x if tick() < 100 else h
        return h, h

    y, _ = nr.scan(step, torch.zeros(1, 1), torch.ones(1, 5, 1), backend="reference")
    assert y.flatten().tolist() == [1, 2, 3, 4, 5]
    with pytest.raises(TypeError, match="counts steps"):
        nr.scan(step, torch.zeros(1, 1), torch.ones(1, 120, 1), backend="reference")


@pytest.mark.slow
@pytest.mark.parametrize("which", [0, 1, 2, "local"])
def test_a_counter_is_refused_when_compiled(which):
    def run(x):
        calls = []

        def step(h, x):
            calls.extend([None] * (which == "local"))
            h = h + x if max(tick(), len(calls)) < 3 else h
            return h, h

        return nr.scan(step, x[:, 0], x, backend="reference")[0]

    rehearsal._rehearsed.clear()
    torch.compiler.reset()
    tick = int if which == "local" else counters()[which]
    with pytest.raises(TypeError, match="counts steps"):
        torch.compile(run, backend="eager")(torch.ones(1, 5, 1))


@pytest.mark.slow
def test_a_step_that_the_compiler_cannot_follow_is_traced_eagerly():
    calls = itertools.count()

    def harmless(h, x):
        next(calls)
        return h + x, h + x

    def run(step, x):
        return 2 * nr.scan(step, x[:, 0], x, backend="reference")[0]

    torch.compiler.reset()
    compiled = torch.compile(run, backend="eager")
    assert compiled(harmless, torch.ones(1, 3, 1)).flatten().tolist() == [4, 6, 8]
    with pytest.raises(TypeError, match="branches on a value"):
        compiled(lambda h, x: (h, h if x > 0 else x), torch.ones(1, 3, 1))


def test_a_change_through_numpy_is_refused():
    gain = torch.ones(3)

    def step(h, x):
        gain.numpy()[0] *= 0.5
        return h + gain * x, h

    with pytest.raises(TypeError, match="changes in place"):
        nr.scan(step, torch.zeros(1, 3), torch.ones(1, 4, 3), backend="reference")


def test_a_hook_on_the_gradient_is_refused_however_carefully_it_is_asked_for():
    def step(h, x):
        if getattr(h, "requires_grad", False):
            h.register_hook(lambda gradient: gradient.clamp(-1, 1))
        return h + x, h + x

    with pytest.raises(TypeError, match="`requires_grad` cannot be traced"):
        nr.scan(step, torch.zeros(1, 3, requires_grad=True), torch.ones(1, 4, 3), backend="reference")
