"""Products of 64 by 64 *squares*, by a block of four warps, on tensor cores where the type allows.

Squares are copied from global to shared memory several *stages* ahead of their use. A warp owns 16 rows of a product,
as `mma` lays them out. Every array is (row, position, head, column), and a `Chunk` names a square's positions in it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from numpy import float32, int32, uint32

from ..language import WARP, Array, Constant, SharedArray, SharedMemory, cuda, device_function, unrolled
from ..language.matrix import KINDS, QUAD, QUADS, load_matrices, mma, multiply_add, pack, per_word, read_rows
from ..language.primitives import (
    clear,
    commit_copies,
    copy_async,
    load_patch,
    read_vector,
    store_patch,
    unpack,
    wait_for_copies,
    write_vector,
)
from .chunks import Chunk

SIDE, WARPS = 64, 4
THREADS = WARPS * WARP
PITCH = SIDE + 8  # of a square's rows in shared memory, in values, so that neighbours start in other banks
SUMS = (SIDE // QUADS, 4)  # a lane's share of a product
VECTOR = 8  # arrays count as aligned if they divide into pieces of this many values


class Squares(NamedTuple):
    operand: str  # see `matrix.operand_type`; not float64
    aligned: bool  # whether every array is, and has the operands' type

    def stages(self, float_pairs: int) -> int:
        """How many pairs of squares fit the room of this many pairs in float32."""
        return float_pairs * per_word(self.operand)


class Pipeline(NamedTuple):
    tiles: SharedArray  # (stages, 2, SIDE, words)
    fetch: Callable[..., None]
    advance: Callable[[], None]
    multiplier: Callable[[int, int], Callable[..., None]]


@device_function
def block_of_rows(index: int, first: int, count: int) -> Chunk:
    """Positions `first` to `count` of row `index` of an array that has no time axis."""
    steps: Any = int32(min(count - first, SIDE))
    return Chunk(0, 0, steps, index, first, 1)


@device_function
def put_square(target: Array, sums: Array) -> None:
    """Writes this warp's rows of a product to a float32 square in shared memory."""
    lane = cuda.threadIdx.x & (WARP - 1)
    row = (cuda.threadIdx.x >> 5) * 16 + lane // QUAD
    for i in unrolled(2 * SUMS[0]):
        write_vector(target, (row + i % 2 * QUADS, i // 2 * QUADS + lane % QUAD * 2), 2, sums[i // 2, i % 2 * 2 :])


def sender(vector: Constant) -> Callable[..., None]:
    @device_function
    def send(array: Array, rows: Chunk, head: int, column: int, sums: Array, staging: Array) -> None:
        """Writes a product to global memory, whole rows at a time, by way of this warp's rows of `staging`."""
        lane, values = cuda.threadIdx.x & (WARP - 1), cuda.local.array((4, VECTOR), float32)
        row, within = (cuda.threadIdx.x >> 5) * 16 + lane // 8, lane % 8 * VECTOR
        put_square(staging, sums)
        cuda.syncwarp()
        for i in range(4):
            read_vector(values[i], staging, (row + 4 * i, within), VECTOR)
        cuda.syncwarp()
        index = rows.row, rows.origin + rows.direction * row, head, column + within
        count, columns = (rows.steps - row + 3) >> 2, array.shape[3] - column - within
        store_patch(array, index, 4 * rows.direction, count, columns, 4, VECTOR, vector, values)

    return send


def pipeline(squares: Squares, shared: SharedMemory, stages: int) -> Pipeline:
    (operand, aligned), per = squares, per_word(squares.operand)
    kind, width, pending = KINDS.get(operand, 0), 4 * per, stages - 1
    lanes = SIDE // width  # that copy one row
    rows_apart, height = THREADS // lanes, SIDE * lanes // THREADS
    tiles = shared.array((stages, 2, SIDE, PITCH // per), uint32 if per == 2 else float32)

    @device_function
    def fetch(turn: int, side: int, array: Array, rows: Chunk, head: int, column: int) -> None:
        """Starts copying the left (0) or right square of a turn. What lies outside the array becomes 0."""
        row, within, tile = cuda.threadIdx.x // lanes, cuda.threadIdx.x % lanes * width, tiles()[turn % stages, side]
        index = rows.row, rows.origin + rows.direction * row, head, column + within
        count, columns = (rows.steps - row + rows_apart - 1) // rows_apart, array.shape[3] - column - within
        if aligned:
            step = rows_apart * rows.direction
            copy_async(array, index, step, count, columns, height, width, tile[row:], within // per, rows_apart)
        else:
            values, words = cuda.local.array((height, width), float32), cuda.local.array(4, uint32)
            unpack(values, load_patch(array, index, rows_apart * rows.direction, count, columns, height, width, 1))
            for i in unrolled(height):
                if per == 2:
                    pack(kind, words, values[i], width)
                    write_vector(tile, (row + i * rows_apart, within // per), 4, words)
                else:
                    write_vector(tile, (row + i * rows_apart, within), 4, values[i])

    @device_function
    def advance() -> None:
        """Ends a turn's fetches, and waits for those made `stages - 1` turns before."""
        commit_copies()
        wait_for_copies(pending)
        cuda.syncthreads()

    def multiplier(left_down: int, right_down: int) -> Callable[..., None]:
        """The depth of the product runs down a square that is marked 1, and along the rows of one that is not."""

        @device_function
        def in_halves(sums: Array, turn: int) -> None:
            left, right, lane = tiles()[turn % stages, 0], tiles()[turn % stages, 1], cuda.threadIdx.x & (WARP - 1)
            top, tall, wide = (
                (cuda.threadIdx.x >> 5) * 16,
                cuda.local.array(4, uint32),
                cuda.local.array((4, 4), uint32),
            )
            # `load_matrices` reads the quarters of 16 by 16 values; each lane points at one row of one of them.
            down_first = lane % 16, lane // 16 * 4
            across_first = lane // 16 * 8 + lane % 8, lane // 8 % 2 * 4
            for depth in unrolled(0, SIDE, 16):
                if left_down:
                    load_matrices(tall, left, (depth + across_first[0], top // 2 + across_first[1]), 1)
                else:
                    load_matrices(tall, left, (top + down_first[0], depth // 2 + down_first[1]), 0)
                for i in range(4):
                    if right_down:
                        load_matrices(wide[i], right, (depth + down_first[0], 8 * i + down_first[1]), 1)
                    else:
                        load_matrices(wide[i], right, (16 * i + across_first[0], depth // 2 + across_first[1]), 0)
                mma(kind, sums, tall, wide, 1, 8)

        @device_function
        def in_tf32(sums: Array, turn: int) -> None:
            left, right, lane = tiles()[turn % stages, 0], tiles()[turn % stages, 1], cuda.threadIdx.x & (WARP - 1)
            top, values = (cuda.threadIdx.x >> 5) * 16 + lane // QUAD, cuda.local.array(20, float32)
            words = cuda.local.array(20, uint32)
            for first in range(0, SIDE, 8):
                for i in range(4):
                    row, depth = top + i % 2 * QUADS, first + lane % QUAD * 2 + i // 2
                    values[i] = left[depth, row] if left_down else left[row, depth]
                for i in unrolled(16):
                    column, depth = i // 2 * QUADS + lane // QUAD, first + lane % QUAD * 2 + i % 2
                    values[4 + i] = right[depth, column] if right_down else right[column, depth]
                pack(kind, words, values, 20)
                mma(kind, sums, words, words[4:], 1, 8)

        @device_function
        def in_singles(sums: Array, turn: int) -> None:
            left, right, lane = tiles()[turn % stages, 0], tiles()[turn % stages, 1], cuda.threadIdx.x & (WARP - 1)
            top = (cuda.threadIdx.x >> 5) * 16 + lane // QUAD
            tall, wide = cuda.local.array((2, 4), float32), cuda.local.array((2, 8, 4), float32)
            found = cuda.local.array((2, 16), float32)
            clear_sums(found)
            for depth in range(0, SIDE, 4):
                read_rows(tall, left, top, QUADS, depth, 2, 4, left_down)
                for i in range(2):
                    read_rows(wide[i], right, lane % QUAD * 2 + i, QUADS, depth, 8, 4, right_down)
                multiply_add(found, tall, wide, 2, 16, 4)
            for i in unrolled(32):
                sums[i % 8, i // 8] += found[i // 16, i % 16]

        return in_halves if per == 2 else in_tf32 if operand == "tf32" else in_singles

    return Pipeline(tiles, fetch, advance, multiplier)


def row_products(line: Pipeline) -> Callable[..., None]:
    (tiles, fetch, advance, _), multiply = line, line.multiplier(0, 0)
    ahead = tiles.shape[0] - 1

    @device_function
    def add_row_products(
        sums: Array, left: Array, left_rows: Chunk, left_head: int, right: Array, right_rows: Chunk, right_head: int
    ) -> None:
        """Adds the dot product of each left row with each right row, over all columns. It opens with a barrier."""
        turns = (left.shape[3] + SIDE - 1) // SIDE
        for turn in range(turns + ahead):
            cuda.syncthreads()
            if turn < turns:
                fetch(turn, 0, left, left_rows, left_head, turn * SIDE)
                fetch(turn, 1, right, right_rows, right_head, turn * SIDE)
            advance()
            if turn >= ahead:
                multiply(sums, turn - ahead)

    return add_row_products


@device_function
def clear_sums(sums: Array) -> None:
    clear(sums, 32)
