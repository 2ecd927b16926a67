"""The forward kernel. It is bound by memory: each value comes from there once, and the halos from the cache."""

import numpy as np

from ...._core.sequences import Sequences
from ...._cuda.language import Array, Kernel, cuda, unrolled
from ...._cuda.language.activations import sigmoid
from ...._cuda.language.primitives import store, unpack
from ..contract import Inputs
from .patches import WARPS, Variant, input_at, patches_of


def forward_kernel(variant: Variant) -> Kernel:
    real = np.dtype(variant.acc_dtype).type
    patches = patches_of(variant)
    width = variant.width
    silu = variant.silu
    steps = variant.steps
    channels = variant.channels
    stride = variant.stride
    halo = variant.halo
    span = halo + steps
    oldest = halo - (width - 1)  # the row of `x` that the patch's first step reaches back to

    def conv_forward(inputs: Inputs, out: Array, final_state: Array, sequences: Sequences, chunk_steps: int) -> None:
        """A thread owns patches of one chunk. The owner of a sequence's first patch writes its final state."""
        work = patches.find_work(sequences, chunk_steps, out.shape[2])
        if work.channel >= out.shape[2]:
            return
        weight = cuda.local.array((width, channels), real)
        bias = cuda.local.array(channels, real)
        x = cuda.local.array((span, channels), real)
        y = cuda.local.array((steps, channels), real)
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

        if work.start + work.offset == 0:
            for channel in range(work.channel, work.channel + channels):
                for j in range(width - 1):
                    value = input_at(inputs, work.whole, work.whole.steps - (width - 1) + j, channel)
                    store(final_state, (work.whole.sequence, channel, j), value, True)

    return Kernel(conv_forward, patches.shared, WARPS, min_blocks=4 if width <= 4 else 2)
