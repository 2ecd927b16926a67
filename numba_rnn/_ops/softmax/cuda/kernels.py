"""Softmax's kernels, forward and backward. Each direction takes two statistics of a column, and then rescales it.

Forward, they are the peak and the sum of exp(x - peak), which join as in Milakov and Gimelshein's online softmax.
Backward, they are the sums of y * d_y and of y. The second would be 1, but dividing by it undoes most of the harm of
a y that was rounded to half precision.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy import int32

from ...._cuda.language import WARP, Array, Index, Kernel, Scalar, SharedMemory, cuda, device_function
from ...._cuda.language.primitives import exp, load, load_run, reciprocal, shuffle, store, store_run, unpack
from ...._cuda.tiles.columns import ThreadLayout, ThreadPosition, column_finder, thread_position
from ...._cuda.tiles.indices import div32, lane_id, warp_id

MAX_WARPS = 16

Statistics = tuple[Scalar, Scalar]


class Variant(NamedTuple):
    """What is fixed when a kernel is compiled, beside the types of its arguments."""

    backward: bool
    acc_dtype: str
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
    masked = real(-math.inf)
    lowest = np.finfo(real).min  # a finite peak, so that masked values give 0 and not NaN

    @device_function
    def measure(x: Array, d_y: Array, count: int) -> Statistics:
        peak = lowest
        total = real(0)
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
        weighted = real(0)
        total = real(0)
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
    real = np.dtype(variant.acc_dtype).type
    contiguous = variant.contiguous
    width = variant.width
    size = variant.size
    empty, measure, join, finish = (_backward_cell if variant.backward else _forward_cell)(real, size)
    find_column = column_finder(variant.rank)
    axis = variant.rank + 1
    accesses = size // width

    shared = SharedMemory()
    shared_statistics = shared.array((2, WARP), real)

    @device_function
    def join_segments(mine: Statistics, own: ThreadPosition) -> Statistics:
        """The statistics of all the threads of a column, for each of them. Once a kernel."""
        lane = lane_id()
        distance: Any = int32(own.lane_stride)
        while distance < own.lanes * own.lane_stride:
            mine = join(mine, (shuffle(mine[0], lane ^ distance), shuffle(mine[1], lane ^ distance)))
            distance = int32(2 * distance)
        if own.segments > own.lanes:
            table = shared_statistics(warp_id())
            table[0, lane], table[1, lane] = mine
            cuda.syncthreads()
            mine = empty
            for warp in range(cuda.blockDim.x >> 5):
                mine = join(mine, (shared_statistics(warp)[0, lane], shared_statistics(warp)[1, lane]))
        return mine

    @device_function
    def locate(own: ThreadPosition, column: Index, start: int, end: int) -> tuple[Index, int]:
        """Where this thread's accesses to the tile at `start` begin, and how many there are. Segments take turns."""
        position = start + own.segment * width
        spacing = own.segments * width
        left = min(max(end - position, 0), accesses * spacing) if own.active else 0
        return (*column, position), div32(left + spacing - 1, spacing)

    @device_function
    def read_tile(
        values: Array, d: Array, x: Array, d_y: Array, own: ThreadPosition, index: Index, count: int
    ) -> Statistics:
        fetched_x = load_run(
            x, index, axis=axis, direction=own.segments * width, count=count, size=accesses, width=width
        )
        fetched_d = load_run(
            d_y, index, axis=axis, direction=own.segments * width, count=count, size=accesses, width=width
        )
        unpack(values, fetched_x)
        unpack(d, fetched_d)
        return measure(values, d, count * width)

    def softmax(
        layout: ThreadLayout, chunk_steps: int, x: Array, d_y: Array, known: Array, out: Array, found: Array
    ) -> None:
        """A block owns some columns of one chunk of the axis. Backward, `x` is the output and `out` the gradient.

        Columns that fit one tile stay in registers from reading to writing. Longer ones take two launches: the first
        has no `out`, and writes each chunk's statistics to `found`; the second gets them as `known`.
        """
        chunk = 0 if known is None and found is None else div32(cuda.blockIdx.x, layout.blocks)
        own = thread_position(layout, cuda.blockIdx.x - chunk * layout.blocks, layout.lane_bits, contiguous)
        column = (0, *find_column(own.column, x.shape))
        spacing = own.segments * width
        tile = own.segments * size
        first = chunk * chunk_steps
        end = min(first + chunk_steps, x.shape[axis])
        values = cuda.local.array(size, real)
        d = cuda.local.array(size, real)
        whole = empty

        if found is not None:
            for step in range(0, end - first, tile):
                index, count = locate(own, column, first + step, end)
                whole = join(whole, read_tile(values, d, x, d_y, own, index, count))
            whole = join_segments(whole, own)
            writes = own.active & (own.segment == 0)
            store(found, (0, chunk, own.column), whole[0], writes)
            store(found, (1, chunk, own.column), whole[1], writes)
        elif known is not None:
            for other in range(own.segment, known.shape[1], own.segments):
                theirs = (
                    load(known, (0, other, own.column), own.active),
                    load(known, (1, other, own.column), own.active),
                )
                whole = join(whole, theirs)
            whole = join_segments(whole, own)
            for step in range(0, end - first, tile):
                index, count = locate(own, column, first + step, end)
                finish(values, d, read_tile(values, d, x, d_y, own, index, count), whole)
                store_run(out, index, values, axis=axis, direction=spacing, count=count, size=accesses, width=width)
        else:
            index, count = locate(own, column, 0, end)
            mine = read_tile(values, d, x, d_y, own, index, count)
            finish(values, d, mine, join_segments(mine, own))
            store_run(out, index, values, axis=axis, direction=spacing, count=count, size=accesses, width=width)

    return Kernel(softmax, shared, MAX_WARPS, variant.min_blocks)
