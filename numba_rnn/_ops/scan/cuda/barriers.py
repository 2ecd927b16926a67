"""Puts a barrier in a general loop only where threads hand each other values.

Most of a step works entry by entry, and entry i of any buffer falls to thread `i % threads`. What a thread wrote itself
it can read at once. So a barrier is needed only between two accesses to one buffer, of which one writes, and which
may be by different threads.
"""

from collections.abc import Hashable, Iterable
from typing import NamedTuple

from ..schedule import Linear


class Access(NamedTuple):
    buffer: Hashable
    shift: int | None  # from a thread's index to the entries that it touches; None if it may touch any
    writes: bool


def shift_of(place: Linear, item: Linear | None, threads: int) -> int | None:
    """For an access to that place, by the thread whose index is `item % threads`."""
    if item is None:
        return None
    difference = Linear.combined([place, item], [1, -1])
    return None if any(multiple % threads for _, multiple in difference.terms) else difference.constant % threads


def clash(earlier: Iterable[Access], later: Iterable[Access]) -> bool:
    return any(
        one.buffer == other.buffer and (one.writes or other.writes) and (one.shift is None or one.shift != other.shift)
        for one in earlier
        for other in later
    )
