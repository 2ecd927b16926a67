"""The forward kernel. It is bound by memory: each value comes from there once, and the halos from the cache."""

import numpy as np

from ...._core.sequences import Sequences
from ...._cuda.language import WARP, Array, Kernel, cuda, unrolled
from ...._cuda.language.activations import sigmoid
from ...._cuda.language.primitives import store_run, unpack
from ...._cuda.tiles.indices import lane_id
from ..contract import Inputs
from .patches import WARPS, Variant, input_at, patches_of


def forward_kernel(variant: Variant) -> Kernel:
    real = np.dtype(variant.acc_dtype).type
    patches = patches_of(variant)
    width = variant.width
    along_time = variant.along_time
    silu = variant.silu
    steps = variant.steps
    channels = variant.channels
    stride = variant.stride
    halo = variant.halo
    span = halo + steps
    oldest = halo - (width - 1)  # the row of `x` that the patch's first step reaches back to

    def conv_forward(inputs: Inputs, out: Array, final_state: Array, sequences: Sequences, chunk_steps: int) -> None:
        """A thread owns patches of one chunk. The owners of a sequence's first chunk write its final state."""
        work = patches.find_work(sequences, chunk_steps, out.shape[2])
        if work.channel >= out.shape[2]:
            return
        weight = cuda.local.array((width, channels), real)
        bias = cuda.local.array(channels, real)
        x = cuda.local.array((span, channels), real)
        y = cuda.local.array((steps, channels), real)
        last = cuda.local.array(channels, real)
        patches.prefetch(inputs.x, work)
        patches.load_taps(weight, bias, inputs, work)

        for start in range(work.start, work.end, stride):
            first = start + work.offset
            before = patches.fetch_halo(inputs.x, work, first - halo)
            unpack(x[halo:], patches.fetch(inputs.x, work, first))
            patches.unpack_before(x, before, inputs, work, first)
            for t in unrolled(steps):
                for c in unrolled(channels):
                    total = bias[c]
                    for j in unrolled(width):
                        total += weight[j, c] * x[oldest + t + j, c]
                    y[t, c] = total * sigmoid(total) if silu else total
            patches.store(out, work, first, y)

        if work.start == 0:
            for j in range(lane_id() if along_time else 0, width - 1, WARP if along_time else 1):
                for c in unrolled(channels):
                    last[c] = input_at(inputs, work.whole, work.whole.steps - (width - 1) + j, work.channel + c)
                store_run(
                    final_state, (work.whole.sequence, work.channel, j), last, axis=1, count=channels, size=channels
                )

    return Kernel(conv_forward, patches.shared, WARPS, variant.min_blocks)
