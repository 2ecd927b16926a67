"""Reductions over lanes. With `levels`, every lane in a group of `2 ** levels` adjacent ones gets the result."""

from numpy import float32

from ..language import Array, Scalar, cuda, device_function, unrolled
from ..language.primitives import shuffle
from .indices import lane_id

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


@device_function
def halve_over_lanes(values: Array, half: int, bit: int) -> None:
    """Two lanes that differ in `bit` each sum half of their values: the lower the first `half`, the upper the next."""
    upper = (cuda.threadIdx.x & bit) != 0
    for j in unrolled(half):
        kept, given = (values[j + half], values[j]) if upper else (values[j], values[j + half])
        values[j] = kept + shuffle(given, cuda.threadIdx.x ^ bit)


@device_function
def sum_before_lane(value: Scalar) -> Scalar:
    """The sum of the values of the warp's earlier lanes."""
    lane = lane_id()
    for level in range(WARP_LEVELS):
        earlier = shuffle(value, lane - (1 << level))
        value = value + earlier if lane >= 1 << level else value
    before = shuffle(value, lane - 1)
    return before if lane else float32(0)
