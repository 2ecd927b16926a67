"""Blocks and their threads, one greenlet a thread.

Warps run one after another from one block-wide barrier to the next, and lanes from one warp operation to the next.
Even blocks run their threads first to last and odd blocks last to first, and fresh memory holds NaN, so a missing
barrier or a read of unwritten memory shows in the result. A bad index or a divergent barrier raises `KernelError`.
"""

import functools
import itertools
import math
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ..._core.optional import require
from ..language import VECTOR_BYTES, WARP, Index, SharedArray, SharedMemory
from ..language.emulated import ALL_LANES, KernelError, emulation, poisoned
from ..language.mbarriers import Mbarrier
from .memory import CheckedArray, TracedArray
from .tracing import SHARED, Access, Trace

greenlet = require("greenlet", 'backend="emulator"')
_BARRIERS = 16


class Dim3(NamedTuple):
    x: int
    y: int = 1
    z: int = 1

    def indices(self) -> Iterator["Dim3"]:
        return (Dim3(x, y, z) for z, y, x in itertools.product(range(self.z), range(self.y), range(self.x)))


class Launch(NamedTuple):
    grid: Dim3
    block: Dim3
    shared: SharedMemory
    dynamic_bytes: int  # for `cuda.shared.array(0, ...)`
    trace: Trace | None


# Where a thread waits: the operation, then the code and the instruction of each call on the way to it.
Site: TypeAlias = list[Any]


@functools.cache
def _position(code: Any, instruction: int) -> tuple[int, ...]:
    """Lines and columns. Python may number one call in two ways, before and after it specialises the bytecode."""
    return list(code.co_positions())[instruction // 2]


def _calls(site: Site) -> tuple[tuple[Any, tuple[int, ...]], ...]:
    return tuple((code, _position(code, at)) for code, at in zip(site[1::2], site[2::2], strict=True))


def _state(thread: "Thread") -> str:
    if thread.waits_at is None:
        return "has returned"
    calls = " from ".join(f"{code.co_name} (line {position[0]})" for code, position in _calls(thread.waits_at))
    return f"waits at {thread.waits_at[0]} in {calls}"


class Thread:
    def __init__(self, block: "Block", index: int, position: Dim3, function: Any, arguments: tuple[Any, ...]) -> None:
        self.block, self.index, self.threadIdx = block, index, position
        self.lane = index % WARP
        self.mask: int | None = None  # the lanes that it waits for, if it named them
        self.votes = 0
        self.cluster_syncs = 0
        self.started = 0  # products of `wgmma`
        self.products: dict[int, tuple[np.ndarray, int]] = {}  # each accumulator's sums, and its last product's number
        self.greenlet = greenlet.greenlet(lambda _: np.errstate(all="ignore")(function)(*arguments))
        self.code = function.__code__
        self.waits_at: Any = None  # a `Site`
        self.offer: Any = None
        self.copies: list[list[tuple[np.ndarray, np.ndarray]]] = [[]]  # groups of those that have yet to arrive
        self.stores: list[tuple[np.ndarray, np.ndarray, int]] = []  # by TMA, which have yet to read their tiles
        if block.trace:
            self.passed: Counter[str] = Counter()  # barriers and warp operations of each kind
            self.visits: Counter[Hashable] = Counter()  # to each access in the source, since the last of those

    def _path(self, label: str, frame: Any) -> Site:
        code, outermost = frame.f_code, self.code
        path = [label, code, frame.f_lasti]
        while code is not outermost and (frame := frame.f_back):
            code = frame.f_code
            path += code, frame.f_lasti
        return path

    def record(self, frame: Any, array: str, offset: int, size: int, writes: bool, atomic: bool) -> None:
        site = (writes, _calls(self._path(array, frame)))
        trace = self.block.trace
        assert trace
        self.visits[site] += 1
        when = self.passed["syncthreads"], self.passed["syncwarp"], (site, self.passed.total(), self.visits[site])
        who = trace.launches, self.block.index, self.index
        trace.accesses.append(Access(*who, array, offset, size, writes, frame.f_lineno, *when, atomic))

    def meet(self, operation: str, offer: Any = None, mask: int | None = None) -> list[Any]:
        """Waits for the other threads of the warp, or of the block, and returns what each lane offered."""
        self.waits_at = self._path(operation, sys._getframe(2))
        self.offer = offer
        self.mask = mask = None if mask is None else int(mask) & ALL_LANES
        if mask is not None and not mask >> self.lane & 1:
            raise IndexError(f"the mask {mask:#x} of a {operation} leaves out its own lane")
        if self.block.trace:
            self.passed[operation] += 1
            self.visits.clear()
        return self.greenlet.parent.switch()

    def arrive(self, barrier: int, threads: int) -> Callable[[], bool]:
        """At a named barrier. Returns whether that has opened since."""
        if not 0 < barrier < _BARRIERS or threads % WARP or not 0 < threads <= math.prod(self.block.blockDim):
            raise IndexError(f"it names barrier {barrier} for {threads} threads; expected 1 to 15, and whole warps")
        self.meet("syncwarp")
        self.block.has_roles = True
        waiting, size = self.block.barriers.setdefault(barrier, (set(), threads))
        if size != threads or self.index in waiting:
            raise IndexError(f"it comes to barrier {barrier} again, or with another count, before that has opened")
        waiting.add(self.index)
        if len(waiting) == threads:
            del self.block.barriers[barrier]
        return lambda: len(waiting) == threads

    def vote(self, predicate: Any) -> list[bool]:
        """A barrier that returns what each of the block's threads said."""
        votes = self.block.votes[self.votes]
        self.votes += 1
        votes.append(bool(predicate))
        self.meet("syncthreads")
        return votes

    def wait_until(self, condition: Callable[[], bool]) -> None:
        """Lets the other blocks run until they have made `condition` true."""
        self.block.pause_until(condition, self.code.co_name)
        emulation.thread = self

    def resume(self, offers: list[Any]) -> None:
        emulation.thread, self.waits_at = self, None
        try:
            self.greenlet.switch(offers)
        except IndexError as error:
            place = f"block {self.block.index}, thread {self.index}"
            raise KernelError(f"{self.code.co_name}, {place}: {error}") from error


class Block:
    def __init__(self, index: int, position: Dim3, launch: Launch) -> None:
        self.index, self.blockIdx, self.launch = index, position, launch
        self.gridDim, self.blockDim = launch.grid, launch.block
        self.trace = launch.trace
        self.votes: dict[int, list[bool]] = defaultdict(list)
        self.barriers: dict[int, tuple[set[int], int]] = {}  # named ones: who has come, and how many must
        self.mbarriers: dict[int, Mbarrier] = {}  # by their offsets
        self.scheduler: Any = None
        self.may_go_on: Callable[[], bool] = lambda: True
        self.cluster = [self]
        self.cluster_syncs = 0
        self.has_roles = self.has_ended = False
        self._order = -1 if index % 2 else 1
        self._memory: dict[SharedMemory, np.ndarray] = {}
        self._shared: dict[SharedArray, list[CheckedArray]] = {}
        self._dynamic: np.ndarray | None = None
        self._declared: dict[Hashable, CheckedArray] = {}

    def shared_array(self, array: SharedArray, warp: int) -> CheckedArray:
        if array.memory is not self.launch.shared:
            raise IndexError("it uses a SharedMemory that the kernel was not given")
        warps = -(-math.prod(self.blockDim) // WARP) if array.memory.per_warp else 1
        if not 0 <= warp < warps:
            raise IndexError(f"the shared memory of warp {warp} is out of bounds for a block of {warps}")
        if array not in self._shared:
            if array.memory not in self._memory:
                self._memory[array.memory] = poisoned((warps, array.memory.bytes), np.uint8)
            copies = self._memory[array.memory]
            self._shared[array] = [
                self._on_chip(np.ndarray(array.shape, array.dtype, copy, array.offset), copies.ctypes.data)
                for copy in copies
            ]
        return self._shared[array][warp]

    def declared_array(self, site: Hashable, shape: int | Index, dtype: Any) -> CheckedArray:
        """What `cuda.shared.array` gives at one place in the source."""
        if shape == 0:
            if self._dynamic is None:
                self._dynamic = poisoned(self.launch.dynamic_bytes, np.uint8)
            values = np.ndarray(len(self._dynamic) // dtype.itemsize, dtype, self._dynamic)
            return self._on_chip(values, values.ctypes.data)
        if site not in self._declared:
            sizes = (
                self.launch.dynamic_bytes,
                self.launch.shared.bytes * WARP,
                *(a.values.nbytes for a in self._declared.values()),
            )
            start = sum(-(-size // VECTOR_BYTES) * VECTOR_BYTES for size in sizes)
            values = poisoned(shape, dtype)
            self._declared[site] = self._on_chip(values, values.ctypes.data - start)
        return self._declared[site]

    def as_in_member(self, member: int, values: np.ndarray) -> np.ndarray:
        """The part of another block's shared memory that is where `values` is in this one's."""
        if not 0 <= member < len(self.cluster):
            raise IndexError(f"block {member} is out of bounds for a cluster of {len(self.cluster)}")
        other = self.cluster[member]
        if other.has_ended or self.launch.shared not in other._memory:
            raise IndexError(f"it writes to block {other.index}, which is not running")
        return other.like_at(values, self.offset_of(values))

    def like_at(self, values: np.ndarray, offset: int) -> np.ndarray:
        """The part of this block's `SharedMemory` that has the shape and type of `values`, from that byte on."""
        return np.ndarray(values.shape, values.dtype, self._memory[self.launch.shared], offset)

    def offset_of(self, values: np.ndarray) -> int:
        """In this block's `SharedMemory`, in bytes."""
        return values.ctypes.data - self._memory[self.launch.shared].ctypes.data

    def pause_until(self, condition: Callable[[], bool], name: str) -> None:
        if self.scheduler is None and not self.has_roles:
            raise KernelError(f"{name} waits for other blocks, but is not a cooperative kernel")
        if not condition():
            if self.scheduler is None:
                named = f"barriers {sorted(self.barriers)}" if self.barriers else "mbarriers"
                raise KernelError(f"{name}, block {self.index}: {named} never open")
            self.may_go_on = condition
            self.scheduler.switch(greenlet.getcurrent())

    def _on_chip(self, values: np.ndarray, origin: int) -> CheckedArray:
        return TracedArray(values, SHARED, origin) if self.trace else CheckedArray(values)

    def run(self, function: Any, arguments: tuple[Any, ...]) -> None:
        threads = [Thread(self, *each, function, arguments) for each in enumerate(self.blockDim.indices())]
        warps = [threads[first : first + WARP] for first in range(0, len(threads), WARP)]
        while True:
            for lanes in warps[:: self._order]:
                self._run_to_barrier(lanes)
            self._finish_waits(warps[:: self._order], function.__name__)
            if self._common_site(threads) is None:
                if self.barriers:
                    raise KernelError(f"{function.__name__} ends with warps counted at barrier {min(self.barriers)}")
                if any(thread.stores for thread in threads):
                    raise KernelError(f"{function.__name__} ends before TMA has read the tiles that it stores")
                self.has_ended = True
                if self.trace and self.trace.shared_only:
                    self.trace.refuse_races(function.__name__)
                return

    def _finish_waits(self, warps: list[list[Thread]], name: str) -> None:
        """Runs on each warp that waits for a condition, as other warps or blocks make that true."""
        while waiting := [lanes for lanes in warps if lanes[0].waits_at and lanes[0].waits_at[0] == "wait"]:
            self.pause_until(lambda: any(lanes[0].offer() for lanes in waiting), name)
            self._run_to_barrier(next(lanes for lanes in waiting if lanes[0].offer()))

    def _run_to_barrier(self, lanes: list[Thread]) -> None:
        ready = lanes
        while ready:
            offers = [thread.offer if ready is lanes or thread in ready else None for thread in lanes]
            for thread in ready[:: self._order]:
                thread.resume(offers)
            ready = self._ready(lanes)

    def _ready(self, lanes: list[Thread]) -> list[Thread]:
        """Lanes that have all reached a warp operation. One with a mask does not wait for lanes that have returned."""
        site, mask = lanes[0].waits_at, lanes[0].mask
        if site and mask in (None, ALL_LANES) and all([each.waits_at == site and each.mask == mask for each in lanes]):
            return [] if site[0] in ("syncthreads", "wait") else lanes
        waiting = [thread for thread in lanes if thread.waits_at]
        for thread in waiting:
            if thread.mask is not None:
                named = [other for other in waiting if thread.mask >> other.lane & 1]
                if all(other.mask == thread.mask and other.waits_at[0] == thread.waits_at[0] for other in named):
                    if self.trace and thread.waits_at[0] == "shuffle" and len(named) < len(lanes):
                        self._note_absent(thread, lanes, self.trace)
                    return lanes if len(named) == len(lanes) else named
        site = self._common_site(lanes)
        return [] if site is None or site[0] in ("syncthreads", "wait") else lanes

    @staticmethod
    def _note_absent(thread: Thread, lanes: list[Thread], trace: Trace) -> None:
        absent = [other.lane for other in lanes if (thread.mask or 0) >> other.lane & 1 and not other.waits_at]
        trace.missed_shuffles += [(lane, _calls(thread.waits_at)[0][1][0]) for lane in absent[:1]]

    def _common_site(self, threads: list[Thread]) -> Site | None:
        """Where all these threads wait; None if all have returned."""
        first = threads[0]
        for other in threads:
            if other.waits_at != first.waits_at and _state(other) != _state(first):
                states = [f"thread {thread.index} {_state(thread)}" for thread in (first, other)]
                place = f"{first.code.co_name}, block {self.index}"
                raise KernelError(f"{place}: not all threads reach a barrier: {states[0]}, but {states[1]}")
        return first.waits_at
