"""Two small kernels that only move values."""

import numpy as np

from ...._core.sequences import Sequences
from ...._cuda.language import Array, Kernel, cuda
from ...._cuda.language.primitives import load, store
from ...._cuda.tiles.chunks import chunk_by_id, whole_sequence
from ...._cuda.tiles.indices import divmod32

WARPS = 4


def shift_kernel(acc_dtype: str) -> Kernel:
    real = np.dtype(acc_dtype).type

    def shift_steps(values: Array, first: Array, shifted: Array, last: Array, sequences: Sequences, span: int) -> None:
        """A block owns `span` steps of a sequence. The one with the last step also writes `last`."""
        chunk = chunk_by_id(sequences, cuda.blockIdx.x, span)
        left = whole_sequence(sequences, chunk.sequence).steps - chunk.first_step
        closes = 0 < left <= span or (left == 0 and chunk.first_step == 0)
        columns = values.shape[2]
        skipped = chunk.steps * columns if shifted is None else 0
        for item in range(skipped + cuda.threadIdx.x, (chunk.steps + int(closes)) * columns, cuda.blockDim.x):
            step, column = divmod32(item, columns)
            time = chunk.origin + chunk.direction * step
            opens = chunk.first_step + step == 0
            earlier = real(load(values, (chunk.row, time - chunk.direction, column), not opens))
            value = real(load(first, (chunk.sequence, 0, column), True)) if opens else earlier
            store(shifted, (chunk.row, time, column), value, step < chunk.steps)
            store(last, (chunk.sequence, 0, column), value, step == chunk.steps)

    return Kernel(shift_steps, max_warps=WARPS)


def substeps_kernel(_: None) -> Kernel:
    def count_substeps(target: Array, boundaries: Array, count: int) -> None:
        i = cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x
        if i < len(target):
            target[i] = boundaries[i] * count

    return Kernel(count_substeps, max_warps=WARPS)
