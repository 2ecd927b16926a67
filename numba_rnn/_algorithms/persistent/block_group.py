"""Multiplies states by a weight that is too large for one block, step after step, inside one kernel.

A *team* of blocks runs a few sequences. The weight is cut into *slabs* of columns, one for each member, which keeps it
in shared memory. In each step a member reads the whole state from a *board* in global memory, which stays in the L2
cache; multiplies; posts its units of the next state on a second board; and signals. Only a team's own members meet.

Within a block, the warps of a group take turns at the *pieces* of the depth, 64 bytes of a state each. What does not
fit in shared memory is read from global memory in every step. Given more slabs than multiprocessors, a member takes
several.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy import float32, uint32

from ..._cuda.language import WARP, Array, Constant, Number, SharedMemory, cuda, device_function, unrolled
from ..._cuda.language.matrix import KINDS, QUAD, QUADS, mma, multiply_add, to_tf32
from ..._cuda.language.primitives import clear, load_fresh, read_vector, signal, store_patch, wait_for, write_vector
from ..._cuda.tiles.chunks import quotient
from ..._cuda.tiles.lanes import QUAD_LEVELS, sum_over_lanes
from .plan import WARPS, Team, Workspace, per_vector


class Functions(NamedTuple):
    shared: SharedMemory
    load_slab: Callable[..., None]
    multiply: Callable[..., None]
    product: Callable[[int, int], Number]
    post: Callable[..., None]


@device_function
def arrive(space: Workspace, team: int) -> None:
    """Tells the team that this block has posted its units."""
    cuda.syncthreads()
    if cuda.threadIdx.x == 0:
        signal(space.counters, (team, 0))


@device_function
def wait_for_team(space: Workspace, team: int, meetings: int) -> None:
    """Waits until every member has arrived `meetings` times. The block's own threads meet too."""
    if cuda.threadIdx.x == 0:
        wait_for(space.counters, (team, 0), meetings * space.members)
    cuda.syncthreads()


def team_functions(team: Team, width: Constant) -> Functions:
    """`width` is how many adjacent units a thread posts at once."""
    operand, number, (rows, units, groups), gates, _, pieces, stretch, ahead, resident = team
    real, vector, on_tensor_cores = np.dtype(number).type, per_vector(operand), operand in KINDS
    word, words = (uint32, 4) if on_tensor_cores else (real, vector)
    kind, rounds, fits, splits = KINDS.get(operand, 0), operand == "tf32", resident == pieces, WARPS // groups
    columns, wide = gates * units, rows // groups // QUADS
    eighths, tall, stride = columns // QUADS, -(-columns // 16), -(-ahead // 3)
    cells, shared = wide * (4 * tall if on_tensor_cores else columns), SharedMemory(per_warp=False)
    slab_copy = shared.array((resident * splits, eighths, WARP * words), word)
    partials = shared.array((splits, rows, columns + 4), real)

    @device_function
    def load_slab(space: Workspace, head: int, slab: int) -> None:
        """A barrier must lie between this and any `multiply`."""
        lane, values = cuda.threadIdx.x & (WARP - 1), cuda.local.array(words, word)
        for piece in range(cuda.threadIdx.x >> 5, resident * splits, WARPS):
            for part in range(eighths):
                load_fresh(values, space.weights, (head, slab, piece, part, lane * vector))
                write_vector(slab_copy(), (piece, part, lane * words), words, values)

    @device_function
    def add_by_mma(sums: Array, state: Array, weights: Array, piece: int) -> None:
        """The weight is the left operand, two eighths to a tile. An odd last eighth fills both halves of its tile."""
        lane, found = cuda.threadIdx.x & (WARP - 1), cuda.local.array((eighths, 4), uint32)
        if fits or piece < resident * splits:
            for part in unrolled(eighths):
                read_vector(found[part], slab_copy(), (piece, part, lane * words), words)
        else:
            for part in unrolled(eighths):
                load_fresh(found[part], weights, (piece, part, lane * vector))
        left, right = cuda.local.array((tall, 4), uint32), cuda.local.array((wide, 2), uint32)
        for half in unrolled(2):
            for i in unrolled(4 * tall):
                left[i // 4, i % 4] = found[min(i // 4 * 2 + i % 2, eighths - 1), 2 * half + i // 2 % 2]
            for n in range(wide):
                right[n, 0], right[n, 1] = state[n, 2 * half], state[n, 2 * half + 1]
            mma(kind, sums, left, right, tall, wide)

    @device_function
    def add_by_multiply_add(sums: Array, state: Array, weights: Array, piece: int) -> None:
        """A lane holds a quarter of the piece for one sequence of each eight, and sums it for every column."""
        found, place = cuda.local.array((QUADS, words), word), cuda.threadIdx.x & (QUAD - 1)
        for part in unrolled(eighths):
            if fits or piece < resident * splits:
                for i in unrolled(QUADS):
                    read_vector(found[i], slab_copy(), (piece, part, (i * QUAD + place) * words), words)
            else:
                for i in unrolled(QUADS):
                    load_fresh(found[i], weights, (piece, part, (i * QUAD + place) * vector))
            multiply_add(sums[part], state, found, wide, QUADS, words)

    add_piece: Any = add_by_mma if on_tensor_cores else add_by_multiply_add
    sum_type, sum_shape = (float32, (tall, wide, 4)) if on_tensor_cores else (real, (eighths, wide, QUADS))

    @device_function
    def fetch(state: Array, space: Workspace, board: int, piece: int, top: int) -> None:
        lane = cuda.threadIdx.x & (WARP - 1)
        for n in unrolled(wide):  # a row that is not in use repeats the last that is, at no cost
            row = min(top + n * QUADS + lane // QUAD, space.batch - 1)
            load_fresh(state[n], space.boards, (board, piece, row, lane % QUAD * vector))

    @device_function
    def multiply(space: Workspace, head: int, slab: int, team: int, meeting: int) -> None:
        """Multiplies the state posted for `meeting` by a slab, for `product`. A barrier must lie between calls."""
        warp, lane, board = cuda.threadIdx.x >> 5, cuda.threadIdx.x & (WARP - 1), 2 * team + (meeting & 1)
        split, top, weights = warp % splits, warp // splits * wide * QUADS, space.weights[head, slab]
        if top < space.batch:
            sums, state = cuda.local.array(sum_shape, sum_type), cuda.local.array((ahead, wide, words), word)
            clear(sums, cells)
            # Loads that cross a loop's back edge are all waited for together, so each stretch is written out in full.
            # The barriers keep the assembler from moving them down to their use.
            for first in range(0, pieces, stretch):
                for i in unrolled(-ahead, stretch):
                    piece = (first + i) * splits + split
                    if i >= 0:
                        add_piece(sums, state[i % ahead], weights, piece)
                    if i + ahead < stretch:
                        fetch(state[i % ahead], space, board, piece + ahead * splits, top)
                        if (i >= -1) & (i % stride == stride - 1):
                            cuda.syncwarp()

            quad, place = lane // QUAD, lane % QUAD
            for part in unrolled(eighths):
                for n in unrolled(wide):
                    for i in unrolled(2 if on_tensor_cores else QUADS):
                        if on_tensor_cores:
                            value = sums[part // 2, n, part % 2 * 2 + i]
                            partials()[split, top + n * QUADS + 2 * place + i, part * QUADS + quad] = value
                        else:
                            value = sum_over_lanes(sums[part, n, i], QUAD_LEVELS)
                            if place == i % QUAD:
                                partials()[split, top + n * QUADS + quad, part * QUADS + i] = value
        cuda.syncthreads()

    @device_function
    def product(row: int, column: int) -> Number:
        """A slab's columns are its units for the first gate, then for the second, and so on."""
        total = partials()[0, row, column]
        for split in unrolled(1, splits):
            total += partials()[split, row, column]
        return total

    @device_function
    def post(space: Workspace, team: int, meeting: int, row: int, position: int, values: Array, valid: bool) -> None:
        """Writes `width` values of the state for `meeting`. Where the state is padding, they must be finite."""
        piece, operands = quotient(position, QUAD * vector), cuda.local.array(width, real)
        for i in range(width):
            operands[i] = to_tf32(values[i]) if rounds else values[i]
        index = 2 * team + (meeting & 1), piece, row, position - piece * QUAD * vector
        store_patch(space.boards, index, 1, 1, width if valid else 0, 1, width, width, operands)

    return Functions(shared, load_slab, multiply, product, post)
