"""Tiles of 64 by 64 values, as a group of four warps holds them in registers.

A warp owns 16 rows of an *accumulator*, as `mma` lays them out, and each lane a *fragment* of them: 16 values of each
of two rows, in a local float32 array of shape `FRAGMENT`. Tiles in global memory are described by `GlobalTile`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from numpy import float32, int32

from ..language import Array, Index, Scalar, cuda, device_function, unrolled
from ..language.matrix import QUAD, QUADS
from ..language.primitives import clear, load, load_patch, read_vector, store_patch, unpack, write_vector
from .chunks import Chunk
from .group import WARPS, warp_in_group
from .indices import ceil_div, lane_id
from .lanes import QUAD_LEVELS, max_over_lanes, sum_over_lanes

TILE = 64
WARP_ROWS = TILE // WARPS
FRAGMENT = (TILE // QUADS, 4)
OWN_COLUMNS = (TILE // QUADS, 2)
PITCH = TILE + 8  # of a tile's rows in shared memory, in values, so that neighbours start in other banks


class GlobalTile(NamedTuple):
    """Part of an array of shape (batch, positions, heads, columns). Beyond the array, it reads as 0."""

    array: Array
    rows: Chunk
    head: int
    column: int  # the first


@device_function
def tile_at(array: Array, index: int, row: int, head: int, column: int) -> GlobalTile:
    """The tile whose corner is `array[index, row, head, column]`. An array with no first axis has only empty tiles."""
    rows: Any = int32(min(array.shape[1] - row, TILE) if array.shape[0] else 0)
    return GlobalTile(array, Chunk(0, 0, rows, index, row, 1), head, column)


@device_function
def index_in(tile: GlobalTile, row: int, column: int) -> Index:
    return tile.rows.row, tile.rows.origin + tile.rows.direction * row, tile.head, tile.column + column


@device_function
def columns_from(tile: GlobalTile, column: int) -> int:
    """How many the array has, from this one of the tile on."""
    return tile.array.shape[3] - tile.column - column


@device_function
def fragment_row(j: int) -> int:
    """The row of the tile that `fragment[i, j]` is in."""
    return warp_in_group() * WARP_ROWS + lane_id() // QUAD + j // 2 * QUADS


@device_function
def fragment_column(i: int, j: int) -> int:
    return i * QUADS + lane_id() % QUAD * 2 + j % 2


@device_function
def zero(accumulator: Array) -> None:
    clear(accumulator, 32)


@device_function
def copy(target: Array, source: Array) -> None:
    for i in unrolled(FRAGMENT[0]):
        for j in unrolled(4):
            target[i, j] = source[i, j]


def _direct_moves(vector: int) -> tuple[Callable[..., None], Callable[..., None]]:
    """Each lane moves its own fragment. That needs no shared memory, but suits only what is moved seldom."""

    @device_function
    def load_accumulator(accumulator: Array, tile: GlobalTile) -> None:
        row = fragment_row(0)
        rows = ceil_div(tile.rows.steps - row, QUADS)
        down = QUADS * tile.rows.direction
        for i in unrolled(FRAGMENT[0]):
            column = fragment_column(i, 0)
            index, columns = index_in(tile, row, column), 2 if vector == 2 else columns_from(tile, column)
            unpack(accumulator[i], load_patch(tile.array, index, down, rows, columns, height=2, width=2, vector=vector))

    @device_function
    def store_accumulator(tile: GlobalTile, accumulator: Array) -> None:
        row = fragment_row(0)
        rows = ceil_div(tile.rows.steps - row, QUADS)
        down = QUADS * tile.rows.direction
        for i in unrolled(FRAGMENT[0]):
            column = fragment_column(i, 0)
            index, columns = index_in(tile, row, column), 2 if vector == 2 else columns_from(tile, column)
            store_patch(tile.array, index, accumulator[i], down, rows, columns, height=2, width=2, vector=vector)

    return load_accumulator, store_accumulator


load_accumulator, store_accumulator = _direct_moves(1)
load_whole_rows, store_whole_rows = _direct_moves(2)  # of an array whose rows are contiguous, and whole tiles long


@device_function
def store_shared(target: Array, accumulator: Array) -> None:
    """Writes this warp's rows to a float32 tile in shared memory."""
    for i in unrolled(FRAGMENT[0]):
        for j in unrolled(0, 4, 2):
            write_vector(target, (fragment_row(j), fragment_column(i, 0)), 2, accumulator[i, j:])


@device_function
def load_row_factors(vector: Array, first: int, valid: bool) -> tuple[Scalar, Scalar]:
    """The entries of `vector[first:]` for this lane's two rows; 0 beyond its end, or unless `valid`."""
    upper = first + fragment_row(0)
    lower = upper + QUADS
    size = vector.shape[0] if valid else 0
    return load(vector, (upper,), upper < size), load(vector, (lower,), lower < size)


@device_function
def scale_rows(accumulator: Array, factors: tuple[Scalar, Scalar]) -> None:
    for i in unrolled(FRAGMENT[0]):
        for j in unrolled(4):
            accumulator[i, j] *= factors[0] if j < 2 else factors[1]


@device_function
def scale_columns(accumulator: Array, factors: Array) -> None:
    """`factors` has an entry for each of the tile's columns, in shared or global memory."""
    for i in unrolled(FRAGMENT[0]):
        for j in unrolled(4):
            accumulator[i, j] *= factors[fragment_column(i, j)]


@device_function
def causal_mask(accumulator: Array, fill: Scalar) -> None:
    """Sets what lies above the diagonal to `fill`."""
    for i in unrolled(FRAGMENT[0]):
        for j in unrolled(4):
            if fragment_column(i, j) > fragment_row(j):
                accumulator[i, j] = fill


@device_function
def row_sums(accumulator: Array) -> tuple[Scalar, Scalar]:
    """Of this lane's two rows. All lanes of the warp must make the call."""
    upper = accumulator[0, 0] + accumulator[0, 1]
    lower = accumulator[0, 2] + accumulator[0, 3]
    for i in unrolled(1, FRAGMENT[0]):
        upper += accumulator[i, 0] + accumulator[i, 1]
        lower += accumulator[i, 2] + accumulator[i, 3]
    return sum_over_lanes(upper, QUAD_LEVELS), sum_over_lanes(lower, QUAD_LEVELS)


@device_function
def row_maxima(accumulator: Array) -> tuple[Scalar, Scalar]:
    """As `row_sums`."""
    upper, lower = accumulator[0, 0], accumulator[0, 2]
    for i in unrolled(FRAGMENT[0]):
        upper = max(upper, accumulator[i, 0], accumulator[i, 1])
        lower = max(lower, accumulator[i, 2], accumulator[i, 3])
    return max_over_lanes(upper, QUAD_LEVELS), max_over_lanes(lower, QUAD_LEVELS)


@device_function
def row_dots(left: Array, right: Array) -> tuple[Scalar, Scalar]:
    """The `row_sums` of the product of two accumulators, value by value."""
    upper = lower = float32(0)
    for i in unrolled(FRAGMENT[0]):
        for j in unrolled(2):
            upper += left[i, j] * right[i, j]
            lower += left[i, j + 2] * right[i, j + 2]
    return sum_over_lanes(upper, QUAD_LEVELS), sum_over_lanes(lower, QUAD_LEVELS)


@device_function
def add_scaled_rows(total: Array, term: Array, factors: tuple[Scalar, Scalar]) -> None:
    for i in unrolled(FRAGMENT[0]):
        for j in unrolled(4):
            total[i, j] += term[i, j] * (factors[0] if j < 2 else factors[1])


@device_function
def multiply_values(accumulator: Array, factors: Array) -> None:
    """Each by its own in another accumulator."""
    for i in unrolled(FRAGMENT[0]):
        for j in unrolled(4):
            accumulator[i, j] *= factors[i, j]


@device_function
def own_rows(vector: Array) -> tuple[Scalar, Scalar]:
    """Of a vector with an entry for each row, those of this lane's two."""
    return vector[fragment_row(0)], vector[fragment_row(2)]


@device_function
def set_own_rows(vector: Array, values: tuple[Scalar, Scalar]) -> None:
    """The reverse of `own_rows`. The lanes of a quad have the same values."""
    if lane_id() % QUAD == 0:
        vector[fragment_row(0)] = values[0]
        vector[fragment_row(2)] = values[1]


@device_function
def read_own_columns(values: Array, vector: Array) -> None:
    """Of a vector in shared memory with an entry for each column, `values[i, j % 2]` is that of `fragment[i, j]`."""
    for i in unrolled(FRAGMENT[0]):
        read_vector(values[i], vector, (fragment_column(i, 0),), 2)


@device_function
def scale_columns_by_shared(accumulator: Array, vector: Array) -> None:
    """As `scale_columns`, in half as many reads."""
    factors = cuda.local.array(OWN_COLUMNS, float32)
    read_own_columns(factors, vector)
    for i in unrolled(FRAGMENT[0]):
        for j in unrolled(4):
            accumulator[i, j] *= factors[i, j % 2]


@device_function
def is_above_diagonal(i: int, j: int) -> Any:
    """Of `fragment[i, j]`. Only constants are on the right, so that it takes one instruction."""
    return int32(fragment_row(0) - fragment_column(0, 0)) < int32((i - j // 2) * QUADS + j % 2)


@device_function
def is_below_diagonal(i: int, j: int) -> Any:
    return int32(fragment_row(0) - fragment_column(0, 0)) > int32((i - j // 2) * QUADS + j % 2)
