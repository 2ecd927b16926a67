"""Multiplies states by a weight that is too large for one block, step after step, inside one kernel.

A *block group* runs a few sequences. The weight is cut into *shards* of columns, one for each member, which keeps it
in shared memory. In each step a member reads the whole state from an *exchange buffer* in global memory, which stays
in the L2 cache; multiplies; posts its units of the next state in a second buffer; and arrives at the group's barrier.
Each passing of that barrier is a *phase*.

Within a block, the warps of a warp group take turns at the *pieces* of the depth, 64 bytes of a state each. What does
not fit in shared memory is read from global memory in every step. Given more shards than multiprocessors, a member
takes several.
"""

from typing import Any

import numpy as np
from numpy import float32, uint32

from ..._cuda.language import WARP, Array, Scalar, SharedMemory, cuda, device_function, unrolled
from ..._cuda.language.matrix import KINDS, QUAD, QUADS, mma, multiply_add, to_tf32
from ..._cuda.language.primitives import clear, load_fresh, read_vector, signal, store, wait_for, write_vector
from ..._cuda.tiles.indices import divmod32, lane_id, warp_id
from ..._cuda.tiles.lanes import QUAD_LEVELS, sum_over_lanes
from .block_group_plan import BlockGroup
from .product import WARPS, Product, Shard, Workspace, per_vector


@device_function
def _nothing() -> None:
    """The exchange buffers and the counters start as zeros."""


@device_function
def _arrive(registers: Array, space: Workspace, shard: Shard, phase: int) -> None:
    """Tells the block group that this block has posted its units."""
    cuda.syncthreads()
    if cuda.threadIdx.x == 0:
        signal(space.counters, (shard.group_id, 0))


def block_group_product(group: BlockGroup) -> Product:
    operand, acc_dtype, rows, units, warp_groups, gates, _, pieces, stretch, ahead, resident = group
    real = np.dtype(acc_dtype).type
    vector = per_vector(operand)
    on_tensor_cores = operand in KINDS
    word, words = (uint32, 4) if on_tensor_cores else (real, vector)
    kind = KINDS.get(operand, 0)
    rounds = operand == "tf32"
    fits = resident == pieces
    splits = WARPS // warp_groups
    columns = gates * units
    wide = rows // warp_groups // QUADS
    eighths = columns // QUADS
    tall = -(-columns // 16)
    stride = -(-ahead // 3)
    cells = wide * (4 * tall if on_tensor_cores else columns)
    shared = SharedMemory(per_warp=False)
    shard_copy = shared.array((resident * splits, eighths, WARP * words), word)
    partials = shared.array((splits, rows, columns + 4), real)

    @device_function
    def load_shard(registers: Array, space: Workspace, shard: Shard) -> None:
        lane = lane_id()
        values = cuda.local.array(words, word)
        for piece in range(warp_id(), resident * splits, WARPS):
            for part in range(eighths):
                load_fresh(values, space.weights, (shard.head, shard.rank, piece, part, lane * vector))
                write_vector(shard_copy(), (piece, part, lane * words), words, values)

    @device_function
    def add_by_mma(sums: Array, state: Array, weights: Array, piece: int) -> None:
        """The weight is the left operand, two eighths to a tile. An odd last eighth fills both halves of its tile."""
        lane = lane_id()
        found = cuda.local.array((eighths, 4), uint32)
        if fits or piece < resident * splits:
            for part in unrolled(eighths):
                read_vector(found[part], shard_copy(), (piece, part, lane * words), words)
        else:
            for part in unrolled(eighths):
                load_fresh(found[part], weights, (piece, part, lane * vector))
        left = cuda.local.array((tall, 4), uint32)
        right = cuda.local.array((wide, 2), uint32)
        for half in unrolled(2):
            for i in unrolled(4 * tall):
                left[i // 4, i % 4] = found[min(i // 4 * 2 + i % 2, eighths - 1), 2 * half + i // 2 % 2]
            for n in range(wide):
                right[n, 0] = state[n, 2 * half]
                right[n, 1] = state[n, 2 * half + 1]
            mma(kind, sums, left, right, rows=tall, columns=wide)

    @device_function
    def add_by_multiply_add(sums: Array, state: Array, weights: Array, piece: int) -> None:
        """A lane holds a quarter of the piece for one sequence of each eight, and sums it for every column."""
        found = cuda.local.array((QUADS, words), word)
        quad_lane = cuda.threadIdx.x & (QUAD - 1)
        for part in unrolled(eighths):
            if fits or piece < resident * splits:
                for i in unrolled(QUADS):
                    read_vector(found[i], shard_copy(), (piece, part, (i * QUAD + quad_lane) * words), words)
            else:
                for i in unrolled(QUADS):
                    load_fresh(found[i], weights, (piece, part, (i * QUAD + quad_lane) * vector))
            multiply_add(sums[part], state, found, rows=wide, columns=QUADS, depth=words)

    add_piece: Any = add_by_mma if on_tensor_cores else add_by_multiply_add
    sum_type, sum_shape = (float32, (tall, wide, 4)) if on_tensor_cores else (real, (eighths, wide, QUADS))

    @device_function
    def fetch(state: Array, space: Workspace, buffer: int, piece: int, top: int) -> None:
        lane = lane_id()
        for n in unrolled(wide):  # a row that is not in use repeats the last that is, at no cost
            row = min(top + n * QUADS + lane // QUAD, space.batch - 1)
            load_fresh(state[n], space.exchange, (buffer, piece, row, lane % QUAD * vector))

    @device_function
    def multiply(registers: Array, space: Workspace, shard: Shard, phase: int) -> None:
        """Waits until every member has arrived `phase` times, and multiplies what they posted by a shard."""
        group_id = shard.group_id
        if cuda.threadIdx.x == 0:
            wait_for(space.counters, (group_id, 0), phase * space.members)
        cuda.syncthreads()

        warp = warp_id()
        lane = lane_id()
        buffer = 2 * group_id + (phase & 1)
        split = warp % splits
        top = warp // splits * wide * QUADS
        weights = space.weights[shard.head, shard.rank]
        if top < space.batch:
            sums = cuda.local.array(sum_shape, sum_type)
            state = cuda.local.array((ahead, wide, words), word)
            clear(sums, cells)
            # Loads that cross a loop's back edge are all waited for together, so each stretch is written out in full.
            # The barriers keep the assembler from moving them down to their use.
            for first in range(0, pieces, stretch):
                for i in unrolled(-ahead, stretch):
                    piece = (first + i) * splits + split
                    if i >= 0:
                        add_piece(sums, state[i % ahead], weights, piece)
                    if i + ahead < stretch:
                        fetch(state[i % ahead], space, buffer, piece + ahead * splits, top)
                        if (i >= -1) & (i % stride == stride - 1):
                            cuda.syncwarp()

            quad = lane // QUAD
            quad_lane = lane % QUAD
            for part in unrolled(eighths):
                for n in unrolled(wide):
                    for i in unrolled(2 if on_tensor_cores else QUADS):
                        if on_tensor_cores:
                            value = sums[part // 2, n, part % 2 * 2 + i]
                            partials()[split, top + n * QUADS + 2 * quad_lane + i, part * QUADS + quad] = value
                        else:
                            value = sum_over_lanes(sums[part, n, i], QUAD_LEVELS)
                            if quad_lane == i % QUAD:
                                partials()[split, top + n * QUADS + quad, part * QUADS + i] = value
        cuda.syncthreads()

    @device_function
    def result(phase: int, row: int, column: int) -> Scalar:
        """A shard's columns are its units for the first gate, then for the second, and so on."""
        total = partials()[0, row, column]
        for split in unrolled(1, splits):
            total += partials()[split, row, column]
        return total

    @device_function
    def post(
        space: Workspace, shard: Shard, size: int, phase: int, row: int, gate: int, unit: int, value: Scalar
    ) -> None:
        piece, within = divmod32(gate * ((size + QUADS - 1) & -QUADS) + unit, QUAD * vector)
        index = 2 * shard.group_id + (phase & 1), piece, row, within
        store(space.exchange, index, to_tf32(value) if rounds else value, (row >= 0) & (unit < size))

    return Product(shared, 1, _nothing, load_shard, post, _arrive, multiply, result, _nothing)
