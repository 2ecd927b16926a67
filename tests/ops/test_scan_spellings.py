"""Each of torch's and NumPy's spellings means in a step what it means in the loop."""

import math

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import numba_rnn as nr

UNARY = "acos acosh asin asinh atanh deg2rad frac nan_to_num sgn signbit sinc isposinf isneginf"
BINARY = "atan2 copysign fmod fmax fmin float_power logaddexp2 xlogy"
# `h`, `x` and the integers `n` are (batch, 4), `m` is (batch, 2, 2), and `w` is a weight of (4, 4).
IN_TORCH = [
    *(f"torch.{name}(h + {int(name == 'acosh')})" for name in UNARY.split()),
    *(f"torch.{name}(h, x)" for name in BINARY.split()),
    *(f"F.{name}(2 * h - 1)" for name in ("hardshrink", "softshrink", "tanhshrink", "softmin")),
    "F.prelu(h - 0.5, w[0]), torch.special.ndtr(h), h.logit(eps=0.3), h.round(decimals=1)",
    "h.div(x, rounding_mode='floor'), torch.div(-h, x, rounding_mode='trunc')",
    "torch.sub(other=x, input=h), torch.cat(tensors=[h, x], axis=1), torch.addmm(x, mat2=w, mat1=h)",
    "h.softmax(axis=1), h.sum(axis=1, keepdims=True), h.chunk(2, axis=1)",
    "h * w[0].float().type_as(h), h @ (w > 0).to(h), h * h.new_tensor([1, 2, 3, 4])",
    "h * isinstance(h, torch.Tensor), h * torch.is_tensor(x), h * isinstance(h, tuple)",
    "m.tril(), m.triu(1), m.mH, h.index_select(1, torch.tensor([3, 0])), torch.column_stack([h, x[:, 0]])",
    "torch.tensordot(h, w, 1), torch.tensordot(m, w.view(2, 4, 2), ([1, 2], [2, 0]))",
    "F.cosine_similarity(h, x), F.cosine_similarity(m, x[:, None, :2], dim=-1)",
    "m.inverse(), torch.linalg.solve(m, x[:, :2]), torch.linalg.solve(w, h[..., None])",
    "torch.linalg.inv(h[:, :, None] * w * (1 - torch.eye(4)))",  # whose diagonal holds no pivot
    "h.norm(0, 1), h.norm(-torch.inf, 1), h.narrow(1, 0, 0), h.narrow(1, -3, 2), h.tensor_split([-1, 9], 1)",
    "F.threshold(h, 0.5, 2), (1 * h).copy_(x), (1 * h).fill_(2), (1 * h).zero_(), (1 * h).gt_(0.5) + (x > 0.5)",
    "h * (h.is_sparse, h.is_cpu, hasattr(h, 'hidden'), n.is_floating_point(), n.dtype == torch.long).count(True)",
    "(h > 0.3).type('torch.DoubleTensor') + (x > 0.3).type('torch.DoubleTensor'), (h > 0.3) ^ (x > 0.3)",
    "(3 * h).to(n), (3 * h).to(n.dtype), (3 * h).long(), (3 * h).detach().cumsum(1, dtype=torch.long), n.double()",
    "n // 2, n % 3, n.fmod(2), -n, n**2, n.sum(1), n.masked_fill(h > 0.5, 2.5), torch.full_like(n, 0.5)",
    "h.argmax(1), h.min(1), (h > 0.5).sum(1), torch.where(h > 0.5, 1, 0), torch.cat([n, h > 0.5], 1)",
    "torch.ones_like(h > 0), torch.zeros_like(h), h.new_ones(3, 2, dtype=bool), h.new_full((3,), 2.5, dtype=int)",
    "(h > 0.5).maximum(x > 0.5), (h > 0.5).amax(1), (h > 0.5).masked_fill(x > 0.5, 2), F.pad(h > 0.5, (1, 0))",
    "F.batch_norm(h, *w[:2].detach(), w[2], w[3]), F.batch_norm(m, *w[:2, :2].detach()), F.dropout1d(h, 0.5, False)",
    "(m > 0.5).tril(), (m > 0.5).diagonal(0, 1, 2)",
]
IN_NUMPY = [
    "np.arcsin(h), np.arctan2(h, -x), np.cbrt(h - x), np.mod(h, x), np.fabs(h - x), np.around(h, 1)",
    "np.linalg.inv(m), np.linalg.solve(m, w[0, :2]), np.tril(m, k=-1), np.tensordot(h, w, 1), np.vecdot(h, x)",
    "np.sum(a=h, axis=1), h * isinstance(h, np.ndarray)",
    "(h > 0.3).astype(np.float64) + (x > 0.3).astype('d'), (3 * h).astype(np.intp), (h - x).astype('?')",
    "h.sum(1, np.float64), np.zeros_like(h, bool), np.ones_like(h, shape=(3, 2)), (h > 0.5) @ (w > 0.5)",
    "np.reciprocal(n + 9), n / 2, np.split(h, [-1], 1), np.nan_to_num(n), np.linalg.norm(x=h, axis=1)",
    "np.nan_to_num(h * np.nan, True), np.nan_to_num(h * np.nan, False, 2)",
]


def results(expression, h, x, w, backend):
    def step(h, x, n):
        names = dict(torch=torch, F=F, np=np, h=h, x=x, n=n, w=w, m=h.reshape(-1, 2, 2))
        return eval(expression, names), (h + x) / 2

    n = (8 * x - 4).astype(int) if isinstance(h, np.ndarray) else (8 * x - 4).long()
    found = [torch.as_tensor(each) for each in flat(nr.scan(step, h, x, n, backend=backend))]
    if isinstance(h, np.ndarray):
        return found
    return found, torch.autograd.grad(sum(each.sin().sum() for each in found), (h, x, w), materialize_grads=True)


def flat(nest):
    return torch.utils._pytree.tree_leaves(nest)


def arrays():
    torch.manual_seed(0)
    return [torch.rand(shape, dtype=torch.float64, requires_grad=True) for shape in ((3, 4), (3, 2, 4), (4, 4))]


@pytest.mark.filterwarnings("ignore:Implicit dimension")
@pytest.mark.parametrize("expression", IN_TORCH + IN_NUMPY)
def test_a_spelling(expression):
    given = [each.detach().numpy() if expression in IN_NUMPY else each for each in arrays()]
    torch.testing.assert_close(*(results(expression, *given, backend) for backend in ("reference", "loop")))


@pytest.mark.filterwarnings("ignore:Implicit dimension")
def test_a_softmax_with_no_axis_takes_torch_s():
    h, x, w = arrays()
    given = "F.softmax(m[..., None])", h[:1], x[:1], w
    torch.testing.assert_close(results(*given, "reference"), results(*given, "loop"))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("backend", ["cpu", "emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_zeros_and_extremes(backend):
    points = torch.tensor([0.0, -0.0, 1e-20, 1, -1, -3, 1e30, -1e30], device="cuda" if backend == "cuda" else "cpu")
    a, b = (each[None, None].requires_grad_() for each in torch.cartesian_prod(points, points).T)

    def step(_, a, b):
        return (torch.atan2(a, b), a.asinh(), b.copysign(a), a.clamp(-1, 1).acos(), (a / b).nan_to_num()), None

    found, expected = (nr.scan(step, None, a, b, backend=each)[0] for each in (backend, "loop"))
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-30)
    is_smooth = (a.abs().maximum(b.abs()) - 2).abs() <= 1
    slopes = [torch.stack(torch.autograd.grad((y[0] + y[1]).sum(), (a, b))) for y in (found, expected)]
    torch.testing.assert_close(*(each[:, is_smooth] for each in slopes))
    assert found[0][0, 0, 1] == math.pi


@pytest.mark.slow
def test_a_step_may_ask_for_a_type_however_it_is_run():
    def step(h, x):
        h = h + x if isinstance(h, torch.Tensor) and torch.is_tensor(x) and not isinstance(h, tuple) else h
        return h, h

    def run(x):
        return nr.scan(step, x[:, 0], x, backend="reference")[1]

    torch.compiler.reset()
    calls = [run] * 100 + [torch.compile(run, fullgraph=True, backend="eager")]  # Python specialises a hot function
    assert all(call(torch.ones(1, 2, 1)) == 3 for call in calls)
