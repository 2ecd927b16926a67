"""The weight's gradient: the sum over all steps of the outer product of the state before a step and x's gradient.

It needs no order, so it stays out of the time loop, and shares out steps rather than sequences.
"""

from typing import NamedTuple

import numpy as np
from numpy import float32, uint32

from ...._core.sequences import Sequences
from ...._cuda.language import WARP, Array, Kernel, cuda, device_function, unrolled
from ...._cuda.language.matrix import KINDS, QUAD, QUADS, mma, pack, per_word
from ...._cuda.language.primitives import clear, load_patch, store_patch, unpack
from ...._cuda.tiles.chunks import Chunk, chunk_in_slot, quotient

WARPS, MIN_BLOCKS = 4, 4


class Outer(NamedTuple):
    number: str
    operand: str
    aligned: bool
    width: int  # a warp's tile is eight times this, square


def weight_kernel(variant: Outer) -> Kernel:
    real, width, vector = np.dtype(variant.number).type, variant.width, variant.width if variant.aligned else 1
    on_tensor_cores, kind, per = variant.operand in KINDS, KINDS.get(variant.operand, 0), per_word(variant.operand)
    side, tiles, double, piece = QUADS * width, width // 2, 2 * width, 2 * per
    steps = 32 // width // (1 if per == 2 and variant.aligned else 2)  # that a lane loads at once
    operand_values, cells = piece * width, width * double

    @device_function
    def add_outer(sums: Array, before: Array, after: Array) -> None:
        """In the layout of `mma`'s results, which here is `width` adjacent rows of twice as many adjacent columns."""
        for i in range(width):
            for j in range(double):
                sums[i // 2, j % width, i % 2 * 2 + j // width] += before[i] * after[j]

    @device_function
    def add_by_multiply_add(
        sums: Array, y: Array, d_x: Array, chunk: Chunk, step: int, head: int, top: int, left: int
    ) -> None:
        lane, size = cuda.threadIdx.x & (WARP - 1), y.shape[3]
        row, column = top + lane // QUAD * width, left + lane % QUAD * double
        time, direction, count = chunk.origin + chunk.direction * step, chunk.direction, chunk.steps - step
        before, after = cuda.local.array((steps, width), real), cuda.local.array((steps, double), real)
        earlier = chunk.row, time - direction, head, row
        unpack(before, load_patch(y, earlier, direction, count, size - row, steps, width, vector))
        unpack(
            after,
            load_patch(d_x, (chunk.row, time, head, column), direction, count, size - column, steps, double, vector),
        )
        for i in unrolled(steps):
            add_outer(sums, before[i], after[i])

    @device_function
    def add_by_mma(sums: Array, y: Array, d_x: Array, chunk: Chunk, first: int, head: int, top: int, left: int) -> None:
        """The depth is time. Each lane of a quad takes its own steps, and turns them into words without leaving it."""
        lane, size = cuda.threadIdx.x & (WARP - 1), y.shape[3]
        row, column, step = top + lane // QUAD * width, left + lane // QUAD * width, first + lane % QUAD * steps
        time, direction, count = chunk.origin + chunk.direction * step, chunk.direction, chunk.steps - step
        before, after = cuda.local.array((steps, width), float32), cuda.local.array((steps, width), float32)
        earlier = chunk.row, time - direction, head, row
        unpack(before, load_patch(y, earlier, direction, count, size - row, steps, width, vector))
        unpack(
            after,
            load_patch(d_x, (chunk.row, time, head, column), direction, count, size - column, steps, width, vector),
        )
        tall, wide = cuda.local.array((tiles, 2, 2, per), float32), cuda.local.array((width, piece), float32)
        tall_words, wide_words = cuda.local.array(double, uint32), cuda.local.array(double, uint32)
        for start in unrolled(0, steps, piece):
            for i in range(piece):
                for j in range(width):
                    tall[j // 2, i // per, j % 2, i % per], wide[j, i] = before[start + i, j], after[start + i, j]
            pack(kind, tall_words, tall, operand_values)
            pack(kind, wide_words, wide, operand_values)
            mma(kind, sums, tall_words, wide_words, tiles, width)

    add_steps, stride = (add_by_mma, QUAD * steps) if on_tensor_cores else (add_by_multiply_add, steps)

    def rnn_weight_gradient(
        y: Array, d_x: Array, initial_state: Array, partials: Array, sequences: Sequences, chunk_steps: int, slots: int
    ) -> None:
        """A warp owns a tile of one head's gradient, for one share of the chunks: (heads, shares, size, size)."""
        (heads, shares, size, _), lane = partials.shape, cuda.threadIdx.x & (WARP - 1)
        across, job = quotient(size + side - 1, side), cuda.blockIdx.x * WARPS + (cuda.threadIdx.x >> 5)
        band = quotient(job, across)
        matrix = quotient(band, across)
        share = quotient(matrix, heads)
        head, top, left = matrix - share * heads, (band - matrix * across) * side, (job - band * across) * side
        row, column = top + lane // QUAD * width, left + lane % QUAD * double

        sums, values = cuda.local.array((tiles, width, 4), real), cuda.local.array(double, real)
        clear(sums, cells)
        for slot in range(share, slots if share < shares else 0, shares):
            chunk = chunk_in_slot(sequences, slot, chunk_steps)
            opens = chunk.first_step == 0
            if initial_state is not None and opens and chunk.steps > 0:
                state, first = cuda.local.array(width, real), (chunk.row, chunk.origin, head, column)
                unpack(state, load_patch(initial_state, (chunk.sequence, head, row), 1, 1, size - row, 1, width, 1))
                unpack(values, load_patch(d_x, first, 1, 1, size - column, 1, double, vector))
                add_outer(sums, state, values)
            for step in range(1 if opens else 0, chunk.steps, stride):
                add_steps(sums, y, d_x, chunk, step, head, top, left)

        for i in range(width):
            for j in range(double):
                values[j] = sums[i // 2, j % width, i % 2 * 2 + j // width]
            count = size - column if (row + i < size) & (share < shares) else 0
            store_patch(partials, (head, share, row + i, column), 1, 1, count, 1, double, vector, values)

    return Kernel(rnn_weight_gradient, max_warps=WARPS, min_blocks=MIN_BLOCKS if real == float32 else 2)
