"""Adds up partial sums in a fixed order, so that gradients repeat bit for bit."""

import numpy as np

from .._cuda.language import WARP, Array, Device, Kernel, cuda
from .._cuda.language.primitives import load_run, store, unpack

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
