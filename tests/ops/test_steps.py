"""A user's step: its derived gradient against torch's autograd, its errors, and `numba_rnn.math` on plain values."""

import math
import operator
import random

import numpy as np
import pytest
import torch
from helpers import assert_close, every_backend, every_function, to_backend, to_host

import numba_rnn as nr
from numba_rnn import math as m

UNARY = [m.sin, m.cos, m.tanh, m.sigmoid, m.logsigmoid, m.softplus, m.silu, m.relu, abs, operator.neg]
UNARY += [lambda a, f=f: f(a * a + 0.5) for f in (m.log, m.log1p, m.sqrt)]
UNARY += [lambda a: m.exp(m.tanh(a)), lambda a: m.expm1(-abs(a)), lambda a: m.sin(a) ** 3, lambda a: 1.5 ** m.cos(a)]
BINARY = [operator.add, operator.sub, operator.mul, m.maximum, m.minimum, m.with_gradient_of]
BINARY += [lambda a, b: a / (1 + b * b), lambda a, b: (1 + abs(a)) ** m.tanh(b), lambda a, b: (a > b) * a]
BINARY += [lambda a, b: m.where((a > 0) & ~(b > 0.3) | (b < -1), a, b)]


def random_step(seed):
    def step(state, x, r, p):
        rng = random.Random(seed)
        values = [*state, *x, *r, *p]
        for _ in range(25):
            function = rng.choice(UNARY + 2 * BINARY)
            values.append(function(*(rng.choice(values[-9:]) for _ in range(1 + (function in BINARY)))))
        return m.tanh(sum(values[-6:])), m.sin(values[-7])

    return step


def loop_in_torch(step, x, weight, parameters, state):
    outputs = []
    for x_t in x.unbind(1):
        state = step(
            state,
            x_t.unbind(1),
            (state[0] @ weight[:, 0]).unbind(),
            parameters[:, None].expand(-1, len(x), -1).unbind(),
        )
        outputs.append(state[0])
    return torch.stack(outputs, 1), state


@pytest.mark.parametrize(
    ("backend", "seed"),
    [
        *(("reference", seed) for seed in range(60)),
        *((backend, seed) for backend in ("cpu", "emulator") for seed in range(2)),
        *(pytest.param("cuda", seed, marks=pytest.mark.gpu) for seed in range(2)),
    ],
)
def test_random_steps_against_autograd(backend, seed):
    torch.manual_seed(seed)
    shapes = (2, 3, 2, 4), (2, 1, 4, 4), (2, 4), (2, 4), (2, 4)
    device = "cuda" if backend == "cuda" else "cpu"
    leaves = [torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True) for shape in shapes]
    step = random_step(seed)

    def with_gradients(y, state):
        gradients = torch.autograd.grad(y.sin().sum() + sum(state).sum(), leaves, materialize_grads=True)
        return y, *state, *gradients

    found = nr.recurrence(states=2)(step)(*leaves[:3], initial_state=leaves[3:], backend=backend)
    expected = loop_in_torch(step, *leaves[:3], leaves[3:])
    torch.testing.assert_close(with_gradients(*found), with_gradients(*expected), rtol=1e-9, atol=1e-11)


def values_and_slopes(functions, points, backend):
    """Of each function of one value, at each point."""
    cell = nr.recurrence(states=len(functions))(
        lambda state, x, r, p: [f(a) for f, a in zip(functions, x, strict=True)]
    )
    x = np.tile(np.float32(points), (1, 1, len(functions), 1))
    (_, state), pullback = nr.vjp(cell, to_backend(x, backend), backend=backend)
    slopes = pullback(None, to_backend(tuple(np.ones_like(x[0, 0, :, None])), backend))["x"]
    return np.concatenate([to_host(part) for part in state]), to_host(slopes)[0, 0]


@every_backend
def test_the_branch_not_taken_leaks_nothing(backend):
    functions = [
        lambda a: m.where(a > 0, m.sqrt(a) * m.log(a), 2 * a),
        lambda a: m.where(a != 0, m.where(a > 0, m.log(a), 1 / a), 0) + m.where(a > 0, m.log(a), a),
        lambda a: m.maximum(m.log(abs(a)), -1),
        lambda a: m.where(a < 2, a, m.exp(-200 * a)),
    ]
    values, slopes = values_and_slopes(functions, [-1, 0, 1], backend)
    assert_close(values, np.array([[-2, 0, 0], [-2, 0, 0], [0, -1, 0], [-1, 0, 1.0]]))
    assert_close(slopes, np.array([[2, 2, 1], [0, 1, 2], [-1, 0, 1], [1, 1, 1.0]]))


@every_backend
def test_saturation_and_ties_follow_torch(backend):
    functions = [
        m.sigmoid,
        m.softplus,
        m.logsigmoid,
        m.silu,
        m.tanh,
        m.relu,
        abs,
        lambda a: a**0,
        lambda a: abs(a) ** 1.5,
    ]
    functions += [lambda a: m.maximum(a, 0), lambda a: m.minimum(3 * a, -a), lambda a: m.relu(a) ** (a / 200 + 1)]
    points = [-100, 0, 100]
    values, slopes = values_and_slopes(functions, points, backend)
    for function, value, slope in zip(functions, values, slopes, strict=True):
        x = torch.tensor(points, dtype=torch.float64, requires_grad=True)
        y = function(x)
        np.testing.assert_allclose([value, slope], [y.detach(), *torch.autograd.grad(y.sum(), x)], 1e-5, 1e-30)


def helper_that_branches(a):
    return a if a > 0 else 0


def unpacks_three(state, x, r, p):
    a, b, c = x
    return (a + b + c,)


def returns_two(state, x, r, p):
    h = state[0]
    return h, x[0]


@pytest.mark.parametrize(
    ("step", "error", "message"),
    [
        (
            lambda s, x, r, p: (helper_that_branches(x[0]),),
            TypeError,
            r"`return a if a > 0 else 0`: it branches.*where",
        ),
        (lambda s, x, r, p: (max(x[0], 0),), TypeError, "branches.*maximum"),
        (lambda s, x, r, p: (x[2],), ValueError, r"reads x\[2\], but x has length 2, from axis 2 of x"),
        (lambda s, x, r, p: (r[0],), ValueError, r"reads r\[0\], but r has length 0, from axis 0 of weight"),
        (unpacks_three, ValueError, "`a, b, c = x`: not enough values.*x has 2"),
        (returns_two, ValueError, r"`return h, x\[0\]`: it returns 2 parts; expected .* a tuple of 1"),
        (lambda s, x, r, p: x[0], ValueError, r"returns no tuple.*`return \(h,\)`"),
        (lambda s, x, r, p: (math.exp(x[0]),), TypeError, "Python number.*functions of numba_rnn.math"),
        (lambda s, x, r, p: (x[0] * np.ones(3),), TypeError, "type ndarray.*Arrays go in x or parameters"),
        (lambda s, x, r, p: (m.where(x[0], 1, 0),), TypeError, "expected a comparison"),
        (lambda s, x, r, p: (None,), TypeError, "type NoneType"),
    ],
)
def test_a_bad_step_is_shown_its_line_and_the_remedy(step, error, message):
    # A lambda's quoted line holds the expected message too, so this looks past it.
    with pytest.raises(error, match=rf"line \d+ of .*test_steps.py, (`\(lambda.*`: |(?!`\(lambda)).*{message}"):
        nr.recurrence()(step)(np.ones((1, 1, 2, 3)))


def test_other_mistakes():
    with pytest.raises(ValueError, match="states is 0"):
        nr.recurrence(states=0)
    with pytest.raises(TypeError, match=r"cannot be called as step\(state, x, r, p\)"):
        nr.recurrence()(lambda state, x: state)(np.ones((1, 1, 1, 1)))
    kept = []
    leaky = nr.recurrence()(lambda state, x, r, p: kept.append(x[0]) or (kept[0] + x[0],))
    leaky.source(1)
    with pytest.raises(TypeError, match="from another call"):
        leaky.source(2)


def test_the_source_reads_as_the_formula_and_runs():
    text = nr.recurrence()(lambda state, x, r, p: (m.tanh(x[0] + r[0]),)).source(1, gates=1)
    assert "v0 = tanh(x[0] + r[0])" in text and "v0 = d_state[0] * (1.0 - saved[0] * saved[0])" in text
    scope = dict(vars(m))
    exec(text, scope)
    _, saved = scope["forward"]((0.0,), (0.25,), (0.25,), ())
    assert scope["backward"]((1.0,), saved, (0.25,), ())[2] == pytest.approx((1 - math.tanh(0.5) ** 2,))


def test_a_step_can_be_called_on_numbers_arrays_and_tensors():
    x = np.random.default_rng(0).normal(size=(2, 9))
    expected = every_function(x[None, None], backend="reference")[0].ravel()
    assert_close(every_function.step((0,), x, (), ())[0], expected, "float64")
    assert_close(every_function.step((0,), torch.tensor(x), (), ())[0].numpy(), expected, "float64")
    assert every_function.step((0,), tuple(x[:, 0]), (), ())[0] == pytest.approx(expected[0])
    assert m.sigmoid(-1000) == 0 and m.softplus(1000.0) == 1000 and isinstance(m.where(True, 1.0, 2.0), float)
