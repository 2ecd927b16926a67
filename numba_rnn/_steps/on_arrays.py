"""The functions of a step on numbers, NumPy arrays and CuPy arrays. None overflows where its value does not."""

from typing import Any

import numpy as np


def _logsigmoid(x: Any) -> Any:
    return -np.logaddexp(0, -x)


def _where(condition: Any, a: Any, b: Any) -> Any:
    chosen: Any = np.where(condition, a, b)
    return chosen[()]  # a number for numbers


def _sigmoid(x: Any) -> Any:
    return np.exp(_logsigmoid(x))


FUNCTIONS: dict[str, Any] = {
    name: getattr(np, name)
    for name in ("exp", "log", "log1p", "expm1", "sqrt", "sin", "cos", "tanh", "maximum", "minimum", "power")
} | dict(
    sigmoid=_sigmoid,
    logsigmoid=_logsigmoid,
    softplus=lambda x: np.logaddexp(0, x),
    silu=lambda x: x * _sigmoid(x),
    relu=lambda x: np.maximum(x, 0),
    where=_where,
    with_gradient_of=lambda value, proxy: value,
)
