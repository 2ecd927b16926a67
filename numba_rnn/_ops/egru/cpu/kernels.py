"""The event-based GRU's time loops on the CPU. A task is a few sequences, which share each part of the weight."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types

from ...._cpu.jit import array, compile_kernel, helper
from ...._cpu.primitives import copy_row, sigmoid, tanh
from ...._cpu.products import add_product
from ..contract import TRACE_DECAY, TRACE_GAIN

BLOCK_BYTES = 2**19  # of the weight, that stay in the cache while a task's sequences take their turns


@helper
def _add_rows(totals: Any, weight: Any, first: int, units: Any, y: Any, count: int) -> None:
    """Adds, from column `first` on, the weight's rows for the `count` units that fired, eight at a time."""
    whole = count - count % 8
    end = first + len(totals)
    for e in range(0, whole, 8):
        a = weight[units[e], first:end]
        b = weight[units[e + 1], first:end]
        c = weight[units[e + 2], first:end]
        d = weight[units[e + 3], first:end]
        f = weight[units[e + 4], first:end]
        g = weight[units[e + 5], first:end]
        h = weight[units[e + 6], first:end]
        i = weight[units[e + 7], first:end]
        ya = y[e]
        yb = y[e + 1]
        yc = y[e + 2]
        yd = y[e + 3]
        yf = y[e + 4]
        yg = y[e + 5]
        yh = y[e + 6]
        yi = y[e + 7]
        for j in range(len(totals)):
            totals[j] += ya * a[j] + yb * b[j] + yc * c[j] + yd * d[j] + yf * f[j] + yg * g[j] + yh * h[j] + yi * i[j]
    for e in range(whole, count):
        row, value = weight[units[e], first:end], y[e]
        for j in range(len(totals)):
            totals[j] += value * row[j]


def _contiguous(acc_dtype: str, ndim: int, writable: bool = False) -> Any:
    return array(acc_dtype, ndim, writable).copy(layout="C")


@functools.cache
def forward_kernel(acc_dtype: str) -> Callable[..., None]:
    real = np.dtype(acc_dtype).type

    def egru_forward(
        first: int, end: int, spans: Any, together: int, direction: int, saves: bool, weight: Any, constants: Any,
        mask: Any, gates: Any, outputs: Any, state: Any,
    ) -> None:  # fmt: skip
        """`gates` holds each step's projections, and if `saves`, takes z, r, g and qg. `state` is advanced in place.

        `constants` is the two biases and the thresholds. Only the weight's rows for units that fired are read.
        """
        hidden = len(weight)
        bias = constants[: 3 * hidden]
        thr = constants[6 * hidden :]
        units = np.empty((together, hidden), np.int64)
        events = np.empty((together, hidden), real)
        counts = np.empty(together, np.int64)
        totals = np.empty((together, 3 * hidden), real)
        cell = np.empty(4 * hidden, real)
        m = np.empty(hidden, real)
        fired = np.empty(hidden, real)
        block = max(BLOCK_BYTES // (hidden * weight.itemsize) // 64, 4) * 64 if together > 1 else 3 * hidden
        for base in range(first * together, end * together, together):
            mine = spans[base : base + together]
            for step in range(mine[0, 2]):
                running = 0
                while running < len(mine) and step < mine[running, 2]:
                    y = state[base + running, 0]
                    count = 0
                    for unit in range(hidden):
                        units[running, count] = unit
                        events[running, count] = y[unit]
                        count += y[unit] != 0
                    copy_row(totals[running], constants[3 * hidden : 6 * hidden])
                    counts[running] = count
                    running = running + 1
                for column in range(0, 3 * hidden, block):
                    for i in range(running):
                        _add_rows(totals[i, column : column + block], weight, column, units[i], events[i], counts[i])

                for i in range(running):
                    row = mine[i, 0]
                    time = mine[i, 1] + direction * step
                    q = totals[i]
                    p = gates[row, time]
                    y = state[base + i, 0]
                    h = state[base + i, 1]
                    trace = state[base + i, 2]
                    copy_row(m, mask[row, time])
                    for j in range(2 * hidden):
                        cell[j] = sigmoid(p[j] + bias[j] + q[j])
                    r = cell[hidden:]
                    g = cell[2 * hidden :]
                    pg = p[2 * hidden :]
                    qg = q[2 * hidden :]
                    bg = bias[2 * hidden :]
                    for j in range(hidden):
                        g[j] = tanh(pg[j] + bg[j] + r[j] * qg[j])
                    for j in range(hidden):
                        h[j] += m[j] * (real(1) - cell[j]) * (g[j] - h[j])
                    for j in range(hidden):
                        c = h[j]
                        fired[j] = real(1) if c > thr[j] else real(0)
                        y[j] = fired[j] * c
                        h[j] = c - thr[j] if c > thr[j] else c
                        trace[j] = real(TRACE_DECAY) * trace[j] + real(TRACE_GAIN) * y[j]
                    for k, values in enumerate((y, h, fired, trace)):
                        copy_row(outputs[k][row, time], values)
                    if saves:
                        copy_row(cell[3 * hidden :], qg)
                        copy_row(p, cell)

    settings = _contiguous("int64", 2), types.int64, types.int64, types.boolean
    sources = _contiguous(acc_dtype, 2), _contiguous(acc_dtype, 1), array(acc_dtype, 3)
    target = _contiguous(acc_dtype, 3, writable=True)
    return compile_kernel(
        egru_forward, acc_dtype, *settings, *sources, target, types.UniTuple(target, 4), target, allocates=True
    )


@functools.cache
def backward_kernel(acc_dtype: str) -> Callable[..., None]:
    real = np.dtype(acc_dtype).type

    def egru_backward(
        first: int, end: int, spans: Any, together: int, direction: int, height: Any, support: Any, panels: Any,
        thr: Any, gates: Any, timed: Any, start: Any, d_gates: Any, d_state: Any, d_thr: Any,
    ) -> None:  # fmt: skip
        """`timed` is h, the output gate, the mask and the four cotangents. `d_gates` takes Az, Ar, Ag and r * Ag.

        `panels` is the transposed weight, (panels, 3 * hidden, columns). `d_state` is taken back in place, and each
        sequence has its own `d_thr`.
        """
        hidden = len(thr)
        panel = panels.shape[2]
        Q = np.zeros((together, 3 * hidden), real)
        d_y = np.zeros((together, len(panels) * panel), real)
        given = np.empty((8, hidden), real)
        opened = np.empty(hidden, real)
        h = given[0]
        fired = given[1]
        m = given[2]
        cot_y = given[3]
        cot_h = given[4]
        cot_fired = given[5]
        cot_trace = given[6]
        before = given[7]
        for base in range(first * together, end * together, together):
            mine = spans[base : base + together]
            for step in range(mine[0, 2]):
                running = 0
                while running < len(mine) and step < mine[running, 2]:
                    row = mine[running, 0]
                    time = mine[running, 1] + direction * step
                    at = base + running
                    for k in range(7):
                        copy_row(given[k], timed[k][row, time])
                    if step + 1 < mine[running, 2]:
                        copy_row(before, timed[0][row, time + direction])
                    else:
                        copy_row(before, start[at])
                    z = gates[row, time]
                    found = d_gates[row, time]
                    sums = d_thr[at]
                    r = z[hidden:]
                    g = z[2 * hidden :]
                    qg = z[3 * hidden :]
                    next_y = d_state[at, 0]
                    next_h = d_state[at, 1]
                    next_trace = d_state[at, 2]
                    for j in range(hidden):
                        E = cot_trace[j] + next_trace[j]
                        cot_y[j] += next_y[j] + real(TRACE_GAIN) * E
                        next_trace[j] = real(TRACE_DECAY) * E
                    for j in range(hidden):
                        c = h[j] + thr[j] if fired[j] > 0 else h[j]
                        Y = cot_y[j]
                        S = cot_h[j] + next_h[j]
                        triangle = height * max(real(0), real(1) - support * abs(c - thr[j]))
                        V = triangle * (cot_fired[j] + c * Y - thr[j] * S)
                        next_h[j] = fired[j] * Y + S + V
                        sums[j] -= V + fired[j] * S
                    for j in range(hidden):
                        opened[j] = m[j] * next_h[j] * (real(1) - z[j])
                        next_h[j] -= opened[j]
                    Ar = found[hidden:]
                    Ag = found[2 * hidden :]
                    scaled_Ag = found[3 * hidden :]
                    for j in range(hidden):
                        found[j] = opened[j] * (before[j] - g[j]) * z[j]
                        Ag[j] = opened[j] * (real(1) - g[j] * g[j])
                    for j in range(hidden):
                        Ar[j] = Ag[j] * qg[j] * r[j] * (real(1) - r[j])
                        scaled_Ag[j] = r[j] * Ag[j]
                    copy_row(Q[running], found[: 2 * hidden])
                    copy_row(Q[running, 2 * hidden :], scaled_Ag)
                    running += 1
                d_y.ravel()[:] = 0
                for k in range(len(panels)):
                    add_product(d_y[:, k * panel :], Q, panels[k], running, panel, 3 * hidden)
                for i in range(running):
                    copy_row(d_state[base + i, 0], d_y[i, :hidden])

    scalar = getattr(types, acc_dtype)
    settings = _contiguous("int64", 2), types.int64, types.int64, scalar, scalar
    sources = (
        _contiguous(acc_dtype, 3),
        _contiguous(acc_dtype, 1),
        _contiguous(acc_dtype, 3),
        types.UniTuple(array(acc_dtype, 3), 7),
    )
    targets = _contiguous(acc_dtype, 3, True), _contiguous(acc_dtype, 3, True), _contiguous(acc_dtype, 2, True)
    return compile_kernel(
        egru_backward, acc_dtype, *settings, *sources, _contiguous(acc_dtype, 2), *targets, allocates=True
    )
