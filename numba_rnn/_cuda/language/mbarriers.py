"""An *mbarrier* lets some threads wait for others, and for copies. `mbarrier_lowering` has the instructions.

It is a pair of int32 in shared memory. One of its *phases* ends when so many arrivals have been counted, and all the
bytes that were expected have come. These primitives need compute capability 9.0.
"""

import numpy as np

from . import Array, Constant, Scalar, emulation, primitive


class Mbarrier:
    """The emulator's. A copy lands only when its phase is waited for, so that a missing wait shows in the result."""

    def __init__(self, arrivals: int) -> None:
        self.arrivals = self.missing = arrivals
        self.bytes = self.phases = 0
        self.copies: list[tuple[np.ndarray, np.ndarray]] = []
        self._ended: list[tuple[np.ndarray, np.ndarray]] = []

    def count(self, arrivals: int = 0, expected_bytes: int = 0) -> None:
        self.missing -= arrivals
        self.bytes += expected_bytes
        if self.missing < 0:
            raise IndexError(f"it comes to an mbarrier for {self.arrivals} arrivals, which has had them all")
        if not self.missing and not self.bytes:
            self.phases += 1
            self.missing = self.arrivals
            self._ended += self.copies
            self.copies = []

    def land_copies(self) -> None:
        for target, source in self._ended:
            target[...] = source
        self._ended.clear()


def emulated(barriers: Array, which: int, member: int | None = None) -> Mbarrier:
    """In this block, or in that member of its cluster."""
    block = emulation.thread.block
    owner = block if member is None else block.cluster[member]
    found = owner.mbarriers.get(block.offset_of(barriers[which].values))
    if found is None:
        raise IndexError("it uses an mbarrier that has not been set up")
    return found


@primitive
def mbarrier_init(barriers: Array, which: int, arrivals: Constant = 1) -> None:
    """One thread sets up `barriers[which]`. Others may use it after a barrier."""
    block = emulation.thread.block
    block.mbarriers[block.offset_of(barriers[which].values)] = Mbarrier(arrivals)
    block.has_roles = True


@primitive
def mbarrier_expect(barriers: Array, which: int, amount: int) -> None:
    """One thread arrives, and says how many bytes the present phase waits for. Some may have come already."""
    emulated(barriers, which).count(1, amount)


@primitive
def mbarrier_arrive(barriers: Array, which: int) -> None:
    """This thread arrives, after all that it has read and written."""
    emulated(barriers, which).count(1)


@primitive
def mbarrier_track_copies(barriers: Array, which: int) -> None:
    """The present phase also waits for each `cp_async` that this thread has started."""
    groups = emulation.thread.copies
    emulated(barriers, which).copies += [copy for group in groups for copy in group]
    groups[:] = [[]]


@primitive
def mbarrier_wait(barriers: Array, which: int, parity: Scalar, remote: Constant = 0) -> None:
    """A whole warp waits until the phase of that parity has ended. It then sees what came before the arrivals.

    That is so for the writes of the cluster's other blocks only if they are declared `remote`.
    """
    barrier = emulated(barriers, which)
    emulation.thread.meet("wait", lambda: barrier.phases % 2 != parity)
    barrier.land_copies()
