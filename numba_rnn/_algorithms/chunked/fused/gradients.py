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

from numpy import float32, int32

from ...._core.sequences import Sequences
from ...._cuda.language import (
    Array,
    Kernel,
    SharedArray,
    SharedMemory,
    cuda,
    device_function,
    recomputing_indices,
    unrolled,
)
from ...._cuda.language.matrix import BFLOAT16
from ...._cuda.language.primitives import exp2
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
)
from ...._cuda.tiles.group import FIRST_FREE_BARRIER, THREADS, WARPS, group_id, uniform
from ...._cuda.tiles.indices import div32, divmod32
from ...._cuda.tiles.operands import tiles_of
from ...._cuda.tiles.registers import registers_of
from ...._cuda.tiles.ring import Ring, ring_of, stage_of
from ...._cuda.tiles.squares import ACROSS, squares_of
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
from .gradient_inputs import Inputs, Item, chunk_of, inputs_of, item_at, pairs_of
from .intra_chunk import normalizers, of_row, read_columns, start_products

GROUPS = 3
_SCORES_REGISTERS, _KEYS_REGISTERS = 184, 160
_ALL, _KEY_GROUPS = FIRST_FREE_BARRIER, FIRST_FREE_BARRIER + 1
_D_SCORES, _D_SYSTEM, _PATHS = range(3)
_MAPPED = "q", "k", "d_out", "new_values", "d_values", "states", "d_states", "d_q", "d_k"
_Role = tuple[Callable[..., None], ...]


class GradientsVariant(NamedTuple):
    variant: Variant
    normalizes: bool
    projects: bool  # the gradients back through the norms. Where heads share keys, `totals` does that.
    together: int  # the heads of a share. TMA adds up their gradients of q and k, in the cache.


class _Handed(NamedTuple):
    """What the groups hand each other."""

    made: SharedArray
    normalized: Ring  # the norms among the factors


@device_function
def _sync_all() -> None:
    barrier_sync(_ALL, GROUPS * THREADS)


@device_function
def _start_reading(found: Array, steps: Array, state: Array) -> None:
    wgmma(BFLOAT16, found, steps[0], state[0], adds=0)
    wgmma(BFLOAT16, found, steps[1], state[1])


@device_function
def _fetch_nothing(arrays: Backward, sequences: Sequences, n: int, turn: int) -> None:
    """The others wait for the group that makes the scores, so it leaves the loading to them."""


def _scores_role(settings: GradientsVariant, inputs: Inputs, handed: _Handed) -> _Role:
    """What it loads, and its work on a chunk before and after the large tiles are free."""
    variant, normalizes = settings.variant, settings.normalizes
    (rows, steps, _), (made, normalized) = inputs, handed
    registers, factors = registers_of(variant.tile_type), rows.vectors
    (queries, keys), (d_out, new, d_values) = pairs_of(rows), pairs_of(steps)
    add_gate_paths = gate_paths_adder(variant.tile_type, made.parts()[_PATHS], made.parts()[_PATHS])
    acquire_rows, acquire_steps = rows.acquire, steps.acquire

    @device_function
    def start(found: Array, turn: int) -> None:
        d_scores, d_system, scores, system = found[0], found[1], found[2], found[3]
        acquire_rows(turn)
        acquire_steps(turn)
        start_products(d_scores, new(turn), d_out(turn))
        start_products(d_system, new(turn), d_values(turn))
        start_products(scores, keys(turn), queries(turn))
        start_products(system, keys(turn), keys(turn))
        wgmma_wait(d_scores, 4)
        wgmma_wait(d_system, 4)

    @device_function
    def finish(found: Array, arrays: Backward, item: Item, turn: int, inverse_scale: float) -> None:
        d_scores, d_system, paths, system = found[0], found[1], found[2], found[3]
        if normalizes:  # the barrier orders this too, but racecheck misses one that products are in flight across
            normalized.wait(turn)
        own = factors()[stage_of(turn, 2)]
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

    return _fetch_nothing, start, finish


def _keys_role(settings: GradientsVariant, inputs: Inputs, handed: _Handed, shared: SharedMemory) -> _Role:
    """As `_scores_role`."""
    variant, normalizes, projects, together = settings
    (rows, steps, states), (made, normalized) = inputs, handed
    registers, factors = registers_of(variant.tile_type), rows.vectors
    (all_queries, all_keys), (d_out, new, d_values) = pairs_of(rows), pairs_of(steps)
    state_at, d_state_at = pairs_of(states)
    acquire_rows, acquire_steps, acquire_states = rows.acquire, steps.acquire, states.acquire
    fetch_rows, fetch_steps, fetch_states = rows.fetch, steps.fetch, states.fetch
    normalize_queries, normalize_keys = normalizers(variant.tile_type)
    along = shared.array((2, 2, TILE), float32)  # the product of q or k with its gradient, in each tile of keys
    send_to_add = registers.send_to_add if together > 1 else registers.send
    dot_rows = squares_of(variant.tile_type).dot_rows

    @device_function
    def own_tile() -> Any:
        return uniform(int32(group_id())) >> 1

    @device_function
    def fetch(arrays: Backward, sequences: Sequences, n: int, turn: int) -> None:
        item = item_at(arrays, sequences, n, together)
        if item.steps > 0:
            if own_tile():
                fetch_steps((arrays, item), turn)
            else:
                fetch_rows((arrays, item), turn)
            fetch_states((arrays, item), 2 * turn + own_tile())

    @device_function
    def start(found: Array, turn: int) -> None:
        d_q, d_k, erased, passing = found[0], found[1], found[2], found[3, 0]
        state, d_state = state_at(2 * turn + own_tile()), d_state_at(2 * turn + own_tile())
        acquire_rows(turn)
        if normalizes:
            if own_tile():
                normalize_keys(factors()[stage_of(turn, 2)], all_keys(turn))
            else:
                normalize_queries(factors()[stage_of(turn, 2)], all_queries(turn))
            normalized.arrive(turn)
        acquire_steps(turn)
        acquire_states(2 * turn + own_tile())
        _start_reading(d_q, d_out(turn), state)  # d_q = d_out @ S
        _start_reading(d_k, new(turn), d_state)  # d_k = new @ d_S
        _start_reading(erased, d_values(turn), state)  # erased = d_values @ S
        passing[0], passing[1] = dot_rows(state, d_state)
        registers.finish_sending()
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
    def send(array: Array, item: Item, tile: Array) -> None:
        share, member = divmod32(item.head, together)
        target = GlobalTile(array, chunk_of(item), share, own_tile() * TILE)
        if member:
            send_to_add(target, tile)
        else:
            registers.send(target, tile)

    @device_function
    def finish(found: Array, arrays: Backward, item: Item, turn: int, inverse_scale: float) -> None:
        d_q, d_k, erased, passing = found[0], found[1], found[2], found[3, 0]
        queries, keys = all_queries(turn)[own_tile()], all_keys(turn)[own_tile()]
        own = factors()[stage_of(turn, 2)]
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
        registers.write(queries, d_q, False)
        registers.write(keys, d_k, False)
        registers.barrier()
        send(arrays.d_q, item, queries)
        send(arrays.d_k, item, keys)

    return fetch, start, finish


def _loop(role: _Role, together: int) -> Callable[..., None]:
    fetch, start, finish = role
    found_shape = 4, *FRAGMENT

    @device_function
    def go_through_chunks(arrays: Backward, sequences: Sequences, inverse_scale: float) -> None:
        """A chunk with no steps has no states, so it gets no turn."""
        found = cuda.local.array(found_shape, float32)
        shares = div32(arrays.sums.shape[0] * arrays.d_q.shape[2] - cuda.blockIdx.x - 1, cuda.gridDim.x) + 1
        turn = int32(0)
        for n in range(-1, shares * together):
            item = item_at(arrays, sequences, n, together)
            if item.steps > 0:
                start(found, turn)
                _sync_all()
                fetch(arrays, sequences, n + 1, turn + 1)
                finish(found, arrays, item, turn, inverse_scale)
                turn = int32(turn + 1)
            else:
                fetch(arrays, sequences, n + 1, turn)

    return recomputing_indices(go_through_chunks)


def fused_gradients_kernel(settings: GradientsVariant) -> Kernel:
    tile_type = settings.variant.tile_type
    shared = SharedMemory(per_warp=False)
    made = tiles_of(tile_type).array(shared, 3)
    inputs = inputs_of(settings.variant, shared)
    normalized = ring_of(shared, 2, 2 * WARPS)
    handed = _Handed(made, normalized)
    open_rows, open_steps, open_states = (each.open for each in inputs)
    for_scores = _loop(_scores_role(settings, inputs, handed), settings.together)
    for_keys = _loop(_keys_role(settings, inputs, handed, shared), settings.together)
    finish_sending = registers_of(tile_type).finish_sending

    def fused_gradients(arrays: Backward, sequences: Sequences, inverse_scale: float) -> None:
        """A block takes chunks of any heads in turn."""
        open_rows()
        open_steps()
        open_states()
        normalized.open()
        cuda.syncthreads()
        if uniform(int32(group_id())) == 0:
            set_registers(_SCORES_REGISTERS, more=1)
            for_scores(arrays, sequences, inverse_scale)
        else:
            set_registers(_KEYS_REGISTERS, more=0)
            for_keys(arrays, sequences, inverse_scale)
            finish_sending()

    return Kernel(fused_gradients, shared, GROUPS * WARPS, mapped=_MAPPED if tile_type.tma else ())
