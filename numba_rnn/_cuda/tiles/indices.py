"""The arithmetic of indices: which thread this is, and how work divides."""

from typing import Any

from numpy import int32, uint32

from ..language import WARP, cuda, device_function
from ..language.primitives import thread_index


@device_function
def lane_id() -> int:
    """This thread's index in its warp, in a block of one axis."""
    return thread_index() & (WARP - 1)


@device_function
def warp_id() -> int:
    """Its warp's index in that block."""
    return cuda.threadIdx.x >> 5


@device_function
def warp_in_grid() -> int:
    """Its warp's index among those of all blocks."""
    return cuda.blockIdx.x * (cuda.blockDim.x >> 5) + warp_id()


@device_function
def div32(amount: int, size: int) -> Any:
    """`amount // size` below 2 ** 32. A 64-bit division is a subroutine, after which the assembler no longer knows
    that a warp's lanes agree, and spends instructions on every later branch and load."""
    return int32(uint32(amount) // uint32(size))


@device_function
def divmod32(amount: int, size: int) -> tuple[Any, Any]:
    quotient = div32(amount, size)
    return quotient, amount - quotient * size


@device_function
def ceil_div(amount: int, size: int) -> int:
    """For the host, or for a kernel if `size` is a constant."""
    return (amount + size - 1) // size


def power_above(amount: int) -> int:
    """The least power of two that is at least `amount`."""
    return 1 << max(amount - 1, 0).bit_length()
