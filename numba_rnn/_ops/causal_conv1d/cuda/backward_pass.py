"""The backward kernel. It makes the sums before the activation again, for a patch and the halo after it."""

import numpy as np

from ...._core.sequences import Sequences
from ...._cuda.language import WARP, Array, Kernel, Scalar, SharedMemory, cuda, device_function, unrolled
from ...._cuda.language.activations import silu_slope
from ...._cuda.language.primitives import clear, load, load_run, store, unpack
from ...._cuda.tiles.indices import ceil_div, divmod32, lane_id, warp_id
from ...._cuda.tiles.lanes import WARP_LEVELS, sum_over_lanes
from ..contract import Inputs
from .patches import WARPS, Variant, Work, patches_of

TOTAL_WARPS = 8
_BATCH = 16  # partial sums that a thread reads at once


def backward_kernel(variant: Variant) -> Kernel:
    real = np.dtype(variant.acc_dtype).type
    patches = patches_of(variant)
    width = variant.width
    memory = width - 1
    along_time = variant.along_time
    steps = variant.steps
    channels = variant.channels
    stride = variant.stride
    halo = variant.halo
    span = halo + steps
    both_halos = span + halo
    oldest = halo - memory
    activated = steps + memory if variant.silu else 0
    taps = width + 1  # with the bias
    all_taps = taps * channels

    @device_function
    def from_final_state(d_final: Array, work: Work, step: int, c: int) -> Scalar:
        """The last inputs are the final state."""
        j = step - work.whole.steps + memory
        return load(d_final, (work.whole.sequence, work.channel + c, j), (j >= 0) & (j < memory))

    def conv_backward(
        inputs: Inputs,
        d_out: Array,
        d_final: Array,
        gradient: Array,
        d_initial: Array,
        partials: Array,
        sequences: Sequences,
        chunk_steps: int,
    ) -> None:
        """A thread owns patches of one chunk. `partials` is (chunks, weights and then the bias, channels)."""
        work = patches.find_work(sequences, chunk_steps, gradient.shape[2])
        if work.channel >= gradient.shape[2]:
            return
        weight = cuda.local.array((width, channels), real)
        bias = cuda.local.array(channels, real)
        d_taps = cuda.local.array((taps, channels), real)
        x = cuda.local.array((both_halos, channels), real)
        d_total = cuda.local.array((span, channels), real)
        d_x = cuda.local.array((steps, channels), real)
        patches.prefetch(inputs.x, work)
        patches.prefetch(d_out, work)
        patches.load_taps(weight, bias, inputs, work)
        clear(d_taps, all_taps)

        for start in range(work.start, work.end, stride):
            first = start + work.offset
            before = patches.fetch_halo(inputs.x, work, first - halo)
            fetched = patches.fetch(inputs.x, work, first), patches.fetch(d_out, work, first)
            after = patches.fetch_halo(inputs.x, work, first + steps), patches.fetch_halo(d_out, work, first + steps)
            patches.unpack_before(x, before, inputs, work, first)
            unpack(x[halo:], fetched[0])
            unpack(x[span:], after[0])
            unpack(d_total, fetched[1])
            unpack(d_total[steps:], after[1])
            for t in unrolled(activated):
                for c in unrolled(channels):
                    total = bias[c]
                    for j in unrolled(width):
                        total += weight[j, c] * x[oldest + t + j, c]
                    d_total[t, c] *= silu_slope(total)
            for t in unrolled(steps):
                for c in unrolled(channels):
                    d_taps[width, c] += d_total[t, c]
                    d_x[t, c] = 0
                    for j in unrolled(width):
                        d_taps[j, c] += d_total[t, c] * x[oldest + t + j, c]
                        d_x[t, c] += weight[j, c] * d_total[t + memory - j, c]

            if d_final is not None and first + steps > work.whole.steps - memory:
                for t in unrolled(steps):
                    for c in unrolled(channels):
                        d_x[t, c] += from_final_state(d_final, work, first + t, c)
            if d_initial is not None and first == 0:
                for c in unrolled(channels):
                    for i in unrolled(memory):
                        value = real(from_final_state(d_final, work, i - memory, c))
                        for j in unrolled(width):
                            if j <= i:
                                value += weight[j, c] * d_total[i - j, c]
                        store(d_initial, (work.whole.sequence, work.channel + c, i), value, True)
            patches.store(gradient, work, first, d_x)

        for j in unrolled(taps):
            for c in unrolled(channels):
                value = sum_over_lanes(d_taps[j, c], WARP_LEVELS) if along_time else d_taps[j, c]
                store(partials, (work.chunk_id, j, work.channel + c), value, work.offset == 0)

    return Kernel(conv_backward, patches.shared, WARPS, variant.min_blocks)


def totals_kernel(acc_dtype: str) -> Kernel:
    real = np.dtype(acc_dtype).type
    shared = SharedMemory()
    subtotals = shared.array((WARP,), real)

    def conv_totals(partials: Array, d_weight: Array, d_bias: Array) -> None:
        """A block owns one tap of 32 channels. Its warps share the chunks, and add up in a fixed order."""
        chunks, taps, channels = partials.shape
        j, block = divmod32(cuda.blockIdx.x, ceil_div(channels, WARP))
        channel = block * WARP + lane_id()
        values = cuda.local.array(_BATCH, real)
        total = real(0)
        for first in range(warp_id() * _BATCH, chunks, TOTAL_WARPS * _BATCH):
            count = chunks - first if channel < channels else 0
            unpack(values, load_run(partials, (first, j, channel), axis=0, count=count, size=_BATCH))
            for i in range(1, _BATCH):
                values[0] += values[i]
            total += values[0]
        subtotals(warp_id())[lane_id()] = total
        cuda.syncthreads()
        if warp_id() == 0 and channel < channels:
            for warp in range(1, TOTAL_WARPS):
                total += subtotals(warp)[lane_id()]
            store(d_weight, (channel, j), total, j < taps - 1)
            store(d_bias, (channel,), total, j == taps - 1)

    return Kernel(conv_totals, shared, TOTAL_WARPS)
