"""Gives a user's kernel, in the emulator, numba's meaning: float32 stays float32 in `math`, and nothing raises."""

import functools
import math
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from ..language import is_numba_code
from ..language.binding import is_kernel_code, is_namespace, rebound, rebound_namespace
from . import division

_SAME_NAME = "exp exp2 expm1 log log2 log10 log1p sqrt cbrt sin cos tan sinh cosh tanh fabs fmod hypot copysign ldexp"
_OTHER_NAME = dict(asin="arcsin", acos="arccos", atan="arctan", atan2="arctan2", asinh="arcsinh", acosh="arccosh")
_NUMPY = {name: name for name in _SAME_NAME.split()} | _OTHER_NAME | dict(atanh="arctanh", pow="power")


def _floating(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, *rest: function(x if isinstance(x, np.floating) else np.float64(x), *rest)


def _rounding(function: Callable[[float], int]) -> Callable[[Any], Any]:
    """An integer can serve as an index, and where a float is wanted too."""
    return lambda x: function(x) if math.isfinite(x) else x


def _special(function: Callable[[float], float]) -> Callable[..., Any]:
    def value(x: Any) -> Any:
        try:
            return type(x)(function(x))
        except (OverflowError, ValueError):
            return type(x)(math.nan if x < 0 and function is math.gamma else math.inf)

    return _floating(value)


_MATH = {getattr(math, name): _floating(getattr(np, ufunc)) for name, ufunc in _NUMPY.items()}
_MATH |= {function: _rounding(function) for function in (math.floor, math.ceil, math.trunc)}
_MATH |= {function: _special(function) for function in (math.erf, math.erfc, math.gamma, math.lgamma)}


def _emulated(function: Any) -> Any:
    copy = rebound(function, meaning)
    copy.__globals__[division.HELPER] = division.zero_as_numpy_s
    copy.__code__ = division.guarded(copy.__code__)
    return copy


def _is_jitted(value: Any) -> bool:
    return type(value).__module__.startswith("numba.") and hasattr(value, "py_func")


def _holds_jitted(value: Any) -> bool:
    return isinstance(value, types.ModuleType) and any(map(_is_jitted, list(vars(value).values())))


def _jitted(helper: Any) -> Callable[..., Any]:
    """numba compiles an `@njit` function again for the GPU, from its Python. It is bound late, since it may recurse."""
    function = functools.cache(lambda: _emulated(helper.py_func))
    return lambda *arguments, **keywords: function()(*arguments, **keywords)


def meaning(value: Any) -> Any:
    if value is math or is_namespace(value) or _holds_jitted(value):
        return rebound_namespace(value, meaning)
    if is_kernel_code(value) and is_numba_code(value):
        return _emulated(value)
    if _is_jitted(value):
        return _jitted(value)
    return _MATH.get(value, value) if type(value) is type(math.exp) else value
