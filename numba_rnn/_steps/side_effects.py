"""Finds the Python numbers that a function can reach, so that a step which changes one can be told from the others."""

import collections
import contextlib
import functools
import itertools
import operator
from collections.abc import Iterable, Iterator
from types import CellType, CodeType, FunctionType, GeneratorType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np

_MOST_OBJECTS = 10_000  # the nearest are seen first
_LIBRARIES = "builtins", "cupy", "numba_rnn", "numpy", "torch"  # whose own code counts nothing for a step
_COLLECTIONS = list, tuple, set, dict, collections.deque


def reachable_numbers(function: Any) -> list[Any]:
    """With the length of each collection, and the position of each iterator."""
    found, seen, waiting = list[Any](), dict[int, Any](), collections.deque([function])
    while waiting and len(seen) < _MOST_OBJECTS:
        value = waiting.popleft()
        with contextlib.suppress(Exception):  # a dead proxy, or a user's own object, can raise anything when looked at
            if isinstance(value, (int, float, np.generic, itertools.count)):
                found.append(repr(value))
            elif id(value) not in seen:
                seen[id(value)] = value
                waiting.extend(itertools.islice(_reached_from(value), _MOST_OBJECTS))
                if isinstance(value, (*_COLLECTIONS, Iterator)):
                    found.append(operator.length_hint(value))
    return found


def _is_the_user_s(definition: Any) -> bool:
    return str(definition.__module__).partition(".")[0] not in _LIBRARIES


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)


def _reached_from(value: Any) -> Iterable[Any]:
    match value:
        case dict():
            return value.values()
        case list() | tuple() | set() | collections.deque():
            return value
        case CellType():
            return [value.cell_contents]
        case MethodType():
            return value.__self__, value.__func__
        case functools.partial():
            return value.func, value.args, value.keywords
        case GeneratorType():
            return [value.gi_frame and dict(value.gi_frame.f_locals)]
        case FunctionType():
            named = [value.__globals__.get(name) for name in _names_in(value.__code__)] if _is_the_user_s(value) else []
            return *(value.__closure__ or ()), value.__defaults__, value.__kwdefaults__, vars(value), *named
        case type():
            return [*vars(value).values(), *value.__bases__] if _is_the_user_s(value) else []
        case ModuleType():
            return []
    slots = [each for kind in type(value).__mro__ if "__slots__" in vars(kind) for each in vars(kind).values()]
    held = [getattr(value, each.__name__, None) for each in slots if isinstance(each, MemberDescriptorType)]
    return getattr(value, "__dict__", None), type(value), *held
