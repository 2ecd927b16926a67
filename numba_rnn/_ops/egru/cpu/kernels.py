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
    whole, end = count - count % 8, first + len(totals)
    for e in range(0, whole, 8):
        a, b, c, d = (
            weight[units[e], first:end],
            weight[units[e + 1], first:end],
            weight[units[e + 2], first:end],
            weight[units[e + 3], first:end],
        )
        f, g, h, i = (
            weight[units[e + 4], first:end],
            weight[units[e + 5], first:end],
            weight[units[e + 6], first:end],
            weight[units[e + 7], first:end],
        )
        ya, yb, yc, yd, yf, yg, yh, yi = y[e], y[e + 1], y[e + 2], y[e + 3], y[e + 4], y[e + 5], y[e + 6], y[e + 7]
        for j in range(len(totals)):
            totals[j] += ya * a[j] + yb * b[j] + yc * c[j] + yd * d[j] + yf * f[j] + yg * g[j] + yh * h[j] + yi * i[j]
    for e in range(whole, count):
        row, value = weight[units[e], first:end], y[e]
        for j in range(len(totals)):
            totals[j] += value * row[j]


def _contiguous(number: str, ndim: int, writable: bool = False) -> Any:
    return array(number, ndim, writable).copy(layout="C")


@functools.cache
def forward_kernel(number: str) -> Callable[..., None]:
    real = np.dtype(number).type

    def egru_forward(
        first: int, end: int, spans: Any, together: int, direction: int, saves: bool, weight: Any, constants: Any,
        mask: Any, gates: Any, outputs: Any, state: Any,
    ) -> None:  # fmt: skip
        """`gates` holds each step's projections, and if `saves`, takes z, r, g and qg. `state` is advanced in place.

        `constants` is the two biases and the thresholds. Only the weight's rows for units that fired are read.
        """
        hidden = len(weight)
        bias, thr = constants[: 3 * hidden], constants[6 * hidden :]
        units, events = np.empty((together, hidden), np.int64), np.empty((together, hidden), real)
        counts, totals = np.empty(together, np.int64), np.empty((together, 3 * hidden), real)
        cell, m, fired = np.empty(4 * hidden, real), np.empty(hidden, real), np.empty(hidden, real)
        block = max(BLOCK_BYTES // (hidden * weight.itemsize) // 64, 4) * 64 if together > 1 else 3 * hidden
        for base in range(first * together, end * together, together):
            mine = spans[base : base + together]
            for step in range(mine[0, 2]):
                running = 0
                while running < len(mine) and step < mine[running, 2]:
                    y, count = state[base + running, 0], 0
                    for unit in range(hidden):
                        units[running, count], events[running, count] = unit, y[unit]
                        count += y[unit] != 0
                    copy_row(totals[running], constants[3 * hidden : 6 * hidden])
                    counts[running], running = count, running + 1
                for column in range(0, 3 * hidden, block):
                    for i in range(running):
                        _add_rows(totals[i, column : column + block], weight, column, units[i], events[i], counts[i])

                for i in range(running):
                    row, time, q = mine[i, 0], mine[i, 1] + direction * step, totals[i]
                    p, y, h, trace = gates[row, time], state[base + i, 0], state[base + i, 1], state[base + i, 2]
                    copy_row(m, mask[row, time])
                    for j in range(2 * hidden):
                        cell[j] = sigmoid(p[j] + bias[j] + q[j])
                    r, g, pg, qg, bg = (
                        cell[hidden:],
                        cell[2 * hidden :],
                        p[2 * hidden :],
                        q[2 * hidden :],
                        bias[2 * hidden :],
                    )
                    for j in range(hidden):
                        g[j] = tanh(pg[j] + bg[j] + r[j] * qg[j])
                    for j in range(hidden):
                        h[j] += m[j] * (real(1) - cell[j]) * (g[j] - h[j])
                    for j in range(hidden):
                        c = h[j]
                        fired[j] = real(1) if c > thr[j] else real(0)
                        y[j], h[j] = fired[j] * c, c - thr[j] if c > thr[j] else c
                        trace[j] = real(TRACE_DECAY) * trace[j] + real(TRACE_GAIN) * y[j]
                    for k, values in enumerate((y, h, fired, trace)):
                        copy_row(outputs[k][row, time], values)
                    if saves:
                        copy_row(cell[3 * hidden :], qg)
                        copy_row(p, cell)

    settings = _contiguous("int64", 2), types.int64, types.int64, types.boolean
    sources = _contiguous(number, 2), _contiguous(number, 1), array(number, 3)
    target = _contiguous(number, 3, writable=True)
    return compile_kernel(
        egru_forward, number, *settings, *sources, target, types.UniTuple(target, 4), target, allocates=True
    )


@functools.cache
def backward_kernel(number: str) -> Callable[..., None]:
    real = np.dtype(number).type

    def egru_backward(
        first: int, end: int, spans: Any, together: int, direction: int, height: Any, support: Any, panels: Any,
        thr: Any, gates: Any, timed: Any, start: Any, d_gates: Any, d_state: Any, d_thr: Any,
    ) -> None:  # fmt: skip
        """`timed` is h, the output gate, the mask and the four cotangents. `d_gates` takes Az, Ar, Ag and r * Ag.

        `panels` is the transposed weight, (panels, 3 * hidden, columns). `d_state` is taken back in place, and each
        sequence has its own `d_thr`.
        """
        hidden, panel = len(thr), panels.shape[2]
        Q, d_y = np.zeros((together, 3 * hidden), real), np.zeros((together, len(panels) * panel), real)
        given, opened = np.empty((8, hidden), real), np.empty(hidden, real)
        h, fired, m, cot_y, cot_h, cot_fired, cot_trace, before = (
            given[0],
            given[1],
            given[2],
            given[3],
            given[4],
            given[5],
            given[6],
            given[7],
        )
        for base in range(first * together, end * together, together):
            mine = spans[base : base + together]
            for step in range(mine[0, 2]):
                running = 0
                while running < len(mine) and step < mine[running, 2]:
                    row, time, at = mine[running, 0], mine[running, 1] + direction * step, base + running
                    for k in range(7):
                        copy_row(given[k], timed[k][row, time])
                    if step + 1 < mine[running, 2]:
                        copy_row(before, timed[0][row, time + direction])
                    else:
                        copy_row(before, start[at])
                    z, found, sums = gates[row, time], d_gates[row, time], d_thr[at]
                    r, g, qg = z[hidden:], z[2 * hidden :], z[3 * hidden :]
                    next_y, next_h, next_trace = d_state[at, 0], d_state[at, 1], d_state[at, 2]
                    for j in range(hidden):
                        E = cot_trace[j] + next_trace[j]
                        cot_y[j] += next_y[j] + real(TRACE_GAIN) * E
                        next_trace[j] = real(TRACE_DECAY) * E
                    for j in range(hidden):
                        c, Y, S = h[j] + thr[j] if fired[j] > 0 else h[j], cot_y[j], cot_h[j] + next_h[j]
                        triangle = height * max(real(0), real(1) - support * abs(c - thr[j]))
                        V = triangle * (cot_fired[j] + c * Y - thr[j] * S)
                        next_h[j] = fired[j] * Y + S + V
                        sums[j] -= V + fired[j] * S
                    for j in range(hidden):
                        opened[j] = m[j] * next_h[j] * (real(1) - z[j])
                        next_h[j] -= opened[j]
                    Ar, Ag, scaled_Ag = found[hidden:], found[2 * hidden :], found[3 * hidden :]
                    for j in range(hidden):
                        found[j], Ag[j] = opened[j] * (before[j] - g[j]) * z[j], opened[j] * (real(1) - g[j] * g[j])
                    for j in range(hidden):
                        Ar[j], scaled_Ag[j] = Ag[j] * qg[j] * r[j] * (real(1) - r[j]), r[j] * Ag[j]
                    copy_row(Q[running], found[: 2 * hidden])
                    copy_row(Q[running, 2 * hidden :], scaled_Ag)
                    running += 1
                d_y.ravel()[:] = 0
                for k in range(len(panels)):
                    add_product(d_y[:, k * panel :], Q, panels[k], running, panel, 3 * hidden)
                for i in range(running):
                    copy_row(d_state[base + i, 0], d_y[i, :hidden])

    scalar = getattr(types, number)
    settings = _contiguous("int64", 2), types.int64, types.int64, scalar, scalar
    sources = (
        _contiguous(number, 3),
        _contiguous(number, 1),
        _contiguous(number, 3),
        types.UniTuple(array(number, 3), 7),
    )
    targets = _contiguous(number, 3, True), _contiguous(number, 3, True), _contiguous(number, 2, True)
    return compile_kernel(egru_backward, number, *settings, *sources, _contiguous(number, 2), *targets, allocates=True)
