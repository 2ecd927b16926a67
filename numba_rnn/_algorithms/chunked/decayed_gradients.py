"""The gradients of the queries, keys and gates, where each key has its own decay D. With H the state before the chunk:

    d_q[t]     =  D[t, start] * (d_out[t] @ H.T)    + sum over j <= t of d_scores[j, t] * D[t, j] * k[j]
    d_erase[t] = -D[t, start] * (d_values[t] @ H.T) + sum over j < t of d_system[j, t] * D[t, j] * k[j]
    d_k[j]     =  D[end, j] * (new[j] @ dH.T)
                  + sum over t of (d_scores[j, t] * q[t] + d_system[j, t] * erase[t]) * D[t, j]

`mild_gradients` makes matrix products of those sums where it can. Elsewhere `decays` adds them up. A gate's gradient is
all reads from the gate on, less all writes from the gate on. A step's reading of its own write would cancel there, and
is kept out.
"""

from collections.abc import Callable

from numpy import float32

from ..._core.sequences import Sequences
from ..._cuda.language import Array, Kernel, SharedMemory, cuda, device_function, unrolled
from ..._cuda.language.primitives import clear, exp, prefetch, read_vector, write_vector
from ..._cuda.tiles.accumulators import (
    FRAGMENT,
    PITCH,
    TILE,
    GlobalTile,
    copy,
    index_in,
    own_rows,
    row_sums,
    scale_rows,
    set_own_rows,
    store_shared,
)
from ..._cuda.tiles.group import WARPS
from ..._cuda.tiles.indices import divmod32
from ..._cuda.tiles.operands import TileType, tiles_of
from ..._cuda.tiles.registers import registers_of
from ..._cuda.tiles.steps import PATCH, own_patch, patches_of
from .backward import Backward, Work, at_key_tile, find_work, key_tile_of
from .decays import RUN, decayed_summer, decayed_sums_back, own_run
from .key_decays import KEYS, LOGS, key_decays
from .key_gradients import state_multiplier, state_pipeline
from .mild_gradients import mild_gradients
from .norms import ALONG, gather_along, reviser
from .plan import ERASE, LEAVING, READ, SUMS_A_TILE, WRITE, Variant, whole_tile

# A thread's two runs are indexed as it goes, and so lie in local memory. LLVM merges local arrays of one size, and
# would take accumulators there with them.
_RUNS = 2, RUN + 1
_RUNS_SIZE = 2 * (RUN + 1)


def _movers(aligned: bool) -> tuple[Callable[..., None], Callable[..., None]]:
    """Between a global tile and one of float32 in shared memory."""
    patches = patches_of(aligned)

    @device_function
    def fill(target: Array, source: GlobalTile, exponentiate: bool) -> None:
        first, column = own_patch()
        values = cuda.local.array(PATCH, float32)
        patches.load(values, source.array, source.rows, first, source.head, source.column + column)
        for i in unrolled(PATCH[0]):
            for j in unrolled(PATCH[1]):
                values[i, j] = exp(values[i, j]) if exponentiate else values[i, j]
            write_vector(target, (first + i, column), 8, values[i])

    @device_function
    def empty(target: GlobalTile, source: Array) -> None:
        first, column = own_patch()
        values = cuda.local.array(PATCH, float32)
        for i in unrolled(PATCH[0]):
            read_vector(values[i], source, (first + i, column), 8)
        patches.store(target.array, target.rows, first, target.head, target.column + column, values)

    return fill, empty


@device_function
def _never(*_: Array) -> None:
    """numba types the branch that is not taken too."""


def decayed_gradients_kernel(settings: tuple[Variant, bool, bool]) -> Kernel:
    variant, gates_aligned, normalized = settings
    tiles = tiles_of(variant.tile_type)
    read_singles = registers_of(TileType("float32", aligned=False)).read
    delta, key_tiles, value_tiles = variant.delta, variant.key_tiles, variant.value_tiles
    own_erase, erase_first, halves = variant.own_erase, variant.erase_first, variant.parts == 2
    decayed_sums = decayed_summer(from_state=True, diagonal=False)
    patches, gate_patches = patches_of(variant.tile_type.aligned), patches_of(gates_aligned)
    fill, empty = _movers(variant.tile_type.aligned)
    fill_gates, empty_gates = _movers(gates_aligned)
    shared = SharedMemory(per_warp=False)
    passing, write = shared.array((2, TILE), float32).parts()
    helpers = key_decays(shared)
    pipeline = state_pipeline(variant, shared)
    multiply_states = state_multiplier(variant, pipeline, by_key_row=True)
    queries, keys, decays, pairs, beyond = shared.array((5, TILE, PITCH), float32, over=pipeline.buffer).parts()
    old_rows, old_gradients = tiles.array(shared, 2, 2, over=pipeline.buffer).parts()
    revise_earlier_tiles = reviser(variant)

    @device_function
    def through_states(by_query: Array, by_key: Array, written: Array, work: Work) -> None:
        """The gradients by the paths that enter and leave the chunk, before their decays."""
        through = cuda.local.array(2, float32)
        clear(through, 2)
        factors = multiply_states(by_query, by_key, written, through, work, 0, 1)
        set_own_rows(passing(), (through[0], through[1]))
        scale_rows(by_query, own_rows(factors[READ]))
        if delta:
            upper, lower = own_rows(factors[ERASE])
            scale_rows(by_key, (-upper, -lower))
        if cuda.threadIdx.x < TILE:
            write()[cuda.threadIdx.x] = factors[WRITE, cuda.threadIdx.x]

    @device_function
    def fill_pairs(triangle: GlobalTile) -> None:
        """With the triangle and its transpose, which serve the sums forward and back."""
        first, column = own_patch()
        values = cuda.local.array(PATCH, float32)
        patches.load(values, triangle.array, triangle.rows, first, triangle.head, column)
        for i in unrolled(PATCH[0]):
            write_vector(pairs(), (first + i, column), 8, values[i])
        cuda.syncthreads()
        for i in unrolled(PATCH[0]):
            for j in unrolled(PATCH[1]):
                if column - first > i - j:
                    pairs()[column + j, first + i] = values[i, j]

    @device_function
    def add_reader(d_k: Array, paths: Array, reader: Array, is_key: bool) -> None:
        """Adds what follows from the queries' reading, or the keys'. The reader's own gradient replaces `beyond`."""
        read = cuda.local.array(RUN, float32)
        wrote = cuda.local.array(RUN, float32)
        early = erase_first and is_key
        for late in range(2):
            column, first = own_run(late)
            decayed_sums(read, pairs(), keys(), decays(), beyond(), column, first, early)
            decayed_sums_back(wrote, pairs(), reader, decays(), column, first, early)
            for i in unrolled(RUN):
                t = first + i
                own, key, diagonal = reader[t, column], keys()[t, column], pairs()[t, t]
                beyond()[t, column] = read[i] + diagonal * key
                d_k[late, i] += wrote[i] + (read[i] if is_key and not own_erase else diagonal * own)
                paths[late, i] += (float32(0) if early else own * read[i]) - key * wrote[i]

    @device_function
    def add_early_reads(paths: Array) -> None:
        """An erase key that reads before its step's decay counts for the gates of earlier steps alone."""
        for late in range(2):
            column, first = own_run(late)
            for i in unrolled(RUN):
                if first + i + 1 < TILE:
                    paths[late, i] += queries()[first + i + 1, column] * beyond()[first + i + 1, column]

    @device_function
    def sum_paths(d_k: Array, paths: Array, written: Array) -> None:
        """Completes `d_k`, and turns `paths` into the gates' gradients. A thread goes down one key, and up again."""
        column = cuda.threadIdx.x
        run = cuda.local.array((3, RUN), float32)
        decay = float32(1)
        later = float32(0)
        for first in range(TILE - RUN, -1, -RUN):
            for i in unrolled(RUN - 1, -1, -1):
                t = first + i
                leaving = written[t, column] * decay
                later += paths[t, column]
                run[0, i], run[1, i], run[2, i] = (
                    d_k[t, column] + write()[t] * leaving,
                    later,
                    leaving * keys()[t, column],
                )
                decay *= decays()[t, column]
            for i in unrolled(RUN):
                d_k[first + i, column], paths[first + i, column], written[first + i, column] = (
                    run[0, i],
                    run[1, i],
                    run[2, i],
                )
        earlier = passing()[column] * decay
        for first in range(0, TILE, RUN):
            for i in unrolled(RUN):
                run[0, i] = paths[first + i, column] + earlier
                earlier += write()[first + i] * written[first + i, column]
            for i in unrolled(RUN):
                paths[first + i, column] = run[0, i]

    @device_function
    def save(target: GlobalTile, found: Array, own: Array, along: Array, last: bool) -> None:
        if normalized:
            gradient = cuda.local.array(FRAGMENT, float32)
            rows = cuda.local.array(FRAGMENT, float32)
            read_singles(gradient, found, False)
            read_singles(rows, own, False)
            gather_along(along, gradient, rows, last)
            store_shared(found, gradient)
            cuda.syncwarp()
        empty(target, found)

    @device_function
    def by_running_products(
        entering: Array, by_key: Array, written: Array, work: Work, g: Array, d_g: Array, along: Array
    ) -> None:
        arrays, key_tile = work.arrays, work.key_tile
        last = key_tile == key_tiles - 1
        cuda.syncthreads()
        fill(queries(), key_tile_of(arrays.q, work, work.key_head), False)
        fill(keys(), key_tile_of(arrays.k, work, work.key_head), False)
        fill_gates(decays(), key_tile_of(g, work, work.share), True)
        d_k = cuda.local.array(_RUNS, float32)
        paths = cuda.local.array(_RUNS, float32)
        clear(d_k, _RUNS_SIZE)
        clear(paths, _RUNS_SIZE)
        for is_key in range(2 if delta else 1):
            store_shared(beyond(), entering)
            fill_pairs(whole_tile(arrays.d_system if is_key else arrays.d_scores, work.chunk_id, work.share, True))
            cuda.syncthreads()
            add_reader(d_k, paths, keys() if is_key and not own_erase else queries(), is_key > 0)
            cuda.syncthreads()
            if not is_key:
                save(key_tile_of(arrays.d_q, work, work.share), beyond(), queries(), along[0], last)
            if own_erase and is_key:
                empty(key_tile_of(arrays.d_erase, work, work.share), beyond())
                if erase_first:
                    add_early_reads(paths)
                cuda.syncthreads()
            elif own_erase:
                fill(queries(), key_tile_of(arrays.erase, work, work.key_head), False)
            cuda.syncwarp()
            copy(entering, by_key)

        store_shared(beyond(), written)
        for late in range(2):
            column, first = own_run(late)
            for i in unrolled(RUN):
                queries()[first + i, column] = d_k[late, i]
                pairs()[first + i, column] = paths[late, i]
        cuda.syncthreads()
        if cuda.threadIdx.x < TILE:
            sum_paths(queries(), pairs(), beyond())
        cuda.syncthreads()
        save(key_tile_of(arrays.d_k, work, work.share), queries(), keys(), along[1], last)
        empty_gates(key_tile_of(d_g, work, work.share), pairs())
        if delta:
            read_singles(written, beyond(), False)
            set_own_rows(arrays.sums[work.chunk_id, key_tile * SUMS_A_TILE + LEAVING, work.share], row_sums(written))

    find_mild_gradients = mild_gradients(settings, shared, helpers, pipeline.buffer) if halves else _never

    @device_function
    def find_gradients(work: Work, g: Array, d_g: Array, along: Array) -> None:
        """Of one tile of keys."""
        arrays, (first, column) = work.arrays, own_patch()
        entering = cuda.local.array(FRAGMENT, float32)
        by_key = cuda.local.array(FRAGMENT, float32)
        written = cuda.local.array(FRAGMENT, float32)
        gates = cuda.local.array(PATCH, float32)
        logs = cuda.local.array(LOGS, float32)
        half = cuda.local.array(KEYS, float32)
        gate_patches.load(gates, g, work.chunk, first, work.share, work.key_tile * TILE + column)
        row, rows = cuda.threadIdx.x % TILE, key_tile_of(arrays.q, work, work.key_head)
        if cuda.threadIdx.x < TILE:
            prefetch(arrays.q, index_in(rows, row, 0), row < work.chunk.steps)
            prefetch(arrays.d_scores, (work.chunk_id, row, work.share, 0), True)
        else:
            prefetch(arrays.k, index_in(rows, row, 0), row < work.chunk.steps)
            prefetch(arrays.d_system, (work.chunk_id, row, work.share, 0), True)
        through_states(entering, by_key, written, work)
        if halves and helpers.centre(logs, half, gates):
            find_mild_gradients(entering, by_key, written, work, logs, half, write(), passing(), d_g, along)
        else:
            by_running_products(entering, by_key, written, work, g, d_g, along)

    def chunk_decayed_gradients(arrays: Backward, g: Array, d_g: Array, sequences: Sequences) -> None:
        """A block owns a tile of keys in a chunk of one head; if they were `normalized`, all its tiles."""
        block, first_tile = divmod32(cuda.blockIdx.x, 1 if normalized else key_tiles)
        found = find_work(arrays, sequences, block, 0, value_tiles)
        if found.chunk.steps == 0:
            return
        along = cuda.local.array(ALONG, float32)
        clear(along, 8)
        if normalized:
            for key_tile in range(key_tiles):
                cuda.syncthreads()
                find_gradients(at_key_tile(found, key_tile), g, d_g, along)
            revise_earlier_tiles(found, along, old_rows(), old_gradients())
        else:
            find_gradients(at_key_tile(found, first_tile), g, d_g, along)

    return Kernel(chunk_decayed_gradients, shared, WARPS, min_blocks=2)
