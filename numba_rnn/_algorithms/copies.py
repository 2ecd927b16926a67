"""Copies to and from the padded, aligned matrices that cuBLAS is fastest on."""

import numpy as np

from .._core.sequences import Sequences
from .._cuda.language import WARP, Array, Device, Kernel, cuda
from .._cuda.language.primitives import load, store_run
from .._cuda.tiles.chunks import chunk_by_id

STEPS, MOST_WARPS = 8, 8


def copy_kernel(acc_dtype: str) -> Kernel:
    real = np.dtype(acc_dtype).type

    def copy_steps(target: Array, source: Array, first: Array, factor: Array, sequences: Sequences, lag: int) -> None:
        """A block owns a few steps of a sequence, and a thread some columns. Those that `source` lacks become 0."""
        chunk = chunk_by_id(sequences, cuda.blockIdx.x, STEPS)
        values = cuda.local.array(STEPS, real)
        scale = real(1) if factor is None else real(load(factor, (0,), True))
        opens = chunk.first_step < lag
        for column in range(cuda.threadIdx.x, target.shape[2] if chunk.steps else 0, cuda.blockDim.x):
            known = column < source.shape[2]
            for i in range(STEPS):
                index = chunk.row, chunk.origin + chunk.direction * (i - lag), column
                values[i] = load(source, index, known & (i < chunk.steps) & (chunk.first_step + i >= lag))
            if opens:
                values[0] = load(first, (chunk.sequence, column), known)
            for i in range(STEPS):
                values[i] *= scale
            store_run(
                target,
                (chunk.row, chunk.origin, column),
                values,
                axis=1,
                direction=chunk.direction,
                count=chunk.steps,
                size=STEPS,
            )

    return Kernel(copy_steps, max_warps=MOST_WARPS)


def copy(
    device: Device,
    target: Array,
    source: Array,
    acc_dtype: str,
    sequences: Sequences | None = None,
    factor: Array = None,
    lag: int = 0,
    first: Array = None,
) -> None:
    """Sets `target`, which has three axes, to `factor[0] * source`; given `sequences`, at their steps alone.

    With a `lag` of 1, each step takes the values of the one before it, and a sequence's first those of `first`.
    """
    if target.size:
        sequences = sequences or Sequences(target.shape[0], target.shape[1], None, None)
        warps = min(-(-target.shape[2] // WARP), MOST_WARPS)
        device.launch(
            copy_kernel, acc_dtype, sequences.chunks(STEPS), warps, target, source, first, factor, sequences, lag
        )
