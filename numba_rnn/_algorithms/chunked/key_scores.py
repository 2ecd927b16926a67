"""The scores where each key has its own decay, and the queries and keys as decayed to the chunk's ends.

`q[t] * D[t, j] * k[j]` is a matrix product only if the decay divides into a factor for t and one for j. Dividing it at
the chunk's start would overflow. So each pair is divided at a point between its two steps, where neither factor exceeds
1: at the middle of the smallest aligned block of steps that holds both. All pairs whose block has the same size make
one product, and there are six such *levels*.
"""

from typing import NamedTuple

from numpy import float32

from ..._core.sequences import Sequences
from ..._cuda.language import Array, Kernel, SharedMemory, cuda, device_function, unrolled
from ..._cuda.language.matrix import QUADS
from ..._cuda.language.primitives import clear, exp
from ..._cuda.tiles.accumulators import FRAGMENT, TILE, WARPS, fragment_column, fragment_row, zero
from ..._cuda.tiles.chunks import chunk_by_id
from ..._cuda.tiles.indices import div32, divmod32
from ..._cuda.tiles.operands import tiles_of
from ..._cuda.tiles.registers import HALF_ROW, registers_of
from ..._cuda.tiles.steps import runs_of
from .plan import Variant
from .scores import Scoring, add_squares, finisher

LEVELS = 6


class Decayed(NamedTuple):
    """Each is (batch, time, heads, keys)."""

    queries: Array  # from the chunk's start
    keys: Array  # to its end
    predictors: Array  # the keys from its start, for the delta rule


@device_function
def _decays_in_runs(since: Array, until: Array, decays: Array, run: int) -> None:
    """Within each run of that many steps: the decay from its start to each step, and from each step to its end."""
    for i in unrolled(HALF_ROW):
        since[i] = decays[i] * since[i - 1] if i % run else decays[i]
        back = HALF_ROW - 1 - i
        until[back] = decays[back + 1] * until[back + 1] if i % run else float32(1)


@device_function
def _add_level(scores: Array, products: Array, level: int) -> None:
    """Takes the pairs whose steps first differ in that bit. Level -1 is the diagonal."""
    lane_bits = fragment_row(0) ^ fragment_column(0, 0)
    for i in unrolled(FRAGMENT[0]):
        for j in unrolled(4):
            own_bits = (i ^ j // 2) * QUADS ^ j % 2
            if lane_bits == own_bits if level < 0 else lane_bits >> level == (own_bits >> level) ^ 1:
                scores[i, j] += products[i, j]


def key_scores_kernel(variant: Variant) -> Kernel:
    tiles, registers = tiles_of(variant.tile_type), registers_of(variant.tile_type)
    delta, key_tiles, step_factors = variant.delta, variant.key_tiles, variant.step_factors
    steps = runs_of(HALF_ROW)
    shared = SharedMemory(per_warp=False)
    halves = shared.array((2, TILE), float32)
    finish, free = finisher(variant, shared)
    operands = tiles.array(shared, 2, 2, over=free)  # levels take turns, so that each needs one barrier

    @device_function
    def multiply(scores: Array, left: Array, right: Array, level: int) -> None:
        """Both tiles have the keys down and the steps across. Off the diagonal, only the delta rule needs two."""
        half, key = divmod32(cuda.threadIdx.x, TILE)
        pair = operands()[level & 1]
        second = 1 if delta or level < 0 else 0
        registers.write_half_row(pair[0], key, half, left)
        if second:
            registers.write_half_row(pair[1], key, half, right)
        registers.barrier()
        products = cuda.local.array(FRAGMENT, float32)
        zero(products)
        tiles.mma(products, pair[0], pair[second], transpose_left=True)
        _add_level(scores, products, level)

    def chunk_key_scores(scoring: Scoring, g: Array, decayed: Decayed, sequences: Sequences) -> None:
        """A block owns a chunk of one head, and in each tile of keys, a thread owns half the steps of one key."""
        heads = g.shape[2]
        chunk_id, head = divmod32(cuda.blockIdx.x, heads)
        chunk = chunk_by_id(sequences, chunk_id, TILE)
        if chunk.steps == 0:
            return
        key_head = div32(head, div32(heads, scoring.q.shape[2]))
        half, column = divmod32(cuda.threadIdx.x, TILE)
        first = half * HALF_ROW
        q = cuda.local.array(HALF_ROW, float32)
        k = cuda.local.array(HALF_ROW, float32)
        decays = cuda.local.array(HALF_ROW, float32)
        since = cuda.local.array(HALF_ROW, float32)
        until = cuda.local.array(HALF_ROW, float32)
        left = cuda.local.array(HALF_ROW, float32)
        right = cuda.local.array(HALF_ROW, float32)
        scores = cuda.local.array(FRAGMENT, float32)
        rows = cuda.local.array(FRAGMENT, float32)
        squares = cuda.local.array((2, 2), float32)
        zero(scores)
        clear(squares, 4)

        for tile in range(key_tiles):
            key = tile * TILE + column
            steps.load(decays, g, chunk, first, head, key)
            steps.load(q, scoring.q, chunk, first, key_head, key)
            steps.load(k, scoring.k, chunk, first, key_head, key)
            for i in unrolled(HALF_ROW):
                decays[i] = exp(decays[i])
            multiply(scores, q, k, -1)
            if delta:
                for which in unrolled(2):
                    registers.read(rows, operands()[1, which], True)
                    add_squares(squares, which, rows)

            for level in unrolled(LEVELS):
                _decays_in_runs(since, until, decays, 1 << level)
                for i in unrolled(HALF_ROW):
                    late = half if level == LEVELS - 1 else i >> level & 1
                    right[i] = k[i] * (since[i] if late else until[i])
                    left[i] = q[i] * since[i] if late else right[i]
                multiply(scores, left, right, level)

            halves()[half, column] = since[HALF_ROW - 1]
            cuda.syncthreads()
            other = halves()[1 - half, column]
            before, after = (other, float32(1)) if half else (float32(1), other)
            if half:
                scoring.factors[chunk_id, step_factors + tile, head, column] = other * since[HALF_ROW - 1]
            for i in unrolled(HALF_ROW):
                since[i] *= before
                q[i] *= since[i]
                left[i] = k[i] * since[i]
                k[i] *= until[i] * after
            steps.store(decayed.queries, chunk, first, head, key, q)
            steps.store(decayed.keys, chunk, first, head, key, k)
            steps.store(decayed.predictors, chunk, first, head, key, left)
        finish(scoring, chunk_id, head, scores, squares)

    return Kernel(chunk_key_scores, shared, WARPS, min_blocks=2)
