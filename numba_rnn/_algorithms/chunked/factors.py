"""Turns the gates into each chunk's factors, and those into the decay between any two steps.

A decay is the exponential of a difference of two sums of logs, which would lose a gate of -0.001 after one of -100. So
each log is split into a multiple of 1/256, whose sums are exact, and a small rest.
"""

import functools
from collections.abc import Callable
from typing import Any

from numpy import float32

from ..._core.numerics import LOG2_E
from ..._core.sequences import Sequences
from ..._cuda.language import WARP, Array, Kernel, Scalar, cuda, device_function, unrolled
from ..._cuda.language.matrix import per_word
from ..._cuda.language.primitives import exp2, shuffle, store_patch
from ..._cuda.tiles.accumulators import (
    FRAGMENT,
    OWN_COLUMNS,
    TILE,
    is_above_diagonal,
    is_below_diagonal,
    own_rows,
    read_own_columns,
    scale_columns_by_shared,
    scale_rows,
)
from ..._cuda.tiles.chunks import chunk_by_id
from ..._cuda.tiles.group import WARPS
from ..._cuda.tiles.indices import divmod32, lane_id, warp_id
from ..._cuda.tiles.lanes import sum_before_lane
from ..._cuda.tiles.operands import TileType
from .plan import ALIKE, BETA, ERASE, HIGH, KEY_SCALE, LOW, QUERY_SCALE, READ, WRITE, Variant, step_factors
from .problem import Rule

STEPS = TILE // WARP  # of a lane
_FLOOR = float32(-200)  # 2 to that power is 0 already
_ROUNDER = float32(1.5 * 2**15)


@device_function
def accumulate(values: Array) -> Scalar:
    """Turns each lane's two adjacent values into running sums over the warp, and returns the total."""
    before = sum_before_lane(values[0] + values[1])
    values[0] += before
    values[1] += values[0]
    return shuffle(values[1], WARP - 1)


def factors_kernel(rule: Rule) -> Kernel:
    gate = rule.gate("float32")
    count, own_shape = step_factors(rule.delta), (ALIKE + 1, STEPS)

    def chunk_factors(gates: Any, factors: Array, sequences: Sequences, scale: float) -> None:
        """A warp owns a chunk of one head. Steps beyond the chunk's end neither decay nor write."""
        chunk_id, head = divmod32(cuda.blockIdx.x * WARPS + warp_id(), factors.shape[2])
        if chunk_id >= factors.shape[0]:
            return
        chunk = chunk_by_id(sequences, chunk_id, TILE)
        high = cuda.local.array(STEPS, float32)
        low = cuda.local.array(STEPS, float32)
        strength = cuda.local.array(STEPS, float32)
        first = lane_id() * STEPS
        for i in unrolled(STEPS):
            within = first + i < chunk.steps
            g, b = gate(gates, (chunk.row, chunk.origin + chunk.direction * (first + i), head), within)
            log = g * float32(LOG2_E) if within else float32(0)
            log = _FLOOR if log < _FLOOR else log
            high[i] = log + _ROUNDER - _ROUNDER
            low[i] = log - high[i]
            strength[i] = b if within else float32(0)
        all_high = accumulate(high)
        all_low = accumulate(low)

        own = cuda.local.array(own_shape, float32)
        for i in unrolled(STEPS):
            rounded = high[i] + low[i]
            from_start = exp2(rounded)
            own[HIGH, i] = rounded
            own[LOW, i] = (high[i] - rounded) + low[i]
            own[BETA, i] = strength[i]
            own[READ, i] = float32(scale) * from_start
            own[WRITE, i] = strength[i] * exp2((all_high - high[i]) + (all_low - low[i]))
            own[ERASE, i] = from_start
            own[QUERY_SCALE, i] = float32(scale)
            own[KEY_SCALE, i] = 1
            own[ALIKE, i] = 0
        store_patch(factors, (chunk_id, 0, head, first), own, 1, count, STEPS, count, STEPS, STEPS)

    return Kernel(chunk_factors, max_warps=WARPS)


@device_function
def chunk_decay(factors: Array) -> Scalar:
    return exp2(factors[HIGH, TILE - 1])


@functools.cache
def state_decayer(variant: Variant) -> Callable[..., None]:
    per_key, first_decay = variant.per_key, variant.step_factors

    @device_function
    def decay(tile: Array, factors: Array, i: int) -> None:
        """Of the state's tile of keys i, over a whole chunk."""
        if per_key:
            scale_columns_by_shared(tile, factors[first_decay + i])
        else:
            scale_rows(tile, (chunk_decay(factors), chunk_decay(factors)))

    return decay


@functools.cache
def pair_decayer(tile_type: TileType, per_key: bool) -> Callable[..., None]:
    exact = per_word(tile_type.operand) == 1  # `HIGH` alone is off by 0.0003 at worst, less than a half's rounding

    @device_function
    def decay_pairs(pairs: Array, factors: Array, readers_down: bool) -> None:
        """Multiplies each entry by the decay from its writing step to its reading step, or by 0 if that is earlier."""
        highs = cuda.local.array(OWN_COLUMNS, float32)
        lows = cuda.local.array(OWN_COLUMNS, float32)
        read_own_columns(highs, factors[HIGH])
        read_own_columns(lows, factors[LOW])
        row_highs = own_rows(factors[HIGH])
        row_lows = own_rows(factors[LOW])
        for i in unrolled(FRAGMENT[0]):
            for j in unrolled(4):
                log = (row_highs[0] if j < 2 else row_highs[1]) - highs[i, j % 2]
                if exact:
                    log += (row_lows[0] if j < 2 else row_lows[1]) - lows[i, j % 2]
                decay = float32(1) if per_key else exp2(log if readers_down else -log)
                acausal = is_above_diagonal(i, j) if readers_down else is_below_diagonal(i, j)
                pairs[i, j] = float32(0) if acausal else pairs[i, j] * decay

    return decay_pairs
