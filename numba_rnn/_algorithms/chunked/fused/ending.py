"""Ends the walk of a transition once its state is exactly 0. Nothing is written to that state, so it would stay 0.

A decay often takes a transition below float32's range within a segment. The steps that are left out change no bit.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from numpy import float32, int32

from ...._cuda.language import Array, SharedMemory, cuda, device_function, unrolled
from ...._cuda.language.primitives import read_vector
from ...._cuda.tiles.accumulators import FRAGMENT
from ...._cuda.tiles.group import uniform
from ...._cuda.tiles.indices import lane_id, warp_id
from ...._cuda.tiles.lanes import WARP_LEVELS, sum_over_lanes

PERIOD = 4  # steps between two looks at the state
_SLOTS = 8  # for the notes of that many periods: more than lie between the first group and the last
_NEVER = 2**31 - 1


class Ending(NamedTuple):
    open: Callable[[], None]  # by the whole block, before a barrier
    note: Callable[..., None]  # (state, step, whether it is a transition), by each warp that carries one
    steps: Callable[[int, int], Any]  # (all the steps, the present one): how many to take, as far as is known


def ending_at_zero(shared: SharedMemory, warps: int, lag: int, ahead: int) -> Ending:
    """Each group follows the notes that are `lag` steps old, since by then it has waited for the warps that wrote them.

    It begins work up to `ahead` steps early, so the end is set that much later still.
    """
    ends = shared.array((_SLOTS, warps), int32)

    @device_function
    def open_ending() -> None:
        if cuda.threadIdx.x < _SLOTS * warps:
            ends()[cuda.threadIdx.x // warps, cuda.threadIdx.x % warps] = _NEVER

    @device_function
    def note(state: Array, step: int, is_transition: bool) -> None:
        if is_transition and step % PERIOD == PERIOD - 1:
            size = float32(0)
            for i in unrolled(2 * FRAGMENT[0]):
                for j in unrolled(4):
                    size += abs(state[i // FRAGMENT[0], i % FRAGMENT[0], j])
            end = step + lag + ahead if sum_over_lanes(size, WARP_LEVELS) == 0 else _NEVER
            if lane_id() == 0:
                period, warp = step // PERIOD, warp_id() % warps
                ends()[period % _SLOTS, warp] = min(ends()[(period + _SLOTS - 1) % _SLOTS, warp], end)

    @device_function
    def steps(count: int, step: int) -> Any:
        each = cuda.local.array(warps, int32)
        period = (step + 1 - lag + (2 * _SLOTS - 1) * PERIOD) // PERIOD  # whole rounds of slots keep it positive
        read_vector(each, ends(), (period % _SLOTS, 0), warps)
        latest = each[0]
        for warp in unrolled(1, warps):
            latest = max(latest, each[warp])
        return uniform(int32(min(count, latest)))

    return Ending(open_ending, note, steps)


@device_function
def _open_nothing() -> None:
    pass


@device_function
def _note_nothing(state: Array, step: int, is_transition: bool) -> None:
    pass


@device_function
def _all_steps(count: int, step: int) -> int:
    return count


NEVER_EARLY = Ending(_open_nothing, _note_nothing, _all_steps)
