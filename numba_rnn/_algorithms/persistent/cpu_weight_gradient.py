"""The weight's gradient on the CPU: the sum over all steps of the outer product of the earlier state and `d_x`."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types

from ..._core.sequences import Sequences
from ..._cpu.jit import array, compile_kernel
from ..._cpu.memory import aligned
from ..._cpu.primitives import aligned_rows, copy_row, prefetch_row
from ..._cpu.products import add_product, padded
from ..._cpu.threads import Threads

TASKS = 16  # at least, whatever the number of threads, on which the order of a sum must not depend
SHARE_STEPS = 1024  # at least, for a share to be worth its own copy of the gradient
CHUNK_STEPS = 64
AHEAD = 8  # steps at which the cache is warmed


def sum_outer_products(
    device: Threads, y: np.ndarray, d_x: np.ndarray, initial_state: np.ndarray, sequences: Sequences, weight_heads: int
) -> np.ndarray:
    """(gates, weight heads, size, size), from `y`, (batch, time, heads, size), and `d_x`, with gates after time.

    All are in the working type.
    """
    batch, time, gates, heads, size = d_x.shape
    shares = max(min(TASKS // (gates * heads), batch * time // SHARE_STEPS), 1)
    partials = aligned((gates, heads, shares, size, padded(size, y.dtype)), y.dtype)
    arguments = sequences.spans(1), -1 if sequences.reverse else 1, y, d_x, initial_state, partials
    device.run(weight_kernel(y.dtype.name), gates * heads * shares, d_x.size * (1 + size // 16), *arguments)
    return partials.reshape(gates, weight_heads, -1, *partials.shape[3:]).sum(2)[..., :size]


@functools.cache
def weight_kernel(acc_dtype: str) -> Callable[..., None]:
    real = np.dtype(acc_dtype).type

    def rnn_weight_gradient(
        first: int, end: int, spans: Any, direction: int, y: Any, d_x: Any, initial_state: Any, partials: Any
    ) -> None:
        """A task is one gate of one head, over one share of all steps.

        `partials` is (gates, heads, shares, size, padded size).
        """
        gates, heads, shares, size, width = partials.shape
        steps = spans[:, 2].sum()
        before = np.zeros((CHUNK_STEPS, width), real)
        after = aligned_rows(CHUNK_STEPS, width, real)
        after[:, size:] = 0
        for task in range(first, end):
            head = task % heads
            share, gate = divmod(task // heads, gates)
            passed = 0
            held = 0
            low = steps * share // shares
            high = steps * (share + 1) // shares
            for sequence in range(len(spans)):
                row = spans[sequence, 0]
                origin = spans[sequence, 1]
                length = spans[sequence, 2]
                for step in range(max(low - passed, 0), min(high - passed, length)):
                    time = origin + direction * step
                    prefetch_row(d_x[row, time, gate, head], AHEAD * direction * d_x.strides[1])
                    copy_row(before[held], y[row, time - direction, head] if step else initial_state[sequence, head])
                    copy_row(after[held], d_x[row, time, gate, head])
                    held += 1
                    if held == CHUNK_STEPS or passed + step + 1 == high:
                        add_product(partials[gate, head, share], before.T, after, size, size, held)
                        held = 0
                passed += length

    arrays = array(acc_dtype, 4), array(acc_dtype, 5), array(acc_dtype, 3), array(acc_dtype, 5, writable=True)
    return compile_kernel(rnn_weight_gradient, acc_dtype, array("int64", 2), types.int64, *arrays, allocates=True)
