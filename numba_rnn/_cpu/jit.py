"""Compiles CPU kernels: one signature for arrays of any strides, cached on disk."""

import contextlib
import hashlib
import warnings
from collections.abc import Callable, Hashable
from typing import Any

import numba
import numpy as np
from numba import types
from numba.core.caching import FunctionCache

from .._core.digests import reach_digest, source_digest
from .._core.notices import compiling
from .._core.stack import with_deep_stack

# Sums may be reordered, so that they vectorise, but infinities and NaN keep their meaning.
OPTIONS: dict[str, Any] = dict(error_model="numpy", fastmath={"contract", "reassoc", "nsz"})

allocating_helper = numba.njit(forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, **OPTIONS)
# With no reference counts: a view of an array that the threads share would otherwise cost two contended atomics.
_HELPER = OPTIONS | dict(forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False)
helper = numba.njit(**_HELPER)
# A user's arithmetic keeps its order, as it does on a GPU.
_ORDERED = dict(fastmath={"contract"})
ordered_helper = numba.njit(**_HELPER | _ORDERED)
# One with no reference counts may not return a view, unless it is pasted into its caller.
viewing_helper = numba.njit(inline="always", **OPTIONS)


def array(dtype: Any, ndim: int, writable: bool = False) -> Any:
    return types.Array(numba.from_dtype(np.dtype(dtype)), ndim, "A", readonly=not writable)


class _ForgivingCache(FunctionCache):
    """numba's own lets a damaged file or a full disk fail the call, in every later process too."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return super().load_overload(signature, context)
        except Exception:  # unpickling damaged bytes can raise anything
            with contextlib.suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        try:
            super().save_overload(signature, compiled)
        except Exception as error:  # saving reads the index, which may be damaged and also read-only
            warnings.warn(
                f"numba_rnn cannot write to {self.cache_path} ({error}), so every process will compile its kernels "
                "again. Set NUMBA_CACHE_DIR to a folder that it can write to.",
                stacklevel=1,
            )


def compile_kernel(
    function: Callable[..., None],
    variant: Hashable,
    *parameters: Any,
    allocates: bool = False,
    keeps_order: bool = False,
) -> Callable[..., None]:
    """A kernel for `Threads.run`, whose parameters after the range of tasks have the given types."""
    # numba names its cache files after the function, and watches only the function's own file. A name of their own
    # keeps processes that compile different variants apart, and makes a changed helper count.
    # Overloads are not reached by name, so their source counts too.
    sources = reach_digest(function), *(source_digest(f"{__package__}.{name}") for name in ("primitives", "vectors"))
    function.__qualname__ = f"{function.__name__}_{hashlib.sha256(repr((variant, sources)).encode()).hexdigest()[:16]}"
    options = OPTIONS | _ORDERED if keeps_order else OPTIONS
    kernel = numba.njit(nogil=True, no_cfunc_wrapper=True, _nrt=allocates, **options)(function)
    with contextlib.suppress(RuntimeError, OSError):  # nowhere to write
        kernel._cache = _ForgivingCache(function)
    with compiling(f"{function.__name__} for the CPU"):
        with_deep_stack(kernel.compile, types.void(types.int64, types.int64, *parameters))
    kernel.disable_compile()
    return kernel
