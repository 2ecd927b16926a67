"""The factor that clips the gradients' joint norm. It stays on the device, and is summed in a fixed order."""

import math

from numpy import float64

from ...._cuda.language import WARP, Array, Device, Kernel, cuda
from ...._cuda.language.primitives import load, load_run, store, unpack
from ...._cuda.language.views import sliced
from ...._cuda.tiles.indices import warp_id
from ...._cuda.tiles.lanes import WARP_LEVELS, sum_over_lanes
from ..contract import NORM_FLOOR

WARPS, BATCH = 8, 8
ROWS = 256  # of partial sums, for each array


def squares_kernel(_: None) -> Kernel:
    def sum_of_squares(partials: Array, matrix: Array) -> None:
        """A block owns some rows, and each warp writes one sum. In float32, exploding gradients would overflow it."""
        values = cuda.local.array(BATCH, float64)
        total = float64(0)
        columns = matrix.shape[1]
        for row in range(cuda.blockIdx.x, matrix.shape[0], ROWS):
            for first in range(cuda.threadIdx.x, columns, BATCH * WARPS * WARP):
                count = (columns - first + WARPS * WARP - 1) // (WARPS * WARP)
                unpack(values, load_run(matrix, (row, first), axis=1, direction=WARPS * WARP, count=count, size=BATCH))
                for i in range(BATCH):
                    total += values[i] * values[i]
        total = sum_over_lanes(total, WARP_LEVELS)
        store(partials, (cuda.blockIdx.x, warp_id()), total, cuda.threadIdx.x % WARP == 0)

    return Kernel(sum_of_squares, max_warps=WARPS)


def factor_kernel(_: None) -> Kernel:
    def clipping_factor(factor: Array, partials: Array, limit: float) -> None:
        total = float64(0)
        for row in range(cuda.threadIdx.x, partials.shape[0], WARP):
            for warp in range(WARPS):
                total += load(partials, (row, warp), True)
        ratio = limit / (math.sqrt(sum_over_lanes(total, WARP_LEVELS)) + NORM_FLOOR)
        store(factor, (0,), 1.0 if ratio > 1 else ratio, cuda.threadIdx.x == 0)

    return Kernel(clipping_factor, max_warps=1)


def clipping_factor(device: Device, matrices: list[Array], limit: float, acc_dtype: str) -> Array:
    """min(1, limit / norm), in an array of one value."""
    starts = [sum(min(matrix.shape[0], ROWS) for matrix in matrices[:i]) for i in range(len(matrices) + 1)]
    partials = device.scratch((starts[-1], WARPS), "float64")
    factor = device.scratch((1,), acc_dtype)
    for matrix, start, stop in zip(matrices, starts, starts[1:], strict=False):
        device.launch(squares_kernel, None, stop - start, WARPS, sliced(device, partials, 0, start, stop), matrix)
    device.launch(factor_kernel, None, 1, 1, factor, partials, limit)
    return factor
