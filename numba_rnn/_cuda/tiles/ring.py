"""A *ring* has an mbarrier for each stage of a pipeline. Some warps say that they are done with a step; others wait."""

from collections.abc import Callable
from typing import Any, NamedTuple

from numpy import int32, uint32

from ..language import WARP, SharedArray, SharedMemory, cuda, device_function, unrolled
from ..language.mbarriers import mbarrier_arrive, mbarrier_init, mbarrier_wait
from ..language.warpgroups import wgmma_fence


@device_function
def stage_of(step: int, stages: int) -> Any:
    """Unsigned, which spares each use of it as an index a test for negative numbers."""
    return uint32(uint32(step) % uint32(stages))


class Ring(NamedTuple):
    """Nobody may arrive for a step while another has yet to wait for the last step of the same stage."""

    open: Callable[[], None]  # by the whole block, before a barrier
    arrive: Callable[[int], None]  # (step), by whole warps
    wait: Callable[[int], None]  # (step), until all of them have
    barriers: SharedArray


def ring_of(shared: SharedMemory, stages: int, warps: int) -> Ring:
    barriers, arrivals = shared.array((stages, 2), int32), warps * WARP

    @device_function
    def open_ring() -> None:
        if cuda.threadIdx.x == 0:
            for stage in unrolled(stages):
                mbarrier_init(barriers(), stage, arrivals)
            wgmma_fence()

    @device_function
    def arrive(step: int) -> None:
        mbarrier_arrive(barriers(), stage_of(step, stages))

    @device_function
    def wait(step: int) -> None:
        mbarrier_wait(barriers(), stage_of(step, stages), uint32(step) // uint32(stages) & 1)

    return Ring(open_ring, arrive, wait, barriers)
