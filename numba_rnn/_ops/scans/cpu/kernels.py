"""The scans' CPU kernels.

A task takes some adjacent columns through one sequence, a tile at a time. States are double precision: it costs
little here, and a plain loop in single precision would drift on a long axis.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import types

from ...._algorithms.scan import CHECKPOINT_STEPS
from ...._core.dtypes import working_type
from ...._core.numerics import LOG2_E
from ...._cpu.columns import RANK, WIDTH, find_block, gather, lines, scatter
from ...._cpu.jit import array, compile_kernel, helper
from ...._cpu.primitives import as_contiguous, copy_row, exp2, log1p, stack_array

STEPS = 16  # of a forward tile
WIDEST = 4 * WIDTH  # columns of a forward task: memory streams best in whole rows

Array = np.ndarray


class Settings(NamedTuple):
    direction: int
    packed: bool
    keeps: bool  # whether forward writes checkpoints
    steady: bool  # whether the gate's gradient is summed over each sequence, and so is shaped as a state


def _parameters(acc_dtype: str, sources: int, targets: int) -> list[Any]:
    settings = types.NamedTuple([types.int64, *[types.boolean] * 3], Settings)
    arrays = [array(acc_dtype, RANK + 2, writable=True)] * targets + [array(acc_dtype, RANK + 2)] * sources
    return [types.int64, settings, array("int64", 2), *arrays]


@helper
def _checkpoint(position: int, direction: int) -> int:
    return (position - CHECKPOINT_STEPS if direction > 0 else position) // CHECKPOINT_STEPS


@helper
def _ratio(one: Any, other: Any) -> float:
    """exp(lower) / exp(higher), and 1 for equal infinities.

    A slowly rising peak multiplies a sum by thousands of ratios near 1, so those are good to double precision.
    """
    gap = type(one)(0) if one == other else -abs(one - other)
    far = np.float64(exp2(gap * type(one)(LOG2_E)))
    g = np.float64(gap)
    if isinstance(one, np.float64):
        return far
    return 1 + g * (1 + g * (1 / 2 + g * (1 / 6 + g * (1 / 24)))) if g > -1 / 16 else far


@helper
def _add_exponential(rest: float, peak: Any, x: Any) -> tuple[float, Any]:
    """Adds exp(x) to `(1 + rest) * exp(peak)`."""
    weight = _ratio(x, peak)
    rises = x > peak
    return (1 + rest) * weight if rises else rest + weight, x if rises else peak


@functools.cache
def forward_kernel(recurrence: str, name: str) -> Callable[..., None]:
    scalar = np.dtype(name).type
    double = np.dtype(working_type([name, "float64"])).type
    linear = recurrence == "linear_scan"
    logarithmic = recurrence == "logcumsumexp"

    def scan_forward(
        first: int, end: int, width: int, settings: Settings, spans: Array,
        y: Array, kept_states: Array, kept_peaks: Array, final: Array, x: Array, a: Array, initial: Array,
    ) -> None:  # fmt: skip
        gates = stack_array(STEPS, WIDEST, scalar)
        tile = stack_array(STEPS, WIDEST, scalar)
        results = stack_array(STEPS, WIDEST, scalar)
        state = stack_array(1, WIDEST, double)[0]
        peak = stack_array(1, WIDEST, scalar)[0]
        direction = settings.direction
        for task in range(first, end):
            block = find_block(task, x.shape, width)
            row = spans[block.sequence, 0]
            origin = spans[block.sequence, 1]
            length = spans[block.sequence, 2]
            count = block.end - block.first
            own = block.sequence if settings.packed else 0
            copy_row(state, lines(initial, row, block)[:, own])
            for w in range(count):
                peak[w] = -np.inf
            xs = lines(x, row, block)
            all_gates = lines(a, row, block)
            ys = lines(y, row, block)
            # Contiguous columns need no tiles, and then memory and arithmetic overlap.
            in_place = xs.strides[0] == ys.strides[0] == x.itemsize and (not linear or a.strides[3] == x.itemsize)

            for step in range(0, length, STEPS):
                position = origin + direction * step
                steps = min(length - step, STEPS)
                if settings.keeps and step and step % CHECKPOINT_STEPS == 0:
                    copy_row(lines(kept_states, row, block)[:, _checkpoint(position, direction)], state[:count])
                    if logarithmic:
                        copy_row(lines(kept_peaks, row, block)[:, _checkpoint(position, direction)], peak[:count])
                if not in_place:
                    gather(tile, xs, position, direction, steps)
                    if linear:
                        gather(gates, all_gates, position, direction, steps)
                for t in range(steps):
                    at = position + direction * t
                    values = as_contiguous(xs[:, at]) if in_place else tile[t]
                    gate = as_contiguous(all_gates[:, at]) if in_place else gates[t]
                    out = as_contiguous(ys[:, at]) if in_place else results[t]
                    for w in range(count):
                        if logarithmic:
                            state[w], peak[w] = _add_exponential(state[w], peak[w], values[w])
                            out[w] = peak[w] + log1p(scalar(state[w]))
                        else:
                            state[w] = (gate[w] * state[w] if linear else state[w]) + values[w]
                            out[w] = state[w]
                if not in_place:
                    scatter(ys, results, position, direction, steps)
            if linear:
                copy_row(lines(final, row, block)[:, own], state[:count])

    return compile_kernel(scan_forward, (recurrence, name), *_parameters(name, sources=3, targets=4))


@functools.cache
def backward_kernel(recurrence: str, name: str) -> Callable[..., None]:
    scalar = np.dtype(name).type
    double = np.dtype(working_type([name, "float64"])).type
    linear = recurrence == "linear_scan"

    def scan_backward(
        first: int, end: int, width: int, settings: Settings, spans: Array, d_x: Array, d_a: Array, d_initial: Array,
        x: Array, a: Array, initial: Array, kept_states: Array, kept_peaks: Array, d_y: Array, d_final: Array,
    ) -> None:  # fmt: skip
        """For each tile between checkpoints, last to first: the states forward, and then their adjoint back."""
        gates = stack_array(CHECKPOINT_STEPS, WIDTH, scalar)
        tile = stack_array(CHECKPOINT_STEPS, WIDTH, scalar)
        d = stack_array(CHECKPOINT_STEPS, WIDTH, scalar)
        direction = settings.direction
        state = stack_array(1, WIDTH, double)[0]
        adjoint = stack_array(1, WIDTH, double)[0]
        peak = stack_array(1, WIDTH, scalar)[0]
        later_peak = stack_array(1, WIDTH, scalar)[0]
        d_steady = stack_array(1, WIDTH, double)[0]
        for task in range(first, end):
            block = find_block(task, x.shape, width)
            row = spans[block.sequence, 0]
            origin = spans[block.sequence, 1]
            length = spans[block.sequence, 2]
            count = block.end - block.first
            own = block.sequence if settings.packed else 0
            copy_row(adjoint, lines(d_final, row, block)[:, own])
            for w in range(count):
                later_peak[w], d_steady[w] = np.inf, 0

            for step in range((length - 1) & -CHECKPOINT_STEPS, -1, -CHECKPOINT_STEPS):
                position = origin + direction * step
                steps = min(length - step, CHECKPOINT_STEPS)
                opening, index = (kept_states, _checkpoint(position, direction)) if step else (initial, own)
                copy_row(state, lines(opening, row, block)[:, index])
                gather(tile, lines(x, row, block), position, direction, steps)
                gather(d, lines(d_y, row, block), position, direction, steps)
                if linear:
                    gather(gates, lines(a, row, block), position, direction, steps)
                    for t in range(steps):
                        for w in range(count):
                            tile[t, w], state[w] = state[w], gates[t, w] * state[w] + tile[t, w]
                    for t in range(steps - 1, -1, -1):
                        for w in range(count):
                            d_h = adjoint[w] + d[t, w]
                            adjoint[w] = np.conj(gates[t, w]) * d_h
                            d_gate = np.conj(tile[t, w]) * d_h
                            tile[t, w] = d_h
                            gates[t, w] = d_gate
                            d_steady[w] = d_steady[w] + d_gate
                    if not settings.steady:
                        scatter(lines(d_a, row, block), gates, position, direction, steps)
                else:
                    for w in range(count):
                        peak[w] = lines(kept_peaks, row, block)[w, index] if step else -np.inf
                    for t in range(steps):
                        for w in range(count):
                            state[w], peak[w] = _add_exponential(state[w], peak[w], tile[t, w])
                            gates[t, w] = peak[w]
                            d[t, w] = d[t, w] / scalar(1 + state[w])
                            tile[t, w] = 0 if tile[t, w] == -np.inf else _ratio(tile[t, w], peak[w])
                    for t in range(steps - 1, -1, -1):
                        for w in range(count):
                            adjoint[w] = adjoint[w] * _ratio(gates[t, w], later_peak[w]) + d[t, w]
                            later_peak[w] = gates[t, w]
                            tile[t, w] = tile[t, w] * adjoint[w]
                scatter(lines(d_x, row, block), tile, position, direction, steps)

            if linear:
                copy_row(lines(d_initial, row, block)[:, own], adjoint[:count])
                if settings.steady:
                    copy_row(lines(d_a, row, block)[:, own], d_steady[:count])

    return compile_kernel(scan_backward, (recurrence, name), *_parameters(name, sources=7, targets=3))
