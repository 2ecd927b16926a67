"""The keys of the disk caches: digests of the code that a kernel reaches, wherever that lives."""

import ast
import enum
import functools
import hashlib
import importlib.util
import sys
import threading
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

_PACKAGE = __name__.partition(".")[0]
# What these define is known by its name. Their versions are part of each cache's key.
_LIBRARIES = {"numpy", "numba", "llvmlite", "ml_dtypes", *sys.stdlib_module_names}
_CONSTANTS = int, float, complex, str, tuple, np.generic, np.ndarray, enum.Enum


def reach_digest(function: Any) -> str:
    """A digest of a function's bytecode and of each value that it names, through any depth of calls.

    It reads no files, so it serves a function from a zip archive, a notebook or the prompt as well.
    """
    return hashlib.sha256(repr([sys.implementation.cache_tag, *_describe(function, (), {})]).encode()).hexdigest()


def _describe(value: Any, names: tuple[str, ...], seen: dict[int, Any]) -> Iterator[Any]:
    """`names` are those that the code which refers to `value` uses, and so the attributes that it can read."""
    if isinstance(value, enum.Enum):
        yield type(value).__name__, value.name
        yield from _describe(value.value, names, seen)
    elif isinstance(value, types.FunctionType | type) and _is_from_library(value.__module__):
        yield value.__module__, value.__qualname__
    elif isinstance(value, types.FunctionType):
        yield from _describe_function(value, seen)
    elif isinstance(value, type):
        yield value.__name__, getattr(value, "_fields", None), getattr(value, "_field_defaults", None)
        if issubclass(value, enum.Enum):
            yield from _describe(dict(value.__members__), names, seen)
        else:  # a constant of the class
            read = [name for name in names if hasattr(value, name) and not name.startswith("__")]
            constants = [getattr(value, name) for name in read]
            yield from _describe([each for each in constants if isinstance(each, _CONSTANTS)], (), seen)
    elif isinstance(value, types.ModuleType):
        yield value.__name__
        if not _is_from_library(value.__name__):
            for name in (name for name in names if name in vars(value)):
                yield from _describe(vars(value)[name], tuple(other for other in names if other != name), seen)
    elif isinstance(value, dict):
        yield from _describe(tuple(value.items()), names, seen)
    elif isinstance(value, set | frozenset):
        yield sorted(map(repr, value))
    elif isinstance(value, tuple | list):
        yield len(value), getattr(value, "_fields", None)
        for part in value:
            yield from _describe(part, names, seen)
    elif isinstance(value, np.ndarray):
        yield value.dtype, value.shape, value.tobytes()
    elif hasattr(value, "__wrapped__"):  # a function under a decorator of numba's or ours
        yield from _describe(value.__wrapped__, names, seen)
    elif isinstance(value, threading.local):  # the emulator's running thread, which is no part of the code
        yield type(value).__name__
    elif hasattr(value, "__dict__") and not _is_from_library(type(value).__module__):
        yield from _describe_object(value, names, seen)
    else:
        yield repr(value)


def _describe_function(function: types.FunctionType, seen: dict[int, Any]) -> Iterator[Any]:
    if id(function) in seen:
        yield list(seen).index(id(function))
        return
    seen[id(function)] = function
    codes = list(_nested(function.__code__))
    for code in codes:
        yield code.co_name, code.co_code, code.co_names, code.co_varnames
        yield from _describe([each for each in code.co_consts if not isinstance(each, types.CodeType)], (), seen)

    names = tuple(dict.fromkeys(name for code in codes for name in code.co_names))
    named = tuple((name, function.__globals__[name]) for name in names if name in function.__globals__)
    enclosed = tuple(cell.cell_contents for cell in function.__closure__ or ())
    yield from _describe((named, enclosed, function.__defaults__, function.__kwdefaults__, vars(function)), names, seen)


def _describe_object(value: Any, names: tuple[str, ...], seen: dict[int, Any]) -> Iterator[Any]:
    """It is marked only while its own attributes are read, since other code may read more of the modules in them."""
    if id(value) in seen:
        yield list(seen).index(id(value))
        return
    seen[id(value)] = value
    yield from _describe((type(value), vars(value)), names, seen)
    del seen[id(value)]


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


def _is_from_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


@functools.cache
def source_digest(module: str) -> str:
    """A digest of a module of this package, and of all those that it imports, directly or not.

    It covers what a compiler adds to a kernel. The modules are read through their loaders, and are not run.
    """
    sources: dict[str, str] = {}
    waiting = [module]
    while waiting:
        name = waiting.pop()
        spec: Any = None if name in sources else importlib.util.find_spec(name)
        if spec is not None:
            sources[name] = spec.loader.get_source(name)
            waiting += _imported(sources[name], spec.parent)
    return hashlib.sha256(repr(sorted(sources.items())).encode()).hexdigest()


def _imported(source: str, package: str) -> Iterator[str]:
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and node.level:
            name = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            spec = importlib.util.find_spec(name)
            if spec and spec.submodule_search_locations is not None:
                yield from (f"{name}.{alias.name}" for alias in node.names)
            if name != _PACKAGE:
                yield name
