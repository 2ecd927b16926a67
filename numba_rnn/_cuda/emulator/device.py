"""Runs kernels on the CPU, one greenlet a thread.

Warps run one after another from one block-wide barrier to the next, and lanes from one warp operation to the next.
Even blocks run their threads first to last and odd blocks last to first, and fresh memory holds NaN, so a missing
barrier or a read of unwritten memory shows in the result. A bad index or a divergent barrier raises `KernelError`.
The blocks of a cooperative kernel take turns: each runs until it has to wait for another.
"""

import functools
import sys
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ..._core.columns import host_view
from ..._core.dtypes import numpy_dtype
from ..._core.optional import require
from ..language import VECTOR_BYTES, WARP, Array, Index, KernelFactory, SharedArray, SharedMemory, emulation, poisoned
from ..language.matrix import to_tf32
from .memory import CheckedArray, TracedArray, guarded
from .tracing import SHARED, Access, Trace

greenlet = require("greenlet", 'backend="emulator"')


class KernelError(RuntimeError):
    """A kernel did something that would fault, hang or be undefined on a GPU."""


class Dim3(NamedTuple):
    x: int
    y: int
    z: int


class Emulator:
    """A `Device` for NumPy arrays. By default it is an Ampere card with two multiprocessors."""

    def __init__(
        self,
        multiprocessors: int = 2,
        shared_bytes: int = 99 * 1024,
        capability: tuple[int, int] = (8, 0),
        tf32: bool = False,
        trace: Trace | None = None,
    ) -> None:
        self.multiprocessors, self.shared_bytes = multiprocessors, shared_bytes
        self.capability, self.tf32, self.trace = capability, tf32, trace

    def scratch(self, shape: Index, dtype: str, zeroed: bool = False) -> Array:
        return (np.zeros if zeroed else poisoned)(shape, numpy_dtype(dtype))

    def view(self, array: Array, shape: Index, strides: Index, offset: int = 0) -> Array:
        start = host_view(array, (2,), (offset,))[1:] if offset else array
        return host_view(start, shape, strides)

    @np.errstate(all="ignore")
    def multiply(self, out: Array, left: Array, right: Array, operand: str, adds: bool = False) -> None:
        left, right = ((to_tf32(factor) if operand == "tf32" else factor).astype(float) for factor in (left, right))
        out[...] = left @ right + (out if adds else 0)

    def address(self, array: Array) -> int:
        return array.ctypes.data

    def launch(self, factory: KernelFactory, variant: Hashable, blocks: int, warps: int, *arguments: Any) -> None:
        kernel = factory(variant)
        name = kernel.function.__name__
        shared = kernel.shared_bytes(warps)
        if not 1 <= warps <= kernel.max_warps:
            raise KernelError(f"{name} takes 1 to {kernel.max_warps} warps a block, not {warps}")
        if shared > self.shared_bytes:
            raise KernelError(f"{name} needs {shared} bytes of shared memory, but the card has {self.shared_bytes}")
        if kernel.cooperative and blocks > self.multiprocessors:
            raise KernelError(f"{name} needs {blocks} blocks resident, but the card holds {self.multiprocessors}")

        names = kernel.function.__code__.co_varnames if self.trace else ()
        arguments = tuple(guarded(value, names[i] if i < len(names) else None) for i, value in enumerate(arguments))
        grid = (Block(index, blocks, warps, self.trace) for index in range(blocks))
        if kernel.cooperative:
            _take_turns(list(grid), kernel.function, arguments)
        else:
            for block in grid:
                block.run(kernel.function, arguments)
        if self.trace:
            self.trace.launches += 1


def _take_turns(blocks: list["Block"], function: Any, arguments: tuple[Any, ...]) -> None:
    paused = {block: greenlet.greenlet(lambda block=block: block.run(function, arguments)) for block in blocks}
    for block in blocks:
        block.scheduler = greenlet.getcurrent()
    while paused:
        ready = [block for block in paused if block.may_go_on()]
        if not ready:
            raise KernelError(f"{function.__name__}: block {next(iter(paused)).blockIdx.x} waits for ever")
        block = ready[0]  # it runs ahead as far as it can, which shows a missing wait
        stopped_at = paused[block].switch()
        if stopped_at is None:
            del paused[block]
        else:
            paused[block] = stopped_at


# Where a thread waits: the operation, then the code and the instruction of each call on the way to it.
Meeting: TypeAlias = list[Any]


@functools.cache
def _position(code: Any, instruction: int) -> tuple[int, ...]:
    """Lines and columns. Python may number one call in two ways, before and after it specialises the bytecode."""
    return list(code.co_positions())[instruction // 2]


def _calls(meeting: Meeting) -> tuple[tuple[Any, tuple[int, ...]], ...]:
    return tuple((code, _position(code, at)) for code, at in zip(meeting[1::2], meeting[2::2], strict=True))


def _state(thread: "Thread") -> str:
    if thread.waits_at is None:
        return "has returned"
    calls = " from ".join(f"{code.co_name} (line {position[0]})" for code, position in _calls(thread.waits_at))
    return f"waits at {thread.waits_at[0]} in {calls}"


class Thread:
    def __init__(self, block: "Block", index: int, function: Any, arguments: tuple[Any, ...]) -> None:
        self.block = block
        self.threadIdx = Dim3(index, 0, 0)
        self.greenlet = greenlet.greenlet(lambda _: np.errstate(all="ignore")(function)(*arguments))
        self.code = function.__code__
        self.waits_at: Meeting | None = None
        self.offer: Any = None
        self.copies: list[list[tuple[np.ndarray, np.ndarray]]] = [[]]  # groups of those that have yet to arrive
        if block.trace:
            self.passed: Counter[str] = Counter()  # meetings of each kind
            self.visits: Counter[Hashable] = Counter()  # to each access in the source, since the last meeting

    def _path(self, label: str, frame: Any) -> Meeting:
        path = [label, frame.f_code, frame.f_lasti]
        while frame.f_code is not self.code and frame.f_back:
            frame = frame.f_back
            path += frame.f_code, frame.f_lasti
        return path

    def record(self, frame: Any, array: str, offset: int, size: int, writes: bool) -> None:
        site = (writes, _calls(self._path(array, frame)))
        trace = self.block.trace
        assert trace
        self.visits[site] += 1
        when = self.passed["syncthreads"], self.passed["syncwarp"], (site, self.passed.total(), self.visits[site])
        who = trace.launches, self.block.blockIdx.x, self.threadIdx.x
        trace.accesses.append(Access(*who, array, offset, size, writes, frame.f_lineno, *when))

    def meet(self, operation: str, offer: Any = None) -> list[Any]:
        """Waits for the other threads of the warp, or of the block, and returns what each lane offered."""
        self.waits_at = self._path(operation, sys._getframe(2))
        self.offer = offer
        if self.block.trace:
            self.passed[operation] += 1
            self.visits.clear()
        return self.greenlet.parent.switch()

    def wait_until(self, condition: Callable[[], bool]) -> None:
        """Lets the other blocks run until they have made `condition` true."""
        if self.block.scheduler is None:
            raise KernelError(f"{self.code.co_name} waits for other blocks, but is not a cooperative kernel")
        if not condition():
            self.block.may_go_on = condition
            self.block.scheduler.switch(self.greenlet)
            emulation.thread = self

    def resume(self, offers: list[Any]) -> None:
        emulation.thread, self.waits_at = self, None
        try:
            self.greenlet.switch(offers)
        except IndexError as error:
            place = f"block {self.block.blockIdx.x}, thread {self.threadIdx.x}"
            raise KernelError(f"{self.code.co_name}, {place}: {error}") from error


class Block:
    def __init__(self, index: int, blocks: int, warps: int, trace: Trace | None) -> None:
        self.trace = trace
        self.blockIdx = Dim3(index, 0, 0)
        self.gridDim = Dim3(blocks, 1, 1)
        self.blockDim = Dim3(warps * WARP, 1, 1)
        self.scheduler: Any = None
        self.may_go_on: Callable[[], bool] = lambda: True
        self._order = -1 if index % 2 else 1
        self._memory: dict[SharedMemory, np.ndarray] = {}
        self._shared: dict[SharedArray, list[CheckedArray]] = {}
        self._declared: dict[Hashable, CheckedArray] = {}

    def shared_array(self, array: SharedArray, warp: int) -> CheckedArray:
        warps = self.blockDim.x // WARP if array.memory.per_warp else 1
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
        if site not in self._declared:
            values = poisoned(shape, dtype)
            start = sum(-(-each.values.nbytes // VECTOR_BYTES) * VECTOR_BYTES for each in self._declared.values())
            self._declared[site] = self._on_chip(values, values.ctypes.data - start)
        return self._declared[site]

    def _on_chip(self, values: np.ndarray, origin: int) -> CheckedArray:
        return TracedArray(values, SHARED, origin) if self.trace else CheckedArray(values)

    def run(self, function: Any, arguments: tuple[Any, ...]) -> None:
        threads = [Thread(self, index, function, arguments) for index in range(self.blockDim.x)]
        warps = [threads[first : first + WARP] for first in range(0, len(threads), WARP)]
        while True:
            for lanes in warps[:: self._order]:
                self._run_to_barrier(lanes)
            if self._meeting(threads) is None:
                return

    def _run_to_barrier(self, lanes: list[Thread]) -> None:
        while True:
            offers = [thread.offer for thread in lanes]
            for thread in lanes[:: self._order]:
                thread.resume(offers)
            meeting = self._meeting(lanes)
            if meeting is None or meeting[0] == "syncthreads":
                return

    def _meeting(self, threads: list[Thread]) -> Meeting | None:
        """Where all these threads wait; None if all have returned."""
        first = threads[0]
        for other in threads:
            if other.waits_at != first.waits_at and _state(other) != _state(first):
                states = [f"thread {thread.threadIdx.x} {_state(thread)}" for thread in (first, other)]
                place = f"{first.code.co_name}, block {self.blockIdx.x}"
                raise KernelError(f"{place}: not all threads reach a barrier: {states[0]}, but {states[1]}")
        return first.waits_at
