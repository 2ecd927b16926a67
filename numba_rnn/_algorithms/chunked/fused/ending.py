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
_NEVER = 2**31 - 1


class Ending(NamedTuple):
    open: Callable[[], None]  # by the whole block, before a barrier
    note: Callable[..., None]  # (state, step, whether it is a transition), by each warp that carries one
    steps: Callable[[int], Any]  # (all the steps): how many to take, as far as is known


def ending_at_zero(shared: SharedMemory, warps: int, lead: int) -> Ending:
    """The end is set `lead` steps ahead, where no group has begun any work before it has seen the note."""
    ends = shared.array((warps,), int32)

    @device_function
    def open_ending() -> None:
        if cuda.threadIdx.x < warps:
            ends()[cuda.threadIdx.x] = _NEVER

    @device_function
    def note(state: Array, step: int, is_transition: bool) -> None:
        if is_transition and step % PERIOD == PERIOD - 1:
            size = float32(0)
            for i in unrolled(2 * FRAGMENT[0]):
                for j in unrolled(4):
                    size += abs(state[i // FRAGMENT[0], i % FRAGMENT[0], j])
            if sum_over_lanes(size, WARP_LEVELS) == 0 and lane_id() == 0:
                ends()[warp_id() % warps] = min(ends()[warp_id() % warps], step + lead)

    @device_function
    def steps(count: int) -> Any:
        each = cuda.local.array(warps, int32)
        read_vector(each, ends(), (0,), warps)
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
def _all_steps(count: int) -> int:
    return count


NEVER_EARLY = Ending(_open_nothing, _note_nothing, _all_steps)
