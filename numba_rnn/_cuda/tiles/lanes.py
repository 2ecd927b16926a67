"""Reductions over groups of `2 ** levels` adjacent lanes. Every lane of a group gets the result."""

from ..language import Scalar, cuda, device_function
from ..language.primitives import shuffle

QUAD_LEVELS, WARP_LEVELS = 2, 5


@device_function
def sum_over_lanes(value: Scalar, levels: int) -> Scalar:
    for level in range(levels):
        value += shuffle(value, cuda.threadIdx.x ^ (1 << level))
    return value


@device_function
def max_over_lanes(value: Scalar, levels: int) -> Scalar:
    for level in range(levels):
        value = max(value, shuffle(value, cuda.threadIdx.x ^ (1 << level)))
    return value
