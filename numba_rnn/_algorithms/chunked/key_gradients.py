"""The gradients of the queries and keys, where each head has one decay. With H the state before the chunk:

d_q = READ * (d_out @ H.T) + d_scores.T @ k
d_k = WRITE * (new @ dH.T) - ERASE * (d_values @ H.T) + d_scores @ q + (d_system + d_system.T) @ k
"""

from collections.abc import Callable

from numpy import float32

from ..._core.sequences import Sequences
from ..._cuda.language import Array, Kernel, Scalar, SharedMemory, cuda, device_function, unrolled, viewing_function
from ..._cuda.language.primitives import clear, prefetch
from ..._cuda.tiles.accumulators import (
    FRAGMENT,
    TILE,
    GlobalTile,
    add_scaled_rows,
    own_rows,
    row_dots,
    set_own_rows,
    zero,
)
from ..._cuda.tiles.chunks import unless
from ..._cuda.tiles.group import WARPS
from ..._cuda.tiles.indices import divmod32
from ..._cuda.tiles.operands import tiles_of
from ..._cuda.tiles.pipeline import Pipeline, Source
from ..._cuda.tiles.registers import registers_of
from .backward import (
    Backward,
    Work,
    at_key_tile,
    find_d_out,
    find_d_state,
    find_d_values,
    find_factors,
    find_new_values,
    find_state,
    find_work,
    key_tile_of,
)
from .norms import ALONG, gather_along, reviser
from .plan import ENTERING, ERASE, READ, SUMS_A_TILE, WRITE, Variant, whole_tile

STAGES = 2


def state_pipeline(variant: Variant, shared: SharedMemory, across_keys: bool = False) -> Pipeline:
    """Each step has a tile of values, and of the state and its gradient: (values, keys).

    A block that goes `across_keys` finds the tiles of values still there, if each has a stage of its own.
    """

    def once(find: Callable[..., GlobalTile], tiles: int = 1) -> Source:
        @device_function
        def find_once(work: Work, step: int, i: int) -> GlobalTile:
            array, chunk, head, column = find(work, step, i)
            return GlobalTile(array, unless(stays and work.key_tile > 0, chunk), head, column)

        return Source(find_once, tiles, optional=across_keys)

    of_states = Source(find_state), Source(find_d_state)
    sources = (
        once(find_d_out),
        of_states[0],
        once(find_new_values),
        of_states[1],
        once(find_d_values, int(variant.delta)),
    )
    factors = Source(find_factors, variant.step_factors)
    room, blocks = variant.room, variant.sharing
    pipeline = Pipeline(variant.tile_type, shared, sources, factors, most=STAGES, room=room, blocks=blocks)
    stays = across_keys and pipeline.count >= variant.value_tiles
    return pipeline


@device_function
def add_pair(sums: Array, values: tuple[Scalar, Scalar], factors: tuple[Scalar, Scalar]) -> None:
    sums[0] += values[0] * factors[0]
    sums[1] += values[1] * factors[1]


def state_multiplier(variant: Variant, pipeline: Pipeline, by_key_row: bool) -> Callable[..., Array]:
    tiles, registers = tiles_of(variant.tile_type), registers_of(variant.tile_type)
    delta, value_tiles, advance = variant.delta, variant.value_tiles, pipeline.advance
    d_out_at, state_at, new_values_at, d_state_at, d_values_at = pipeline.readers

    @viewing_function
    def multiply_states(
        by_query: Array, by_key: Array, written: Array, passing: Array, work: Work, done: int, heads: int
    ) -> Array:
        """For the head after `done` others: the gradients through the states, before their decays. Returns its factors.

        `passing` gets the products of the state and its gradient, summed for each key if `by_key_row`.
        """
        one = cuda.local.array(FRAGMENT, float32)
        other = cuda.local.array(FRAGMENT, float32)
        zero(by_query)
        zero(by_key)
        zero(written)
        for step in range(done * value_tiles, (done + 1) * value_tiles):
            factors = advance(work, step, heads * value_tiles)
            state = state_at(work, step, 0)
            tiles.mma(by_query, d_out_at(work, step, 0), state)
            if delta:
                tiles.mma(by_key, d_values_at(work, step, 0), state)
            registers.read(one, state, by_key_row)
            d_state = d_state_at(work, step, 0)
            registers.read(other, d_state, by_key_row)
            add_pair(passing, row_dots(one, other), (float32(1), float32(1)))
            tiles.mma(written, new_values_at(work, step, 0), d_state)
        return factors

    return multiply_states


def key_gradients_kernel(settings: tuple[Variant, bool]) -> Kernel:
    variant, normalized = settings
    tiles, registers = tiles_of(variant.tile_type), registers_of(variant.tile_type)
    delta, key_tiles, value_tiles = variant.delta, variant.key_tiles, variant.value_tiles
    shared = SharedMemory(per_warp=False)
    rows_of_both = tiles.array(shared, 2)
    queries, keys = rows_of_both.parts()
    pipeline = state_pipeline(variant, shared, across_keys=normalized)
    multiply_states, buffer = state_multiplier(variant, pipeline, by_key_row=False), pipeline.buffer
    revise_earlier_tiles = reviser(variant)
    spare = (1, 3) if pipeline.count else (0, 1)  # the states' tiles
    ones = float32(1), float32(1)

    @device_function
    def add_term(total: Array, term: Array, factors: tuple[Scalar, Scalar], own: Array) -> tuple[Scalar, Scalar]:
        """Adds `factors * term`. Returns the dot product of each row of the term with one of `own`."""
        rows = cuda.local.array(FRAGMENT, float32)
        add_scaled_rows(total, term, factors)
        registers.read(rows, own, False)
        return row_dots(term, rows)

    @device_function
    def add_states(d_q: Array, d_k: Array, work: Work) -> None:
        """The gradients by the paths that enter or leave the chunk."""
        by_query = cuda.local.array(FRAGMENT, float32)
        by_key = cuda.local.array(FRAGMENT, float32)
        written = cuda.local.array(FRAGMENT, float32)
        paths = cuda.local.array((SUMS_A_TILE, 2), float32)
        entering, leaving, passing = paths[0], paths[1], paths[2]
        heads = 1 if delta else work.heads
        for done in range(heads):
            clear(paths, 6)
            factors = multiply_states(by_query, by_key, written, passing, work, done, heads)
            read = own_rows(factors[READ])
            add_pair(entering, add_term(d_q, by_query, read, queries()), read)
            if delta:
                upper, lower = own_rows(factors[ERASE])
                read = -upper, -lower
                add_pair(entering, add_term(d_k, by_key, read, keys()), read)
            add_pair(leaving, add_term(d_k, written, own_rows(factors[WRITE]), keys()), ones)
            for i in unrolled(SUMS_A_TILE):
                sums = work.arrays.sums[
                    work.chunk_id, ENTERING + work.key_tile * SUMS_A_TILE + i, work.first_head + done
                ]
                set_own_rows(sums, (paths[i, 0], paths[i, 1]))

    @device_function
    def add_scores(d_q: Array, d_k: Array, work: Work) -> None:
        """Those by the paths within it."""
        cuda.syncthreads()
        d_scores, d_system = buffer()[spare[0]], buffer()[spare[1]]
        tiles.load(d_scores, whole_tile(work.arrays.d_scores, work.chunk_id, work.share, True))
        if delta:
            tiles.load(d_system, whole_tile(work.arrays.d_system, work.chunk_id, work.share, True))
        registers.wait()
        tiles.mma(d_q, d_scores, keys(), transpose_left=True)
        tiles.mma(d_k, d_scores, queries())
        if delta:
            tiles.mma(d_k, d_system, keys(), transpose_left=True)
            tiles.mma(d_k, d_system, keys())
        cuda.syncthreads()

    @device_function
    def save(target: GlobalTile, gradient: Array, own: Array, along: Array, last: bool) -> None:
        if normalized:
            rows = cuda.local.array(FRAGMENT, float32)
            registers.read(rows, own, False)
            gather_along(along, gradient, rows, last)
            cuda.syncwarp()
        registers.store(target, gradient, own, False)

    @device_function
    def load_rows(work: Work) -> None:
        cuda.syncthreads()
        tiles.load(queries(), key_tile_of(work.arrays.q, work, work.key_head))
        tiles.load(keys(), key_tile_of(work.arrays.k, work, work.key_head))

    def chunk_key_gradients(arrays: Backward, sequences: Sequences) -> None:
        """A block owns a tile of keys in a chunk of one share; if they were `normalized`, all its tiles."""
        block, first_tile = divmod32(cuda.blockIdx.x, 1 if normalized else key_tiles)
        found = find_work(arrays, sequences, block, 0, value_tiles)
        if found.chunk.steps == 0:
            return
        d_q = cuda.local.array(FRAGMENT, float32)
        d_k = cuda.local.array(FRAGMENT, float32)
        along = cuda.local.array(ALONG, float32)
        clear(along, 8)
        row, which = cuda.threadIdx.x % TILE, cuda.threadIdx.x // TILE
        prefetch(arrays.d_system if which else arrays.d_scores, (found.chunk_id, row, found.share, 0), True)
        for key_tile in range(first_tile, key_tiles if normalized else first_tile + 1):
            work = at_key_tile(found, key_tile)
            load_rows(work)
            zero(d_q)
            zero(d_k)
            add_states(d_q, d_k, work)
            add_scores(d_q, d_k, work)
            last = key_tile == key_tiles - 1
            save(key_tile_of(arrays.d_q, work, work.share), d_q, queries(), along[0], last)
            save(key_tile_of(arrays.d_k, work, work.share), d_k, keys(), along[1], last)
        if normalized:
            revise_earlier_tiles(found, along, rows_of_both(), buffer())

    return Kernel(chunk_key_gradients, shared, WARPS, min_blocks=2)
