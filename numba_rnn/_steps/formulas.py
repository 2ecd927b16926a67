"""The functions that a step may call, in terms of the graph's few operations. Ties and infinities follow torch's."""

import math
from collections.abc import Callable
from typing import Any

from . import shaping
from .contraction import linear
from .graph import Symbol
from .memo import memoised
from .traced import BOOLEAN, StepError, Traced, elementwise, mixes_sequences, tracer_of

Function = Callable[..., Traced]


def primitive(operation: str) -> Function:
    def on_symbols(first: Symbol, *others: Symbol) -> Symbol:
        return first.apply(operation, *others)

    return lambda *operands: elementwise(on_symbols, *operands)


exp, log, log1p, expm1, sqrt, rsqrt = map(primitive, ("exp", "log", "log1p", "expm1", "sqrt", "rsqrt"))
tanh, sigmoid, softplus, relu, erf, floor = map(primitive, ("tanh", "sigmoid", "softplus", "relu", "erf", "floor"))
maximum, minimum, with_gradient_of = map(primitive, ("maximum", "minimum", "with_gradient_of"))


def lifted(*operands: Any) -> list[Traced]:
    """So that a formula never works on a number or on a real array alone."""
    return tracer_of(operands).aligned(operands)[0]


def arithmetic(operation: str, of_conditions: str) -> Function:
    """Arrays add booleans by `or`, and multiply them by `and`. The values of single units count them as 1 or 0."""

    def function(one: Any, other: Any) -> Traced:
        is_of_arrays = tracer_of((one, other)).like is not None

        def on_symbols(a: Symbol, b: Symbol) -> Symbol:
            is_logic = is_of_arrays and a.node.is_condition and b.node.is_condition
            return a.apply(of_conditions if is_logic else operation, b)

        return elementwise(on_symbols, one, other)

    return function


def power(x: Any, exponent: Any) -> Traced:
    def on_symbols(a: Symbol, b: Symbol) -> Symbol:
        return a ** (b.node.value if b.node.operation == "number" else b)

    return elementwise(on_symbols, x, exponent)


def as_condition(x: Any) -> Any:
    return x if isinstance(x, Traced) and x.symbol.node.is_condition else x != 0


def as_real(x: Traced) -> Traced:
    x.check_usable()
    return Traced(x.tracer, x.tracer.graph.real(x.symbol), x.axis, x.varies)


def where(condition: Any, a: Any, b: Any) -> Traced:
    def on_symbols(condition: Symbol, a: Symbol, b: Symbol) -> Symbol:
        chosen = condition.apply("where", a, b)
        return chosen != 0 if a.node.is_condition and b.node.is_condition else chosen

    return elementwise(on_symbols, condition, a, b)


def clamp(x: Any, low: Any = None, high: Any = None) -> Traced:
    x = x if low is None else where(x < low, low, x)
    return x if high is None else where(x > high, high, x)


def detach(x: Traced) -> Traced:
    return x.view_of(x if x.kind == BOOLEAN else with_gradient_of(x, 0))


def sign(x: Traced) -> Traced:
    return as_real(x > 0) - (x < 0)


def truncate(x: Traced) -> Traced:
    return where(x < 0, -floor(-x), floor(x))


def round_half_to_even(x: Traced) -> Traced:
    below = floor(x)
    return detach(below + ((x - below > 0.5) | ((x - below == 0.5) & (below != 2 * floor(below / 2)))))


def logaddexp(a: Any, b: Any) -> Traced:
    a, b = lifted(a, b)
    return maximum(a, b) + log1p(exp(where(a == b, 0, -abs(a - b))))


def torch_softplus(x: Traced, beta: float = 1, threshold: float = 20) -> Traced:
    scaled = x if beta == 1 else x * beta
    return where(scaled > threshold, x, softplus(scaled) if beta == 1 else softplus(scaled) / beta)


def elu(x: Traced, alpha: float = 1.0) -> Traced:
    return where(x > 0, x, alpha * expm1(x))


def gelu(x: Traced, approximate: str = "none") -> Traced:
    if approximate == "tanh":
        return x * sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))
    return 0.5 * x * (1 + erf(x * math.sqrt(0.5)))


def hardtanh(x: Traced, min_val: float = -1.0, max_val: float = 1.0) -> Traced:
    return where(x <= min_val, min_val, where(x >= max_val, max_val, x))


def dropout(x: Traced, p: float = 0.5, training: bool = True, train: bool = True, **_: Any) -> Traced:
    if training and train and p:
        raise StepError("it draws random numbers. Draw a mask for all steps before the scan, and pass it as an input")
    return x


def total(x: Traced, axes: Any, keeps: bool) -> Traced:
    return shaping.reduce("sum", x, axes, keeps)


def _count(x: Traced, axes: Any) -> int:
    return math.prod([x.symbol.shape[axis] for axis in shaping.axes_of(x, axes)])


def mean(x: Traced, axes: Any, keeps: bool) -> Traced:
    return total(x, axes, keeps) * (1 / _count(x, axes))


def largest(x: Traced, axes: Any, keeps: bool) -> Traced:
    return shaping.reduce("max", x, axes, keeps)


def smallest(x: Traced, axes: Any, keeps: bool) -> Traced:
    return -largest(-x, axes, keeps)


def first_largest(x: Traced, axis: int, keeps: bool) -> tuple[Traced, Traced]:
    """The value and its index. Unlike `largest`, it gives a tie's whole gradient to the first."""
    axis = shaping.axis_of(x, axis)
    positions = shaping.positions(x, axis)
    first = smallest(where((x == largest(x, axis, True)) | (x != x), positions, math.inf), axis, True)
    index = first.as_integer()
    return total(where(positions == first, x, 0), axis, keeps), index if keeps else shaping.squeeze(index, axis)


def variance(x: Traced, axes: Any, keeps: bool, correction: float) -> Traced:
    """Its derivative by the mean is 0. Saying so spares backward a sum that would wait for another."""
    centred = with_gradient_of(x - mean(x, axes, True), x)
    return total(centred * centred, axes, keeps) / max(_count(x, axes) - correction, 0)


def logsumexp(x: Traced, axes: Any, keeps: bool) -> Traced:
    peak = detach(largest(x, axes, True))
    peak = where(abs(peak) == math.inf, 0, peak)
    found = log(total(exp(x - peak), axes, True)) + peak
    return found if keeps else shaping.squeeze(found, shaping.axes_of(x, axes))


def softmax(x: Traced, axis: int) -> Traced:
    weights = exp(x - detach(largest(x, axis, True)))
    return weights / total(weights, axis, True)


def log_softmax(x: Traced, axis: int) -> Traced:
    """`x - logsumexp(x)` would round the logarithm to the precision of a large `x`."""
    shifted = x - detach(largest(x, axis, True))
    return shifted - log(total(exp(shifted), axis, True))


def norm(x: Traced, order: Any, axes: Any, keeps: bool) -> Traced:
    if order == 1:
        return total(abs(x), axes, keeps)
    if order == 0:
        return total(as_real(x != 0), axes, keeps)
    if order in (math.inf, -math.inf):
        return (largest if order > 0 else smallest)(abs(x), axes, keeps)
    if order not in (2, None, "fro"):
        return total(abs(x) ** order, axes, keeps) ** (1 / order)
    squares = total(x * x, axes, keeps)
    return where(squares == 0, 0, sqrt(squares))  # whose gradient is 0 at 0


def cumulative_sum(x: Traced, axis: int) -> Traced:
    axis = shaping.axis_of(x, axis)
    terms = shaping.unsqueeze(x, axis)
    is_counted = shaping.positions(terms, axis + 1) <= shaping.unsqueeze(shaping.positions(x, axis), axis + 1)
    return total(where(is_counted, terms, 0), axis + 1, False)


def is_on_diagonal(x: Traced) -> Traced:
    return shaping.positions(x, x.ndim - 2) == shaping.positions(x, x.ndim - 1)


def above_diagonal(x: Traced) -> Traced:
    """By how many places each entry is."""
    return shaping.positions(x, x.ndim - 1) - shaping.positions(x, x.ndim - 2)


def solve(matrix: Any, right: Any, is_vector: bool = False) -> Traced:
    """Gauss-Jordan elimination with partial pivoting. A column takes a few operations on the whole system."""
    if is_vector:
        return solve(matrix, right[..., None])[..., 0]
    size = matrix.shape[-1]
    if matrix.ndim < 2 or matrix.shape[-2] != size or right.shape[-2] != size:
        raise ValueError(f"arrays of shapes {tuple(matrix.shape)} and {tuple(right.shape)} are no square system")
    column = matrix[..., :1] + right[..., :1]
    zeros = shaping.filled(column, column.shape, 0)  # they give both sides the same leading axes
    system = shaping.concat([matrix + zeros, right + zeros], -1)
    rows = shaping.positions(system, system.ndim - 2)
    for j in range(size):
        is_pivot = rows == first_largest(where(rows >= j, abs(system[..., :1]), -1), -2, True)[1]
        pivot = total(where(is_pivot, system, 0), -2, True)
        system = where(is_pivot, system[..., j : j + 1, :], system)
        scaled = pivot[..., 1:] / pivot[..., :1]
        system = where(rows == j, scaled, system[..., 1:] - system[..., :1] * scaled)
    return system


def inverse(matrix: Traced) -> Traced:
    return solve(matrix, as_real(is_on_diagonal(matrix)))


def diag_embed(x: Traced) -> Traced:
    square = shaping.expand(x[..., None], (*x.shape, x.shape[-1]))
    return where(is_on_diagonal(square), square, 0)


def diagonal(x: Traced, one: int, other: int) -> Traced:
    pair = [shaping.axis_of(x, one), shaping.axis_of(x, other)]
    x = shaping.permute(x, [*[axis for axis in range(x.ndim) if axis not in pair], *pair])
    side = min(x.shape[-2:])
    square = x[..., :side, :side]
    found = total(where(is_on_diagonal(square), square, 0), -1, False)
    return x.view_of(found != 0 if x.kind == BOOLEAN else found)


def _affine(y: Traced, weight: Any, bias: Any) -> Traced:
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


def _last_axes(x: Traced, shape: Any) -> list[int]:
    shape = shaping.listed([shape])
    if x.shape[x.ndim - len(shape) :] != shape:
        raise ValueError(f"a norm over {shape} was given an array of shape {x.shape}")
    return list(range(x.ndim - len(shape), x.ndim))


@memoised
def layer_norm(input: Traced, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Traced:
    axes = _last_axes(input, normalized_shape)
    return _affine((input - mean(input, axes, True)) * rsqrt(variance(input, axes, True, 0) + eps), weight, bias)


@memoised
def rms_norm(input: Traced, normalized_shape: Any, weight: Any = None, eps: float | None = None) -> Traced:
    if eps is None:
        eps = 2.0**-52 if "64" in str(input.dtype) else 2.0**-23
    return _affine(input * rsqrt(mean(input * input, _last_axes(input, normalized_shape), True) + eps), weight, None)


def _per_channel(x: Traced, *vectors: Any) -> list[Any]:
    return [None if each is None else each.reshape((-1, *[1] * (x.ndim - 2))) for each in vectors]


def group_norm(input: Traced, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Traced:
    groups = shaping.reshape(input, (input.shape[0], num_groups, -1))
    y = shaping.reshape(layer_norm(groups, groups.shape[2:], eps=eps), input.shape)
    return _affine(y, *_per_channel(input, weight, bias))


def batch_norm(
    input: Traced, running_mean: Any, running_var: Any, weight: Any = None, bias: Any = None, training: bool = False,
    momentum: float = 0.1, eps: float = 1e-5,
) -> Traced:  # fmt: skip
    if training:
        raise mixes_sequences("a batch norm in training takes a mean over them. Use a layer norm")
    centre, spread, weight, bias = _per_channel(input, running_mean, running_var, weight, bias)
    return _affine((input - centre) * rsqrt(input.tracer.lifted(spread) + eps), weight, bias)


def normalize(input: Traced, p: float = 2.0, dim: Any = 1, eps: float = 1e-12, out: None = None) -> Traced:
    return input / clamp(norm(input, p, dim, True), eps)


def cosine_similarity(a: Any, b: Any, axis: int, eps: float) -> Traced:
    a, b = lifted(a, b)
    product = a * b
    lengths = [clamp(norm(each + shaping.filled(product, product.shape, 0), 2, axis, True), eps) for each in (a, b)]
    return total(product / (lengths[0] * lengths[1]), axis, False)


def _gates(x: Any, h: Any, w_ih: Any, w_hh: Any, b_ih: Any, b_hh: Any) -> Traced:
    """Both biases join the input's product, which leaves the loop."""
    tracer = tracer_of((x, h))
    bias = None if b_ih is None else tracer.lifted(b_ih) + b_hh
    return linear(tracer.lifted(x, 0), w_ih, bias) + linear(tracer.lifted(h, 0), w_hh)


@memoised
def lstm_cell(x: Any, state: Any, w_ih: Any, w_hh: Any, b_ih: Any = None, b_hh: Any = None) -> tuple[Traced, Traced]:
    i, f, g, o = shaping.split(_gates(x, state[0], w_ih, w_hh, b_ih, b_hh), 1, [w_hh.shape[0] // 4] * 4)
    c = sigmoid(f) * state[1] + sigmoid(i) * tanh(g)
    return sigmoid(o) * tanh(c), c


@memoised
def gru_cell(x: Any, h: Any, w_ih: Any, w_hh: Any, b_ih: Any = None, b_hh: Any = None) -> Traced:
    tracer, sizes = tracer_of((x, h)), [w_hh.shape[1]] * 3
    x_reset, x_update, x_new = shaping.split(linear(tracer.lifted(x, 0), w_ih, b_ih), 1, sizes)
    h_reset, h_update, h_new = shaping.split(linear(tracer.lifted(h, 0), w_hh, b_hh), 1, sizes)
    candidate = tanh(x_new + sigmoid(x_reset + h_reset) * h_new)
    return candidate + sigmoid(x_update + h_update) * (h - candidate)


def rnn_cell(activation: Function) -> Function:
    return lambda x, h, w_ih, w_hh, b_ih=None, b_hh=None: activation(_gates(x, h, w_ih, w_hh, b_ih, b_hh))
