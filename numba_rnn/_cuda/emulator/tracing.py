"""The emulator's tracing mode: every thread's reads and writes, and what they would cost on a GPU."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from ..language import WARP
from ..language.emulated import KernelError

SECTOR_BYTES = 32  # the least that global memory moves
BANKS, BANK_BYTES = 32, 4
SHARED = "shared"


class Access(NamedTuple):
    launch: int
    block: int
    thread: int
    array: str  # the kernel's name for an argument, or `SHARED`
    offset: int  # in bytes, from the start of that array or of the block's shared memory
    size: int
    writes: bool
    line: int  # in the source of the function that made it
    barriers: int  # that the thread had passed
    warp_barriers: int
    request: Hashable  # the same for lanes that make it together: one instruction, reached for the same time
    atomic: bool = False

    def __str__(self) -> str:
        return f"thread {self.thread} {'writes' if self.writes else 'reads'} it in line {self.line}"

    def units(self, size: int) -> range:
        return range(self.offset // size, (self.offset + self.size - 1) // size + 1)


class Race(NamedTuple):
    first: Access
    second: Access

    def __str__(self) -> str:
        place = f"Byte {max(self.first.offset, self.second.offset)} of block {self.first.block}'s shared memory"
        return f"{place}: {self.first}, and {self.second}, with no barrier between them"


class Trace:
    """Give one to `Emulator`, and it fills."""

    def __init__(self, shared_only: bool = False) -> None:
        self.shared_only = shared_only  # it then keeps nothing, and only checks each block for races
        self.accesses: list[Access] = []
        self.missed_shuffles: list[tuple[int, int]] = []  # a lane that a mask named in vain, and the shuffle's line
        self.launches = 0

    def requests(self, array: str | None = None) -> list[list[Access]]:
        """The accesses to one array, or to all of global memory, grouped as warps make them."""
        groups = defaultdict(list)
        for access in self.accesses:
            if access.array == array or (array is None and access.array != SHARED):
                groups[access.launch, access.block, access.thread // WARP, access.array, access.request].append(access)
        return list(groups.values())

    def transactions(self, array: str | None = None) -> int:
        """How many sectors the requests touch, before any cache."""
        return sum(len(_touched(request, SECTOR_BYTES)) for request in self.requests(array))

    def bank_conflicts(self) -> int:
        """How many more turns shared memory takes than it would if each request's words were spread evenly."""
        extra = 0
        for request in self.requests(SHARED):
            words = _touched(request, BANK_BYTES)
            extra += max(Counter(word % BANKS for word in words).values()) + len(words) // -BANKS
        return extra

    def races(self) -> Iterator[Race]:
        """For each word of shared memory and each stretch between barriers, the first race, if there is one."""
        visitors = defaultdict(list)
        for access in self.accesses:
            for word in access.units(BANK_BYTES) if access.array == SHARED else ():
                visitors[access.launch, access.block, access.barriers, word].append(access)
        for accesses in visitors.values():
            if all(access.atomic for access in accesses):
                continue
            pairs = (Race(one, other) for one in accesses if one.writes for other in accesses if _unordered(one, other))
            if race := next(pairs, None):
                yield race

    def refuse_races(self, kernel: str) -> None:
        if race := next(self.races(), None):
            raise KernelError(f"{kernel} has a race. {race}")
        self.accesses.clear()


def _touched(request: list[Access], size: int) -> set[int]:
    return {unit for access in request for unit in access.units(size)}


def _unordered(one: Access, other: Access) -> bool:
    same_warp = one.thread // WARP == other.thread // WARP
    overlap = one.offset < other.offset + other.size and other.offset < one.offset + one.size
    if one.atomic and other.atomic:
        return False
    return overlap and one.thread != other.thread and not (same_warp and one.warp_barriers != other.warp_barriers)
