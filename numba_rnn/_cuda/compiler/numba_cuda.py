"""Loads numba-cuda, and works around what it cannot do as released."""

import contextlib
import functools
import gc
import importlib
import threading
from collections.abc import Callable, Iterator
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from ..._core.optional import require

_LOADING = threading.Lock()  # numba-cuda fills its registries from generators, which two threads cannot share


def load() -> ModuleType:
    """`numba.cuda`, with its registries filled."""
    with _LOADING:
        return _loaded()


@functools.cache
def _loaded() -> ModuleType:
    """Filling the registries looks up `np.row_stack`, which NumPy 2.5 removed."""
    require("numba_cuda", "Compiling a GPU kernel")
    lent = "row_stack" not in vars(np)
    if lent:
        vars(np)["row_stack"] = lambda arrays: np.vstack(arrays)
    try:
        _refresh()
    finally:
        if lent:
            del vars(np)["row_stack"]
    return importlib.import_module("numba.cuda")


def intrinsic(typing: Callable[..., Any]) -> Any:
    """numba's, but known at once: a module's member is first looked up in the middle of typing a kernel."""
    from numba.cuda import extending

    declared = extending.intrinsic(typing)
    _refresh()
    return declared


def _refresh() -> None:
    target = require("numba.cuda.descriptor", "Compiling a GPU kernel").cuda_target
    target.typing_context.refresh()
    target.target_context.refresh()


@contextlib.contextmanager
def targeting(capability: tuple[int, int]) -> Iterator[None]:
    """Holds the compiler's lock, and has device functions compiled for `capability`.

    numba-cuda asks the current device even in `compile_ptx(cc=...)`, which fails where there is none.
    """
    load()
    from numba.cuda import dispatcher
    from numba.cuda.core.compiler_lock import global_compiler_lock

    from .shortcuts import shortcuts

    card = SimpleNamespace(compute_capability=capability)
    with global_compiler_lock, contextlib.ExitStack() as stack:
        for owner, name, value in [(dispatcher, "get_current_device", lambda: card), *shortcuts()]:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        if gc.isenabled():
            gc.disable()  # the compiler's many small objects would set off collection after collection
            stack.callback(gc.enable)
        yield
