"""`scan` among torch's tools, on NumPy's arrays, and with the mistakes that people make."""

import gc
import itertools
import weakref

import numpy as np
import pytest
import torch
from helpers import KERNEL_BACKENDS, assert_close, same_bits, to_backend, to_host
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import numba_rnn as nr
from numba_rnn._ops.scan import rehearsal
from numba_rnn._runtime.torch.graphs import capture
from numba_rnn.steps import outer, read


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.cell, self.norm = torch.nn.GRUCell(3, 4), torch.nn.LayerNorm(4)

    def step(self, h, x, done):
        h = self.norm(self.cell(x, h * ~done[:, None]))
        return h * (2 if self.training else 1), h

    def forward(self, x, **keywords):
        return nr.scan(self.step, x.new_zeros(1, 4), x, x[..., 0] > 1, **keywords)[0]


def results(function, model, x):
    y = function(x)
    return dict(enumerate([y, *torch.autograd.grad(y.sin().sum(), [x, *model.parameters()])]))


@pytest.fixture
def model_and_x(device):
    return Model().to(device), torch.randn(3, 6, 3, device=device, requires_grad=True)


@pytest.mark.slow
def test_compiled_whole_it_runs_the_step_as_it_is(model_and_x):
    model, x = model_and_x
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for training in (True, False):
        model.train(training)
        assert_close(results(compiled, model, x), results(model, model, x))


def test_a_memoised_formula_follows_its_operands():
    """The calls differ only in what a formula's key must hold, and each is made twice."""
    torch.manual_seed(0)
    one, other, bias = torch.randn(3, 3), torch.randn(3, 3), torch.randn(3)
    cases = [(one, one, bias, 1e-5), (one, other, bias, 1e-5), (other, one, None, 1e-5), (one, other, bias, 1.0)]
    for (first, second, added, eps), batch in itertools.product(cases * 2, (1, 3)):

        def step(h, x, first=first, second=second, added=added, eps=eps):
            h = F.layer_norm(F.linear(h, first, added) + x @ second, (3,), eps=eps)
            return h, h

        start, x = torch.randn(batch, 3), torch.randn(batch, 2, 3)
        found, expected = (nr.scan(step, start, x, backend=backend) for backend in ("reference", "loop"))
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)


def test_a_step_s_first_call_leaves_nothing_to_the_garbage_collector():
    def step(h, x):
        h = torch.tanh(h * 0.37 + x[..., None] * x[:, None])
        return h.sum(-1), h

    gc.disable()
    try:
        x = torch.randn(2, 5, 3, requires_grad=True) * 2
        watched = weakref.ref(x)
        nr.scan(step, torch.zeros(2, 3, 3), x, backend="reference")
        del x
        assert watched() is None
    finally:
        gc.enable()


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.10", reason="its compiler cannot follow a tensor's own ** and //")
def test_each_operator_keeps_its_operands_in_order_when_compiled():
    w, h, x = 1 + torch.rand(3, 3), 1 + torch.rand(3, 3, 3), torch.rand(3, 2, 3, 3)

    def step(h, x):
        sides = [[a - b, a / b, a**b, a @ b, a % b, a // b, a < b, a >= b] for a, b in ((h, w), (w, h), (h, x))]
        x = 1 * x
        x -= w
        return (sides, x, ~(h > w) & (w > 1.5), 2 - h), h

    def run(h, x, backend):
        return nr.scan(step, h, x, backend=backend)

    torch.compiler.reset()
    torch.testing.assert_close(
        torch.compile(run, fullgraph=True, backend="eager")(h, x, "reference"), run(h, x, "loop")
    )


def test_checkpointing_autocast_and_torch_func(model_and_x):
    model, x = model_and_x
    expected = results(model, model, x)
    assert same_bits(results(lambda x: checkpoint(model, x, use_reentrant=False), model, x).values(), expected.values())
    assert_close(torch.func.grad(lambda x: model(x).sin().sum())(x.detach()), expected[1])
    with torch.autocast(x.device.type, torch.bfloat16):
        assert (model(x) - expected[0]).norm() < 2**-5 * expected[0].norm()


@pytest.mark.parametrize("is_selective", [False, True])
def test_a_step_s_first_call_may_be_checkpointed(is_selective, monkeypatch):
    monkeypatch.setattr(rehearsal, "_rehearsed", {})
    x, w = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((2, 3, 4), (4, 4)))

    def run(x, backend="reference"):
        y, _ = nr.scan(lambda h, x: (h, h * w[0].sigmoid() + x @ (w @ w)), x[:, 0], x, backend=backend)
        return (y @ w).sin().sum()

    keeping_products = dict(context_fn=lambda: create_selective_checkpoint_contexts([torch.ops.aten.mm.default]))
    losses = checkpoint(run, x, use_reentrant=False, **keeping_products if is_selective else {}), run(x, "loop")
    torch.testing.assert_close(*(torch.autograd.grad(loss, (x, w)) for loss in losses))


def test_the_loop_has_second_derivatives(model_and_x):
    model, x = model_and_x
    assert torch.autograd.gradgradcheck(lambda x: model.double()(x, backend="loop"), x[:1, :2].double())
    (gradient,) = torch.autograd.grad(model.float()(x).sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="scan has no second derivative"):
        gradient.sum().backward()


@pytest.mark.gpu
def test_in_a_cuda_graph_and_bit_for_bit():
    model, x = Model().cuda(), torch.randn(3, 6, 3, device="cuda", requires_grad=True)
    results(model, model, x)
    with capture() as graph:
        found = results(model, model, x)
    x.data.normal_()
    graph.replay()
    assert same_bits(found.values(), results(model, model, x).values())


@pytest.mark.parametrize("backend", ["reference", "cpu", *KERNEL_BACKENDS])
def test_numpy_s_spelling_and_vjp(backend):
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=shape) for shape in ((2, 3), (2, 4, 3), (3, 3))]

    def step(h, x, weight):
        h = np.tanh(np.dot(h, weight) + x) / (1 + np.linalg.norm(h, axis=1, keepdims=True))
        return np.clip(h, -0.2, None), h

    h, x, weight = to_backend(tuple(arrays), backend)
    (y, _), pullback = nr.vjp(nr.scan, step, h, x, parameters=dict(weight=weight), backend=backend)
    found = pullback(y)
    h, x, weight = leaves = [torch.tensor(each, requires_grad=True) for each in arrays]
    loss = 0
    for x_t in x.unbind(1):
        h = torch.tanh(h @ weight + x_t) / (1 + h.norm(dim=1, keepdim=True))
        loss = loss + h.clamp(min=-0.2).square().sum() / 2
    ours = found["state"], found["inputs"][0], found["parameters"]["weight"]
    for gradient, expected in zip(ours, torch.autograd.grad(loss, leaves), strict=True):
        assert_close(to_host(gradient), expected.numpy(), "float64")


@pytest.mark.parametrize("backend", ["reference", "cpu", *KERNEL_BACKENDS])
@pytest.mark.parametrize("shape", [(2, 0, 3), (0, 4, 3), (2, 4, 3)])
def test_empty_axes_and_no_state(backend, shape):
    device = "cuda" if backend == "cuda" else "cpu"
    x, h = (torch.ones(each, device=device, requires_grad=True) for each in (shape, shape[::2]))
    y, last = nr.scan(lambda h, x: (h, h + x), h, x, backend=backend)
    squares, nothing = nr.scan(lambda _, x: (x * x, None), None, x, backend=backend)
    d_x, d_h = torch.autograd.grad(last.sum() + squares.sum(), (x, h))
    assert (
        y.shape == shape and nothing is None and (last == 1 + shape[1]).all() and (d_x == 3).all() and (d_h == 1).all()
    )


def ticking(state, x, tick):
    count, fired = state
    return (count + tick, x + fired), (count + tick, fired + x.sigmoid())


@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_integers_stay_whole_beside_a_half_type_and_a_boolean_state_may_become_real(compiles):
    def run(x, ticks):
        return nr.scan(ticking, (ticks[:, 0], x[:, 0] > 0), x, ticks, backend="reference")

    torch.compiler.reset()
    run = torch.compile(run, fullgraph=True, backend="aot_eager") if compiles else run
    (counts, y), (count, fired) = run(torch.zeros(1, 3, 1, dtype=torch.bfloat16), torch.full((1, 3, 1), 1001))
    assert counts.ravel().tolist() == [2002, 3003, 4004] and counts.dtype == count.dtype == torch.int64
    assert y.ravel().tolist() == [0, 0.5, 1] and y.dtype == torch.bfloat16 and fired == 1.5
    with pytest.raises((ValueError, RuntimeError), match=r"part 0 of the state has an integer of 2\*\*24 or more"):
        run(torch.zeros(1, 3, 1, dtype=torch.bfloat16), torch.full((1, 3, 1), 2**24 + 1))


def test_integers_that_float32_would_round_are_refused_and_float64_takes_them():
    def elapsed(last, now):
        return now - last, now

    seconds = 1_700_000_000 + np.array([[0, 1, 3]])
    with pytest.raises(ValueError, match=r"input 0 has an integer of 2\*\*24 or more.*float64"):
        nr.scan(elapsed, np.zeros(1, np.float32), seconds, backend="reference")
    with pytest.raises(ValueError, match="a result has an integer"):
        nr.scan(lambda n, x: (None, 4097 * n), np.ones(1, int), np.ones((1, 3), np.float32), backend="reference")
    assert nr.scan(elapsed, seconds[:, 0], seconds.astype(float), backend="reference")[0].tolist() == [[0, 1, 2]]


def test_torch_func_takes_integer_inputs():
    def total(x, ticks):
        return nr.scan(lambda h, x, tick: (None, h + x * tick), x[:, 0], x, ticks, backend="reference")[1].sum()

    x, ticks = torch.ones(2, 1, 3), torch.arange(6).view(2, 1, 3)
    assert torch.func.grad(total)(x[0], ticks[0]).tolist() == [[1, 1, 2]]
    assert torch.vmap(total)(x, ticks).tolist() == [4, 13]


def test_padding_may_hold_nan(device):
    model, x = Model().to(device), torch.randn(3, 6, 3, device=device)
    spoilt = x.clone()
    spoilt[1, 2:] = torch.nan
    clean, found = (
        results(lambda x: model(x, lengths=[6, 2, 6]), model, each.requires_grad_()) for each in (x, spoilt)
    )
    assert same_bits(found.values(), clean.values())


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(context, v):
        return (v > 0).float()


def counting(h, x, seen=[]):  # noqa: B006
    seen.append(0)
    return h, h + len(seen)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda h, x: (h, h if x.sum(1) > 0 else x), "branches on a value.*where"),
        (lambda h, x: (h, h - x.mean()), "mixes sequences"),
        (lambda h, x: (h, h @ x.T @ x), "mixes sequences"),
        (lambda h, x: (h, h + torch.randn(3)), "random numbers.*as an input"),
        (lambda h, x: (h, F.dropout(h)), "random numbers"),
        (lambda h, x: (h, h.sort().values), "`sort` cannot be traced"),
        (lambda h, x: (h, Spike.apply(h)), "with_gradient_of"),
        (lambda h, x: (h, h.gather(1, x.argmax(1, True))), "Look the values up"),
        (lambda h, x: h + x, r"expected the pair \(output, new state\)"),
        (lambda h, x: (h, (h, x)), "2 parts; expected the initial state's 1"),
        (lambda h, x: (h, h[:, :2]), r"is \(2,\) for each sequence; expected the old one's \(3,\)"),
        (lambda h, x: (h, h @ torch.ones(4, 3)), "do not fit"),
        (lambda h, x: (h, F.batch_norm(h, None, None, training=True)), "mixes sequences.*layer norm"),
        (lambda h, x: (h, F.normalize(h, out=x)), "cannot be traced with `out`"),
        (counting, "counts steps"),
        (lambda h, x, t=itertools.count(): (h, h + x * (next(t) % 16 == 15)), "counts steps"),  # noqa: B008
        (lambda h, x, rows=itertools.cycle(torch.eye(3)): (h, h + next(rows)), "counts steps"),  # noqa: B008
        (lambda h, x: (h, h + torch.empty(3).cauchy_()), "random numbers"),
        (lambda h, x: (h, h + F.dropout1d(torch.ones(1, 3))), "random numbers"),
    ],
)
def test_a_bad_step_is_shown_its_line_and_the_remedy(step, message):
    # The quoted line holds the expected message too, so this looks past it.
    with pytest.raises((TypeError, ValueError), match=rf"line \d+ of .*test_scan_in_programs.py, `.*`: .*{message}"):
        nr.scan(step, torch.zeros(2, 3), torch.ones(2, 4, 3))


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        ((torch.zeros(2, 3),), {}, "no input was given"),
        ((torch.zeros(2, 3), torch.ones(5, 4, 3)), {}, "batch axis of 2; expected 1, or 5"),
        ((0.0, torch.ones(2, 4, 3)), {}, "part 0 of the state is"),
        ((np.zeros((2, 3)), torch.ones(2, 4, 3)), {}, "NumPy array"),
        ((torch.zeros(2, 3), torch.ones(2, 4, 3)), dict(algorithm="parallel"), "the state goes through `tanh`"),
        ((torch.zeros(2, 3), torch.ones(2, 4, 3)), dict(algorithm="chunked", backend="loop"), "no matrix"),
    ],
)
def test_bad_arguments(arguments, keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        nr.scan(lambda h, x: (h, nr.math.tanh(h + x)), *arguments, **keywords)


def test_the_flop_counter_counts_a_step_that_calls_modules():
    def counted(**keywords):
        with FlopCounterMode(display=False) as counter:
            model(x, **keywords).sum().backward()
        return counter.get_flop_counts()

    model, x = Model(), torch.randn(2, 5, 3, requires_grad=True)
    products = 2 * (2 * 5) * (3 * 4) * (3 + 4)  # of the three gates, with the input and with the state
    found = counted(backend="reference")
    assert sum(found["Global"].values()) == sum(found["Model"].values()) == 3 * products


def test_the_flop_counter_counts_a_rule_as_its_op():
    def step(h, q, k, v, beta):
        h = h + outer(k, beta[..., None] * (v - read(k, h)))
        return read(q, h), h

    (q, k), v, beta = torch.randn(2, 2, 5, 3, 8), torch.randn(2, 5, 3, 4), torch.rand(2, 5, 3)
    with FlopCounterMode(display=False) as of_step:
        nr.scan(step, torch.zeros(1, 3, 8, 4), q, k, v, beta, backend="reference")
    with FlopCounterMode(display=False) as of_op:
        nr.gated_delta_rule(q, k, v, torch.zeros_like(beta), beta, backend="reference")
    assert of_step.get_total_flops() == of_op.get_total_flops() == 6 * v.numel() * 8


@pytest.mark.parametrize("backend", ["cpu", *KERNEL_BACKENDS])
def test_a_softmax_of_huge_and_infinite_values_is_torch_s(backend):
    def step(h, x):
        h = h * 0.5 + x
        return (h.softmax(-1), h.log_softmax(-1)), h

    inf = torch.inf
    x = torch.tensor([[1, inf, 2], [1, -inf, 2], [-inf, -inf, -inf], [4e6, 4e6 + 1, 4e6 + 2]])[:, None]
    x = x.to("cuda" if backend == "cuda" else "cpu")
    found, _ = nr.scan(step, x.new_zeros(1, 3), x, backend=backend)
    torch.testing.assert_close(found, (x.softmax(-1), x.log_softmax(-1)), equal_nan=True)
