"""Lays threads out over arrays that `as_columns` has viewed as (row, *columns, axis).

The threads of one column are its *segments*: some lanes of a warp, and perhaps the same lanes of the block's other
warps. Adjacent lanes follow whichever is contiguous, the columns or the axis.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from numpy import int32

from ..language import VECTOR_BYTES, WARP, Array, Device, Index, cuda, device_function
from .indices import ceil_div, div32, lane_id, warp_id

MOST_COLUMNS = 2**31 - 2**16  # they are counted in 32 bits


class ThreadLayout(NamedTuple):
    """How a launch deals out the columns."""

    columns: int  # or vectors of adjacent columns
    blocks: int  # that cover them once
    lane_bits: int  # a column has 2 ** lane_bits lanes of a warp
    warps_along: int  # and this many warps: one, or the whole block


class ThreadPosition(NamedTuple):
    column: int
    active: bool  # threads beyond the last column idle, but take part in shuffles and barriers
    segment: int
    segments: int
    lanes: int  # of this warp in the same column
    lane_stride: int  # from each of them to the next
    peer: int  # which of the warp's columns this is


def count_columns(shape: Index) -> int:
    columns = math.prod(shape[1:-1])
    if columns > MOST_COLUMNS:
        raise ValueError(f"x has {columns} lines along the axis; expected at most {MOST_COLUMNS} on a GPU")
    return columns


def thread_layout(columns: int, lanes: int, warps_along: int, most_warps: int) -> tuple[ThreadLayout, int]:
    """The layout, and the warps of a block."""
    needed = ceil_div(columns * lanes, WARP)
    abreast = 1 if warps_along > 1 else max(min(needed, most_warps), 1)
    return ThreadLayout(columns, ceil_div(needed, abreast), lanes.bit_length() - 1, warps_along), abreast * warps_along


def can_use_vectors(arrays: Sequence[Array], axis: int, width: int, device: Device) -> bool:
    """Whether every array divides into aligned vectors of `width` real values along `axis`, a negative number."""

    def divides(array: Array) -> bool:
        size = width * array.itemsize
        strides = list(array.strides)
        if size > VECTOR_BYTES or array.dtype.kind == "c" or array.shape[axis] % width:
            return False
        return strides.pop(axis) == array.itemsize and math.gcd(device.address(array), *strides) % size == 0

    return all(divides(array) for array in arrays if array is not None)


@device_function
def thread_position(layout: ThreadLayout, block: int, lane_bits: int, axis_contiguous: bool) -> ThreadPosition:
    """`lane_bits` repeats the layout's, so that a kernel can make it a constant."""
    lane = int32(lane_id())
    warp = int32(warp_id())
    peer_bits = int32(5 - lane_bits)
    lanes: Any = int32(WARP >> peer_bits)
    peers = int32(1 << peer_bits)
    rank = lane & (lanes - 1) if axis_contiguous else lane >> peer_bits
    peer: Any = int32(lane >> lane_bits if axis_contiguous else lane & (peers - 1))
    together = layout.warps_along > 1
    column: Any = int32((block if together else block * (cuda.blockDim.x >> 5) + warp) * peers + peer)
    segment: Any = int32(warp * lanes + rank if together else rank)
    segments: Any = int32(lanes * layout.warps_along)
    lane_stride: Any = int32(1 if axis_contiguous else peers)
    return ThreadPosition(column, column < layout.columns, segment, segments, lanes, lane_stride, peer)


@functools.cache
def column_finder(rank: int) -> Callable[[int, Index], Index]:
    """A device function that gives the index of a column, in an array of that shape with `rank` axes of columns."""

    @device_function
    def innermost(column: int, shape: Index) -> Index:
        return (column,)

    if rank == 1:
        return innermost
    find_outer = column_finder(rank - 1)

    @device_function
    def find_column(column: int, shape: Index) -> Index:
        outer = div32(column, shape[rank])
        return (*find_outer(outer, shape), column - outer * shape[rank])

    return find_column
