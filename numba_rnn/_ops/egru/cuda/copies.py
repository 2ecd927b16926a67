"""Copies to and from the padded, aligned matrices that cuBLAS is fastest on."""

import numpy as np

from ...._core.sequences import Sequences
from ...._cuda.language import WARP, Array, Kernel, Machine, cuda
from ...._cuda.language.primitives import load, store_run
from ...._cuda.tiles.chunks import chunk_in_slot

STEPS, MOST_WARPS = 8, 8


def copy_kernel(number: str) -> Kernel:
    real = np.dtype(number).type

    def copy_steps(target: Array, source: Array, first: Array, factor: Array, sequences: Sequences, lag: int) -> None:
        """A block owns a few steps of a sequence, and a thread some columns. Those that `source` lacks become 0."""
        chunk, values = chunk_in_slot(sequences, cuda.blockIdx.x, STEPS), cuda.local.array(STEPS, real)
        scale, opens = real(1) if factor is None else real(load(factor, (0,), True)), chunk.first_step < lag
        for column in range(cuda.threadIdx.x, target.shape[2] if chunk.steps else 0, cuda.blockDim.x):
            known = column < source.shape[2]
            for i in range(STEPS):
                index = chunk.row, chunk.origin + chunk.direction * (i - lag), column
                values[i] = load(source, index, known & (i < chunk.steps) & (chunk.first_step + i >= lag))
            if opens:
                values[0] = load(first, (chunk.sequence, column), known)
            for i in range(STEPS):
                values[i] *= scale
            store_run(target, (chunk.row, chunk.origin, column), 1, chunk.direction, chunk.steps, STEPS, values)

    return Kernel(copy_steps, max_warps=MOST_WARPS)


def copy(
    machine: Machine,
    target: Array,
    source: Array,
    number: str,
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
        machine.launch(
            copy_kernel, number, sequences.slots(STEPS), warps, target, source, first, factor, sequences, lag
        )
