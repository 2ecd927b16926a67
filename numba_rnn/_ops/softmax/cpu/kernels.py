"""Softmax's CPU kernels. Vector instructions run along the axis where it is contiguous, and else across the columns.

Long sums are double precision. Backward divides by the sum of y, for the reason that the GPU's kernels give.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types

from ...._core.numerics import LOG2_E
from ...._cpu.columns import RANK, WIDTH, find_block, lines
from ...._cpu.jit import array, compile_kernel, helper
from ...._cpu.primitives import as_contiguous, copy_row, exp2, maximum, stack_array

PIECE = 256

Array = np.ndarray


@helper
def _weight(x: Any, peak: Any) -> Any:
    return exp2((x - peak) * type(x)(LOG2_E))


@helper
def _mean(weighted: float, total: float) -> float:
    return 0.0 if total == 0 else weighted / total


@helper
def _sums(y: Array, d: Array) -> tuple[float, float]:
    """Of y * d and of y. Short pieces are added in the arrays' own type, which is faster."""
    weighted, total = 0.0, 0.0
    for start in range(0, len(y), PIECE):
        weighted_piece = total_piece = y.dtype.type(0)
        for t in range(np.uintp(start), np.uintp(min(start + PIECE, len(y)))):
            weighted_piece = weighted_piece + y[t] * d[t]
            total_piece = total_piece + y[t]
        weighted = weighted + weighted_piece
        total = total + total_piece
    return weighted, total


@functools.cache
def kernel(name: str, backward: bool, contiguous: bool) -> Callable[..., None]:
    """Backward, `x` is the output and `out` the gradient."""
    real = np.dtype(name).type

    def softmax_along(first: int, end: int, width: int, out: Array, x: Array, d_y: Array) -> None:
        """Each pass goes over all of a task's rows, so that one row's reduction overlaps the next's."""
        statistic = stack_array(1, WIDTH, real)[0]
        length = x.shape[-1]
        for task in range(first, end):
            block = find_block(task, x.shape, width)
            sources = lines(x, 0, block)
            targets = lines(out, 0, block)
            for row in range(len(sources)):
                values = as_contiguous(sources[row])
                peak = real(-np.inf)
                for t in range(length):
                    peak = maximum(peak, values[t])
                statistic[row] = peak
            for row in range(len(sources)):
                values = as_contiguous(sources[row])
                results = as_contiguous(targets[row])
                peak = statistic[row]
                for t in range(length):
                    results[t] = _weight(values[t], peak)
            for row in range(len(sources)):
                results = as_contiguous(targets[row])
                statistic[row] = 1 / _sums(results, results)[1]
            for row in range(len(sources)):
                results = as_contiguous(targets[row])
                scale = statistic[row]
                for t in range(length):
                    results[t] *= scale

    def gradient_along(first: int, end: int, width: int, out: Array, x: Array, d_y: Array) -> None:
        for task in range(first, end):
            block = find_block(task, x.shape, width)
            sources = lines(x, 0, block)
            cotangents = lines(d_y, 0, block)
            targets = lines(out, 0, block)
            for row in range(len(sources)):
                y = as_contiguous(sources[row])
                d = as_contiguous(cotangents[row])
                results = as_contiguous(targets[row])
                weighted, total = _sums(y, d)
                mean = real(_mean(weighted, total))
                for t in range(len(y)):
                    results[t] = y[t] * (d[t] - mean)

    def softmax_across(first: int, end: int, width: int, out: Array, x: Array, d_y: Array) -> None:
        values = stack_array(1, WIDTH, real)[0]
        d = stack_array(1, WIDTH, real)[0]
        peak = stack_array(1, WIDTH, real)[0]
        weighted = stack_array(1, WIDTH, np.float64)[0]
        total = stack_array(1, WIDTH, np.float64)[0]
        for task in range(first, end):
            block = find_block(task, x.shape, width)
            sources = lines(x, 0, block)
            cotangents = lines(d_y, 0, block)
            targets = lines(out, 0, block)
            count, length = sources.shape
            for w in range(count):
                peak[w] = -np.inf
                weighted[w] = 0
                total[w] = 0
            for t in range(0 if backward else length):
                copy_row(values, sources[:, t])
                for w in range(count):
                    peak[w] = maximum(peak[w], values[w])
            for t in range(length):
                copy_row(values, sources[:, t])
                if backward:
                    copy_row(d, cotangents[:, t])
                    for w in range(count):
                        weighted[w] = weighted[w] + values[w] * d[w]
                        total[w] = total[w] + values[w]
                else:
                    for w in range(count):
                        values[w] = _weight(values[w], peak[w])
                        total[w] += values[w]
                    copy_row(targets[:, t], values[:count])
            for w in range(count):
                total[w] = _mean(weighted[w], total[w]) if backward else 1 / total[w]
            for t in range(length):
                if backward:
                    copy_row(values, sources[:, t])
                    copy_row(d, cotangents[:, t])
                else:
                    copy_row(values, targets[:, t])
                for w in range(count):
                    values[w] *= d[w] - real(total[w]) if backward else real(total[w])
                copy_row(targets[:, t], values[:count])

    parameters = types.int64, array(name, RANK + 2, writable=True), array(name, RANK + 2), array(name, RANK + 2)
    along = gradient_along if backward else softmax_along
    return compile_kernel(along if contiguous else softmax_across, (name, backward), *parameters)
