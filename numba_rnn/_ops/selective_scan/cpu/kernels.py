"""The selective scan's CPU kernels.

A task is one sequence and up to 64 adjacent channels. It copies the steps between two checkpoints into small arrays
on the stack, and takes the states through them one after another. Every innermost loop runs over the 64 channels,
and becomes vector instructions.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import types

from ...._core.dtypes import real_type
from ...._core.numerics import LN_2, LOG2_E
from ...._cpu.jit import allocating_helper, array, compile_kernel, helper
from ...._cpu.primitives import copy_row, exp2, sigmoid, softplus, stack_array
from ..contract import CHECKPOINT_STEPS

WIDTH = 64
STEPS = CHECKPOINT_STEPS

Array = np.ndarray


class Settings(NamedTuple):
    direction: int
    span: int  # a run of channels with the same B and the same C
    blocks: int  # of WIDTH channels, over all spans
    softplus: bool
    gated: bool


class Tile(NamedTuple):
    """Step t of channel w of the tile is at `[row, origin + direction * t, channel + w]`."""

    row: int
    origin: int
    direction: int
    steps: int
    channel: int
    width: int


@helper
def _channels_of(block: int, settings: Settings) -> tuple[int, int]:
    per_span = (settings.span + WIDTH - 1) // WIDTH
    offset = block % per_span * WIDTH
    return block // per_span * settings.span + offset, min(settings.span - offset, WIDTH)


@helper
def _gather(values: Array, source: Array, tile: Tile) -> None:
    channels = source[tile.row, :, tile.channel : tile.channel + tile.width]
    for t in range(tile.steps):
        copy_row(values[t], channels[tile.origin + tile.direction * t])
        for w in range(tile.width, WIDTH):
            values[t, np.uintp(w)] = 0


@helper
def _scatter(target: Array, values: Array, tile: Tile) -> None:
    channels = target[tile.row, :, tile.channel : tile.channel + tile.width]
    for t in range(tile.steps):
        copy_row(channels[tile.origin + tile.direction * t], values[t, : tile.width])


@allocating_helper
def _columns(source: Array, channel: int, width: int, dtype: Any) -> Array:
    """`source[channel : channel + width].T`, padded to WIDTH columns."""
    values = np.empty((source.shape[1], WIDTH), dtype)
    for n in range(source.shape[1]):
        for w in range(WIDTH):
            values[n, w] = source[channel + w, n] if w < width else 0
    return values


@helper
def _put_columns(target: Array, values: Array, channel: int, width: int) -> None:
    for w in range(width):
        for n in range(target.shape[1]):
            target[channel + w, n] = values[n, w]


@helper
def _make_step_sizes(dt: Array, bias: Array, steps: int, through_softplus: bool) -> None:
    for t in range(steps):
        for w in range(WIDTH):
            dt[t, w] += bias[0, w]
        if through_softplus:
            for w in range(WIDTH):
                dt[t, w] = softplus(dt[t, w])


def _scalars(acc_dtype: str) -> tuple[Any, Any, Any]:
    """The real type, that of the states, and the factor on the sum over states."""
    real = np.dtype(real_type(acc_dtype)).type
    return real, np.dtype(acc_dtype).type, real(1 if real_type(acc_dtype) == acc_dtype else 2)


def _common_parameters(real: Any, scalar: Any) -> tuple[Any, ...]:
    """The types of `settings`, `spans` and `inputs`. D and delta_bias come as columns; an absent array as zeros."""
    activation = array(real, 3)
    matrix = array(scalar, 4)
    column = array(real, 2)
    inputs = [activation, activation, array(scalar, 2), matrix, matrix, column, activation, column, array(scalar, 3)]
    settings = types.NamedTuple([types.int64] * 3 + [types.boolean] * 2, Settings)
    return settings, array(np.int64, 2), *inputs


@functools.cache
def forward_kernel(acc_dtype: str, constant_B: bool, constant_C: bool) -> Callable[..., None]:
    real, scalar, twice = _scalars(acc_dtype)

    def selective_scan_forward(
        first: int, end: int, settings: Settings, spans: Array,
        u: Array, delta: Array, A: Array, B: Array, C: Array, D: Array, z: Array, delta_bias: Array, initial: Array,
        y: Array, final: Array, checkpoints: Array,
    ) -> None:  # fmt: skip
        dt = stack_array(STEPS, WIDTH, real)
        drive = stack_array(STEPS, WIDTH, real)
        out = stack_array(STEPS, WIDTH, real)
        lanes = stack_array(4, WIDTH, scalar)
        h = lanes[0]
        rate = lanes[1]
        lane_B = lanes[2]
        lane_C = lanes[3]
        for task in range(first, end):
            sequence = task // settings.blocks
            channel, width = _channels_of(task % settings.blocks, settings)
            row = spans[sequence, 0]
            origin = spans[sequence, 1]
            length = spans[sequence, 2]
            chunk_id = spans[sequence, 3]
            group_B = channel * B.shape[2] // u.shape[2]
            group_C = channel * C.shape[2] // u.shape[2]
            rates = _columns(A, channel, width, scalar)
            hs = _columns(initial[sequence], channel, width, scalar)
            skip = _columns(D, channel, width, real)
            bias = _columns(delta_bias, channel, width, real)

            for step in range(0, length, STEPS):
                steps = min(length - step, STEPS)
                direction = settings.direction
                tile = Tile(row, origin + direction * step, direction, steps, channel, width)
                _gather(drive, u, tile)
                _gather(dt, delta, tile)
                _make_step_sizes(dt, bias, steps, settings.softplus)
                for t in range(steps):
                    for w in range(WIDTH):
                        out[t, w] = skip[0, w] * drive[t, w]
                        drive[t, w] *= dt[t, w]

                for n in range(A.shape[1]):
                    for w in range(WIDTH):
                        h[w] = hs[n, w]
                        rate[w] = rates[n, w] * real(LOG2_E)
                        if constant_B:
                            lane_B[w] = B[0, 0, channel + w, n] if w < width else 0
                        if constant_C:
                            lane_C[w] = C[0, 0, channel + w, n] if w < width else 0
                    if len(checkpoints):
                        for w in range(width):
                            checkpoints[chunk_id + step // STEPS, n, np.uintp(channel + w)] = h[w]
                    for t in range(steps):
                        b = scalar(0) if constant_B else B[row, tile.origin + direction * t, group_B, n]
                        c = scalar(0) if constant_C else C[row, tile.origin + direction * t, group_C, n]
                        for w in range(WIDTH):
                            h[w] = exp2(dt[t, w] * rate[w]) * h[w] + drive[t, w] * (lane_B[w] if constant_B else b)
                            out[t, w] += twice * ((lane_C[w] if constant_C else c) * h[w]).real
                    for w in range(WIDTH):
                        hs[n, w] = h[w]

                if settings.gated:
                    _gather(drive, z, tile)
                    for t in range(steps):
                        for w in range(WIDTH):
                            out[t, w] *= drive[t, w] * sigmoid(drive[t, w])
                _scatter(y, out, tile)
            _put_columns(final[sequence], hs, channel, width)

    outputs = array(real, 3, writable=True), array(scalar, 3, writable=True), array(scalar, 3, writable=True)
    variant = acc_dtype, constant_B, constant_C
    return compile_kernel(selective_scan_forward, variant, *_common_parameters(real, scalar), *outputs, allocates=True)


@functools.cache
def backward_kernel(acc_dtype: str, constant_B: bool, constant_C: bool) -> Callable[..., None]:
    real, scalar, twice = _scalars(acc_dtype)

    def selective_scan_backward(
        first: int, end: int, settings: Settings, spans: Array,
        u: Array, delta: Array, A: Array, B: Array, C: Array, D: Array, z: Array, delta_bias: Array, d_final: Array,
        checkpoints: Array, d_y: Array,
        d_u: Array, d_delta: Array, d_z: Array, d_initial: Array, step_partials: Array, channel_partials: Array,
    ) -> None:  # fmt: skip
        """Leaves sums for the caller to finish: `step_partials[B or C, block, row, time, state]`, and
        `channel_partials[sequence, channel, column]`, whose columns are dD, d_delta_bias, dA, and a constant dB, dC.
        """
        x = stack_array(STEPS, WIDTH, real)
        raw = stack_array(STEPS, WIDTH, real)
        gate = stack_array(STEPS, WIDTH, real)
        dt = stack_array(STEPS, WIDTH, real)
        drive = stack_array(STEPS, WIDTH, real)
        out = stack_array(STEPS, WIDTH, real)
        d_dt = stack_array(STEPS, WIDTH, real)
        d_drive = stack_array(STEPS, WIDTH, real)
        d_out = stack_array(STEPS, WIDTH, real)
        lanes = stack_array(8, WIDTH, scalar)
        decay = stack_array(STEPS, WIDTH, scalar)
        before = stack_array(STEPS, WIDTH, scalar)
        h = lanes[0]
        rate = lanes[1]
        lane_B = lanes[2]
        lane_C = lanes[3]
        d_h = lanes[4]
        d_rate = lanes[5]
        d_lane_B = lanes[6]
        d_lane_C = lanes[7]
        states = A.shape[1]
        for task in range(first, end):
            sequence = task // settings.blocks
            block = task % settings.blocks
            channel, width = _channels_of(block, settings)
            row = spans[sequence, 0]
            origin = spans[sequence, 1]
            length = spans[sequence, 2]
            chunk_id = spans[sequence, 3]
            group_B = channel * B.shape[2] // u.shape[2]
            group_C = channel * C.shape[2] // u.shape[2]
            rates = _columns(A, channel, width, scalar)
            adjoints = _columns(d_final[sequence], channel, width, scalar)
            skip = _columns(D, channel, width, real)
            bias = _columns(delta_bias, channel, width, real)
            sums = _columns(channel_partials[sequence], channel, 0, scalar)

            for step in range((length - 1) // STEPS * STEPS, -1, -STEPS):
                steps = min(length - step, STEPS)
                direction = settings.direction
                tile = Tile(row, origin + direction * step, direction, steps, channel, width)
                _gather(x, u, tile)
                _gather(raw, delta, tile)
                _gather(d_out, d_y, tile)
                if settings.gated:
                    _gather(gate, z, tile)
                    for t in range(steps):
                        for w in range(WIDTH):
                            value = gate[t, w]
                            opening = sigmoid(gate[t, w])
                            gate[t, w] = d_out[t, w] * opening * (real(1) + value * (real(1) - opening))
                            d_out[t, w] *= value * opening
                for t in range(steps):
                    for w in range(WIDTH):
                        dt[t, w] = raw[t, w]
                _make_step_sizes(dt, bias, steps, settings.softplus)
                for t in range(steps):
                    for w in range(WIDTH):
                        drive[t, w] = x[t, w] * dt[t, w]
                        out[t, w] = x[t, w] * skip[0, w]
                        d_dt[t, w], d_drive[t, w] = 0, 0

                for n in range(states):
                    for w in range(WIDTH):
                        h[w] = checkpoints[chunk_id + step // STEPS, n, channel + w] if w < width else 0
                        rate[w] = rates[n, w] * real(LOG2_E)
                        d_h[w] = adjoints[n, w]
                        d_rate[w] = 0
                        d_lane_B[w] = 0
                        d_lane_C[w] = 0
                        if constant_B:
                            lane_B[w] = B[0, 0, channel + w, n] if w < width else 0
                        if constant_C:
                            lane_C[w] = C[0, 0, channel + w, n] if w < width else 0
                    for t in range(steps):
                        position = tile.origin + direction * t
                        d_c = scalar(0)
                        b = scalar(0) if constant_B else B[row, position, group_B, n]
                        c = scalar(0) if constant_C else C[row, position, group_C, n]
                        for w in range(WIDTH):
                            decay[t, w] = exp2(dt[t, w] * rate[w])
                            before[t, w] = h[w]
                            h[w] = decay[t, w] * h[w] + drive[t, w] * (lane_B[w] if constant_B else b)
                            out[t, w] += twice * ((lane_C[w] if constant_C else c) * h[w]).real
                            if constant_C:
                                d_lane_C[w] += twice * d_out[t, w] * h[w].conjugate()
                            else:
                                d_c += twice * d_out[t, w] * h[w].conjugate()
                        step_partials[1, block, row, position, n] = d_c
                    for t in range(steps - 1, -1, -1):
                        position = tile.origin + direction * t
                        d_b = scalar(0)
                        b = scalar(0) if constant_B else B[row, position, group_B, n]
                        c = scalar(0) if constant_C else C[row, position, group_C, n]
                        for w in range(WIDTH):
                            adjoint = d_h[w] + twice * d_out[t, w] * (lane_C[w] if constant_C else c).conjugate()
                            if constant_B:
                                d_lane_B[w] += adjoint * drive[t, w]
                            else:
                                d_b += adjoint * drive[t, w]
                            d_drive[t, w] += (adjoint * (lane_B[w] if constant_B else b).conjugate()).real
                            d_h[w] = adjoint * decay[t, w].conjugate()
                            d_exponent = d_h[w] * before[t, w].conjugate()
                            d_dt[t, w] += (d_exponent * rate[w].conjugate()).real
                            d_rate[w] += d_exponent * dt[t, w]
                        step_partials[0, block, row, position, n] = d_b
                    for w in range(WIDTH):
                        adjoints[n, w] = d_h[w]
                        sums[2 + n, w] += d_rate[w]
                        if constant_B or constant_C:
                            sums[2 + states + n, w] += d_lane_B[w]
                            sums[2 + 2 * states + n, w] += d_lane_C[w]

                for t in range(steps):
                    for w in range(WIDTH):
                        slope = sigmoid(raw[t, w] + bias[0, w]) if settings.softplus else real(1)
                        d_dt[t, w] = (d_dt[t, w] * real(LN_2) + d_drive[t, w] * x[t, w]) * slope
                        d_drive[t, w] = d_drive[t, w] * dt[t, w] + d_out[t, w] * skip[0, w]
                        sums[0, w] += d_out[t, w] * x[t, w]
                        sums[1, w] += d_dt[t, w]
                _scatter(d_u, d_drive, tile)
                _scatter(d_delta, d_dt, tile)
                if settings.gated:
                    for t in range(steps):
                        for w in range(WIDTH):
                            out[t, w] *= gate[t, w]
                    _scatter(d_z, out, tile)
            _put_columns(d_initial[sequence], adjoints, channel, width)
            _put_columns(channel_partials[sequence], sums, channel, width)

    activation = array(real, 3, writable=True)
    state = array(scalar, 3, writable=True)
    rest = array(scalar, 3), array(real, 3), *[activation] * 3, state, array(scalar, 5, writable=True), state
    variant = acc_dtype, constant_B, constant_C
    return compile_kernel(selective_scan_backward, variant, *_common_parameters(real, scalar), *rest, allocates=True)
