"""*Squares* of 16 by 16 halves, which one warp reads, writes and multiplies alone. A tile has four by four.

In registers a square is four words, or eight float32 values laid out as two columns of an accumulator. For more digits
it may be *split*: its rounded values, and the rounded rest. A *column* is the left or right half of a square: four
float32 values, or when split four words.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from numpy import float32, int32, uint32

from ..language import Array, Scalar, cuda, device_function, unrolled
from ..language.matrix import KINDS, QUAD, QUADS, ldmatrix, mma, pack, widen
from ..language.primitives import clear, shuffle
from ..language.warpgroups import stmatrix
from .group import warp_in_group
from .indices import lane_id
from .operands import TileType, quarters, word_at

SIDE = 16
ACROSS = 4  # of a tile
VALUES = 2, 4
SPLIT = 2, 4  # words


class Squares(NamedTuple):
    write: Callable[..., None]  # (tile, down, across, words)
    split: Callable[..., None]  # (split words, values)
    read_column: Callable[..., None]  # (split column, two tiles, down, which of eight), as a product's right operand
    write_column: Callable[..., None]  # (two tiles, down, which of eight, split column)
    split_column: Callable[..., None]  # (split column, values). `movmatrix` makes a right operand of it.
    multiply_column: Callable[..., None]  # (values, two tiles, down, across, right operand), which adds
    dot_rows: Callable[..., tuple[Scalar, Scalar]]  # (two tiles, two tiles): the dot products of this lane's two rows
    square_rows: Callable[..., tuple[Scalar, Scalar]]  # the same, given the same tiles twice


@device_function
def is_above_in_square(i: int, j: int) -> Any:
    """Whether `values[i, j]` of a square lies above its diagonal."""
    return i > j // 2 or (i == j // 2 and int32(lane_id() // QUAD - lane_id() % QUAD * 2) < int32(j % 2))


@functools.cache
def squares_of(tile_type: TileType) -> Squares:
    kind, hopper = KINDS[tile_type.operand], tile_type.warpgroup

    @device_function
    def read_left(words: Array, tile: Array, down: int, across: int) -> None:
        ldmatrix(words, tile, quarters(SIDE * down, SIDE * across, True, hopper))

    @device_function
    def write_matrices(tile: Array, down: int, across: int, words: Array) -> None:
        stmatrix(tile, quarters(SIDE * down, SIDE * across, True, hopper), words)

    @device_function
    def write_words(tile: Array, down: int, across: int, words: Array) -> None:
        row, word = SIDE * down + lane_id() // QUAD, SIDE // 2 * across + lane_id() % QUAD
        for i in unrolled(4):
            tile[row + i % 2 * QUADS, word + i // 2 * QUAD] = words[i]

    @device_function
    def split(words: Array, values: Array) -> None:
        rest = cuda.local.array(VALUES, float32)
        pack(kind, words[0], values, 8)
        widen(kind, rest, words[0], 8)
        for i in unrolled(2):
            for j in unrolled(4):
                rest[i, j] = values[i, j] - rest[i, j]
        pack(kind, words[1], rest, 8)

    @device_function
    def read_column(words: Array, tiles: Array, down: int, which: int) -> None:
        part, row = uint32(lane_id() // SIDE), SIDE * down + lane_id() % SIDE
        ldmatrix(words, tiles[part], (row, word_at(lane_id(), QUAD * which, hopper)), transposed=1)

    @device_function
    def write_column_matrices(tiles: Array, down: int, which: int, words: Array) -> None:
        part, row = uint32(lane_id() // SIDE), SIDE * down + lane_id() % SIDE
        stmatrix(tiles[part], (row, word_at(lane_id(), QUAD * which, hopper)), words)

    @device_function
    def write_column_words(tiles: Array, down: int, which: int, words: Array) -> None:
        row, word = SIDE * down + lane_id() // QUAD, QUAD * which + lane_id() % QUAD
        for i in unrolled(4):
            tiles[i // 2, row + i % 2 * QUADS, word] = words[i]

    @device_function
    def split_column(words: Array, values: Array) -> None:
        rest = cuda.local.array(4, float32)
        pack(kind, words, values, 4)
        widen(kind, rest, words, 4)
        for i in unrolled(4):
            rest[i] = values[i] - rest[i]
        pack(kind, words[2:], rest, 4)

    @device_function
    def multiply_column(total: Array, tiles: Array, down: int, across: int, right: Array) -> None:
        left = cuda.local.array(SPLIT, uint32)
        read_left(left[0], tiles[0], down, across)
        read_left(left[1], tiles[1], down, across)
        mma(kind, total, left[0], right)
        mma(kind, total, left[0], right[2:])
        mma(kind, total, left[1], right)

    def row_dotter(same: bool) -> Callable[..., tuple[Scalar, Scalar]]:
        @device_function
        def dot_rows(tiles: Array, others: Array) -> tuple[Scalar, Scalar]:
            """They are the diagonal of the product of this warp's rows of the two."""
            rows = cuda.local.array(4, uint32)
            columns = cuda.local.array(4, uint32)
            products = cuda.local.array((2, 2, 4), float32)
            clear(products, 16)
            warp = warp_in_group()
            for across in unrolled(ACROSS):
                for i in unrolled(2):
                    read_left(rows, tiles[i], warp, across)
                    if same:
                        columns[0], columns[1], columns[2], columns[3] = rows[0], rows[2], rows[1], rows[3]
                    else:
                        ldmatrix(columns, others[i], quarters(SIDE * warp, SIDE * across, False, hopper))
                    mma(kind, products[i], rows, columns, columns=2)
            for i in unrolled(8):
                products[0, i // 4, i % 4] += products[1, i // 4, i % 4]
            quad = lane_id() // QUAD
            holder = quad * QUAD + quad // 2
            upper = shuffle(products[0, 0, 1] if quad & 1 else products[0, 0, 0], holder)
            return upper, shuffle(products[0, 1, 3] if quad & 1 else products[0, 1, 2], holder)

        return dot_rows

    write, write_column = (write_matrices, write_column_matrices) if hopper else (write_words, write_column_words)
    of_columns = read_column, write_column, split_column, multiply_column
    return Squares(write, split, *of_columns, row_dotter(False), row_dotter(True))
