"""Brings arrays to and from the type that a CPU kernel works in, with no copy where they have it already."""

import ctypes
import math
import mmap
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

CACHE_LINE = 64
_HUGE_PAGE = 2 * 2**20
_OFTEN_FRESH = 4 * 2**20  # the C library often hands blocks this large back, so that every page faults again


def source(array: Any, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """`array` in the type `dtype`; for None, zeros of `shape` that take no memory."""
    if array is None:
        return np.ndarray(shape, dtype, bytes(16), strides=(0,) * len(shape))
    return np.asarray(array) if array.dtype == dtype and array.flags.aligned else np.array(array, dtype)


def target(array: Any, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """Where a kernel writes what belongs in `array`: itself if it has the type `dtype`. For None, one of `shape`."""
    if array is None:
        return np.empty(shape, dtype)
    if array.nbytes >= _OFTEN_FRESH:
        _ask_for_huge_pages(array)
    return array if array.dtype == dtype else np.zeros_like(array, dtype)


def aligned(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Zeros that start a line of the cache, since a vector that straddles two takes twice the accesses."""
    room = np.zeros(math.prod(shape) * np.dtype(dtype).itemsize + CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, room, -room.ctypes.data % CACHE_LINE)


def deliver(array: Any, value: np.ndarray) -> None:
    """Puts `value` in `array`, unless it is there already or `array` is None."""
    if array is not None and array is not value:
        with np.errstate(over="ignore"):
            array[...] = value if array.dtype.kind == "c" else value.real


def _ask_for_huge_pages(array: np.ndarray) -> None:
    """NumPy does this for its own arrays, and torch does not. Faults on small pages can cost half as much as a scan."""
    if hasattr(mmap, "MADV_HUGEPAGE"):
        start, end = byte_bounds(array)
        start += -start % _HUGE_PAGE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_HUGEPAGE)
