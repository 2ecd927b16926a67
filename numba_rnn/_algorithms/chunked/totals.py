"""Adds up the parts of a gradient that several blocks have found, and takes it back through a norm."""

import numpy as np

from ..._core.sequences import Sequences
from ..._cuda.language import WARP, Array, Device, Kernel, cuda, device_function, unrolled
from ..._cuda.language.primitives import clear, reciprocal
from ..._cuda.language.views import in_vectors
from ..._cuda.tiles.chunks import Chunk, chunk_by_id
from ..._cuda.tiles.group import WARPS
from ..._cuda.tiles.indices import div32, divmod32
from ..._cuda.tiles.lanes import sum_over_lanes
from ..._cuda.tiles.steps import runs_of
from .problem import NORM_EPSILON

WIDTH = 8
LEVELS = 4  # of the lanes that share a row
COLUMNS = WIDTH << LEVELS
ROWS = 2
STEPS = ROWS * WARPS * WARP >> LEVELS  # of a block
_SHAPE = ROWS, WIDTH


def totals_kernel(variant: tuple[str, bool]) -> Kernel:
    acc_dtype, aligned = variant
    real = np.dtype(acc_dtype).type
    steps = runs_of(ROWS, WIDTH, WIDTH if aligned else 1)

    @device_function
    def add_parts(total: Array, parts: Array, chunk: Chunk, first: int, head: int, count: int, column: int) -> None:
        part = cuda.local.array(_SHAPE, real)
        clear(total, 16)
        for index in range(head * count, (head + 1) * count):
            steps.load(part, parts, chunk, first, index, column)
            for i in unrolled(ROWS):
                for j in unrolled(WIDTH):
                    total[i, j] += part[i, j]

    def sum_of_parts(totals: Array, parts: Array, normalized: Array, sequences: Sequences) -> None:
        """A block owns a few steps of one head. `totals` may be `parts`.

        Where the op divided `normalized` by its norm, the parts have been divided too, and lose their share along it.
        """
        _, _, heads, size = totals.shape
        chunk_id, head = divmod32(cuda.blockIdx.x, heads)
        chunk = chunk_by_id(sequences, chunk_id, STEPS)
        count = div32(parts.shape[2], heads)
        first = (cuda.threadIdx.x >> LEVELS) * ROWS
        offset = cuda.threadIdx.x % (1 << LEVELS) * WIDTH
        total = cuda.local.array(_SHAPE, real)
        x = cuda.local.array(_SHAPE, real)
        along = cuda.local.array(ROWS, real)
        squares = cuda.local.array(ROWS, real)
        clear(along, ROWS)
        clear(squares, ROWS)
        clear(x, 16)
        if normalized is not None:
            for left in range(0, size, COLUMNS):
                steps.load(x, normalized, chunk, first, head, left + offset)
                add_parts(total, parts, chunk, first, head, count, left + offset)
                for i in unrolled(ROWS):
                    for j in unrolled(WIDTH):
                        along[i] += x[i, j] * total[i, j]
                        squares[i] += x[i, j] * x[i, j]
            for i in unrolled(ROWS):
                square = sum_over_lanes(squares[i], LEVELS) + real(NORM_EPSILON)
                along[i] = sum_over_lanes(along[i], LEVELS) * reciprocal(square)
        for left in range(0, size, COLUMNS):
            if normalized is not None:
                steps.load(x, normalized, chunk, first, head, left + offset)
            add_parts(total, parts, chunk, first, head, count, left + offset)
            for i in unrolled(ROWS):
                for j in unrolled(WIDTH):
                    total[i, j] -= along[i] * x[i, j]
            steps.store(totals, chunk, first, head, left + offset, total)

    return Kernel(sum_of_parts, max_warps=WARPS)


def add_parts(
    device: Device, totals: Array, parts: Array, sequences: Sequences, acc_dtype: str, normalized: Array = None
) -> None:
    """Each head of `totals` gets the sum of its adjacent heads of `parts`. Both are (batch, time, heads, columns)."""
    if totals is not None and totals.size and (totals is not parts or normalized is not None):
        variant = acc_dtype, in_vectors(device, WIDTH, totals, parts, normalized)
        blocks = sequences.chunks(STEPS) * totals.shape[2]
        device.launch(totals_kernel, variant, blocks, WARPS, totals, parts, normalized, sequences)
