"""Copies by the *tensor memory accelerator* (TMA), from compute capability 9.0 on. See `tma_lowering`.

A whole warp makes each call, and one instruction moves a whole tile of `wgmma`'s. The array has four axes, holds
bfloat16, is one that the `Kernel` names as `mapped`, and passes `is_mappable`. The tile's corner is `array[index]`, and
its rows run along axis 1. Beyond so many `rows`, or beyond the array's columns, it reads as 0 and is not written.
"""

import math

import numpy as np

from ..._core.dtypes import numpy_dtype
from . import VECTOR_BYTES, Array, Constant, Index, emulation, primitive
from .mbarriers import emulated
from .warpgroups import SIDE, swizzled_words, tile_values

MAPS = "numba_rnn_maps"  # a kernel's first parameter, which holds a *tensor map* of each of those arrays
MAP_BYTES = 128
CLIPPED = 2**30  # the length of a map's axis of rows
MOST_OFFSET = VECTOR_BYTES * (2**31 - 2**16)  # in bytes, of the start of a sequence's head


def is_mappable(array: Array, address: int) -> bool:
    """TMA takes contiguous rows, and aligned strides that are not negative."""
    by_row, by_step, by_head = (array.strides[axis] if array.shape[axis] > 1 else VECTOR_BYTES for axis in range(3))
    is_aligned = array.strides[3] == 2 and math.gcd(address, by_row, by_step, by_head) % VECTOR_BYTES == 0
    is_near = by_step < 2**31 and array.shape[0] * by_row + array.shape[2] * by_head < MOST_OFFSET
    return is_aligned and is_near and by_step > 0 and min(by_row, by_head) >= 0


@primitive
def tma_load(tile: Array, array: Array, index: Index, rows: int, barriers: Array, which: int) -> None:
    """Starts a copy to shared memory, for which the mbarrier's present phase waits."""
    if emulation.thread.lane == 0:
        part = _part(array, index, rows)
        values = np.zeros((SIDE, SIDE), np.uint16)
        values[: len(part), : part.shape[1]] = part
        _start(tile_values(tile), swizzled_words(values.view(np.uint32)), barriers, which)


@primitive
def tma_load_run(shared: Array, array: Array, index: Index, size: Constant, barriers: Array, which: int) -> None:
    """As `tma_load`, for `size` values of any array that are adjacent in memory, from `array[index]` on."""
    if emulation.thread.lane == 0:
        first = array.vector(index, VECTOR_BYTES // array.dtype.itemsize)
        values = np.lib.stride_tricks.as_strided(first, (size,))
        _start(shared.values.reshape(-1)[:size], values.copy(), barriers, which)


@primitive
def tma_store(array: Array, index: Index, rows: int, tile: Array, adds: Constant = 0) -> None:
    """Starts a copy from shared memory. The tile must stay as it is until `tma_wait`, as must the block.

    If it `adds`, each value is added to the array's and rounded, once this warp's stores but the last have landed.
    """
    if adds:
        tma_wait(1)
    if emulation.thread.lane == 0:
        emulation.thread.stores.append((_part(array, index, rows), tile_values(tile), adds))


@primitive
def tma_wait(pending: Constant = 0) -> None:
    """Waits until all of this warp's stores but the last `pending` have read their tiles."""
    stores = emulation.thread.stores
    while len(stores) > pending:
        part, tile, adds = stores.pop(0)
        values = swizzled_words(tile).view(np.uint16)[: len(part), : part.shape[1]]
        if adds:
            part.view(numpy_dtype("bfloat16"))[...] += values.view(numpy_dtype("bfloat16"))
        else:
            part[...] = values


def _part(array: Array, index: Index, rows: int) -> np.ndarray:
    values = array.values
    if not (getattr(array, "is_mapped", False) and values.size and is_mappable(values, values.ctypes.data)):
        raise IndexError(f"TMA has no map of an array of shape {values.shape} and strides {values.strides}")
    outer, first, head, column = index
    if rows <= 0:
        return np.zeros((0, 0), np.uint16)
    array[outer, first, head, 0], array[outer, first + rows - 1, head, 0]  # for their checks
    return values[outer, first : first + rows, head, column : column + SIDE].view(np.uint16)


def _start(target: np.ndarray, source: np.ndarray, barriers: Array, which: int) -> None:
    emulated(barriers, which).copies.append((target, source))
    target.view(np.uint8)[...] = 255
