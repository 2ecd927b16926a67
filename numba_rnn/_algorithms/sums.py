"""Adds up partial sums in a fixed order, so that gradients repeat bit for bit."""

import numpy as np

from .._cuda.language import WARP, Array, Device, Kernel, SharedMemory, cuda
from .._cuda.language.primitives import load_run, store, unpack
from .._cuda.tiles.indices import div32, divmod32, lane_id, warp_id
from .._cuda.tiles.lanes import WARP_LEVELS, sum_over_lanes

WARPS = 8
BATCH = 8  # partial sums that a thread reads at once
RUN = 64  # partial sums in a subtotal: thousands of like terms, added in a row, lose three digits


def groups_kernel(acc_dtype: str) -> Kernel:
    real = np.dtype(acc_dtype).type

    def sum_of_groups(totals: Array, parts: Array) -> None:
        """A thread owns one of `totals`, which has four axes; `parts` has a fifth."""
        item = cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x
        values = cuda.local.array(BATCH, real)
        if item >= totals.size:
            return
        rest, last = divmod(item, totals.shape[3])
        rest, third = divmod(rest, totals.shape[2])
        first, second = divmod(rest, totals.shape[1])
        total = real(0)
        count = parts.shape[4]
        for start in range(0, count, RUN):
            subtotal = real(0)
            for done in range(start, min(start + RUN, count), BATCH):
                unpack(
                    values, load_run(parts, (first, second, third, last, done), axis=4, count=count - done, size=BATCH)
                )
                for i in range(BATCH):
                    subtotal += values[i]
            total += subtotal
        store(totals, (first, second, third, last), total, True)

    return Kernel(sum_of_groups, max_warps=WARPS)


def add_groups(device: Device, totals: Array, parts: Array, axis: int, acc_dtype: str) -> None:
    """Sets each entry of `totals` along `axis` to the sum of its share of adjacent entries of `parts`."""
    if not totals.size:
        return
    group = parts.shape[axis] // totals.shape[axis]
    missing = 4 - len(totals.shape)
    shape = (*[1] * missing, *totals.shape)
    padding = [0] * missing
    strides = [stride * (group if each == axis else 1) for each, stride in enumerate(parts.strides)]
    grouped = device.view(parts, (*shape, group), (*padding, *strides, parts.strides[axis]))
    target = device.view(totals, shape, (*padding, *totals.strides))
    device.launch(groups_kernel, acc_dtype, -(-totals.size // (WARPS * WARP)), WARPS, target, grouped)


def many_kernel(acc_dtype: str) -> Kernel:
    real = np.dtype(acc_dtype).type
    shared = SharedMemory(per_warp=False)
    of_warps = shared.array((WARPS,), real)

    def sum_of_many(totals: Array, parts: Array) -> None:
        """A block owns one of `totals`, which has two axes; `parts` has two more."""
        first, second = divmod32(cuda.blockIdx.x, totals.shape[1])
        _, _, rows, columns = parts.shape
        levels = WARP_LEVELS if columns > 1 else 0  # of the threads that share a row
        apart = WARPS * WARP >> levels
        values = cuda.local.array(BATCH, real)
        total = real(0)
        for column in range(cuda.threadIdx.x & (1 << levels) - 1, columns, 1 << levels):
            for row in range(cuda.threadIdx.x >> levels, rows, BATCH * apart):
                count = div32(rows - row + apart - 1, apart)
                run = load_run(parts, (first, second, row, column), axis=2, count=count, size=BATCH, direction=apart)
                unpack(values, run)
                for i in range(1, BATCH):
                    values[0] += values[i]
                total += values[0]
        total = sum_over_lanes(total, WARP_LEVELS)
        if lane_id() == 0:
            of_warps()[warp_id()] = total
        cuda.syncthreads()
        total = sum_over_lanes(of_warps()[lane_id()] if lane_id() < WARPS else real(0), WARP_LEVELS)
        store(totals, (first, second), total, cuda.threadIdx.x == 0)

    return Kernel(sum_of_many, shared, WARPS)


def add_many(device: Device, totals: Array, parts: Array, acc_dtype: str) -> None:
    """For few totals of many parts. `parts` is (count, heads, columns), and `totals` (heads, columns) or (heads,)."""
    if totals is None or not totals.size:
        return
    (count, heads, columns), (down, apart, across) = parts.shape, parts.strides
    if len(totals.shape) == 1:
        totals = device.view(totals, (heads, 1), (totals.strides[0], 0))
        parts = device.view(parts, (heads, 1, count, columns), (apart, 0, down, across))
    else:
        parts = device.view(parts, (heads, columns, count, 1), (apart, across, down, 0))
    device.launch(many_kernel, acc_dtype, totals.size, WARPS, totals, parts)
