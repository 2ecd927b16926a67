"""The signatures of `cuda.jit`. They convert scalars, and so can change a result."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numba import types
from numba.core.sigutils import normalize_signature
from numba.np.numpy_support import as_dtype

from .._cuda.language import numba_code


def parsed(signatures: Any) -> list[tuple[Sequence[Any], Any]]:
    """The types of each one's arguments, and of its result."""
    listed = [] if signatures is None else signatures if isinstance(signatures, list) else [signatures]
    return [normalize_signature(each) for each in listed]


def _conversion(kind: Any) -> Any:
    return as_dtype(kind).type if isinstance(kind, types.Number | types.Boolean) else None


def _takes(kind: Any, value: Any) -> bool:
    if isinstance(kind, types.Array):
        return not isinstance(value, np.generic) and (as_dtype(kind.dtype), kind.ndim) == _array_type(value)
    return _conversion(kind) is None or isinstance(value, np.generic)


def _array_type(value: Any) -> tuple[Any, Any]:
    return getattr(value, "dtype", None), getattr(value, "ndim", None)


def converted(name: str, signatures: Sequence[tuple[Sequence[Any], Any]], arguments: Sequence[Any]) -> tuple[Any, ...]:
    """A kernel's arguments, under the signature that takes its arrays and converts the fewest of its scalars."""
    fitting = [
        [(_conversion(kind) or (lambda same: same))(value) for kind, value in zip(kinds, arguments, strict=True)]
        for kinds, _ in signatures
        if len(kinds) == len(arguments) and all(map(_takes, kinds, arguments))
    ]
    if not fitting:
        found = ", ".join(f"{dtype} of {rank} axes" for dtype, rank in map(_array_type, arguments))
        raise TypeError(f"{name} was given ({found}); expected {' or '.join(str(kinds) for kinds, _ in signatures)}")
    changes = [sum(type(a) is not type(b) for a, b in zip(each, arguments, strict=True)) for each in fitting]
    return tuple(fitting[changes.index(min(changes))])


def converting(function: Callable[..., Any], signatures: Sequence[tuple[Sequence[Any], Any]]) -> Callable[..., Any]:
    """A device function that converts its scalars and its result. numba needs a function with named parameters."""
    if len(signatures) > 1:
        raise NotImplementedError(f"{function.__name__} has several signatures; expected one for a device function")
    [(kinds, result)] = signatures
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    if len(kinds) != len(names):
        raise TypeError(f"{function.__name__} has {len(names)} parameters, but its signature has {len(kinds)}")
    scope = {f"_as_{name}": _conversion(kind) for name, kind in zip((*names, ""), (*kinds, result), strict=True)}

    def typed(name: str, value: str) -> str:
        return f"_as_{name}({value})" if scope[f"_as_{name}"] else value

    call = typed("", f"_function({', '.join(typed(name, name) for name in names)})")
    wrapper = eval(f"lambda {', '.join(names)}: {call}", scope | dict(_function=function))
    wrapper.__defaults__ = function.__defaults__
    return numba_code(functools.update_wrapper(wrapper, function, updated=()))
