"""The weight's gradient: the sum over all steps of the outer product of the state before a step and a gate's gradient.

It needs no order, so it stays out of the time loop, and shares out steps rather than sequences.
"""

from typing import NamedTuple

import numpy as np
from numpy import float32, uint32

from ..._core.sequences import Sequences
from ..._cuda.language import Array, Device, Kernel, cuda, device_function, unrolled
from ..._cuda.language.matrix import KINDS, QUAD, QUADS, mma, pack, per_word
from ..._cuda.language.primitives import clear, load_patch, store_patch, unpack
from ..._cuda.language.views import in_vectors, permuted, sliced
from ..._cuda.tiles.chunks import Chunk, chunk_by_id
from ..._cuda.tiles.indices import div32, divmod32, lane_id, warp_id
from ..sums import add_groups

WARPS, MIN_BLOCKS = 4, 4
LONGEST_SHARE = 2**15  # in steps. Tensor cores round their sums towards zero, which shows in much longer ones.


class Outer(NamedTuple):
    acc_dtype: str
    operand: str
    aligned: bool
    width: int  # a warp's tile is eight times this, square


def sum_over_steps(device: Device, out: Array, left: Array, right: Array, operand: str) -> None:
    """`out = left.T @ right` by the library, for matrices with a row for each step."""
    for first in range(0, left.shape[0], LONGEST_SHARE):
        tall, wide = (sliced(device, factor, 0, first, first + LONGEST_SHARE) for factor in (left, right))
        device.multiply(out, permuted(device, tall, 1, 0), wide, operand, adds=first > 0)


def sum_outer_products(
    device: Device, gradient: Array, y: Array, d_x: Array, initial_state: Array, sequences: Sequences, operand: str,
    acc_dtype: str,
) -> None:  # fmt: skip
    """Fills `gradient`, (weight heads, size, size), from `y` and `d_x`, each (batch, time, heads, size)."""
    batch, time, heads, size = y.shape
    width = 2 if size <= 16 else 4
    tiles = heads * (-(-size // (QUADS * width))) ** 2
    # As many shares as fill the card once, each with several chunks, so that uneven ones even out.
    shares = max(device.multiprocessors * WARPS * MIN_BLOCKS // tiles, 1)
    chunk_steps = 256 if batch * time >= 1024 * shares else 64
    chunks = sequences.chunks(chunk_steps)
    shares = max(min(max(shares, batch * time // LONGEST_SHARE), chunks), 1)

    partials = device.scratch((heads * shares, size, size), acc_dtype)
    by_head = device.view(partials, (heads, shares, size, size), (shares * partials.strides[0], *partials.strides))
    variant = Outer(acc_dtype, operand, in_vectors(device, 4, y, d_x), width)
    arguments = y, d_x, initial_state, by_head, sequences, chunk_steps, chunks
    device.launch(weight_kernel, variant, -(-tiles * shares // WARPS), WARPS, *arguments)
    add_groups(device, gradient, partials, 0, acc_dtype)


def weight_kernel(variant: Outer) -> Kernel:
    real = np.dtype(variant.acc_dtype).type
    width = variant.width
    vector = variant.width if variant.aligned else 1
    on_tensor_cores = variant.operand in KINDS
    kind = KINDS.get(variant.operand, 0)
    per = per_word(variant.operand)
    side = QUADS * width
    tiles = width // 2
    double = 2 * width
    piece = 2 * per
    steps = 32 // width // (1 if per == 2 and variant.aligned else 2)  # that a lane loads at once
    operand_values = piece * width
    cells = width * double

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
        lane = lane_id()
        size = y.shape[3]
        row = top + lane // QUAD * width
        column = left + lane % QUAD * double
        time = chunk.origin + chunk.direction * step
        direction = chunk.direction
        count = chunk.steps - step
        before = cuda.local.array((steps, width), real)
        after = cuda.local.array((steps, double), real)
        earlier = chunk.row, time - direction, head, row
        unpack(
            before,
            load_patch(
                y,
                earlier,
                direction=direction,
                rows=count,
                columns=size - row,
                height=steps,
                width=width,
                vector=vector,
            ),
        )
        unpack(
            after,
            load_patch(
                d_x,
                (chunk.row, time, head, column),
                direction=direction,
                rows=count,
                columns=size - column,
                height=steps,
                width=double,
                vector=vector,
            ),
        )
        for i in unrolled(steps):
            add_outer(sums, before[i], after[i])

    @device_function
    def add_by_mma(sums: Array, y: Array, d_x: Array, chunk: Chunk, first: int, head: int, top: int, left: int) -> None:
        """The depth is time. Each lane of a quad takes its own steps, and turns them into words without leaving it."""
        lane = lane_id()
        size = y.shape[3]
        row = top + lane // QUAD * width
        column = left + lane // QUAD * width
        step = first + lane % QUAD * steps
        time = chunk.origin + chunk.direction * step
        direction = chunk.direction
        count = chunk.steps - step
        before = cuda.local.array((steps, width), float32)
        after = cuda.local.array((steps, width), float32)
        earlier = chunk.row, time - direction, head, row
        unpack(
            before,
            load_patch(
                y,
                earlier,
                direction=direction,
                rows=count,
                columns=size - row,
                height=steps,
                width=width,
                vector=vector,
            ),
        )
        unpack(
            after,
            load_patch(
                d_x,
                (chunk.row, time, head, column),
                direction=direction,
                rows=count,
                columns=size - column,
                height=steps,
                width=width,
                vector=vector,
            ),
        )
        tall = cuda.local.array((tiles, 2, 2, per), float32)
        wide = cuda.local.array((width, piece), float32)
        tall_words = cuda.local.array(double, uint32)
        wide_words = cuda.local.array(double, uint32)
        for start in unrolled(0, steps, piece):
            for i in range(piece):
                for j in range(width):
                    tall[j // 2, i // per, j % 2, i % per] = before[start + i, j]
                    wide[j, i] = after[start + i, j]
            pack(kind, tall_words, tall, operand_values)
            pack(kind, wide_words, wide, operand_values)
            mma(kind, sums, tall_words, wide_words, rows=tiles, columns=width)

    add_steps, stride = (add_by_mma, QUAD * steps) if on_tensor_cores else (add_by_multiply_add, steps)

    def rnn_weight_gradient(
        y: Array, d_x: Array, initial_state: Array, partials: Array, sequences: Sequences, chunk_steps: int, chunks: int
    ) -> None:
        """A warp owns a tile of one head's gradient, for one share of the chunks: (heads, shares, size, size)."""
        heads, shares, size, _ = partials.shape
        lane = lane_id()
        across = div32(size + side - 1, side)
        job = cuda.blockIdx.x * WARPS + warp_id()
        band = div32(job, across)
        matrix = div32(band, across)
        share, head = divmod32(matrix, heads)
        top = (band - matrix * across) * side
        left = (job - band * across) * side
        row = top + lane // QUAD * width
        column = left + lane % QUAD * double

        sums = cuda.local.array((tiles, width, 4), real)
        values = cuda.local.array(double, real)
        clear(sums, cells)
        for chunk_id in range(share, chunks if share < shares else 0, shares):
            chunk = chunk_by_id(sequences, chunk_id, chunk_steps)
            opens = chunk.first_step == 0
            if initial_state is not None and opens and chunk.steps > 0:
                state = cuda.local.array(width, real)
                first = (chunk.row, chunk.origin, head, column)
                unpack(state, load_patch(initial_state, (chunk.sequence, head, row), columns=size - row, width=width))
                unpack(values, load_patch(d_x, first, columns=size - column, width=double, vector=vector))
                add_outer(sums, state, values)
            for step in range(1 if opens else 0, chunk.steps, stride):
                add_steps(sums, y, d_x, chunk, step, head, top, left)

        for i in range(width):
            for j in range(double):
                values[j] = sums[i // 2, j % width, i % 2 * 2 + j // width]
            count = size - column if (row + i < size) & (share < shares) else 0
            store_patch(partials, (head, share, row + i, column), values, columns=count, width=double, vector=vector)

    return Kernel(rnn_weight_gradient, max_warps=WARPS, min_blocks=MIN_BLOCKS if real == float32 else 2)
