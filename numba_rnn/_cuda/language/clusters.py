"""The primitives of thread block clusters, from compute capability 9.0 on. `cluster_lowering` has the instructions.

The blocks of a cluster run at the same time, and can write each other's shared memory. An mbarrier counts the bytes.
"""

from . import Array, Constant, Index, emulation, primitive
from .mbarriers import emulated


@primitive
def cluster_sync() -> None:
    """A barrier of all the cluster's threads. After it, other blocks may use the mbarriers set up before it."""
    thread = emulation.thread
    thread.meet("syncthreads")
    thread.cluster_syncs += 1
    thread.block.cluster_syncs = count = thread.cluster_syncs
    thread.meet("wait", lambda: all(block.cluster_syncs >= count for block in thread.block.cluster))


@primitive
def st_async(
    shared: Array, index: Index, size: Constant, values: Array, member: int, barriers: Array, which: int
) -> None:
    """Sends 1 or 4 words of a local array to `shared[index]` in that block of the cluster, and counts them there."""
    block = emulation.thread.block
    target = block.as_in_member(member, shared.vector(index, size, True))
    target[:] = values.reshape(-1)[:size]
    emulated(barriers, which, member).count(expected_bytes=-target.nbytes)
