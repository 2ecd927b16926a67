"""The RNN's CPU kernels. Rows of units are padded to whole vectors, and the padding holds zeros."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types

from ...._cpu.jit import array, compile_kernel
from ...._cpu.primitives import copy_row, prefetch_row, tanh
from ...._cpu.products import ROWS, add_product

AHEAD = 3  # steps at which the cache is warmed: a head's rows lie too far apart for the processor to guess


@functools.cache
def loop_kernel(acc_dtype: str, backward: bool) -> Callable[..., None]:
    real = np.dtype(acc_dtype).type

    def rnn_loop(
        first: int, end: int, spans: Any, order: Any, direction: int, limit: Any, panels: Any,
        given: Any, y: Any, start: Any, results: Any, finish: Any,
    ) -> None:  # fmt: skip
        """A task is one head of `ROWS` sequences. `order` lists them longest first, so those still running come first.

        `panels` is the weight, (heads, panels, size, columns), so that the product reads it from front to back.
        """
        _, heads, size = start.shape
        panel = panels.shape[3]
        ahead = AHEAD * direction
        shape = ROWS, panels.shape[1] * panel
        state = np.zeros(shape, real)
        totals = np.zeros(shape, real)
        outputs = np.zeros(shape, real)
        flat_state = state.ravel()
        flat_totals = totals.ravel()
        flat_outputs = outputs.ravel()
        for task in range(first, end):
            head = task % heads
            mine = order[task // heads * ROWS :][:ROWS]
            input_head = head // (heads // given.shape[2])
            weight = panels[head // (heads // len(panels))]
            for i in range(len(mine)):
                copy_row((totals if backward else state)[i], start[mine[i], head])
            running = len(mine)
            step = 0
            while running:
                if step or not backward:
                    flat_totals[:] = 0
                    for j in range(len(weight)):
                        add_product(totals[:, j * panel :], state, weight[j], running, panel, size)
                while running and spans[mine[running - 1], 2] == step:
                    running -= 1
                    copy_row(finish[mine[running], head], (totals if backward else state)[running, :size])

                for i in range(running):
                    row = spans[mine[i], 0]
                    time = spans[mine[i], 1] + direction * step
                    prefetch_row(given[row, time, input_head], ahead * given.strides[1])
                    prefetch_row(results[row, time, head], ahead * results.strides[1])
                    copy_row(state[i], given[row, time, input_head])
                    if backward:
                        prefetch_row(y[row, time, head], ahead * y.strides[1])
                        copy_row(outputs[i], y[row, time, head])
                for k in range(running * shape[1]):
                    total = flat_totals[k] + flat_state[k]
                    if backward:
                        total = limit if total > limit else -limit if total < -limit else total
                        flat_state[k] = total * (real(1) - flat_outputs[k] * flat_outputs[k])
                    else:
                        flat_state[k] = tanh(total)
                for i in range(running):
                    copy_row(results[spans[mine[i], 0], spans[mine[i], 1] + direction * step, head], state[i, :size])
                step += 1

    sources = array(acc_dtype, 4), array(acc_dtype, 4), array(acc_dtype, 4), array(acc_dtype, 3)
    settings = array("int64", 2), array("int64", 1), types.int64, getattr(types, acc_dtype)
    targets = array(acc_dtype, 4, writable=True), array(acc_dtype, 3, writable=True)
    return compile_kernel(rnn_loop, (acc_dtype, backward), *settings, *sources, *targets, allocates=True)
