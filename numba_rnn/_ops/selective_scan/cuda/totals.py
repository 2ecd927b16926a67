"""Adds up the backward kernel's partial sums in a fixed order, so that gradients repeat bit for bit."""

from ...._algorithms.sums import add_groups
from ...._cuda.language import Array, Device, Index, Kernel, Scalar, cuda, device_function
from ...._cuda.language.primitives import load_run, store, unpack
from ...._cuda.language.views import indexed
from ...._cuda.tiles.indices import div32
from ..contract import Inputs
from .parts import Grid, Variant

WARPS = 8
LONGEST_SUM = 1024  # of like terms, added in a row in float32, that stays well within the accuracy rule
BATCH = 16  # partial sums that a thread reads at once


def fewer(device: Device, step_partials: Array, grid: Grid, acc_dtype: str) -> Array:
    """As they are, unless the blocks are so many that their sum needs subtotals: then one sum for each span."""
    kinds, blocks, *rest = step_partials.shape
    if grid.blocks_per_span <= LONGEST_SUM:
        return step_partials
    by_span = device.scratch((kinds, blocks // grid.blocks_per_span, *rest), acc_dtype)
    for kind in range(kinds):
        totals, parts = (indexed(device, array, 0, kind) for array in (by_span, step_partials))
        add_groups(device, totals, parts, 0, acc_dtype)
    return by_span


def totals_kernel(variant: Variant) -> Kernel:
    states = variant.states
    _, scalar = variant.scalars
    constant_B, constant_C = variant.constant
    columns = states + 2
    pitch = max(states, 1)

    @device_function
    def add_up(partials: Array, first: int, count: int, rest: Index) -> Scalar:
        total = scalar(0)
        values = cuda.local.array(BATCH, scalar)
        for done in range(0, count, BATCH):
            unpack(values, load_run(partials, (first + done, *rest), axis=0, count=count - done, size=BATCH))
            for i in range(BATCH):
                total += values[i]
        return total

    @device_function
    def add_over_blocks(gradient: Array, partials: Array, row: int, time: int, state: int) -> None:
        blocks = div32(partials.shape[0], gradient.shape[2])
        for group in range(gradient.shape[2]):
            store(
                gradient, (row, time, group, state), add_up(partials, group * blocks, blocks, (row, time, state)), True
            )

    def selective_scan_totals(gradients: Inputs, step_partials: Array, channel_partials: Array) -> None:
        """The first threads each own a column of a channel's sums; the rest, a state of a step's.

        `channel_partials` is (A, B or C; chunks; channels; states + 2). A's two last columns are D's and delta_bias's.
        """
        item = cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x
        _, chunks, channels, _ = channel_partials.shape
        _, _, batch, time, _ = step_partials.shape
        if item < channels * columns:
            channel = item // columns
            state = item % columns
            total = add_up(channel_partials[0], 0, chunks, (channel, state))
            store(gradients.A, (channel, state), total, state < states)
            store(gradients.D, (channel,), total, state == states)
            store(gradients.delta_bias, (channel,), total, state == states + 1)
            if constant_B and state < states:
                total = add_up(channel_partials[1], 0, chunks, (channel, state))
                store(gradients.B, (0, 0, channel, state), total, True)
            if constant_C and state < states:
                total = add_up(channel_partials[2], 0, chunks, (channel, state))
                store(gradients.C, (0, 0, channel, state), total, True)
            return

        item -= channels * columns
        if item < batch * time * states:
            token = item // pitch
            state = item % pitch
            row = token // time
            if not constant_B:
                add_over_blocks(gradients.B, step_partials[0], row, token - row * time, state)
            if not constant_C:
                add_over_blocks(gradients.C, step_partials[1], row, token - row * time, state)

    return Kernel(selective_scan_totals, max_warps=WARPS)
