"""Multiplies states by a weight that is too large for one block, step after step, inside one kernel.

A *team* of blocks runs a few sequences. The weight is cut into *slabs* of columns, one for each member, which keeps it
in shared memory. In each step a member reads the whole state from a *board* in global memory, which stays in the L2
cache; multiplies; posts its columns of the next state on a second board; and signals. Only a team's own members meet.

Within a block, each warp takes every eighth *piece* of the depth, 64 bytes of a state. What does not fit in shared
memory is read from global memory in every step. Given more slabs than multiprocessors, a member takes several.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy import float32, uint32

from .chunks import quotient
from .language import VECTOR_BYTES, WARP, Array, Kernel, Machine, SharedMemory, cuda, device_function, unrolled
from .matrix import KINDS, QUAD, QUADS, mma, per_word, stored_type, to_tf32
from .primitives import (
    clear,
    load,
    load_fresh,
    read_vector,
    shuffle,
    signal,
    store,
    store_patch,
    wait_for,
    write_vector,
)

WARPS = 8
SHAPES = ((8, 16), (16, 16), (16, 32), (32, 32))  # sequences of a team, and columns of a slab
LOADS = 12  # of the state, that a lane has in flight
COUNTER_PITCH = 16  # a cache line for each team's counter


class Team(NamedTuple):
    operand: str
    number: str
    rows: int
    columns: int
    pieces: int  # of one warp
    ahead: int  # how many of them it loads at once
    resident: int  # and how many of them stay in shared memory

    @property
    def width(self) -> int:
        """The adjacent columns of a slab that a thread ends up with, for one sequence."""
        return max(self.rows * self.columns // (WARPS * WARP), 1)


class Workspace(NamedTuple):
    weights: Array  # (heads, slabs, pieces, eighths of a slab's columns, a warp's operands)
    boards: Array  # (two for each team, pieces, rows, a piece's values)
    counters: Array  # of each team's arrivals
    members: int


class Functions(NamedTuple):
    shared: SharedMemory
    seat: Callable[[], tuple[int, int]]  # this thread's row, which may be beyond the last, and its first column
    load_slab: Callable[..., None]
    multiply: Callable[..., None]
    post: Callable[..., None]


def _per_vector(operand: str) -> int:
    return 2 if operand == "float64" else 4 * per_word(operand)


def prepare(
    machine: Machine, matrix: Array, operand: str, number: str, heads: int, seqs: int
) -> tuple[Team, Workspace, int]:
    """Plans the teams for `matrix`, (weight heads, depth, columns), and arranges it. Also counts the blocks."""
    weight_heads, depth, all_columns = matrix.shape
    vector = _per_vector(operand)

    def plan(rows: int, columns: int) -> tuple[tuple[bool, int], Team, int, int, int]:
        needed = -(-depth // (WARPS * QUAD * vector))
        batches = -(-needed // (LOADS * QUADS // rows))
        ahead, slabs = -(-needed // batches), -(-all_columns // columns)
        turns = -(-slabs // machine.multiprocessors)
        members, jobs = -(-slabs // turns), heads * -(-seqs // rows)
        count = min(machine.multiprocessors // members, jobs)
        room = machine.shared_bytes // WARPS - rows * (columns + 4) * np.dtype(number).itemsize
        resident = min(room // (columns * QUAD * VECTOR_BYTES), ahead * batches) if turns == 1 else 0
        cost = -(-jobs // count) * turns * (512 + rows * columns)  # a meeting takes about as long as 512 results
        team = Team(operand, number, rows, columns, ahead * batches, ahead, resident)
        return (resident < team.pieces, cost), team, slabs, members, count

    shapes = SHAPES if operand in KINDS else SHAPES[: 2 if number == "float64" else 3]  # plain sums take more registers
    _, team, slabs, members, count = min(plan(*shape) for shape in shapes)
    pieces, stored = WARPS * team.pieces, stored_type(operand)
    weights = machine.scratch((weight_heads, slabs, pieces, team.columns // QUADS, WARP * vector), stored)
    machine.launch(arranging_kernel, operand, weight_heads * slabs * pieces, team.columns // QUADS, matrix, weights)
    boards = machine.scratch((2 * count, pieces, team.rows, QUAD * vector), stored, zeroed=True)
    counters = machine.scratch((count, COUNTER_PITCH), "int64", zeroed=True)
    return team, Workspace(weights, boards, counters, members), count * members


def arranging_kernel(operand: str) -> Kernel:
    vector, per, rounds = _per_vector(operand), per_word(operand), operand == "tf32"

    def arrange_weights(matrix: Array, weights: Array) -> None:
        """A warp writes the left operands of one `mma`: 16 columns of the matrix, over half of a piece."""
        (_, slabs, pieces, eighths, _), (_, depth, columns) = weights.shape, matrix.shape
        warp, lane, both = cuda.threadIdx.x >> 5, cuda.threadIdx.x & (WARP - 1), quotient(cuda.blockIdx.x, pieces)
        head = quotient(both, slabs)
        slab, piece = both - head * slabs, cuda.blockIdx.x - both * pieces
        for i in range(vector):
            row = (piece * QUAD + lane % QUAD) * vector + warp % 2 * (vector // 2) + i // (2 * per) * per + i % per
            column = (slab * eighths + warp // 2 * 2 + i // per % 2) * QUADS + lane // QUAD
            value = load(matrix, (head, row, column), (row < depth) & (column < columns))
            store(weights, (head, slab, piece, warp, lane * vector + i), to_tf32(value) if rounds else value, True)

    return Kernel(arrange_weights)


@device_function
def arrive(space: Workspace, team: int) -> None:
    """Tells the team that this block has posted its columns."""
    cuda.syncthreads()
    if cuda.threadIdx.x == 0:
        signal(space.counters, (team, 0))


@device_function
def wait_for_team(space: Workspace, team: int, meetings: int) -> None:
    """Waits until every member has arrived `meetings` times. The block's own threads meet too."""
    if cuda.threadIdx.x == 0:
        wait_for(space.counters, (team, 0), meetings * space.members)
    cuda.syncthreads()


def team_functions(team: Team) -> Functions:
    (operand, number, rows, columns, pieces, ahead, resident), width = team, team.width
    real, vector, on_tensor_cores = np.dtype(number).type, _per_vector(operand), operand in KINDS
    word, words = (uint32, 4) if on_tensor_cores else (real, vector)
    kind, rounds, fits = KINDS.get(operand, 0), operand == "tf32", resident == pieces
    tall, wide, eighths, held = columns // 16, rows // QUADS, columns // QUADS, 4 if on_tensor_cores else 16
    cells, shared = tall * wide * held, SharedMemory()
    slab_copy = shared.array((resident, eighths, WARP * words), word)
    partials = shared.array((rows, columns + 4), real)

    @device_function
    def seat() -> tuple[int, int]:
        return cuda.threadIdx.x // (columns // width), cuda.threadIdx.x % (columns // width) * width

    @device_function
    def load_slab(space: Workspace, head: int, slab: int) -> None:
        warp, lane, values = cuda.threadIdx.x >> 5, cuda.threadIdx.x & (WARP - 1), cuda.local.array(words, word)
        for piece in range(resident):
            for part in range(eighths):
                load_fresh(values, space.weights, (head, slab, piece * WARPS + warp, part, lane * vector))
                write_vector(slab_copy(warp), (piece, part, lane * words), words, values)

    @device_function
    def read_weights(values: Array, space: Workspace, head: int, slab: int, piece: int, part: int, lane: int) -> None:
        warp = cuda.threadIdx.x >> 5
        if fits or piece < resident:
            read_vector(values, slab_copy(warp), (piece, part, lane * words), words)
        else:
            load_fresh(values, space.weights, (head, slab, piece * WARPS + warp, part, lane * vector))

    @device_function
    def add_by_mma(sums: Array, state: Array, space: Workspace, head: int, slab: int, piece: int) -> None:
        left, right = cuda.local.array((tall, 4), uint32), cuda.local.array((wide, 2), uint32)
        for half in range(2):
            for m in range(tall):
                read_weights(left[m], space, head, slab, piece, 2 * m + half, cuda.threadIdx.x & (WARP - 1))
            for n in range(wide):
                right[n, 0], right[n, 1] = state[n, 2 * half], state[n, 2 * half + 1]
            mma(kind, sums, left, right, tall, wide)

    @device_function
    def add_by_multiply_add(sums: Array, state: Array, space: Workspace, head: int, slab: int, piece: int) -> None:
        """A lane holds a quarter of the piece for one sequence of each eight, and sums it for every column."""
        weights = cuda.local.array(words, word)
        for part in unrolled(eighths):
            for quad in unrolled(QUADS):
                read_weights(weights, space, head, slab, piece, part, quad * QUAD + (cuda.threadIdx.x & (QUAD - 1)))
                for n in range(wide):
                    for i in range(words):
                        sums[part // 2, n, i % 2 * QUADS + quad] += (
                            weights[i] * state[n, part % 2 * (words // 2) + i // 2]
                        )

    add_piece: Any = add_by_mma if on_tensor_cores else add_by_multiply_add
    sum_type = float32 if on_tensor_cores else real

    @device_function
    def multiply(totals: Array, space: Workspace, head: int, slab: int, team: int, meeting: int) -> None:
        """This thread's columns of the product of the state posted for `meeting`. A barrier must lie between calls."""
        warp, lane = cuda.threadIdx.x >> 5, cuda.threadIdx.x & (WARP - 1)
        quad, place, board = lane // QUAD, lane % QUAD, 2 * team + (meeting & 1)
        sums, state = cuda.local.array((tall, wide, held), sum_type), cuda.local.array((ahead, wide, words), word)
        clear(sums, cells)
        for first in range(0, pieces, ahead):
            for i in unrolled(ahead):
                for n in range(wide):
                    load_fresh(
                        state[i, n], space.boards, (board, (first + i) * WARPS + warp, n * QUADS + quad, place * vector)
                    )
            for i in unrolled(ahead):
                add_piece(sums, state[i], space, head, slab, first + i)

        for m in unrolled(tall):
            for n in unrolled(wide):
                for i in unrolled(held):
                    value = sums[m, n, i]
                    if on_tensor_cores:
                        partials(warp)[n * QUADS + 2 * place + i % 2, 16 * m + i // 2 * QUADS + quad] = value
                    else:
                        value += shuffle(value, lane ^ 1)
                        value += shuffle(value, lane ^ 2)
                        if place == i % QUAD:
                            partials(warp)[n * QUADS + quad, 16 * m + i] = value
        cuda.syncthreads()
        row, column = seat()
        for i in range(width):
            totals[i] = 0
            for source in range(WARPS):
                totals[i] += partials(source)[row % rows, column + i]

    @device_function
    def post(space: Workspace, team: int, meeting: int, unit: int, values: Array) -> None:
        """Writes this thread's `width` units of the state for `meeting`."""
        row, piece, operands = seat()[0], quotient(unit, QUAD * vector), cuda.local.array(width, real)
        for i in range(width):
            operands[i] = to_tf32(values[i]) if rounds else values[i]
        index = 2 * team + (meeting & 1), piece, row, unit - piece * QUAD * vector
        store_patch(space.boards, index, 1, 1, width if row < rows else 0, 1, width, width, operands)

    return Functions(shared, seat, load_slab, multiply, post)
