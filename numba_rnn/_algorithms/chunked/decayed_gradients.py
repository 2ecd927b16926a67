"""The gradients of the queries, keys and gates, where each key has its own decay.

The paths within a chunk are not matrix products then; `decays` sums them. A gate's gradient by those is all reads from
the gate on, less all writes from the gate on. A step's reading of its own write would cancel there, and is kept out.
"""

from numpy import float32

from ..._core.sequences import Sequences
from ..._cuda.language import Array, Kernel, SharedMemory, cuda, device_function, unrolled
from ..._cuda.language.primitives import clear
from ..._cuda.tiles.accumulators import (
    FRAGMENT,
    PITCH,
    TILE,
    WARPS,
    fragment_column,
    fragment_row,
    load_accumulator,
    own_rows,
    row_dots,
    row_sums,
    scale_rows,
    set_own_rows,
    store_shared,
    zero,
)
from ..._cuda.tiles.indices import divmod32
from ..._cuda.tiles.operands import TileType, tiles_of
from ..._cuda.tiles.registers import registers_of
from ..._cuda.tiles.steps import runs_of
from .backward import Backward, Work, find_work, key_tile_of
from .decays import RUN, decayed_summer, decayed_sums_back, load_tile, own_run
from .key_gradients import add_pair, state_stages
from .plan import LEAVING, PREDICT, READ, SUMS_A_TILE, WRITE, Variant, whole_tile

_RUNS = 2, RUN  # of a thread


def decayed_gradients_kernel(variant: Variant) -> Kernel:
    tiles, registers = tiles_of(variant.tile_type), registers_of(variant.tile_type)
    read_singles = registers_of(TileType("float32", aligned=False)).read
    delta, key_tiles = variant.delta, variant.key_tiles
    decayed_sums = decayed_summer(from_state=True)
    runs = runs_of(RUN)
    shared = SharedMemory(per_warp=False)
    diagonal, passing, write = shared.array((3, TILE), float32).parts()
    stages = state_stages(variant, shared)
    advance = stages.advance
    d_out_at, state_at, errors_at, d_state_at, d_values_at = stages.readers
    queries, keys, decays, pairs, beyond = shared.array((5, TILE, PITCH), float32, over=stages.buffer).parts()

    @device_function
    def multiply_states(by_query: Array, by_key: Array, written: Array, work: Work) -> None:
        """The gradients by the paths that enter and leave the chunk, before their decays."""
        one = cuda.local.array(FRAGMENT, float32)
        other = cuda.local.array(FRAGMENT, float32)
        through = cuda.local.array(2, float32)
        zero(by_query)
        zero(by_key)
        zero(written)
        clear(through, 2)
        for step in range(work.value_tiles):
            factors = advance(work, step, work.value_tiles)
            state = state_at(work, step, 0)
            tiles.mma(by_query, d_out_at(work, step, 0), state)
            if delta:
                tiles.mma(by_key, d_values_at(work, step, 0), state)
            registers.read(one, state, True)
            d_state = d_state_at(work, step, 0)
            registers.read(other, d_state, True)
            add_pair(through, row_dots(one, other), (float32(1), float32(1)))
            tiles.mma(written, errors_at(work, step, 0), d_state)
        set_own_rows(passing(), (through[0], through[1]))
        scale_rows(by_query, own_rows(factors[READ]))
        if delta:
            upper, lower = own_rows(factors[PREDICT])
            scale_rows(by_key, (-upper, -lower))
        if cuda.threadIdx.x < TILE:
            write()[cuda.threadIdx.x] = factors[WRITE, cuda.threadIdx.x]

    @device_function
    def add_reader(d_reader: Array, d_k: Array, paths: Array, reader: Array, entering: Array, d_pairs: Array) -> None:
        """Adds all that follows from the queries' reading, or from the keys'. `d_pairs` is a triangle."""
        cuda.syncthreads()
        store_shared(beyond(), entering)
        for i in unrolled(FRAGMENT[0]):
            for j in unrolled(4):
                row, column = fragment_row(j), fragment_column(i, j)
                if column > row:
                    pairs()[row, column] = d_pairs[i, j]
                    pairs()[column, row] = d_pairs[i, j]
                elif column == row:
                    pairs()[row, row] = 0
                    diagonal()[row] = d_pairs[i, j]
        cuda.syncthreads()
        read = cuda.local.array(RUN, float32)
        wrote = cuda.local.array(RUN, float32)
        for late in range(2):
            column, first = own_run(late)
            decayed_sums(read, pairs(), keys(), decays(), beyond(), column, first)
            decayed_sums_back(wrote, pairs(), reader, decays(), column, first)
            for i in unrolled(RUN):
                own, key = reader[first + i, column], keys()[first + i, column]
                d_reader[late, i] += read[i] + diagonal()[first + i] * key
                d_k[late, i] += wrote[i] + diagonal()[first + i] * own
                paths[late, i] += own * read[i] - key * wrote[i]

    @device_function
    def sum_paths(d_g: Array, work: Work, d_k: Array, paths: Array, written: Array) -> None:
        """A thread owns a key. It goes through the chunk from its end, and back again."""
        column = cuda.threadIdx.x
        key = work.key_tile * TILE + column
        run = cuda.local.array(RUN, float32)
        decay = float32(1)
        later = float32(0)
        for first in range(TILE - RUN, -1, -RUN):
            for i in unrolled(RUN - 1, -1, -1):
                t = first + i
                leaving = written[t, column] * decay
                run[i] = d_k[t, column] + write()[t] * leaving
                later += paths[t, column]
                paths[t, column] = later
                written[t, column] = leaving * keys()[t, column]
                decay *= decays()[t, column]
            runs.store(work.arrays.d_k, work.chunk, first, work.share, key, run)
        earlier = passing()[column] * decay
        for first in range(0, TILE, RUN):
            for i in unrolled(RUN):
                run[i] = paths[first + i, column] + earlier
                earlier += write()[first + i] * written[first + i, column]
            runs.store(d_g, work.chunk, first, work.share, key, run)

    def chunk_decayed_gradients(arrays: Backward, g: Array, d_g: Array, sequences: Sequences) -> None:
        """A block owns a tile of keys in a chunk of one head."""
        block, key_tile = divmod32(cuda.blockIdx.x, key_tiles)
        work = find_work(arrays, sequences, block, key_tile)
        if work.chunk.steps == 0:
            return
        by_query = cuda.local.array(FRAGMENT, float32)
        by_key = cuda.local.array(FRAGMENT, float32)
        written = cuda.local.array(FRAGMENT, float32)
        d_pairs = cuda.local.array(FRAGMENT, float32)
        multiply_states(by_query, by_key, written, work)

        cuda.syncthreads()
        load_accumulator(d_pairs, whole_tile(arrays.d_scores, work.chunk_id, work.share))
        load_tile(queries(), key_tile_of(arrays.q, work, work.key_head))
        load_tile(keys(), key_tile_of(arrays.k, work, work.key_head))
        load_tile(decays(), key_tile_of(g, work, work.share), exponentiate=True)
        d_q = cuda.local.array(_RUNS, float32)
        d_k = cuda.local.array(_RUNS, float32)
        paths = cuda.local.array(_RUNS, float32)
        zero(d_q)
        zero(d_k)
        zero(paths)
        add_reader(d_q, d_k, paths, queries(), by_query, d_pairs)
        for late in range(2):
            column, first = own_run(late)
            runs.store(arrays.d_q, work.chunk, first, work.share, key_tile * TILE + column, d_q[late])
        if delta:
            load_accumulator(d_pairs, whole_tile(arrays.d_system, work.chunk_id, work.share))
            add_reader(d_k, d_k, paths, keys(), by_key, d_pairs)

        cuda.syncthreads()
        store_shared(beyond(), written)
        for late in range(2):
            column, first = own_run(late)
            for i in unrolled(RUN):
                queries()[first + i, column] = d_k[late, i]
                pairs()[first + i, column] = paths[late, i]
        cuda.syncthreads()
        if cuda.threadIdx.x < TILE:
            sum_paths(d_g, work, queries(), pairs(), beyond())
        if delta:
            cuda.syncthreads()
            read_singles(written, beyond())
            set_own_rows(arrays.sums[work.chunk_id, key_tile * SUMS_A_TILE + LEAVING, work.share], row_sums(written))

    return Kernel(chunk_decayed_gradients, shared, WARPS, min_blocks=2)
