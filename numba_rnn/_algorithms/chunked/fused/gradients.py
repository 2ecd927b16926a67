"""The gradients of a chunk's queries, keys and gates, from its state S, that state's gradient, and its new values.

With the steps down, j for a write and t for a read, and W[j, t] the decay between them times beta[j]:

    d_scores[j, t] =  W[j, t] * (new[j] @ d_out[t]),     for j <= t
    d_system[j, t] = -W[j, t] * (new[j] @ d_values[t]),  for j < t
    d_q = READ * (d_out @ S) + d_scores.T @ k
    d_k = WRITE * (new @ d_S) - ERASE * (d_values @ S) + d_scores @ q + (d_system + d_system.T) @ k

A gate's gradient adds up the paths from a write before it to a read at or after it; see `gate_gradients`.

One group makes the first two lines, and each of the others the last two for a tile of keys. The kernel is bound by
memory. So a block stays for many chunks, does first whatever reads the large tiles, and then loads the next chunk's.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from numpy import float32, int32, uint32

from ...._core.sequences import Sequences
from ...._cuda.language import Array, Kernel, SharedArray, SharedMemory, cuda, device_function, unrolled
from ...._cuda.language.matrix import BFLOAT16
from ...._cuda.language.primitives import cp_async_commit, cp_async_wait, exp2
from ...._cuda.language.warpgroups import barrier_sync, set_registers, wgmma, wgmma_fence, wgmma_wait
from ...._cuda.tiles.accumulators import (
    FRAGMENT,
    TILE,
    GlobalTile,
    add_scaled_rows,
    is_above_diagonal,
    is_below_diagonal,
    own_rows,
    row_dots,
    row_sums,
    scale_rows,
    set_own_rows,
    tile_at,
)
from ...._cuda.tiles.chunks import Chunk, chunk_by_id
from ...._cuda.tiles.group import FIRST_FREE_BARRIER, THREADS, WARPS, group_id, uniform
from ...._cuda.tiles.indices import div32, divmod32
from ...._cuda.tiles.operands import tiles_of
from ...._cuda.tiles.registers import registers_of
from ...._cuda.tiles.squares import ACROSS, squares_of
from ...._cuda.tiles.stages import fetch_vectors, stage_of
from ..backward import Backward
from ..plan import (
    BETA,
    D_BETA_WITHIN,
    ENTERING,
    ERASE,
    HIGH,
    KEY_SCALE,
    LEAVING,
    PASSING,
    QUERY_SCALE,
    READ,
    SUMS_A_TILE,
    WRITE,
    Variant,
)
from ..score_gradients import gate_paths_adder
from .intra_chunk import KEYS, QUERIES, normalizers, of_row, read_columns, start_products

GROUPS = 3
_SCORES_REGISTERS, _KEYS_REGISTERS = 184, 160
_ALL, _KEY_GROUPS = FIRST_FREE_BARRIER, FIRST_FREE_BARRIER + 1
_D_OUT, _NEW, _D_VALUES = range(3)
_D_SCORES, _D_SYSTEM, _PATHS = range(3)


class GradientsVariant(NamedTuple):
    variant: Variant
    normalizes: bool
    projects: bool  # the gradients back through the norms. Where heads share keys, `totals` does that.


class _Tiles(NamedTuple):
    rows: SharedArray  # this and the factors have two stages
    factors: SharedArray
    steps: SharedArray  # the output's cotangent, the new values and the values' gradient, in two tiles each
    states: SharedArray  # for each tile of keys: the state and its gradient, in two tiles of values each
    made: SharedArray


class _Item(NamedTuple):
    """A chunk of one head. Two are held at once, so each number has 32 bits."""

    steps: Any
    row: Any
    origin: Any
    direction: Any
    chunk_id: Any
    head: Any
    key_head: Any


@device_function
def _item_at(arrays: Backward, sequences: Sequences, turn: int) -> _Item:
    heads = arrays.d_out.shape[2]
    chunk_id, head = divmod32(cuda.blockIdx.x + turn * cuda.gridDim.x, heads)
    _, _, steps, row, origin, direction = chunk_by_id(sequences, min(chunk_id, arrays.sums.shape[0] - 1), TILE)
    key_head = div32(head, div32(heads, arrays.q.shape[2]))
    return _Item(steps, int32(row), int32(origin), int32(direction), chunk_id, int32(head), key_head)


@device_function
def _chunk_of(item: _Item) -> Chunk:
    return Chunk(0, 0, item.steps, item.row, item.origin, item.direction)


@device_function
def _sync_all() -> None:
    barrier_sync(_ALL, GROUPS * THREADS)


@device_function
def _start_reading(found: Array, steps: Array, state: Array) -> None:
    wgmma(BFLOAT16, found, steps[0], state[0], adds=0)
    wgmma(BFLOAT16, found, steps[1], state[1])


def _scores_role(settings: GradientsVariant, tiles: _Tiles) -> tuple[Callable[..., None], ...]:
    """What it loads early and late, and its work on a chunk."""
    variant, normalizes, _ = settings
    rows, factors, steps, _, made = tiles
    load, registers = tiles_of(variant.tile_type).load, registers_of(variant.tile_type)
    vectors = variant.step_factors
    add_gate_paths = gate_paths_adder(variant.tile_type, made.parts()[_PATHS], made.parts()[_PATHS])

    @device_function
    def fetch_early(arrays: Backward, item: _Item, stage: int) -> None:
        fetch_vectors(factors()[stage], arrays.factors, item.chunk_id, item.head, vectors)

    @device_function
    def fetch_late(arrays: Backward, item: _Item) -> None:
        for i in unrolled(2):
            load(steps()[_D_OUT, i], GlobalTile(arrays.d_out, _chunk_of(item), item.head, i * TILE))
            load(steps()[_NEW, i], GlobalTile(arrays.new_values, _chunk_of(item), item.head, i * TILE))
            load(steps()[_D_VALUES, i], GlobalTile(arrays.d_values, _chunk_of(item), item.head, i * TILE))

    @device_function
    def start(found: Array, stage: int) -> None:
        d_scores, d_system, scores, system = found[0], found[1], found[2], found[3]
        own = rows()[stage]
        start_products(d_scores, steps()[_NEW], steps()[_D_OUT])
        start_products(d_system, steps()[_NEW], steps()[_D_VALUES])
        start_products(scores, own[KEYS:], own[QUERIES:])
        start_products(system, own[KEYS:], own[KEYS:])
        wgmma_wait(d_scores, 4)
        wgmma_wait(d_system, 4)

    @device_function
    def finish(found: Array, arrays: Backward, item: _Item, stage: int, inverse_scale: float) -> None:
        d_scores, d_system, paths, system = found[0], found[1], found[2], found[3]
        own = factors()[stage]
        columns = cuda.local.array((3, 2, 2), float32)
        logs, query_scales, key_scales = columns[0], columns[1], columns[2]
        row_logs, betas, scales = own_rows(own[HIGH]), own_rows(own[BETA]), own_rows(own[KEY_SCALE])
        wgmma_wait(paths)
        wgmma_wait(system)
        for square in unrolled(ACROSS):
            read_columns(logs, own[HIGH], square)
            read_columns(query_scales, own[QUERY_SCALE], square)
            read_columns(key_scales, own[KEY_SCALE], square)
            for half in unrolled(2):
                i = 2 * square + half
                for j in unrolled(4):
                    decay = exp2(logs[half, j % 2] - of_row(row_logs, j))
                    decay = decay * of_row(scales, j) if normalizes else decay
                    by_query = d_scores[i, j] * (decay * query_scales[half, j % 2])
                    by_key = -d_system[i, j] * (decay * key_scales[half, j % 2] if normalizes else decay)
                    d_scores[i, j] = float32(0) if is_below_diagonal(i, j) else by_query
                    d_system[i, j] = by_key if is_above_diagonal(i, j) else float32(0)
                    paths[i, j] = paths[i, j] * d_scores[i, j] + system[i, j] * d_system[i, j]
        scale_rows(d_scores, betas)
        scale_rows(d_system, betas)
        registers.write(made()[_D_SCORES], d_scores, False)
        registers.write(made()[_D_SYSTEM], d_system, False)
        wgmma_fence()
        _sync_all()

        sums = arrays.sums[item.chunk_id, :, item.head]
        set_own_rows(sums[D_BETA_WITHIN], row_sums(paths))
        scale_rows(paths, betas)
        add_gate_paths(sums, paths)

    return fetch_early, fetch_late, start, finish


def _keys_role(settings: GradientsVariant, tiles: _Tiles, shared: SharedMemory) -> tuple[Callable[..., None], ...]:
    """As `_scores_role`."""
    variant, normalizes, projects = settings
    rows, factors, steps, states, made = tiles
    load, registers = tiles_of(variant.tile_type).load, registers_of(variant.tile_type)
    normalize_queries, normalize_keys = normalizers(variant.tile_type)
    along = shared.array((2, 2, TILE), float32)  # the product of q or k with its gradient, in each tile of keys
    dot_rows = squares_of(variant.tile_type).dot_rows

    @device_function
    def own_tile() -> Any:
        return uint32(group_id() - 1)

    @device_function
    def fetch_early(arrays: Backward, item: _Item, stage: int) -> None:
        column = (group_id() - 1) * TILE
        load(rows()[stage, uint32(QUERIES + own_tile())], GlobalTile(arrays.q, _chunk_of(item), item.key_head, column))
        load(rows()[stage, uint32(KEYS + own_tile())], GlobalTile(arrays.k, _chunk_of(item), item.key_head, column))

    @device_function
    def fetch_late(arrays: Backward, item: _Item) -> None:
        column = (group_id() - 1) * TILE
        for i in unrolled(2):
            load(states()[own_tile(), 0, i], tile_at(arrays.states, item.chunk_id, i * TILE, item.head, column))
            load(states()[own_tile(), 1, i], tile_at(arrays.d_states, item.chunk_id, i * TILE, item.head, column))

    @device_function
    def start(found: Array, stage: int) -> None:
        d_q, d_k, erased, passing = found[0], found[1], found[2], found[3, 0]
        own = states()[own_tile()]
        _start_reading(d_q, steps()[_D_OUT], own[0])  # d_q = d_out @ S
        _start_reading(d_k, steps()[_NEW], own[1])  # d_k = new @ d_S
        _start_reading(erased, steps()[_D_VALUES], own[0])  # erased = d_values @ S
        passing[0], passing[1] = dot_rows(own[0], own[1])
        if normalizes:
            if own_tile():
                normalize_keys(factors()[stage], rows()[stage])
            else:
                normalize_queries(factors()[stage], rows()[stage])
        for i in unrolled(3):
            wgmma_wait(found[i])

    @device_function
    def dots_with(gradient: Array, tile: Array) -> tuple[Any, Any]:
        values = cuda.local.array(FRAGMENT, float32)
        registers.read(values, tile, False)
        return row_dots(gradient, values)

    @device_function
    def share_product(gradient: Array, tile: Array, which: int, scales: tuple[Any, Any], factor: float) -> None:
        """`scales * factor` is 1 over the row's norm."""
        upper, lower = scales[0] * float32(factor), scales[1] * float32(factor)
        products = dots_with(gradient, tile)
        set_own_rows(along()[which, own_tile()], (products[0] * upper * upper, products[1] * lower * lower))

    @device_function
    def project(gradient: Array, tile: Array, which: int) -> None:
        """Takes away the gradient's part along the row."""
        values = cuda.local.array(FRAGMENT, float32)
        registers.read(values, tile, False)
        left, right = own_rows(along()[which, 0]), own_rows(along()[which, 1])
        add_scaled_rows(gradient, values, (-left[0] - right[0], -left[1] - right[1]))

    @device_function
    def finish(found: Array, arrays: Backward, item: _Item, stage: int, inverse_scale: float) -> None:
        d_q, d_k, erased, passing = found[0], found[1], found[2], found[3, 0]
        queries, keys = rows()[stage, uint32(QUERIES + own_tile())], rows()[stage, uint32(KEYS + own_tile())]
        own = factors()[stage]
        read, write, erase = own_rows(own[READ]), own_rows(own[WRITE]), own_rows(own[ERASE])
        key_scales = own_rows(own[KEY_SCALE])
        scale_rows(d_q, read)
        scale_rows(erased, (-erase[0], -erase[1]))
        by_query, by_key, written = dots_with(d_q, queries), dots_with(erased, keys), dots_with(d_k, keys)
        sums = arrays.sums[item.chunk_id, own_tile() * SUMS_A_TILE :, item.head]
        set_own_rows(sums[ENTERING], (by_query[0] + by_key[0], by_query[1] + by_key[1]))
        set_own_rows(sums[LEAVING], (written[0] * key_scales[0], written[1] * key_scales[1]))
        set_own_rows(sums[PASSING], (passing[0], passing[1]))
        add_scaled_rows(erased, d_k, write)
        d_k = erased
        _sync_all()

        wgmma(BFLOAT16, d_q, made()[_D_SCORES], keys, transpose_left=1)
        wgmma(BFLOAT16, d_k, made()[_D_SCORES], queries)
        wgmma(BFLOAT16, d_k, made()[_D_SYSTEM], keys, transpose_left=1)
        wgmma(BFLOAT16, d_k, made()[_D_SYSTEM], keys)
        wgmma_wait(d_q)
        wgmma_wait(d_k)
        if projects:
            share_product(d_q, queries, 0, own_rows(own[QUERY_SCALE]), inverse_scale)
            share_product(d_k, keys, 1, key_scales, 1.0)
            barrier_sync(_KEY_GROUPS, 2 * THREADS)
            project(d_q, queries, 0)
            project(d_k, keys, 1)
        registers.sync()
        column = (group_id() - 1) * TILE
        registers.store(GlobalTile(arrays.d_q, _chunk_of(item), item.head, column), d_q, queries, False)
        registers.store(GlobalTile(arrays.d_k, _chunk_of(item), item.head, column), d_k, keys, False)

    return fetch_early, fetch_late, start, finish


def _loop(role: tuple[Callable[..., None], ...]) -> Callable[..., None]:
    fetch_early, fetch_late, start, finish = role
    found_shape = 4, *FRAGMENT

    @device_function
    def go_through_chunks(arrays: Backward, sequences: Sequences, inverse_scale: float) -> None:
        """A chunk with no steps has no states, so it is passed over."""
        found = cuda.local.array(found_shape, float32)
        turns = div32(arrays.sums.shape[0] * arrays.sums.shape[2] - cuda.blockIdx.x - 1, cuda.gridDim.x) + 1
        coming = _item_at(arrays, sequences, 0)
        for turn in range(-1, turns):
            item, coming = coming, _item_at(arrays, sequences, turn + 1)
            works, fetches = turn >= 0 and item.steps > 0, turn + 1 < turns and coming.steps > 0
            cp_async_wait(0)
            wgmma_fence()
            _sync_all()
            if fetches:
                fetch_early(arrays, coming, stage_of(turn + 1, 2))
            if works:
                start(found, stage_of(turn, 2))
                _sync_all()
                if fetches:
                    fetch_late(arrays, coming)
                cp_async_commit()
                finish(found, arrays, item, stage_of(turn, 2), inverse_scale)
            elif fetches:
                fetch_late(arrays, coming)
                cp_async_commit()

    return go_through_chunks


def fused_gradients_kernel(settings: GradientsVariant) -> Kernel:
    variant = settings.variant
    shared = SharedMemory(per_warp=False)
    array = tiles_of(variant.tile_type).array
    rows, steps, states, made = array(shared, 2, 4), array(shared, 3, 2), array(shared, 2, 2, 2), array(shared, 3)
    tiles = _Tiles(rows, shared.array((2, variant.step_factors, TILE), float32), steps, states, made)
    for_scores, for_keys = _loop(_scores_role(settings, tiles)), _loop(_keys_role(settings, tiles, shared))

    def fused_gradients(arrays: Backward, sequences: Sequences, inverse_scale: float) -> None:
        """A block takes chunks of any heads in turn."""
        if uniform(int32(group_id())) == 0:
            set_registers(_SCORES_REGISTERS, more=1)
            for_scores(arrays, sequences, inverse_scale)
        else:
            set_registers(_KEYS_REGISTERS, more=0)
            for_keys(arrays, sequences, inverse_scale)

    return Kernel(fused_gradients, shared, GROUPS * WARPS)
