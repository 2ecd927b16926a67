"""Adds up the backward kernel's partial sums in a fixed order, so that gradients repeat bit for bit."""

from ..._cuda.language import Array, Kernel, Number, cuda, device_function
from ..._cuda.primitives import load, store
from .contract import Inputs
from .cuda_parts import Variant

WARPS = 8


@device_function
def _add_over_blocks(gradient: Array, partials: Array, row: int, time: int, state: int, zero: Number) -> None:
    blocks = partials.shape[0] // gradient.shape[2]
    for group in range(gradient.shape[2]):
        total = zero
        for block in range(group * blocks, (group + 1) * blocks):
            total += load(partials, (block, row, time, state), True)
        store(gradient, (row, time, group, state), total, True)


@device_function
def _sum_over_slots(partials: Array, channel: int, column: int, zero: Number) -> Number:
    total = zero
    for slot in range(partials.shape[0]):
        total += load(partials, (slot, channel, column), True)
    return total


def totals_kernel(variant: Variant) -> Kernel:
    states, (_, number), (constant_B, constant_C) = variant.states, variant.scalars, variant.constant
    columns, pitch = states + 2, max(states, 1)

    def selective_scan_totals(gradients: Inputs, step_partials: Array, channel_partials: Array) -> None:
        """The first threads each own a column of a channel's sums; the rest, a state of a step's.

        `channel_partials` is (A, B or C; slots; channels; states + 2). A's two last columns are D's and delta_bias's.
        """
        item, zero = cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x, number(0)
        channels, (_, _, batch, time, _) = channel_partials.shape[2], step_partials.shape
        if item < channels * columns:
            channel, state = item // columns, item % columns
            total = _sum_over_slots(channel_partials[0], channel, state, zero)
            store(gradients.A, (channel, state), total, state < states)
            store(gradients.D, (channel,), total, state == states)
            store(gradients.delta_bias, (channel,), total, state == states + 1)
            if constant_B and state < states:
                total = _sum_over_slots(channel_partials[1], channel, state, zero)
                store(gradients.B, (0, 0, channel, state), total, True)
            if constant_C and state < states:
                total = _sum_over_slots(channel_partials[2], channel, state, zero)
                store(gradients.C, (0, 0, channel, state), total, True)
            return

        item -= channels * columns
        if item < batch * time * states:
            token, state = item // pitch, item % pitch
            row = token // time
            if not constant_B:
                _add_over_blocks(gradients.B, step_partials[0], row, token - row * time, state, zero)
            if not constant_C:
                _add_over_blocks(gradients.C, step_partials[1], row, token - row * time, state, zero)

    return Kernel(selective_scan_totals, max_warps=WARPS)
