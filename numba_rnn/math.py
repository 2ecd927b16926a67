"""The functions that a step of `numba_rnn.scan` or `numba_rnn.recurrence` may call.

Each also takes numbers, NumPy arrays, CuPy arrays and torch tensors, so that a step can be called directly.
"""

from typing import Any as _Any

from ._steps.dispatch import apply as _apply

__all__ = [
    "atan",
    "clamp",
    "concatenate",
    "cos",
    "detach",
    "erf",
    "exp",
    "expm1",
    "floor",
    "log",
    "log1p",
    "logaddexp",
    "logsigmoid",
    "maximum",
    "minimum",
    "relu",
    "rsqrt",
    "sigmoid",
    "sign",
    "silu",
    "sin",
    "softplus",
    "sqrt",
    "tanh",
    "where",
    "with_gradient_of",
]


def exp(x: _Any) -> _Any:
    """e ** x."""
    return _apply("exp", x)


def log(x: _Any) -> _Any:
    """The natural logarithm."""
    return _apply("log", x)


def log1p(x: _Any) -> _Any:
    """log(1 + x), accurate near 0."""
    return _apply("log1p", x)


def expm1(x: _Any) -> _Any:
    """e ** x - 1, accurate near 0."""
    return _apply("expm1", x)


def sqrt(x: _Any) -> _Any:
    """The square root."""
    return _apply("sqrt", x)


def sin(x: _Any) -> _Any:
    """The sine, of radians."""
    return _apply("sin", x)


def cos(x: _Any) -> _Any:
    """The cosine, of radians."""
    return _apply("cos", x)


def tanh(x: _Any) -> _Any:
    """The hyperbolic tangent."""
    return _apply("tanh", x)


def sigmoid(x: _Any) -> _Any:
    """1 / (1 + e ** -x)."""
    return _apply("sigmoid", x)


def logsigmoid(x: _Any) -> _Any:
    """log(sigmoid(x)), which stays finite for any finite x."""
    return _apply("logsigmoid", x)


def softplus(x: _Any) -> _Any:
    """log(1 + e ** x), which stays finite for any finite x."""
    return _apply("softplus", x)


def silu(x: _Any) -> _Any:
    """x * sigmoid(x)."""
    return _apply("silu", x)


def relu(x: _Any) -> _Any:
    """The larger of x and 0. Its slope at 0 is 0."""
    return _apply("relu", x)


def rsqrt(x: _Any) -> _Any:
    """1 / sqrt(x)."""
    return _apply("rsqrt", x)


def atan(x: _Any) -> _Any:
    """The inverse tangent, in radians."""
    return _apply("atan", x)


def erf(x: _Any) -> _Any:
    """The error function."""
    return _apply("erf", x)


def floor(x: _Any) -> _Any:
    """The largest whole number that is not above x. Its slope is 0."""
    return _apply("floor", x)


def sign(x: _Any) -> _Any:
    """-1, 0 or 1. Its slope is 0."""
    return _apply("sign", x)


def detach(x: _Any) -> _Any:
    """x, with no gradient."""
    return _apply("detach", x)


def logaddexp(a: _Any, b: _Any) -> _Any:
    """log(e ** a + e ** b), which overflows only where its value does."""
    return _apply("logaddexp", a, b)


def clamp(x: _Any, min: _Any = None, max: _Any = None) -> _Any:
    """x, kept from `min` to `max`. At either bound, x has the gradient."""
    return _apply("clamp", x, min, max)


def concatenate(parts: _Any, axis: int) -> _Any:
    """The arrays, joined along that axis."""
    return _apply("concatenate", axis, *parts)


def maximum(a: _Any, b: _Any) -> _Any:
    """The larger, or NaN if either is. At a tie, each gets half of the gradient."""
    return _apply("maximum", a, b)


def minimum(a: _Any, b: _Any) -> _Any:
    """The smaller, or NaN if either is. At a tie, each gets half of the gradient."""
    return _apply("minimum", a, b)


def where(condition: _Any, a: _Any, b: _Any) -> _Any:
    """`a` if the comparison `condition` holds, and otherwise `b`. In an op, the other leaks no NaN into gradients."""
    return _apply("where", condition, a, b)


def with_gradient_of(value: _Any, proxy: _Any) -> _Any:
    """`value` going forward, and `proxy` when it is differentiated: a surrogate gradient."""
    return _apply("with_gradient_of", value, proxy)
