"""A user's step as a cell of the GPU's time loops."""

import functools
from typing import Any

import numpy as np
from numpy import float32

from ...._algorithms.persistent.cell import Cell
from ...._cuda.language import Scalar, device_function, libdevice
from ...._cuda.language.activations import sigmoid, softplus
from ...._cuda.language.primitives import exp, rough_tanh, tanh
from ...._steps import source
from ...._steps.derivatives import REMEMBERED_STEPS, derive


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


_OWN: tuple[Any, ...] = exp, sigmoid, softplus, where, maximum, minimum, relu, logsigmoid, silu
_FUNCTIONS = {function.__name__: function for function in _OWN} | dict(log=libdevice.precise_log)
_FUNCTIONS |= {name: getattr(libdevice, name) for name in ("log1p", "expm1", "sqrt", "sin", "cos", "power")}


@functools.lru_cache(REMEMBERED_STEPS)
def cell_of(text: str, backward: bool, acc_dtype: str, rounds: bool, writes_d_r: bool = False) -> Cell:
    """`rounds` says that the state is rounded for tensor cores in each step, which hides the error of `rough_tanh`."""
    derived = derive(text)
    states, inputs, gates, parameters = derived.counts
    saved = len(derived.saved)
    lines = source.cell_lines(derived, backward, "{}[{}]".format, writes_d_r)
    functions = _FUNCTIONS | dict(real=np.dtype(acc_dtype).type, tanh=rough_tanh if rounds else tanh)
    step = device_function(source.defined_step("state, given, gates, constants, settings, results", lines, functions))
    reads, writes = ((inputs, saved, 1), (inputs, gates * writes_d_r)) if backward else ((max(inputs, 1),), (1, saved))
    return Cell(step, backward, acc_dtype, states, gates, reads, writes, (max(parameters, 1),), parameters * backward)
