"""The functions of a step on numbers, NumPy arrays and CuPy arrays. None overflows where its value does not."""

import functools
import math
import operator
from typing import Any

import numpy as np

from .graph import Node


def _softplus(x: Any) -> Any:
    return np.maximum(x, 0) + np.log1p(np.exp(-abs(x)))


def _where(condition: Any, a: Any, b: Any) -> Any:
    chosen: Any = np.where(condition, a, b)
    return chosen[()]  # a number for numbers


@np.errstate(over="ignore")
def _sigmoid(x: Any) -> Any:
    return 1 / (1 + np.exp(-x))


@functools.cache
def _erf_on_host() -> Any:
    import numba

    return numba.vectorize(["float32(float32)", "float64(float64)"])(lambda x: math.erf(x))


def _erf(x: Any) -> Any:
    if hasattr(x, "__cuda_array_interface__"):
        from cupyx.scipy.special import erf

        return erf(x)
    return _erf_on_host()(x)


def _clamp(x: Any, low: Any, high: Any) -> Any:
    x = x if low is None else np.maximum(x, low)
    return x if high is None else np.minimum(x, high)


_NUMPY_S_OWN = "exp log log1p expm1 sqrt sin cos tanh atan floor sign maximum minimum power logaddexp"
FUNCTIONS: dict[str, Any] = {name: getattr(np, name) for name in _NUMPY_S_OWN.split()} | dict(
    rsqrt=lambda x: 1 / np.sqrt(x),
    erf=_erf,
    concatenate=lambda axis, *parts: np.concatenate(parts, axis),
    sigmoid=_sigmoid,
    logsigmoid=lambda x: -_softplus(-x),
    softplus=_softplus,
    silu=lambda x: x * _sigmoid(x),
    relu=lambda x: np.maximum(x, 0),
    where=_where,
    clamp=_clamp,
    detach=lambda x: x,
    with_gradient_of=lambda value, proxy: value,
)
OPERATORS: dict[str, Any] = {
    "+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv, "power": operator.pow,
    "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge, "==": operator.eq, "!=": operator.ne,
    "&": operator.and_, "|": operator.or_, "~": operator.invert, "negative": operator.neg, "abs": operator.abs,
}  # fmt: skip


def value_of(node: Node, operands: list[np.ndarray], dtype: Any) -> np.ndarray:
    """Of a node, on NumPy arrays that have two more axes in front, which broadcast."""
    operation, _, value, shape = node
    if operation == "number":
        return np.full((1, 1), value, dtype)
    if operation == "position":
        return np.arange(shape[0], dtype=dtype)[None, None]
    if node.is_elementwise:
        padded = (x.reshape(x.shape[:2] + (1,) * (len(shape) + 2 - x.ndim) + x.shape[2:]) for x in operands)
        found = (OPERATORS.get(operation) or FUNCTIONS[operation])(*padded)
        return np.broadcast_to(found, found.shape[:2] + shape)
    x, leading = operands[0], operands[0].shape[:2]
    match operation:
        case "reshape":
            return x.reshape(leading + shape)
        case "broadcast":
            return np.broadcast_to(x, leading + shape)
        case "transpose":
            return x.transpose(0, 1, *(axis + 2 for axis in value))
        case "flip":
            return np.flip(x, value + 2)
        case "slice":
            return x[(slice(None),) * (value[0] + 2) + (slice(value[1], value[1] + shape[value[0]]),)]
        case "concat":
            leading = np.broadcast_shapes(*(each.shape[:2] for each in operands))
            return np.concatenate([np.broadcast_to(each, leading + each.shape[2:]) for each in operands], value + 2)
        case "product" | "pairs":
            return (x if operation == "product" else x.mT) @ operands[1]
    return getattr(x, operation)(tuple(axis + 2 for axis in value), keepdims=True)
