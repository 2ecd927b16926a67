"""Softmax's kernels, forward and backward. Each direction takes two statistics of a column, and then rescales it.

Forward, they are the peak and the sum of exp(x - peak), which join as in Milakov and Gimelshein's online softmax.
Backward, they are the sums of y * d_y and of y. The second would be 1, but dividing by it undoes most of the harm of
a y that was rounded to half precision.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy import int32

from ...._cuda.language import WARP, Array, Index, Kernel, Number, SharedMemory, cuda, device_function
from ...._cuda.language.primitives import exp, load, load_vectors, reciprocal, shuffle, store, store_vectors, unpack
from ...._cuda.tiles.chunks import quotient
from ...._cuda.tiles.columns import Seat, Seating, column_finder, find_seat

MAX_WARPS = 16

Statistics = tuple[Number, Number]


class Variant(NamedTuple):
    """What is fixed when a kernel is compiled, beside the types of its arguments."""

    backward: bool
    number: str
    rank: int  # of the columns
    contiguous: bool  # whether the axis is
    width: int  # of one access, along the axis
    size: int  # values that a thread holds
    min_blocks: int


class Cell(NamedTuple):
    """One direction's mathematics, on a thread's values and cotangents."""

    empty: Statistics
    measure: Any  # (values, d_y, how many are real) -> statistics; it may change the values
    join: Any  # (statistics, statistics) -> statistics, the same either way round
    finish: Any  # (values, d_y, their statistics, the column's): leaves the results in the values


def _forward_cell(real: Any, size: int) -> Cell:
    masked, lowest = real(-math.inf), np.finfo(real).min  # a finite peak, so that masked values give 0 and not NaN

    @device_function
    def measure(x: Array, d_y: Array, count: int) -> Statistics:
        peak, total = lowest, real(0)
        for i in range(size):
            x[i] = x[i] if i < count else masked
            peak = max(peak, x[i])
        for i in range(size):
            x[i] = exp(x[i] - peak)
            total += x[i]
        return peak, total

    @device_function
    def join(one: Statistics, other: Statistics) -> Statistics:
        high, low = (one, other) if one[0] > other[0] else (other, one)
        return high[0], high[1] + low[1] * exp(low[0] - high[0])

    @device_function
    def finish(weights: Array, d_y: Array, own: Statistics, whole: Statistics) -> None:
        scale = exp(own[0] - whole[0]) * reciprocal(whole[1])
        for i in range(size):
            weights[i] *= scale

    return Cell((lowest, real(0)), measure, join, finish)


def _backward_cell(real: Any, size: int) -> Cell:
    @device_function
    def measure(y: Array, d_y: Array, count: int) -> Statistics:
        weighted, total = real(0), real(0)
        for i in range(size):
            weighted += y[i] * d_y[i]
            total += y[i]
        return weighted, total

    @device_function
    def join(one: Statistics, other: Statistics) -> Statistics:
        return one[0] + other[0], one[1] + other[1]

    @device_function
    def finish(y: Array, d_y: Array, own: Statistics, whole: Statistics) -> None:
        mean = real(0) if whole[1] == real(0) else whole[0] * reciprocal(whole[1])  # a wide float16 y can be all 0
        for i in range(size):
            y[i] *= d_y[i] - mean

    return Cell((real(0), real(0)), measure, join, finish)


def softmax_kernel(variant: Variant) -> Kernel:
    real, contiguous, width, size = np.dtype(variant.number).type, variant.contiguous, variant.width, variant.size
    empty, measure, join, finish = (_backward_cell if variant.backward else _forward_cell)(real, size)
    find_column, axis, accesses = column_finder(variant.rank), variant.rank + 1, size // width

    shared = SharedMemory()
    shared_statistics = shared.array((2, WARP), real)

    @device_function
    def join_segments(own: Statistics, seat: Seat) -> Statistics:
        """The statistics of all the threads of a column, for each of them. Once a kernel."""
        lane, distance = cuda.threadIdx.x & (WARP - 1), int32(seat.lane_stride)
        while distance < seat.lanes * seat.lane_stride:
            own = join(own, (shuffle(own[0], lane ^ distance), shuffle(own[1], lane ^ distance)))
            distance = int32(2 * distance)
        if seat.segments > seat.lanes:
            mine = shared_statistics(cuda.threadIdx.x >> 5)
            mine[0, lane], mine[1, lane] = own
            cuda.syncthreads()
            own = empty
            for warp in range(cuda.blockDim.x >> 5):
                own = join(own, (shared_statistics(warp)[0, lane], shared_statistics(warp)[1, lane]))
        return own

    @device_function
    def locate(seat: Seat, column: Index, start: int, end: int) -> tuple[Index, int]:
        """Where this thread's accesses to the tile at `start` begin, and how many there are. Segments take turns."""
        position, spacing = start + seat.segment * width, seat.segments * width
        left = min(max(end - position, 0), accesses * spacing) if seat.active else 0
        return (*column, position), quotient(left + spacing - 1, spacing)

    @device_function
    def read_tile(values: Array, d: Array, x: Array, d_y: Array, seat: Seat, index: Index, count: int) -> Statistics:
        fetched_x = load_vectors(x, index, axis, seat.segments * width, count, accesses, width)
        fetched_d = load_vectors(d_y, index, axis, seat.segments * width, count, accesses, width)
        unpack(values, fetched_x)
        unpack(d, fetched_d)
        return measure(values, d, count * width)

    def softmax(
        seating: Seating, chunk_steps: int, x: Array, d_y: Array, known: Array, out: Array, found: Array
    ) -> None:
        """A block owns some columns of one chunk of the axis. Backward, `x` is the output and `out` the gradient.

        Columns that fit one tile stay in registers from reading to writing. Longer ones take two launches: the first
        has no `out`, and writes each chunk's statistics to `found`; the second gets them as `known`.
        """
        chunk = 0 if known is None and found is None else quotient(cuda.blockIdx.x, seating.blocks)
        seat = find_seat(seating, cuda.blockIdx.x - chunk * seating.blocks, seating.lane_bits, contiguous)
        column, spacing, tile = (0, *find_column(seat.column, x.shape)), seat.segments * width, seat.segments * size
        first = chunk * chunk_steps
        end = min(first + chunk_steps, x.shape[axis])
        values, d, whole = cuda.local.array(size, real), cuda.local.array(size, real), empty

        if found is not None:
            for step in range(0, end - first, tile):
                index, count = locate(seat, column, first + step, end)
                whole = join(whole, read_tile(values, d, x, d_y, seat, index, count))
            whole, writes = join_segments(whole, seat), seat.active & (seat.segment == 0)
            store(found, (0, chunk, seat.column), whole[0], writes)
            store(found, (1, chunk, seat.column), whole[1], writes)
        elif known is not None:
            for other in range(seat.segment, known.shape[1], seat.segments):
                theirs = (
                    load(known, (0, other, seat.column), seat.active),
                    load(known, (1, other, seat.column), seat.active),
                )
                whole = join(whole, theirs)
            whole = join_segments(whole, seat)
            for step in range(0, end - first, tile):
                index, count = locate(seat, column, first + step, end)
                finish(values, d, read_tile(values, d, x, d_y, seat, index, count), whole)
                store_vectors(out, index, axis, spacing, count, accesses, width, values)
        else:
            index, count = locate(seat, column, 0, end)
            own = read_tile(values, d, x, d_y, seat, index, count)
            finish(values, d, own, join_segments(own, seat))
            store_vectors(out, index, axis, spacing, count, accesses, width, values)

    return Kernel(softmax, shared, MAX_WARPS, variant.min_blocks)
