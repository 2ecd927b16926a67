"""Spares work that numba-cuda repeats for every one of a kernel's device functions. The PTX stays the same.

These reach into numba-cuda, whose version is pinned.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import ir
from numba.cuda.codegen import CUDACodeLibrary
from numba.cuda.compiler import CUDACompiler
from numba.cuda.core.targetconfig import TargetConfig
from numba.cuda.cudadrv.nvvm import CompilationUnit
from numba.cuda.descriptor import cuda_target
from numba.cuda.np import arrayobj
from numba.cuda.types import Type

_PACKAGE = __name__.partition(".")[0]
_IDLE_PASSES = "inline_closure_likes", "nopython_rewrites"  # in our own functions that define no others

_modules = CUDACodeLibrary.modules.fget
_define_pipelines = CUDACompiler.define_pipelines
_extract_value = ir.IRBuilder.extract_value
_proxy_class = functools.cache(arrayobj.make_array)


def shortcuts() -> Iterator[tuple[Any, str, Any]]:
    """Attributes to replace while one kernel is compiled."""
    # It would print and parse a function once for each of its callers.
    yield CUDACodeLibrary, "modules", property(lambda library: list(dict.fromkeys(_modules(library))))
    # It compares options by reading each through its property.
    yield TargetConfig, "values", lambda flags: _defaults(flags.__class__) | flags._values
    # Compiling parses the modules again, and reports the same faults.
    yield CompilationUnit, "verify", lambda unit: None
    yield CUDACompiler, "define_pipelines", _without_idle_passes
    yield ir.IRBuilder, "extract_value", _extract_known_value
    # It defines a class at each index into an array.
    yield arrayobj, "make_array", _proxy_class
    typing = cuda_target.typing_context
    yield typing, "resolve_function_type", _remembering(typing.resolve_function_type)


@functools.cache
def _defaults(kind: Any) -> dict[str, Any]:
    return {name: option.default for name, option in kind.options.items()}


def _without_idle_passes(compiler: Any) -> list[Any]:
    [pipeline] = _define_pipelines(compiler)
    function = compiler.state.func_id.func
    is_own = (function.__module__ or "").startswith(f"{_PACKAGE}.")
    if is_own and not any(map(inspect.iscode, function.__code__.co_consts)):
        pipeline.passes[:] = [each for each in pipeline.passes if each[0].name() not in _IDLE_PASSES]
    return [pipeline]


def _extract_known_value(builder: Any, structure: Any, index: Any, name: str = "") -> Any:
    """A field that was just inserted needs no instruction."""
    made = structure
    while isinstance(made, ir.InsertValue) and isinstance(index, int) and len(made.indices) == 1:
        if made.indices[0] == index:
            return made.value
        made = made.aggregate
    return _extract_value(builder, structure, index, name)


def _remembering(resolve: Callable[..., Any]) -> Callable[..., Any]:
    """Each `a + b` would go through all of NumPy's rules again."""
    by_position = functools.cache(lambda function, arguments: resolve(function, arguments, {}))

    def resolve_function_type(function: Any, arguments: Any, keywords: Any) -> Any:
        # A constant index comes as itself, and a slice has no hash before Python 3.12.
        if keywords or not all(isinstance(each, Type) or type(each) is int for each in arguments):
            return resolve(function, arguments, keywords)
        return by_position(function, tuple(arguments))

    return resolve_function_type
