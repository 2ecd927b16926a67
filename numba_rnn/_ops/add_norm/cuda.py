"""The norm's kernel."""

import math
from typing import Any

import numpy as np

from ..._core.sequences import Sequences
from ..._cuda.language import WARP, Array, Device, Kernel, SharedMemory, cuda, unrolled
from ..._cuda.language.primitives import load_run, prefetch, reciprocal, store_run, unpack, wait_for_previous_kernel
from ..._cuda.tiles.indices import ceil_div, warp_id
from ..._cuda.tiles.lanes import WARP_LEVELS, sum_over_lanes
from .contract import Inputs, Options

WARPS = 8
THREADS = WARPS * WARP


def norm_kernel(variant: tuple[str, int]) -> Kernel:
    acc_dtype, own = variant
    real = np.dtype(acc_dtype).type
    shared = SharedMemory(per_warp=False)
    squares = shared.array((WARPS,), real)

    def add_norm(inputs: Inputs, y: Array, total: Array, eps: float) -> None:
        """A block owns a row, and a thread `own` of its values."""
        width = y.shape[2]
        index = cuda.blockIdx.x, 0, cuda.threadIdx.x
        count = ceil_div(width - cuda.threadIdx.x, THREADS)
        prefetch(inputs.weight, index[2:], count > 0)
        wait_for_previous_kernel()
        fetched_x = load_run(inputs.x, index, axis=2, count=count, size=own, direction=THREADS)
        fetched_residual = load_run(inputs.residual, index, axis=2, count=count, size=own, direction=THREADS)
        fetched_weight = load_run(inputs.weight, index[2:], axis=0, count=count, size=own, direction=THREADS)
        x = cuda.local.array(own, real)
        residual = cuda.local.array(own, real)
        weight = cuda.local.array(own, real)
        unpack(x, fetched_x)
        unpack(residual, fetched_residual)
        unpack(weight, fetched_weight)

        square = real(0)
        for i in unrolled(own):
            residual[i] += x[i]
            square += residual[i] * residual[i]
        store_run(total, index, residual, axis=2, count=count, size=own, direction=THREADS)
        square = sum_over_lanes(square, WARP_LEVELS)
        if cuda.threadIdx.x % WARP == 0:
            squares()[warp_id()] = square
        cuda.syncthreads()

        square = real(0)
        for warp in range(WARPS):
            square += squares()[warp]
        scale = reciprocal(real(math.sqrt(square / real(width) + real(eps))))
        for i in unrolled(own):
            x[i] = residual[i] * scale * weight[i]
        store_run(y, index, x, axis=2, count=count, size=own, direction=THREADS)

    return Kernel(add_norm, shared, WARPS, overlaps=True)


def forward(
    inputs: Inputs, sequences: Sequences, options: Options, outputs: Any, saved: Any, acc_dtype: str, device: Device
) -> None:
    batch, _, width = inputs.x.shape
    device.launch(norm_kernel, (acc_dtype, ceil_div(width, THREADS)), batch, WARPS, inputs, *outputs, options.eps)
