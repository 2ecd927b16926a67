"""The gradients of a chunk's queries, keys and gates, where each key has its own decay and the tile is mild.

With `centred` as in `key_decays` and `half` the square root of the whole decay, the chunk sees three sets of rows:

    Q = q * centred,   E = erase * centred,   K = k / centred

    dQ = (d_out @ H.T) * half + d_scores.T @ K
    dE = -(d_values @ H.T) * half + d_system.T @ K
    dK = (new @ dH.T) * half + d_scores @ Q + d_system @ E
    dg[t] = sum over t' >= t of (Q * dQ + E * dE - K * dK)[t']  +  all that leaves the chunk

The last line uses the rounded Q, E and K that the products used, so that paths which do not cross step t cancel.
"""

from collections.abc import Callable

from numpy import float32

from ..._cuda.language import Array, SharedArray, SharedMemory, cuda, device_function, unrolled
from ..._cuda.language.primitives import exp2, read_vector, reciprocal, write_vector
from ..._cuda.tiles.accumulators import (
    FRAGMENT,
    PITCH,
    TILE,
    GlobalTile,
    add_scaled_rows,
    multiply_values,
    own_rows,
    row_sums,
    scale_columns_by_shared,
    scale_rows,
    set_own_rows,
    store_shared,
)
from ..._cuda.tiles.operands import TileType, tiles_of
from ..._cuda.tiles.registers import registers_of
from ..._cuda.tiles.steps import PATCH, own_patch, patches_of
from .backward import Work, key_tile_of
from .key_decays import KEYS, STEPS, KeyDecays
from .norms import gather_along
from .plan import LEAVING, SUMS_A_TILE, Variant, whole_tile

_PLUS, _MINUS = (float32(1), float32(1)), (float32(-1), float32(-1))


def mild_gradients(
    settings: tuple[Variant, bool, bool], shared: SharedMemory, decays: KeyDecays, free: SharedArray
) -> Callable[..., None]:
    """It works in the memory from `free` on."""
    variant, gates_aligned, normalized = settings
    tile_type, delta, erase_first = variant.tile_type, variant.delta, variant.erase_first
    own_erase, last_tile = variant.own_erase, variant.key_tiles - 1
    tiles, registers = tiles_of(tile_type), registers_of(tile_type)
    read_singles = registers_of(TileType("float32", aligned=False)).read
    patches, gate_patches = patches_of(tile_type.aligned), patches_of(gates_aligned)
    sum_outside = decays.sum_outside
    operands = tiles.array(shared, 5, over=free)
    queries, erase_keys, keys, d_scores, d_system = operands.parts()
    all_paths = shared.array((TILE, PITCH), float32, over=free)
    leaving = shared.array((TILE, PITCH), float32, after=operands)
    centred = shared.array((TILE + 1, PITCH), float32, after=leaving)  # its first row is before the chunk
    half_decay = shared.array((TILE,), float32, after=centred)
    erase_row = 0 if erase_first else 1

    @device_function
    def write_operands(work: Work, logs: Array, half: Array) -> None:
        arrays, (first, column) = work.arrays, own_patch()
        rows = cuda.local.array((3, STEPS, KEYS), float32)
        left = work.key_tile * TILE + column
        tiles.load(d_scores(), whole_tile(arrays.d_scores, work.chunk_id, work.share, True))
        if delta:
            tiles.load(d_system(), whole_tile(arrays.d_system, work.chunk_id, work.share, True))
        patches.load(rows[0], arrays.q, work.chunk, first, work.key_head, left)
        patches.load(rows[1], arrays.k, work.chunk, first, work.key_head, left)
        if own_erase:
            patches.load(rows[2], arrays.erase, work.chunk, first, work.key_head, left)
        for key in unrolled(KEYS):
            half[key] = exp2(half[key])
            for i in unrolled(STEPS + 1):
                logs[i, key] = exp2(logs[i, key])
        if first == 0:
            write_vector(half_decay(), (column,), KEYS, half)
            write_vector(centred(), (0, column), KEYS, logs[0])
        for i in unrolled(STEPS):
            for key in unrolled(KEYS):
                rows[0, i, key] *= logs[i + 1, key]
                rows[2, i, key] = rows[2 if own_erase else 1, i, key] * logs[i + erase_row, key]
                rows[1, i, key] *= reciprocal(logs[i + 1, key])
            write_vector(centred(), (first + i + 1, column), KEYS, logs[i + 1])
            registers.write_piece(queries(), first + i, column, rows[0, i])
            registers.write_piece(keys(), first + i, column, rows[1, i])
            if delta:
                registers.write_piece(erase_keys(), first + i, column, rows[2, i])
        registers.wait()

    @device_function
    def note_leaving(work: Work, written: Array, write: Array) -> None:
        """The paths from each write to beyond the chunk, for the gradients of beta and of the gates."""
        paths = cuda.local.array(FRAGMENT, float32)
        registers.read(paths, keys(), False)
        multiply_values(paths, written)
        if delta:
            sums = work.arrays.sums[work.chunk_id, work.key_tile * SUMS_A_TILE + LEAVING, work.share]
            set_own_rows(sums, row_sums(paths))
        scale_rows(paths, own_rows(write))
        store_shared(leaving(), paths)

    @device_function
    def save(target: GlobalTile, gradient: Array, own: Array, along: Array, last: bool) -> None:
        if normalized:
            rows = cuda.local.array(FRAGMENT, float32)
            registers.read(rows, own, False)
            gather_along(along, gradient, rows, last)
            cuda.syncwarp()
        registers.store(target, gradient, own, False)

    @device_function
    def save_gates(target: GlobalTile, passing: Array) -> None:
        first, column = own_patch()
        paths = cuda.local.array(PATCH, float32)
        sums = cuda.local.array((4, KEYS), float32)
        before, after, own, beyond = sums[0], sums[1], sums[2], sums[3]
        for i in unrolled(STEPS):
            read_vector(paths[i], leaving(), (first + i, column), KEYS)
        for key in unrolled(KEYS):
            beyond[key] = own[key] = (paths[0, key] + paths[1, key]) + (paths[2, key] + paths[3, key])
        sum_outside(before, after, own)
        for i in unrolled(STEPS):
            read_vector(paths[i], all_paths(), (first + i, column), KEYS)
        for key in unrolled(KEYS):
            half = half_decay()[column + key]
            beyond[key] += before[key] + after[key] + passing[column + key] * half * half
            for i in unrolled(STEPS - 2, -1, -1):
                paths[i, key] += paths[i + 1, key]
            own[key] = paths[0, key]
        sum_outside(before, after, own)
        for i in unrolled(STEPS):
            if erase_first:  # a step's own erase reads the state before that step's gate
                read_vector(own, centred(), (first + i, column), KEYS)
            for key in unrolled(KEYS):
                paths[i, key] += (after[key] + beyond[key]) - (own[key] if erase_first else float32(0))
        gate_patches.store(target.array, target.rows, first, target.head, target.column + column, paths)

    @device_function
    def find_mild_gradients(
        d_q: Array, d_erase: Array, d_k: Array, work: Work, logs: Array, half: Array,
        write: Array, passing: Array, d_g: Array, along: Array,
    ) -> None:  # fmt: skip
        """The three accumulators arrive with the products by the states, and `logs` and `half` are from `centre`."""
        arrays, last = work.arrays, work.key_tile == last_tile
        write_operands(work, logs, half)
        scale_columns_by_shared(d_q, half_decay())
        scale_columns_by_shared(d_k, half_decay())
        note_leaving(work, d_k, write)
        scale_rows(d_k, own_rows(write))
        tiles.mma(d_q, d_scores(), keys(), transpose_left=True)
        tiles.mma(d_k, d_scores(), queries())
        if delta:
            scale_columns_by_shared(d_erase, half_decay())
            tiles.mma(d_erase, d_system(), keys(), transpose_left=True)
            tiles.mma(d_k, d_system(), erase_keys())
        cuda.syncthreads()
        if normalized:
            tiles.load(d_scores(), key_tile_of(arrays.q, work, work.key_head))
            tiles.load(d_system(), key_tile_of(arrays.k, work, work.key_head))

        paths = cuda.local.array(FRAGMENT, float32)
        rows = cuda.local.array(FRAGMENT, float32)
        factors = cuda.local.array(FRAGMENT, float32)
        registers.read(paths, queries(), False)
        multiply_values(paths, d_q)
        registers.read(rows, keys(), False)
        multiply_values(rows, d_k)
        add_scaled_rows(paths, rows, _MINUS)
        read_singles(factors, centred()[1:], False)
        multiply_values(d_q, factors)
        for i in unrolled(32):
            d_k[i // 4, i % 4] *= reciprocal(factors[i // 4, i % 4])
        if delta:
            registers.read(rows, erase_keys(), False)
            multiply_values(rows, d_erase)
            add_scaled_rows(paths, rows, _PLUS)
            if erase_first:
                read_singles(factors, centred(), False)
            multiply_values(d_erase, factors)
            if not own_erase:
                add_scaled_rows(d_k, d_erase, _PLUS)
        registers.wait()
        store_shared(all_paths(), paths)
        if erase_first:
            store_shared(centred(), rows)
        save(key_tile_of(arrays.d_q, work, work.share), d_q, d_scores(), along[0], last)
        save(key_tile_of(arrays.d_k, work, work.share), d_k, d_system(), along[1], last)
        if own_erase:
            registers.store(key_tile_of(arrays.d_erase, work, work.share), d_erase, d_scores(), False)
        save_gates(key_tile_of(d_g, work, work.share), passing)

    return find_mild_gradients
