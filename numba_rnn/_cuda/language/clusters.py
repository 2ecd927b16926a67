"""The primitives of thread block clusters, from compute capability 9.0 on. `cluster_lowering` has the instructions.

The blocks of a cluster run at the same time, and can write each other's shared memory. An *mbarrier* is a pair of
int32 there. One of its *phases* ends when a thread has said how many bytes to expect, and that many have arrived.
"""

from . import Array, Constant, Index, emulation, primitive

_PHASE, _BYTES = range(2)  # of an emulated mbarrier. The first counts in halves: it is odd once the bytes are known.


@primitive
def cluster_sync() -> None:
    """A barrier of all the cluster's threads. After it, other blocks may use the mbarriers set up before it."""
    thread = emulation.thread
    thread.meet("syncthreads")
    thread.cluster_syncs += 1
    thread.block.cluster_syncs = count = thread.cluster_syncs
    thread.meet("wait", lambda: all(block.cluster_syncs >= count for block in thread.block.cluster))


@primitive
def mbarrier_init(barriers: Array, which: int) -> None:
    """One thread sets up `barriers[which]`."""
    barriers[which] = 0


@primitive
def mbarrier_expect(barriers: Array, which: int, amount: int) -> None:
    """One thread says how many bytes end the present phase. Some may have arrived already."""
    barriers[which, _PHASE] += 1
    _count(barriers.values[which], amount)


@primitive
def mbarrier_wait(barriers: Array, which: int, parity: int) -> None:
    """Waits until the phase of that parity has ended, and then sees its bytes. All lanes must make the call."""
    emulation.thread.meet("wait", lambda: barriers[which, _PHASE] // 2 % 2 != parity)


@primitive
def st_async(
    shared: Array, index: Index, size: Constant, values: Array, member: int, barriers: Array, which: int
) -> None:
    """Sends 1 or 4 words of a local array to `shared[index]` in that block of the cluster, and counts them there."""
    block = emulation.thread.block
    target = block.as_in_member(member, shared.vector(index, size, True))
    target[:] = values.reshape(-1)[:size]
    _count(block.as_in_member(member, barriers.values[which]), -target.nbytes)


def _count(barrier: Array, amount: int) -> None:
    if barrier[_PHASE] < 0:
        raise IndexError("it uses an mbarrier that has not been set up")
    barrier[_BYTES] += amount
    if barrier[_PHASE] % 2 and not barrier[_BYTES]:
        barrier[_PHASE] += 1
