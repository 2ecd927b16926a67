"""The decays within a chunk, where each key has its own. A thread owns a patch of 4 steps by 8 keys.

The decay from step j to step t is `centred[t] / centred[j]`, where `centred` is the decay from the chunk's start over
the square root of the whole chunk's. That makes every sum over pairs of steps a matrix product. But it needs a *mild*
tile of gates, in which no such factor comes near the ends of a half's range. Other tiles go the long way.
"""

from collections.abc import Callable
from typing import NamedTuple

from numpy import float32, int32

from ..._core.numerics import LOG2_E
from ..._cuda.language import Array, SharedMemory, cuda, device_function, unrolled
from ..._cuda.language.primitives import clear, exp, read_vector, shuffle, write_vector
from ..._cuda.tiles.accumulators import TILE, GlobalTile
from ..._cuda.tiles.group import WARPS
from ..._cuda.tiles.indices import lane_id, warp_id
from ..._cuda.tiles.operands import TileType
from ..._cuda.tiles.registers import registers_of
from ..._cuda.tiles.steps import PATCH, own_patch, runs_of

STEPS, KEYS = PATCH
LOGS = STEPS + 1, KEYS
_MILD = float32(48)  # the largest log2 of `centred`, either way
_HALF_LOG2_E = float32(LOG2_E / 2)


class KeyDecays(NamedTuple):
    sum_outside: Callable[..., None]
    centre: Callable[..., bool]


def key_decays(shared: SharedMemory) -> KeyDecays:
    of_warps = shared.array((WARPS, TILE), float32)

    @device_function
    def sum_outside(before: Array, after: Array, own: Array) -> None:
        """From each thread's sums over its steps, those over all earlier and all later steps. `own` is lost."""
        column = own_patch()[1]
        other = cuda.local.array(KEYS, float32)
        clear(before, KEYS)
        clear(after, KEYS)
        for level in unrolled(2):
            is_late = lane_id() & 8 << level != 0
            for key in unrolled(KEYS):
                neighbour = shuffle(own[key], lane_id() ^ 8 << level)
                before[key] += neighbour if is_late else float32(0)
                after[key] += float32(0) if is_late else neighbour
                own[key] += neighbour
        cuda.syncthreads()
        if lane_id() < 8:
            write_vector(of_warps(), (warp_id(), column), KEYS, own)
        cuda.syncthreads()
        for warp in unrolled(WARPS):
            read_vector(other, of_warps(), (warp, column), KEYS)
            for key in unrolled(KEYS):
                before[key] += other[key] if warp < warp_id() else float32(0)
                after[key] += other[key] if warp > warp_id() else float32(0)

    @device_function
    def centre(logs: Array, half: Array, gates: Array) -> bool:
        """Finds the log2 of `centred` before the patch and at each of its steps, and `half` that of the whole decay.

        Returns whether the tile is mild.
        """
        sums = cuda.local.array((3, KEYS), float32)
        before, after, own = sums[0], sums[1], sums[2]
        for key in unrolled(KEYS):
            half[key] = own[key] = (gates[0, key] + gates[1, key]) + (gates[2, key] + gates[3, key])
        sum_outside(before, after, own)
        is_mild = True
        for key in unrolled(KEYS):
            half[key] = (half[key] + before[key] + after[key]) * _HALF_LOG2_E
            logs[0, key] = before[key] * float32(LOG2_E) - half[key]
            for i in unrolled(STEPS):
                logs[i + 1, key] = logs[i, key] + gates[i, key] * float32(LOG2_E)
                is_mild &= abs(logs[i + 1, key]) <= _MILD
        return cuda.syncthreads_and(int32(is_mild)) != 0

    return KeyDecays(sum_outside, centre)


def rest_filler(
    tile_type: TileType, gates_aligned: bool, decays: KeyDecays, to_end: bool, own_step: bool
) -> Callable[..., None]:
    """For rows that are decayed to the chunk's end, or from its start; with their `own_step`'s decay or without."""
    registers, sum_outside = registers_of(tile_type), decays.sum_outside
    load_row, load_gates = (runs_of(1, KEYS, KEYS if each else 1).load for each in (tile_type.aligned, gates_aligned))

    @device_function
    def fill_rest(target: Array, rounded: Array, rows: GlobalTile, gates: GlobalTile) -> None:
        """With what the tile `rounded` has lost of the decayed rows. A row at a time, since registers are scarce."""
        first, column = own_patch()
        sums = cuda.local.array((5, KEYS), float32)
        before, after, own, row, kept = sums[0], sums[1], sums[2], sums[3], sums[4]
        clear(own, KEYS)
        for i in range(STEPS):
            load_gates(row, gates.array, gates.rows, first + i, gates.head, gates.column + column)
            for key in unrolled(KEYS):
                own[key] += row[key]
        sum_outside(before, after, own)
        for key in unrolled(KEYS):
            before[key] = after[key] if to_end else before[key]
        for i in range(STEPS):
            step = first + (STEPS - 1 - i if to_end else i)
            load_gates(own, gates.array, gates.rows, step, gates.head, gates.column + column)
            load_row(row, rows.array, rows.rows, step, rows.head, rows.column + column)
            registers.read_piece(kept, rounded, step, column)
            for key in unrolled(KEYS):
                row[key] = row[key] * exp(before[key] + own[key] if own_step else before[key]) - kept[key]
                before[key] += own[key]
            registers.write_piece(target, step, column, row)

    return fill_rest
