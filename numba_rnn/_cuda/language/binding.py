"""Copies of a kernel's functions in which each name means something else: what it does on a GPU, or in the emulator."""

import types
from collections.abc import Callable
from typing import Any

Meaning = Callable[[Any], Any]


class Launchable:
    """A user's kernel."""

    function: Any


def is_kernel_code(value: Any) -> bool:
    """Whether it is a device function or a primitive."""
    return isinstance(value, types.FunctionType) and "kernel_role" in vars(value)


def rebound(function: Any, meaning: Meaning) -> Any:
    """A copy of `function` whose globals and free variables have passed through `meaning`."""
    named = {name: function.__globals__[name] for name in _names(function.__code__) if name in function.__globals__}
    scope = function.__globals__ | {name: meaning(_bare(value)) for name, value in named.items()}
    cells = tuple(types.CellType(meaning(_bare(cell.cell_contents))) for cell in function.__closure__ or ())
    return types.FunctionType(function.__code__, scope, function.__name__, function.__defaults__, cells)


def _bare(value: Any) -> Any:
    """One kernel under `cuda.jit` may call another as a device function."""
    return value.function if isinstance(value, Launchable) else value


def _names(code: types.CodeType) -> set[str]:
    inner = [_names(constant) for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return set(code.co_names).union(*inner)


def is_namespace(value: Any) -> bool:
    """Whether it is a module or a named tuple that holds kernel code, which a kernel may reach as an attribute."""
    if isinstance(value, types.ModuleType):
        return any(is_kernel_code(_bare(member)) for member in list(vars(value).values()))
    return isinstance(value, tuple) and hasattr(value, "_fields") and any(map(is_kernel_code, value))


def rebound_namespace(namespace: Any, meaning: Meaning) -> types.ModuleType:
    """A module, since that is the one object whose functions numba calls as attributes."""
    module = types.ModuleType(getattr(namespace, "__name__", type(namespace).__name__))
    vars(module)["__getattr__"] = lambda name: vars(module).setdefault(name, meaning(_bare(getattr(namespace, name))))
    return module
