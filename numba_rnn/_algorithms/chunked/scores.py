"""The *scores* of each chunk: the products of its queries and keys, which no state enters.

One tile holds them. On and below its diagonal is `q[t] @ k[j]`, and above it, for the delta rule, `k[t] @ k[j]`. Both
include the scale and the norms. A decay for each key is included too; one for each head is left to those who read the
tile, so that a group's heads can share it. Where a head needs a block of its own anyway, that also makes its mixing
matrix, and then only backward reads the scores.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from numpy import float32

from ..._core.sequences import Sequences
from ..._cuda.language import Array, Kernel, SharedArray, SharedMemory, cuda, device_function, unrolled
from ..._cuda.language.primitives import clear, cp_async_commit, cp_async_wait, rsqrt
from ..._cuda.tiles.accumulators import (
    FRAGMENT,
    TILE,
    GlobalTile,
    causal_mask,
    copy,
    is_above_diagonal,
    own_rows,
    row_dots,
    scale_columns_by_shared,
    scale_rows,
    set_own_rows,
    zero,
)
from ..._cuda.tiles.chunks import Chunk, chunk_by_id, unless
from ..._cuda.tiles.group import WARPS, uniform
from ..._cuda.tiles.indices import ceil_div, div32, divmod32
from ..._cuda.tiles.operands import tiles_of
from ..._cuda.tiles.pipeline import Pipeline, Source, fetch_vectors
from ..._cuda.tiles.registers import registers_of
from .factors import pair_decayer
from .inverse import inverter
from .plan import ALIKE, BETA, ERASE, KEY_SCALE, QUERY_SCALE, READ, WRITE, Variant
from .problem import NORM_EPSILON


class Scoring(NamedTuple):
    q: Array
    k: Array
    factors: Array
    scores: Array  # these three are as in `Prepared`
    mixings: Array  # the scores again, unless the variant is `premixed`
    inverses: Array  # or None
    scale: float
    normalize: bool


@device_function
def add_squares(squares: Array, which: int, rows: Array) -> None:
    upper, lower = row_dots(rows, rows)
    squares[which, 0] += upper
    squares[which, 1] += lower


def finisher(variant: Variant, shared: SharedMemory) -> tuple[Callable[..., None], Callable[..., bool], SharedArray]:
    """What a kernel calls before and after its products, and memory that is free between the two.

    The second returns whether the chunk's keys are alike. It may then finish again, with better scores.
    """
    tiles, registers = tiles_of(variant.tile_type), registers_of(variant.tile_type)
    store, delta, per_key = registers.store, variant.delta, variant.per_key
    decay_pairs = pair_decayer(variant.tile_type, variant.per_key)
    vectors = shared.array((variant.step_factors, TILE), float32)
    parts = variant.parts
    inverse = tiles.array(shared, parts if delta else 1)
    staging = inverse.parts()[0]
    inversion: Any = inverter(variant.tile_type, shared) if delta else (None, None)
    begin_inverse, finish_inverse = inversion

    @device_function
    def start(scoring: Scoring, chunk_id: int, head: int) -> None:
        if delta:
            fetch_vectors(vectors(), scoring.factors, chunk_id, head, QUERY_SCALE)
            cp_async_commit()

    @device_function
    def finish_plainly(
        scoring: Scoring, chunk: Chunk, chunk_id: int, head: int, scores: Array, squares: Array, is_first: bool
    ) -> bool:
        scale_rows(scores, (float32(scoring.scale), float32(scoring.scale)))
        if per_key:
            causal_mask(scores, float32(0))
        cuda.syncthreads()
        store(GlobalTile(scoring.mixings, chunk, head, 0), scores, staging(), False)
        return False

    @device_function
    def add_norms(scoring: Scoring, factors: Array, squares: Array) -> None:
        """To the factors, in global memory and in `vectors`."""
        for which in unrolled(2):
            scales = rsqrt(squares[which, 0] + float32(NORM_EPSILON)), rsqrt(squares[which, 1] + float32(NORM_EPSILON))
            set_own_rows(vectors()[QUERY_SCALE + which], scales if scoring.normalize else (float32(1), float32(1)))
        cp_async_wait(0)
        cuda.syncthreads()
        step = cuda.threadIdx.x
        if step < TILE:
            own = vectors()[:, step]
            own[READ] *= own[QUERY_SCALE]
            own[WRITE] *= own[KEY_SCALE]
            own[ERASE] *= own[KEY_SCALE]
            own[QUERY_SCALE] *= float32(scoring.scale)
            own[ALIKE] = 0
            for vector in unrolled(READ, KEY_SCALE + 1):
                factors[vector, step] = own[vector]

    @device_function
    def finish_for_delta(
        scoring: Scoring, chunk: Chunk, chunk_id: int, head: int, scores: Array, squares: Array, is_first: bool
    ) -> bool:
        factors = scoring.factors[chunk_id, :, head]
        if is_first:
            add_norms(scoring, factors, squares)
        cuda.syncthreads()

        queries = own_rows(vectors()[QUERY_SCALE])
        keys = own_rows(vectors()[KEY_SCALE])
        for i in unrolled(FRAGMENT[0]):
            for j in unrolled(4):
                query, key = (queries[0], keys[0]) if j < 2 else (queries[1], keys[1])
                scores[i, j] *= key if is_above_diagonal(i, j) else query
        scale_columns_by_shared(scores, vectors()[KEY_SCALE])
        if scoring.scores.shape[0]:
            owner, member = divmod32(head, div32(scoring.factors.shape[2], scoring.scores.shape[2]))
            store(GlobalTile(scoring.scores, unless(member > 0, chunk), owner, 0), scores, staging(), False)

        mixing = cuda.local.array(FRAGMENT, float32)
        copy(mixing, scores)
        decay_pairs(mixing, vectors(), True)
        scale_columns_by_shared(mixing, vectors()[BETA])
        store(GlobalTile(scoring.mixings, chunk, head, 0), mixing, staging(), False)
        if parts == 2 and not (per_key and is_first):  # such a chunk is finished again if it needs the rest
            rest = cuda.local.array(FRAGMENT, float32)
            registers.rest_of(rest, mixing)
            store(GlobalTile(scoring.mixings, chunk, head, TILE), rest, staging(), False)

        decay_pairs(scores, vectors(), False)
        scale_rows(scores, own_rows(vectors()[BETA]))
        begin_inverse(inverse(), scores, vectors())
        cuda.syncthreads()
        is_alike = uniform(vectors()[ALIKE, 0]) > 0
        if is_alike and cuda.threadIdx.x == 0:
            factors[ALIKE, 0] = 1
        finish_inverse(inverse())
        cuda.syncthreads()
        for part in unrolled(parts):
            registers.save(GlobalTile(scoring.inverses, chunk, head, part * TILE), inverse()[part])
        return is_alike

    return start, finish_for_delta if variant.delta else finish_plainly, staging


class _Rows(NamedTuple):
    q: Array
    k: Array
    chunk: Chunk
    key_head: int


@device_function
def _find_queries(rows: _Rows, step: int, _: int) -> GlobalTile:
    return GlobalTile(rows.q, rows.chunk, rows.key_head, step * TILE)


@device_function
def _find_keys(rows: _Rows, step: int, _: int) -> GlobalTile:
    return GlobalTile(rows.k, rows.chunk, rows.key_head, step * TILE)


def scores_kernel(variant: Variant) -> Kernel:
    tiles, registers = tiles_of(variant.tile_type), registers_of(variant.tile_type)
    delta = variant.delta
    shared = SharedMemory(per_warp=False)
    start, finish, free = finisher(variant, shared)
    sources = Source(_find_queries), Source(_find_keys)
    pipeline = Pipeline(variant.tile_type, shared, sources, most=variant.tile_type.stages(1), over=free)
    advance, (queries_at, keys_at) = pipeline.advance, pipeline.readers

    def chunk_scores(scoring: Scoring, sequences: Sequences) -> None:
        """A block owns a chunk of one key head, or under the delta rule of one head."""
        heads = scoring.mixings.shape[2]
        chunk_id, head = divmod32(cuda.blockIdx.x, heads)
        chunk = chunk_by_id(sequences, chunk_id, TILE)
        if chunk.steps == 0:
            return
        start(scoring, chunk_id, head)
        pair = _Rows(scoring.q, scoring.k, chunk, div32(head, div32(heads, scoring.q.shape[2])))
        scores = cuda.local.array(FRAGMENT, float32)
        among_keys = cuda.local.array(FRAGMENT, float32)
        rows = cuda.local.array(FRAGMENT, float32)
        squares = cuda.local.array((2, 2), float32)
        zero(scores)
        zero(among_keys)
        clear(squares, 4)
        steps = ceil_div(scoring.q.shape[3], TILE)
        for step in range(steps):
            advance(pair, step, steps)
            queries, keys = queries_at(pair, step, 0), keys_at(pair, step, 0)
            tiles.mma(scores, queries, keys, transpose_right=True)
            if delta:
                tiles.mma(among_keys, keys, keys, transpose_right=True)
                registers.read(rows, queries)
                add_squares(squares, 0, rows)
                registers.read(rows, keys)
                add_squares(squares, 1, rows)
        for i in unrolled(FRAGMENT[0]):
            for j in unrolled(4):
                if is_above_diagonal(i, j):
                    scores[i, j] = among_keys[i, j]
        finish(scoring, chunk, chunk_id, head, scores, squares, True)

    return Kernel(chunk_scores, shared, WARPS, min_blocks=4)
