"""What a group makes of a chunk before any state is known: its mixing matrix, and the inverse of its system.

    mixing[t, j] = q[t] @ k[j] * decay(j to t) * beta[j],  for j <= t
    system[j, t] = k[j] @ k[t] * decay(j to t) * beta[j],  for j < t

A chunk's queries, or its keys, are a pair of tiles.
"""

from collections.abc import Callable

from numpy import float32, int32, uint32

from ...._cuda.language import Array, Scalar, cuda, device_function, unrolled
from ...._cuda.language.matrix import BFLOAT16, QUAD
from ...._cuda.language.primitives import clear, exp2, read_vector, rsqrt
from ...._cuda.language.warpgroups import wgmma, wgmma_wait
from ...._cuda.tiles.accumulators import fragment_column, fragment_row, own_rows
from ...._cuda.tiles.group import uniform, warp_in_group
from ...._cuda.tiles.indices import lane_id
from ...._cuda.tiles.operands import TileType
from ...._cuda.tiles.squares import ACROSS, SPLIT, VALUES, is_above_in_square, squares_of
from ..plan import BETA, ERASE, HIGH, KEY_SCALE, QUERY_SCALE, READ, WRITE
from ..problem import NORM_EPSILON

_OF_KEYS = KEY_SCALE, WRITE, ERASE  # the factors that hold a key's norm


def normalizers(tile_type: TileType) -> tuple[Callable[..., None], Callable[..., None]]:
    """For the queries and for the keys, `normalize(factors, rows)` puts their norms into the factors."""
    square_rows = squares_of(tile_type).square_rows

    def normalizer(vectors: tuple[int, ...]) -> Callable[..., None]:
        count = len(vectors)

        @device_function
        def normalize(factors: Array, rows: Array) -> None:
            upper, lower = square_rows(rows, rows)
            place = lane_id() % QUAD
            if place < 2:  # each takes one of its quad's two rows
                scale = rsqrt((lower if place else upper) + float32(NORM_EPSILON))
                for i in unrolled(count):
                    factors[vectors[i], fragment_row(2 * place)] *= scale

        return normalize

    return normalizer((QUERY_SCALE, READ)), normalizer(_OF_KEYS)


@device_function
def read_columns(values: Array, vector: Array, square: int) -> None:
    """`values[i, j % 2]` is the vector's entry for `fragment[2 * square + i, j]`."""
    for i in unrolled(2):
        read_vector(values[i], vector, (fragment_column(2 * square + i, 0),), 2)


@device_function
def of_row(pair: tuple[Scalar, Scalar], j: int) -> Scalar:
    return pair[0] if j < 2 else pair[1]


@device_function
def start_products(products: Array, left: Array, right: Array) -> None:
    """Of every row of `left` with every row of `right`, where a row lies in two tiles."""
    wgmma(BFLOAT16, products, left[0], right[0], transpose_right=1, adds=0)
    wgmma(BFLOAT16, products, left[1], right[1], transpose_right=1)


def mixing_maker(tile_type: TileType, normalizes: bool, parts: int) -> Callable[..., None]:
    """`mix(tiles, scores, factors)` waits for the scores. The first tile is the rounded matrix, the second its rest."""
    squares = squares_of(tile_type)

    @device_function
    def mix(tiles: Array, scores: Array, factors: Array) -> None:
        columns = cuda.local.array((3, 2, 2), float32)
        logs, betas, key_scales = columns[0], columns[1], columns[2]
        mixing = cuda.local.array(VALUES, float32)
        words = cuda.local.array(SPLIT, uint32)
        warp = uniform(int32(warp_in_group()))
        row_logs, query_scales = own_rows(factors[HIGH]), own_rows(factors[QUERY_SCALE])
        wgmma_wait(scores)
        for square in unrolled(ACROSS):
            clear(words, 8)
            if int32(square) <= warp:
                read_columns(logs, factors[HIGH], square)
                read_columns(betas, factors[BETA], square)
                read_columns(key_scales, factors[KEY_SCALE], square)
                for i in unrolled(2):
                    for j in unrolled(4):
                        written = betas[i, j % 2] * key_scales[i, j % 2] if normalizes else betas[i, j % 2]
                        weight = exp2(of_row(row_logs, j) - logs[i, j % 2]) * written * of_row(query_scales, j)
                        is_early = (int32(square) == warp) & is_above_in_square(i, j)
                        mixing[i, j] = float32(0) if is_early else scores[2 * square + i, j] * weight
                squares.split(words, mixing)
            for part in unrolled(parts):
                squares.write(tiles[part], warp, square, words[part])

    return mix


@device_function
def find_system(system: Array, keys: Array) -> None:
    start_products(system, keys, keys)  # system = keys @ keys.T
    wgmma_wait(system)


@device_function
def normalize_keys_by_system(factors: Array, system: Array) -> None:
    """As `normalizers` does, from the squares on the diagonal. One lane of each quad has those of both its rows."""
    warp, quad = uniform(int32(warp_in_group())), lane_id() // QUAD
    upper = lower = float32(0)
    for square in unrolled(ACROSS):
        if int32(square) == warp:
            upper = system[2 * square, 1] if quad & 1 else system[2 * square, 0]
            lower = system[2 * square + 1, 3] if quad & 1 else system[2 * square + 1, 2]
    if lane_id() % QUAD == quad // 2:
        for j in unrolled(0, 4, 2):
            scale = rsqrt(of_row((upper, lower), j) + float32(NORM_EPSILON))
            for i in unrolled(3):
                factors[_OF_KEYS[i], fragment_row(j)] *= scale


def system_weigher(normalizes: bool) -> Callable[..., None]:
    @device_function
    def weigh_system(system: Array, factors: Array) -> None:
        """The inverse reads nothing on or below the diagonal, so that needs no mask."""
        columns = cuda.local.array((2, 2, 2), float32)
        logs, key_scales = columns[0], columns[1]
        warp = uniform(int32(warp_in_group()))
        row_logs, betas, scales = own_rows(factors[HIGH]), own_rows(factors[BETA]), own_rows(factors[KEY_SCALE])
        written = (betas[0] * scales[0], betas[1] * scales[1]) if normalizes else betas
        for square in unrolled(ACROSS):
            if int32(square) >= warp:
                read_columns(logs, factors[HIGH], square)
                read_columns(key_scales, factors[KEY_SCALE], square)
                for i in unrolled(2):
                    for j in unrolled(4):
                        weight = exp2(logs[i, j % 2] - of_row(row_logs, j)) * of_row(written, j)
                        system[2 * square + i, j] *= weight * key_scales[i, j % 2] if normalizes else weight

    return weigh_system
