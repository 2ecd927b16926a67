"""The functions of a step, in a CPU's kernel."""

import math
from typing import Any

import numpy as np

from .._core.numerics import LOG2_E
from .._cpu.jit import helper
from .._cpu.primitives import exp2, sigmoid, softplus, tanh


@helper
def rsqrt(x: Any) -> Any:
    return type(x)(1) / np.sqrt(x)


@helper
def exp(x: Any) -> Any:
    return exp2(x * type(x)(LOG2_E))


@helper
def where(condition: bool, a: Any, b: Any) -> Any:
    return a if condition else b


@helper
def maximum(a: Any, b: Any) -> Any:
    return a if (a > b) | (a != a) else b


@helper
def minimum(a: Any, b: Any) -> Any:
    return a if (a < b) | (a != a) else b


@helper
def relu(x: Any) -> Any:
    return type(x)(0) if x <= type(x)(0) else x


@helper
def logsigmoid(x: Any) -> Any:
    return -softplus(-x)


@helper
def silu(x: Any) -> Any:
    return x * sigmoid(x)


_OWN: tuple[Any, ...] = exp, rsqrt, tanh, sigmoid, softplus, where, maximum, minimum, relu, logsigmoid, silu
FUNCTIONS = {function.__name__: function for function in _OWN}
FUNCTIONS |= {name: getattr(np, name) for name in ("log", "log1p", "expm1", "sqrt", "sin", "cos", "power", "floor")}
FUNCTIONS |= dict(atan=np.arctan, erf=math.erf)
