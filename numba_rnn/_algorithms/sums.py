"""Adds up partial sums in a fixed order, so that gradients repeat bit for bit."""

import numpy as np

from .._cuda.language import WARP, Array, Kernel, Machine, cuda
from .._cuda.language.primitives import load_run, store, unpack

WARPS = 8
BATCH = 8  # partial sums that a thread reads at once
RUN = 64  # partial sums in a subtotal: thousands of like terms, added in a row, lose three digits


def groups_kernel(number: str) -> Kernel:
    real = np.dtype(number).type

    def sum_of_groups(totals: Array, parts: Array) -> None:
        """A thread owns one of `totals`, which has four axes; `parts` has a fifth."""
        item, values = cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x, cuda.local.array(BATCH, real)
        if item >= totals.size:
            return
        rest, last = divmod(item, totals.shape[3])
        rest, third = divmod(rest, totals.shape[2])
        first, second = divmod(rest, totals.shape[1])
        total, count = real(0), parts.shape[4]
        for start in range(0, count, RUN):
            subtotal = real(0)
            for done in range(start, min(start + RUN, count), BATCH):
                unpack(values, load_run(parts, (first, second, third, last, done), 4, 1, count - done, BATCH))
                for i in range(BATCH):
                    subtotal += values[i]
            total += subtotal
        store(totals, (first, second, third, last), total, True)

    return Kernel(sum_of_groups, max_warps=WARPS)


def add_groups(machine: Machine, totals: Array, parts: Array, axis: int, number: str) -> None:
    """Sets each entry of `totals` along `axis` to the sum of its share of adjacent entries of `parts`."""
    if not totals.size:
        return
    group, missing = parts.shape[axis] // totals.shape[axis], 4 - len(totals.shape)
    shape, padding = (*[1] * missing, *totals.shape), [0] * missing
    strides = [stride * (group if each == axis else 1) for each, stride in enumerate(parts.strides)]
    grouped = machine.view(parts, (*shape, group), (*padding, *strides, parts.strides[axis]))
    target = machine.view(totals, shape, (*padding, *totals.strides))
    machine.launch(groups_kernel, number, -(-totals.size // (WARPS * WARP)), WARPS, target, grouped)
