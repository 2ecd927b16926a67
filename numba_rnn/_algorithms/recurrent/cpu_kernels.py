"""The recurrence's CPU kernels. A task is one head of one sequence, whose state has a contiguous row for each key."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types

from ..._cpu.jit import array, compile_kernel, helper
from ..._cpu.primitives import copy_row

SPAN = 16  # steps between checkpoints


@helper
def _step(new: Any, old: Any, k: Any, decays: Any, errors: Any, written: Any, strength: Any, delta: bool) -> None:
    """Turns the values in `errors` into the errors."""
    keys, size = old.shape
    for i in range(keys if delta else 0):
        weight = k[i] * decays[i]
        for j in range(size):
            errors[j] -= weight * old[i, j]
    for j in range(size):
        written[j] = strength * errors[j]
    for i in range(keys):
        decay, key = decays[i], k[i]
        for j in range(size):
            new[i, j] = decay * old[i, j] + key * written[j]


@helper
def _flush(state: Any, tiny: Any) -> None:
    """Subnormal numbers are slow."""
    for i in range(state.shape[0]):
        for j in range(state.shape[1]):
            state[i, j] = 0 if abs(state[i, j]) < tiny else state[i, j]


def _parameters(acc_dtype: str, sources: int, targets: int) -> tuple[Any, ...]:
    settings = array("int64", 2), types.int64, types.boolean
    return *settings, *[array(acc_dtype, 4)] * sources, *[array(acc_dtype, 4, writable=True)] * targets


@functools.cache
def forward_kernel(acc_dtype: str) -> Callable[..., None]:
    real = np.dtype(acc_dtype).type
    tiny = real(np.finfo(acc_dtype).tiny * 2.0**12)

    def matrix_steps(
        first: int, end: int, spans: Any, direction: int, delta: bool,
        q: Any, k: Any, v: Any, decays: Any, strength: Any, start: Any, out: Any, finish: Any,
    ) -> None:  # fmt: skip
        _, heads, keys, size = finish.shape
        group = heads // k.shape[2]
        h, spare = np.zeros((2, keys, size), real)
        errors, written, read = np.zeros((3, size), real)
        for task in range(first, end):
            sequence, head = divmod(task, heads)
            row = spans[sequence, 0]
            for i in range(keys):
                copy_row(h[i], start[sequence, head, i])
            for step in range(spans[sequence, 2]):
                time = spans[sequence, 1] + direction * step
                at, key_at = (row, time, head), (row, time, head // group)
                copy_row(errors, v[at])
                _step(spare, h, k[key_at], decays[at], errors, written, strength[at][0], delta)
                h, spare = spare, h
                read[:] = 0
                for i in range(keys):
                    query = q[key_at][i]
                    for j in range(size):
                        read[j] += query * h[i, j]
                copy_row(out[at], read)
                if step % SPAN == SPAN - 1:
                    _flush(h, tiny)
            for i in range(keys):
                copy_row(finish[sequence, head, i], h[i])

    return compile_kernel(matrix_steps, acc_dtype, *_parameters(acc_dtype, 6, 2), allocates=True)


@functools.cache
def backward_kernel(acc_dtype: str) -> Callable[..., None]:
    real = np.dtype(acc_dtype).type
    tiny = real(np.finfo(acc_dtype).tiny * 2.0**12)

    def matrix_steps_back(
        first: int, end: int, spans: Any, direction: int, delta: bool,
        q: Any, k: Any, v: Any, decays: Any, strength: Any, start: Any, d_out: Any, d_finish: Any,
        d_q: Any, d_k: Any, d_v: Any, d_g: Any, d_strength: Any, d_start: Any,
    ) -> None:  # fmt: skip
        """Each head writes its own `d_q`, `d_k` and `d_g`, with an entry for each key."""
        _, heads, keys, size = d_start.shape
        group = heads // k.shape[2]
        history = np.zeros((SPAN + 1, keys, size), real)
        errors = np.zeros((SPAN, size), real)
        d_h = np.zeros((keys, size), real)
        written, d_o, d_error = np.zeros((3, size), real)
        for task in range(first, end):
            sequence, head = divmod(task, heads)
            row, origin, length = spans[sequence, 0], spans[sequence, 1], spans[sequence, 2]
            count = -(-length // SPAN)
            checkpoints = np.empty((count + 1, keys, size), real)
            for i in range(keys):
                copy_row(checkpoints[0, i], start[sequence, head, i])
                copy_row(d_h[i], d_finish[sequence, head, i])

            # Out through the spans, leaving checkpoints, and back again. The last span is made once.
            for visit in range(2 * count - 1):
                n = min(visit, 2 * count - 2 - visit)
                steps = min(SPAN, length - n * SPAN)
                copy_row(history[0].ravel(), checkpoints[n].ravel())
                for t in range(steps):
                    time = origin + direction * (n * SPAN + t)
                    at, key_at = (row, time, head), (row, time, head // group)
                    copy_row(errors[t], v[at])
                    _step(history[t + 1], history[t], k[key_at], decays[at], errors[t], written, strength[at][0], delta)
                if visit < count - 1:
                    _flush(history[SPAN], tiny)
                    copy_row(checkpoints[n + 1].ravel(), history[SPAN].ravel())
                    continue

                for t in range(steps - 1, -1, -1):
                    time = origin + direction * (n * SPAN + t)
                    at, key_at = (row, time, head), (row, time, head // group)
                    old, new, error = history[t], history[t + 1], errors[t]
                    b = strength[at][0]
                    copy_row(d_o, d_out[at])
                    d_error[:] = 0
                    for i in range(keys):
                        query, key = q[key_at][i], k[key_at][i]
                        read = wrote = real(0)
                        for j in range(size):
                            d_new = d_h[i, j] + query * d_o[j]
                            read += new[i, j] * d_o[j]
                            wrote += d_new * error[j]
                            d_error[j] += key * d_new
                            d_h[i, j] = d_new
                        d_q[at][i] = read
                        d_k[at][i] = b * wrote
                    total = real(0)
                    for j in range(size):
                        total += d_error[j] * error[j]
                        d_error[j] *= b
                    d_strength[at][0] = total
                    copy_row(d_v[at], d_error)
                    if not delta:
                        d_error[:] = 0
                    for i in range(keys):
                        decay, key = decays[at][i], k[key_at][i]
                        predicted = passing = real(0)
                        for j in range(size):
                            d_old = (d_h[i, j] - key * d_error[j]) * decay
                            predicted += old[i, j] * d_error[j]
                            passing += old[i, j] * d_old
                            d_h[i, j] = d_old
                        d_k[at][i] -= decay * predicted
                        d_g[at][i] = passing
                _flush(d_h, tiny)
            for i in range(keys):
                copy_row(d_start[sequence, head, i], d_h[i])

    return compile_kernel(matrix_steps_back, acc_dtype, *_parameters(acc_dtype, 8, 6), allocates=True)
