"""The gradient of the scores, and the gates' gradients by the paths that stay within a chunk.

With j for a write and t for a read, and W[j, t] the decay between them times beta[j]:

    d_scores[j, t] =  W[j, t] * (new[j] @ d_out[t]),     for j <= t
    d_system[j, t] = -W[j, t] * (new[j] @ d_values[t]),  for j < t

A gate's gradient is the sum over all paths from a write before it to a read at or after it. They are added up directly.
All reads less all writes would be the same on paper, but leaves rounding errors where a strong gate leaves nothing.
"""

from collections.abc import Callable

from numpy import float32

from ..._core.sequences import Sequences
from ..._cuda.language import Array, Kernel, SharedArray, SharedMemory, cuda, device_function, unrolled
from ..._cuda.language.matrix import per_word
from ..._cuda.tiles.accumulators import (
    FRAGMENT,
    GlobalTile,
    add_scaled_rows,
    is_above_diagonal,
    is_below_diagonal,
    own_rows,
    row_dots,
    row_sums,
    scale_columns_by_shared,
    scale_rows,
    set_own_rows,
    zero,
)
from ..._cuda.tiles.group import WARPS
from ..._cuda.tiles.operands import TileType, tiles_of
from ..._cuda.tiles.pipeline import Pipeline, Source
from ..._cuda.tiles.registers import registers_of
from .backward import Backward, Work, find_d_out, find_d_values, find_factors, find_new_values, find_work
from .factors import pair_decayer
from .plan import BETA, D_BETA_WITHIN, D_GATE_WITHIN, KEY_SCALE, QUERY_SCALE, Variant, whole_tile

STAGES = 2


@device_function
def _add_products(total: Array, left: Array, right: Array) -> None:
    for i in unrolled(FRAGMENT[0]):
        for j in unrolled(4):
            total[i, j] += left[i, j] * right[i, j]


def gate_paths_adder(tile_type: TileType, paths_tile: SharedArray, staging: SharedArray) -> Callable[..., None]:
    registers = registers_of(tile_type)

    @device_function
    def add_gate_paths(sums: Array, paths: Array) -> None:
        """Each gate t gets the paths whose write j is before t, and whose read is not."""
        registers.write(paths_tile(), paths, False)
        registers.barrier()
        earlier = cuda.local.array(FRAGMENT, float32)
        for i in unrolled(FRAGMENT[0]):
            for j in unrolled(4):
                earlier[i, j] = float32(is_below_diagonal(i, j))
        zero(paths)
        registers.mma(paths, earlier, paths_tile(), staging(), False)
        for i in unrolled(FRAGMENT[0]):
            for j in unrolled(4):
                if is_below_diagonal(i, j):
                    paths[i, j] = 0
        set_own_rows(sums[D_GATE_WITHIN], row_sums(paths))

    return add_gate_paths


def score_gradients_kernel(variant: Variant) -> Kernel:
    tile_type, room, _, value_tiles, delta, per_key, skips, *_ = variant
    has_paths = delta or not per_key  # which only a gate for each head and beta need
    tiles, registers = tiles_of(tile_type), registers_of(tile_type)
    decay_pairs = pair_decayer(tile_type, per_key)
    shared = SharedMemory(per_warp=False)
    scores_tile, paths_tile = tiles.array(shared, 2).parts()
    staging = paths_tile if per_word(tile_type.operand) == 2 else tiles.array(shared)  # products of halves need none
    sources = Source(find_d_out), Source(find_new_values), Source(find_d_values, int(delta))
    vectors = Source(find_factors, variant.step_factors)
    pipeline = Pipeline(tile_type, shared, sources, vectors, most=STAGES, room=room, blocks=variant.sharing)
    advance = pipeline.advance
    add_gate_paths = gate_paths_adder(tile_type, paths_tile, staging)
    d_out_at, new_values_at, d_values_at = pipeline.readers

    @device_function
    def finish_head(
        d_scores: Array, d_system: Array, by_query: Array, by_key: Array, factors: Array, sums: Array
    ) -> None:
        """`by_query[j, t]` is `errors[j] @ d_out[t]`, and `by_key` the same of the values' gradient."""
        scores = cuda.local.array(FRAGMENT, float32)
        paths = cuda.local.array(FRAGMENT, float32)
        strength = own_rows(factors[BETA])
        zero(paths)
        decay_pairs(by_query, factors, False)
        add_scaled_rows(d_scores, by_query, strength)
        if not has_paths:
            return
        registers.read(scores, scores_tile(), True)
        _add_products(paths, by_query, scores)
        if delta:
            decay_pairs(by_key, factors, False)
            for i in unrolled(FRAGMENT[0]):
                for j in unrolled(4):
                    by_key[i, j] = -by_key[i, j] if is_above_diagonal(i, j) else float32(0)
            add_scaled_rows(d_system, by_key, strength)
            registers.read(scores, scores_tile(), False)
            _add_products(paths, by_key, scores)
        set_own_rows(sums[D_BETA_WITHIN], row_sums(paths))
        if not per_key:
            scale_rows(paths, strength)
            add_gate_paths(sums, paths)

    @device_function
    def store_scaled(array: Array, work: Work, gradient: Array, factors: Array, reader: int, scale: float) -> None:
        if delta:
            scale_rows(gradient, own_rows(factors[KEY_SCALE]))
            scale_columns_by_shared(gradient, factors[reader])
        else:
            scale_rows(gradient, (float32(scale), float32(scale)))
        registers.store(whole_tile(array, work.chunk_id, work.share, True), gradient, staging(), False)

    def chunk_score_gradients(arrays: Backward, d_skip: Array, sequences: Sequences, scale: float) -> None:
        """A block owns a chunk of one share. `d_skip` is (chunks, tiles of values, heads, 64)."""
        work = find_work(arrays, sequences, cuda.blockIdx.x, 0, value_tiles)
        if work.chunk.steps == 0:
            return
        if has_paths:
            tiles.load(
                scores_tile(), GlobalTile(arrays.scores, work.chunk, work.share if per_key else work.key_head, 0)
            )
        d_scores = cuda.local.array(FRAGMENT, float32)
        d_system = cuda.local.array(FRAGMENT, float32)
        by_query = cuda.local.array(FRAGMENT, float32)
        by_key = cuda.local.array(FRAGMENT, float32)
        one = cuda.local.array(FRAGMENT, float32)
        other = cuda.local.array(FRAGMENT, float32)
        zero(d_scores)
        zero(d_system)
        heads = 1 if delta else work.heads
        steps = heads * value_tiles
        for done in range(heads):
            head = work.first_head + done
            zero(by_query)
            zero(by_key)
            for down in range(value_tiles):
                step = done * value_tiles + down
                factors = advance(work, step, steps)
                errors, d_out = new_values_at(work, step, 0), d_out_at(work, step, 0)
                tiles.mma(by_query, errors, d_out, transpose_right=True)
                if skips:
                    registers.read(one, errors, True)
                    registers.read(other, d_out, True)
                    set_own_rows(d_skip[work.chunk_id, down, head], row_dots(one, other))
                if delta:
                    tiles.mma(by_key, errors, d_values_at(work, step, 0), transpose_right=True)
            finish_head(d_scores, d_system, by_query, by_key, factors, arrays.sums[work.chunk_id, :, head])
        cuda.syncthreads()
        store_scaled(arrays.d_scores, work, d_scores, factors, QUERY_SCALE, scale)
        if delta:
            store_scaled(arrays.d_system, work, d_system, factors, KEY_SCALE, scale)

    return Kernel(chunk_score_gradients, shared, WARPS, min_blocks=3)
