"""The functions of a step, in a GPU's kernel."""

from typing import Any

from numpy import float32

from .._cuda.language import Scalar, device_function, libdevice
from .._cuda.language.activations import sigmoid, softplus
from .._cuda.language.primitives import exp, rsqrt, tanh


@device_function
def where(condition: bool, a: Scalar, b: Scalar) -> Scalar:
    return a if condition else b


@device_function
def maximum(a: Scalar, b: Scalar) -> Scalar:
    return a if (a > b) | (a != a) else b


@device_function
def minimum(a: Scalar, b: Scalar) -> Scalar:
    return a if (a < b) | (a != a) else b


@device_function
def relu(x: Scalar) -> Scalar:
    return float32(0) if x <= float32(0) else x


@device_function
def logsigmoid(x: Scalar) -> Scalar:
    return -softplus(-x)


@device_function
def silu(x: Scalar) -> Scalar:
    return x * sigmoid(x)


_OWN: tuple[Any, ...] = exp, rsqrt, tanh, sigmoid, softplus, where, maximum, minimum, relu, logsigmoid, silu
FUNCTIONS = {function.__name__: function for function in _OWN} | dict(log=libdevice.precise_log)
FUNCTIONS |= {
    name: getattr(libdevice, name) for name in ("log1p", "expm1", "sqrt", "sin", "cos", "power", "atan", "erf", "floor")
}
