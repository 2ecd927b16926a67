"""Runs kernels on the CPU, one greenlet a thread.

Warps run one after another from one block-wide barrier to the next, and lanes from one warp operation to the next.
Even blocks run their threads first to last and odd blocks last to first, and fresh memory holds NaN, so a missing
barrier or a read of unwritten memory shows in the result. A bad index or a divergent barrier raises `KernelError`.
The blocks of a cooperative kernel take turns: each runs until it has to wait for another.
"""

import operator
import sys
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .._interop.columns import host_view
from .._interop.dtypes import numpy_dtype
from .._optional import require
from .language import VECTOR_BYTES, WARP, Array, Index, KernelFactory, SharedArray, SharedMemory, emulation, poisoned
from .matrix import to_tf32

greenlet = require("greenlet", 'backend="emulator"')


class KernelError(RuntimeError):
    """A kernel did something that would fault, hang or be undefined on a GPU."""


class Dim3(NamedTuple):
    x: int
    y: int
    z: int


class Emulator:
    """A `Machine` for NumPy arrays. By default it is an Ampere card with two multiprocessors."""

    def __init__(
        self,
        multiprocessors: int = 2,
        shared_bytes: int = 99 * 1024,
        capability: tuple[int, int] = (8, 0),
        tf32: bool = False,
    ) -> None:
        self.multiprocessors, self.shared_bytes = multiprocessors, shared_bytes
        self.capability, self.tf32 = capability, tf32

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
        name, shared = kernel.function.__name__, kernel.shared_bytes(warps)
        if not 1 <= warps <= kernel.max_warps:
            raise KernelError(f"{name} takes 1 to {kernel.max_warps} warps a block, not {warps}")
        if shared > self.shared_bytes:
            raise KernelError(f"{name} needs {shared} bytes of shared memory, but the card has {self.shared_bytes}")
        if not kernel.cooperative:
            for index in range(blocks):
                Block(index, blocks, warps).run(kernel.function, _guarded(arguments))
        elif blocks > self.multiprocessors:
            raise KernelError(f"{name} needs {blocks} blocks resident, but the card holds {self.multiprocessors}")
        else:
            _take_turns([Block(index, blocks, warps) for index in range(blocks)], kernel.function, _guarded(arguments))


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


class CheckedArray:
    """An array that takes only integer indices within its bounds: a negative one does not wrap around."""

    def __init__(self, values: np.ndarray) -> None:
        self.values, self.shape, self.strides, self.dtype = values, values.shape, values.strides, values.dtype
        self.ndim, self.size = values.ndim, values.size

    def _checked(self, index: int | Index) -> Index:
        index = index if isinstance(index, tuple) else (index,)
        if min(index) < 0 or any(map(operator.ge, index, self.shape)):
            raise IndexError(f"index {tuple(map(int, index))} is out of bounds for shape {self.shape}")
        return index

    def __getitem__(self, index: int | Index | slice) -> Any:
        if isinstance(index, slice):
            return CheckedArray(self.values[self._checked(index.start)[0] :])
        item = self.values[self._checked(index)]
        return CheckedArray(item) if isinstance(item, np.ndarray) else item

    def __setitem__(self, index: int | Index, value: Any) -> None:
        self.values[self._checked(index)] = value

    def line(self, index: Index, size: int) -> np.ndarray:
        """`size` values from `index` on along the last axis."""
        first = self._checked(index)[-1]
        if first + size > self.shape[-1]:
            self._checked((*index[:-1], first + size - 1))
        return self.values[index[:-1]][first : first + size]

    def vector(self, index: Index, size: int) -> np.ndarray:
        """A `line` that is aligned within the array."""
        values, total = self.line(index, size), size * self.dtype.itemsize
        access = min(total, VECTOR_BYTES)
        if sum(map(operator.mul, map(int, index), self.strides)) % access or total % access:
            raise IndexError(f"{size} values at index {index} of shape {self.shape} are not aligned to {access} bytes")
        return values

    def adjacent(self, index: Index, width: int) -> list[Index]:
        """The indices of the `width` values in memory from `index` on, which must be aligned to their joint size."""
        itemsize = self.dtype.itemsize
        start = self.values.ctypes.data + sum(map(operator.mul, map(int, index), self.strides))
        axes = [axis for axis in range(self.ndim) if self.strides[axis] == itemsize and self.shape[axis] >= width]
        if not axes or start % (width * itemsize):
            raise IndexError(f"{width} values at index {index} of shape {self.shape} are not adjacent and aligned")
        return [tuple(i + w * (axis == axes[0]) for axis, i in enumerate(index)) for w in range(width)]


def _guarded(value: Any) -> Any:
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(map(_guarded, value))
    return CheckedArray(value) if isinstance(value, np.ndarray) else value


# Where a thread waits: the operation, then the code and the instruction of each call on the way to it.
Meeting: TypeAlias = list[Any]


def _describe(meeting: Meeting) -> str:
    def line(code: Any, instruction: int) -> int:
        return next(number for start, end, number in code.co_lines() if start <= instruction < end)

    calls = zip(meeting[1::2], meeting[2::2], strict=True)
    return f"{meeting[0]} in " + " from ".join(f"{code.co_name} (line {line(code, at)})" for code, at in calls)


class Thread:
    def __init__(self, block: "Block", index: int, function: Any, arguments: tuple[Any, ...]) -> None:
        self.block, self.threadIdx = block, Dim3(index, 0, 0)
        self.greenlet = greenlet.greenlet(lambda _: np.errstate(all="ignore")(function)(*arguments))
        self.code = function.__code__
        self.waits_at: Meeting | None = None
        self.offer: Any = None
        self.copies: list[list[tuple[np.ndarray, np.ndarray]]] = [[]]  # groups of those that have yet to arrive

    def meet(self, operation: str, offer: Any = None) -> list[Any]:
        """Waits for the other threads of the warp, or of the block, and returns what each lane offered."""
        frame = sys._getframe(2)
        meeting = [operation, frame.f_code, frame.f_lasti]
        while frame.f_code is not self.code and frame.f_back:
            frame = frame.f_back
            meeting += frame.f_code, frame.f_lasti
        self.waits_at, self.offer = meeting, offer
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
    def __init__(self, index: int, blocks: int, warps: int) -> None:
        self.blockIdx, self.gridDim, self.blockDim = Dim3(index, 0, 0), Dim3(blocks, 1, 1), Dim3(warps * WARP, 1, 1)
        self.scheduler: Any = None
        self.may_go_on: Callable[[], bool] = lambda: True
        self._order = -1 if index % 2 else 1
        self._memory: dict[SharedMemory, np.ndarray] = {}
        self._shared: dict[SharedArray, list[CheckedArray]] = {}

    def shared_array(self, array: SharedArray, warp: int) -> CheckedArray:
        warps = self.blockDim.x // WARP if array.memory.per_warp else 1
        if not 0 <= warp < warps:
            raise IndexError(f"the shared memory of warp {warp} is out of bounds for a block of {warps}")
        if array not in self._shared:
            if array.memory not in self._memory:
                self._memory[array.memory] = poisoned((warps, array.memory.bytes), np.uint8)
            copies = self._memory[array.memory]
            self._shared[array] = [
                CheckedArray(np.ndarray(array.shape, array.dtype, copy, array.offset)) for copy in copies
            ]
        return self._shared[array][warp]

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
            if other.waits_at != first.waits_at:
                states = [
                    f"thread {thread.threadIdx.x} "
                    + (f"waits at {_describe(thread.waits_at)}" if thread.waits_at else "has returned")
                    for thread in (first, other)
                ]
                place = f"{first.code.co_name}, block {self.blockIdx.x}"
                raise KernelError(f"{place}: not all threads reach a barrier: {states[0]}, but {states[1]}")
        return first.waits_at
