"""The vocabulary of a kernel's source.

A kernel is a numba.cuda function that is left undecorated, so that it has two lives. The compiler binds the names
in it to `numba.cuda` and to PTX instructions. The emulator calls it as it is: then `cuda` is a stand-in, and each
primitive runs its Python body. Writing a kernel therefore imports neither numba-cuda nor greenlet.
"""

import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np

from .emulated import WARP as WARP
from .emulated import EmulatedCuda, emulation

VECTOR_BYTES = 16  # the widest access of one thread, which must be aligned to its size

Array: TypeAlias = Any  # in global, shared or local memory; an optional argument may be None
Scalar: TypeAlias = Any  # a real or complex scalar of the kernel's working type
Constant: TypeAlias = int  # known when the kernel is compiled
Index: TypeAlias = tuple[int, ...]
Function = TypeVar("Function", bound=Callable[..., Any])

cuda: Any = EmulatedCuda()


def device_function(function: Function) -> Function:
    """Marks a function that kernels call. It is compiled, and inlined, with them."""
    function.__dict__["kernel_role"] = "device_function"
    return function


def recomputing_indices(function: Function) -> Function:
    """Marks a device function whose loops make their threads' addresses anew, where holding them would spill."""
    function.__dict__["recomputes_indices"] = True
    return function


def viewing_function(function: Function) -> Function:
    """Marks a short device function that returns an array. numba allows that only if it is pasted into its caller."""
    function.__dict__["kernel_role"] = "viewing_function"
    return function


def numba_code(function: Function) -> Function:
    """Marks a user's function, which keeps numba's `range`, `math` and negative constants as indices."""
    function.__dict__["kernel_role"] = "numba_code"
    return function


def is_numba_code(function: Any) -> bool:
    return vars(function).get("kernel_role") == "numba_code"


def primitive(twin: Function) -> Function:
    """Marks the Python twin of the function of the same name in one of the `lowering` modules."""
    twin.__dict__["kernel_role"] = "primitive"
    return twin


def unrolled(*bounds: Constant) -> range:
    """A `range` that is written out in full however long its body, so that what it indexes stays in registers."""
    return range(*bounds)


class SharedArray:
    """An array in shared memory. A kernel calls it to get it: with a warp, if each warp has its own copy."""

    def __init__(self, memory: "SharedMemory", offset: int, shape: Index, dtype: Any) -> None:
        self.memory = memory
        self.offset = offset
        self.shape = shape
        self.dtype = np.dtype(dtype)
        self.end = offset + math.prod(shape) * self.dtype.itemsize

    def __call__(self, warp: int = 0) -> Array:
        return emulation.thread.block.shared_array(self, warp)

    def parts(self) -> list["SharedArray"]:
        """An array for each index of the first axis."""
        size = math.prod(self.shape[1:]) * self.dtype.itemsize
        return [
            SharedArray(self.memory, self.offset + i * size, self.shape[1:], self.dtype) for i in range(self.shape[0])
        ]


class SharedMemory:
    """The layout of one warp's shared memory, or of the block's. Unlike `cuda.shared.array`, it passes 48 KB."""

    def __init__(self, per_warp: bool = True) -> None:
        self.per_warp, self.bytes = per_warp, 0
        self.alignment = VECTOR_BYTES

    def array(
        self,
        shape: Index,
        dtype: Any,
        over: SharedArray | None = None,
        alignment: int = VECTOR_BYTES,
        after: SharedArray | None = None,
    ) -> SharedArray:
        """It can reuse memory: that from the start of the array `over` on, or from the end of the array `after`."""
        self.alignment = max(self.alignment, alignment)
        free = after.end if after else self.bytes
        array = SharedArray(self, over.offset if over else -(-free // alignment) * alignment, shape, dtype)
        self.bytes = max(self.bytes, -(-array.end // VECTOR_BYTES) * VECTOR_BYTES)
        return array


class Kernel(NamedTuple):
    function: Callable[..., None]
    shared: SharedMemory = SharedMemory()
    max_warps: int = 8
    min_blocks: int = 1  # the compiler limits registers so that this many of the largest blocks share a multiprocessor
    cooperative: bool = False  # its blocks wait for each other, so all must be resident: at most one a multiprocessor
    overlaps: bool = False  # it may start before the kernel ahead of it ends, and calls `wait_for_previous_kernel`
    cluster: int = 1  # this many adjacent blocks run together; see `clusters`
    paired: bool = False  # it runs beside another kernel, which would slow it within a pair of multiprocessors
    mapped: tuple[str, ...] = ()  # the fields of its first argument that TMA copies; see `tma`

    def mapped_arrays(self, arguments: tuple[Any, ...]) -> list[Array]:
        arrays = [getattr(arguments[0], name) for name in self.mapped]
        return [array for array in arrays if array is not None and array.size]

    def shared_bytes(self, warps: int) -> int:
        return self.shared.bytes * (warps if self.shared.per_warp else 1)


# Builds the kernel for a variant: a hashable value, with a faithful repr, of all that is fixed at compile time.
KernelFactory: TypeAlias = Callable[[Any], Kernel]


class Device(Protocol):
    """Where kernels run: a GPU or the emulator."""

    multiprocessors: int
    shared_bytes: int  # the most that one block may have
    capability: tuple[int, int]
    tf32: bool  # whether the caller lets float32 products run on tensor cores

    def launch(self, factory: KernelFactory, variant: Hashable, blocks: int, warps: int, *arguments: Any) -> None:
        """Runs a kernel. Arguments are arrays, ints, floats, None, and tuples (named or not) of them."""

    def resident_clusters(self, members: int) -> int:
        """How many clusters of that many blocks run at once, at one block a multiprocessor. 0 if there can be none."""

    def multiply(self, out: Array, left: Array, right: Array, operand: str, adds: bool = False) -> None:
        """`out = left @ right`, or `+=`, by a library. No size is 0.

        The factors have a contiguous axis, and are stored as `operand` is (see `matrix`). `out` has contiguous rows,
        of that type or the working type.
        """

    def scratch(self, shape: Index, dtype: str, zeroed: bool = False) -> Array:
        """Memory that stays valid for the kernels launched until the op returns."""

    def view(self, array: Array, shape: Index, strides: Index, offset: int = 0) -> Array:
        """The same memory under other axes, from `offset` bytes on. It is good for this device's methods alone."""

    def address(self, array: Array) -> int:
        """Of the first element. Only its alignment may decide what is launched."""
