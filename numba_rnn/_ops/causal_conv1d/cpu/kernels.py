"""The causal convolution's CPU kernels. A task is a band of channels of one sequence.

`taps` is (width + 1, channels): the weights, and then the bias. States are (seqs, width - 1, channels).
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types

from ...._cpu.jit import array, compile_kernel, helper, viewing_helper
from ...._cpu.primitives import as_contiguous, copy_row, sigmoid

BAND = 512
RUN = 64  # steps that are summed in the working type, before the sum joins one in double precision


@viewing_helper
def _at(rows: Any, state: Any, origin: int, direction: int, step: int) -> Any:
    """A step's band. Steps before the first are in the state."""
    if step < 0:
        return as_contiguous(state[len(state) + step])
    return as_contiguous(rows[origin + direction * step])


@helper
def _convolve(total: Any, taps: Any, rows: Any, state: Any, origin: int, direction: int, step: int) -> None:
    memory = len(state)
    copy_row(total, taps[memory + 1])
    for j in range(memory + 1):
        weight = as_contiguous(taps[j])
        x = _at(rows, state, origin, direction, step - memory + j)
        for c in range(len(total)):
            total[c] += weight[c] * x[c]


def _common_parameters(acc_dtype: str) -> tuple[Any, ...]:
    return array("int64", 2), types.int64, types.boolean, array(acc_dtype, 3), array(acc_dtype, 2)


@functools.cache
def forward_kernel(acc_dtype: str) -> Callable[..., None]:
    def conv_forward(
        first: int, end: int, spans: Any, direction: int, silu: bool, x: Any, taps: Any, states: Any, y: Any
    ) -> None:
        """`states` is advanced in place."""
        for task in range(first, end):
            sequence, band = divmod(task, -(-x.shape[2] // BAND))
            row, origin, length, _ = spans[sequence]
            own = slice(band * BAND, (band + 1) * BAND)
            rows = x[row, :, own]
            state = states[sequence, :, own]
            for step in range(length):
                total = as_contiguous(y[row, origin + direction * step, own])
                _convolve(total, taps[:, own], rows, state, origin, direction, step)
                if silu:
                    for c in range(len(total)):
                        total[c] *= sigmoid(total[c])
            for j in range(len(state)):
                copy_row(state[j], _at(rows, state, origin, direction, length - len(state) + j))

    written = array(acc_dtype, 3, writable=True)
    return compile_kernel(conv_forward, acc_dtype, *_common_parameters(acc_dtype), written, written)


@functools.cache
def backward_kernel(acc_dtype: str) -> Callable[..., None]:
    real = np.dtype(acc_dtype).type

    def conv_backward(
        first: int,
        end: int,
        spans: Any,
        direction: int,
        silu: bool,
        x: Any,
        all_taps: Any,
        states: Any,
        d_y: Any,
        d_x: Any,
        d_states: Any,
        sums: Any,
    ) -> None:
        """`d_states` goes from the final state's gradient to the initial one's. `sums` gets those of the taps."""
        memory = states.shape[1]
        for task in range(first, end):
            sequence, band = divmod(task, -(-x.shape[2] // BAND))
            row, origin, length, _ = spans[sequence]
            own = slice(band * BAND, (band + 1) * BAND)
            rows = x[row, :, own]
            d_rows = d_x[row, :, own]
            state = states[sequence, :, own]
            d_state = d_states[sequence, :, own]
            taps = all_taps[:, own]
            d_total = np.empty(rows.shape[1], real)
            d_taps = np.zeros(taps.shape, real)
            d_final = d_state.copy()
            d_state[:] = 0

            for step in range(length):
                given = as_contiguous(d_y[row, origin + direction * step, own])
                if silu:
                    _convolve(d_total, taps, rows, state, origin, direction, step)
                    for c in range(len(d_total)):
                        opening = sigmoid(d_total[c])
                        d_total[c] = given[c] * opening * (real(1) + d_total[c] * (real(1) - opening))
                else:
                    copy_row(d_total, given)
                _spread(d_total, taps, rows, state, d_taps, d_rows, d_state, origin, direction, step)
                if step % RUN == RUN - 1 or step == length - 1:
                    for j in range(memory + 2):
                        for c in range(len(d_total)):
                            sums[sequence, j, band * BAND + c] += d_taps[j, c]
                            d_taps[j, c] = 0
            for j in range(memory):
                d_input = _at(d_rows, d_state, origin, direction, length - memory + j)
                for c in range(len(d_input)):
                    d_input[c] += d_final[j, c]

    given = array(acc_dtype, 3)
    written = array(acc_dtype, 3, writable=True)
    parameters = *_common_parameters(acc_dtype), given, given, written, written, array("float64", 3, writable=True)
    return compile_kernel(conv_backward, acc_dtype, *parameters, allocates=True)


@helper
def _spread(
    d_total: Any, taps: Any, rows: Any, state: Any, d_taps: Any, d_rows: Any, d_state: Any,
    origin: int, direction: int, step: int,
) -> None:  # fmt: skip
    """Adds one step's share of the gradients. It is the first to reach its own input."""
    memory = len(state)
    for j in range(memory):
        weight = as_contiguous(taps[j])
        d_weight = d_taps[j]
        x = _at(rows, state, origin, direction, step - memory + j)
        d_x = _at(d_rows, d_state, origin, direction, step - memory + j)
        for c in range(len(d_total)):
            d_weight[c] += d_total[c] * x[c]
            d_x[c] += d_total[c] * weight[c]
    weight = as_contiguous(taps[memory])
    d_weight, d_bias = d_taps[memory], d_taps[memory + 1]
    x = _at(rows, state, origin, direction, step)
    d_x = _at(d_rows, d_state, origin, direction, step)
    for c in range(len(d_total)):
        d_weight[c] += d_total[c] * x[c]
        d_bias[c] += d_total[c]
        d_x[c] = d_total[c] * weight[c]
