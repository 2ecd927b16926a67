"""Seats threads on arrays that `as_columns` has viewed as (row, *columns, axis).

The threads of one column are its *segments*: some lanes of a warp, and perhaps the same lanes of the block's other
warps. Adjacent lanes follow whichever is contiguous, the columns or the axis.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from numpy import int32

from ..language import VECTOR_BYTES, WARP, Array, Index, Machine, cuda, device_function
from .chunks import quotient

MOST_COLUMNS = 2**31 - 2**16  # they are counted in 32 bits


class Seating(NamedTuple):
    """How a launch deals out the columns."""

    columns: int  # or vectors of adjacent columns
    blocks: int  # that cover them once
    lane_bits: int  # a column has 2 ** lane_bits lanes of a warp
    warps_along: int  # and this many warps: one, or the whole block


class Seat(NamedTuple):
    """One thread's place."""

    column: int
    active: bool  # threads beyond the last column idle, but take part in shuffles and barriers
    segment: int
    segments: int
    lanes: int  # of this warp in the same column
    lane_stride: int  # from each of them to the next
    peer: int  # which of the warp's columns this is


def ceil_div(amount: int, size: int) -> int:
    return -(-amount // size)


def power_above(amount: int) -> int:
    """The least power of two that is at least `amount`."""
    return 1 << max(amount - 1, 0).bit_length()


def count_columns(shape: Index) -> int:
    columns = math.prod(shape[1:-1])
    if columns > MOST_COLUMNS:
        raise ValueError(f"x has {columns} lines along the axis; expected at most {MOST_COLUMNS} on a GPU")
    return columns


def make_seating(columns: int, lanes: int, warps_along: int, most_warps: int) -> tuple[Seating, int]:
    """The seating, and the warps of a block."""
    needed = ceil_div(columns * lanes, WARP)
    abreast = 1 if warps_along > 1 else max(min(needed, most_warps), 1)
    return Seating(columns, ceil_div(needed, abreast), lanes.bit_length() - 1, warps_along), abreast * warps_along


def can_use_vectors(arrays: Sequence[Array], axis: int, width: int, machine: Machine) -> bool:
    """Whether every array divides into aligned vectors of `width` real values along `axis`, a negative number."""

    def divides(array: Array) -> bool:
        size, strides = width * array.itemsize, list(array.strides)
        if size > VECTOR_BYTES or array.dtype.kind == "c" or array.shape[axis] % width:
            return False
        return strides.pop(axis) == array.itemsize and math.gcd(machine.address(array), *strides) % size == 0

    return all(divides(array) for array in arrays if array is not None)


@device_function
def find_seat(seating: Seating, block: int, lane_bits: int, axis_contiguous: bool) -> Seat:
    """`lane_bits` repeats the seating's, so that a kernel can make it a constant."""
    lane, warp = int32(cuda.threadIdx.x & (WARP - 1)), int32(cuda.threadIdx.x >> 5)
    peer_bits = int32(5 - lane_bits)
    lanes: Any = int32(WARP >> peer_bits)
    peers = int32(1 << peer_bits)
    place = lane & (lanes - 1) if axis_contiguous else lane >> peer_bits
    peer: Any = int32(lane >> lane_bits if axis_contiguous else lane & (peers - 1))
    together = seating.warps_along > 1
    column: Any = int32((block if together else block * (cuda.blockDim.x >> 5) + warp) * peers + peer)
    segment: Any = int32(warp * lanes + place if together else place)
    segments: Any = int32(lanes * seating.warps_along)
    lane_stride: Any = int32(1 if axis_contiguous else peers)
    return Seat(column, column < seating.columns, segment, segments, lanes, lane_stride, peer)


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
        outer = quotient(column, shape[rank])
        return (*find_outer(outer, shape), column - outer * shape[rank])

    return find_column
