"""A *group* is the four warps that work on one tile. Most blocks are one group; one with *roles* has several."""

from typing import Any

from numpy import int32

from ..language import WARP, cuda, device_function
from ..language.primitives import shuffle, thread_index
from ..language.warpgroups import barrier_sync

WARPS = 4
THREADS = WARPS * WARP
MOST_GROUPS = 4
FIRST_FREE_BARRIER = 1 + MOST_GROUPS  # the block has barrier 0, and each group has one
_LEADER = 2  # the first and the last warp have most to do in a triangular tile


@device_function
def group_id() -> int:
    return thread_index() >> 7


@device_function
def uniform(value: Any) -> Any:
    """A value that all lanes share. Unless the assembler knows so, it waits for each product under a branch on it."""
    return shuffle(value, 0)


@device_function
def thread_in_group() -> int:
    return thread_index() & (THREADS - 1)


@device_function
def warp_in_group() -> int:
    return thread_index() >> 5 & (WARPS - 1)


@device_function
def is_leader() -> bool:
    """Whether this warp starts its group's copies by TMA."""
    return uniform(int32(warp_in_group())) == _LEADER


@device_function
def sync_own_group() -> None:
    barrier_sync(1 + group_id(), THREADS)


@device_function
def sync_block() -> None:
    cuda.syncthreads()
