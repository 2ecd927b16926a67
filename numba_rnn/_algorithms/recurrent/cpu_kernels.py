"""The CPU kernels that go step by step. A task is one head of one sequence.

The state's columns do not meet, so a task takes them in *strips* of `WIDTH`. A strip has one vector for each key.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types

from ..._cpu.jit import array, compile_kernel, helper
from ..._cpu.primitives import aligned_rows, copy_row
from ..._cpu.vectors import WIDTH, load, store, total, zeros_like

SPAN = 16  # steps between checkpoints


@helper
def _fill(vector: Any, row: Any, left: int) -> None:
    count = min(WIDTH, len(row) - left)
    copy_row(vector[:count], row[left : left + count])
    for j in range(count, WIDTH):
        vector[j] = 0


@helper
def _empty(row: Any, left: int, vector: Any) -> None:
    count = min(WIDTH, len(row) - left)
    copy_row(row[left : left + count], vector[:count])


@helper
def _copy_flushed(target: Any, source: Any, tiny: Any) -> None:
    for i in range(len(source)):
        for j in range(WIDTH):
            target[i, j] = 0 if abs(source[i, j]) < tiny else source[i, j]


@helper
def _step(new: Any, old: Any, values: Any, q: Any, k: Any, decays: Any, strength: Any, delta: bool) -> Any:
    """Turns the `values` into the errors, and returns what the query reads. `new` may be `old`."""
    error = load(values, 0)
    if delta:
        for i in range(len(k)):
            error = error - k[i] * decays[i] * load(old, i)
        store(values, 0, error)
    written = strength * error
    read = zeros_like(error)
    for i in range(len(k)):
        h = decays[i] * load(old, i) + k[i] * written
        store(new, i, h)
        read = read + q[i] * h
    return read


@helper
def _step_back(
    d_h: Any, old: Any, errors: Any, cotangent: Any, q: Any, k: Any, decays: Any, strength: Any, delta: bool,
    d_q: Any, d_k: Any, d_g: Any, d_strength: Any,
) -> Any:  # fmt: skip
    """Adds to the step's gradients, and returns that of its values. `d_g` has an entry for each key, or just one."""
    written, d_out = strength * load(errors, 0), load(cotangent, 0)
    d_written = passing = d_predicted = zeros_like(written)  # the last has the opposite sign
    for i in range(len(k) if delta else 0):
        d_predicted = d_predicted + strength * k[i] * (load(d_h, i) + q[i] * d_out)
    own = total(written * d_out)
    for i in range(len(k)):
        decayed = decays[i] * load(old, i)
        d_new = load(d_h, i) + q[i] * d_out
        d_decayed = d_new - k[i] * d_predicted
        store(d_h, i, decays[i] * d_decayed)
        d_written = d_written + k[i] * d_new
        d_q[i] += total(decayed * d_out) + k[i] * own
        d_k[i] += total(d_new * written - decayed * d_predicted)
        if len(d_g) > 1:
            d_g[i] += total(decayed * d_decayed)
        else:
            passing = passing + decayed * d_decayed
    if len(d_g) == 1:
        d_g[0] += total(passing)
    d_strength[0] += total(d_written * load(errors, 0))
    return strength * d_written


@helper
def _strip(
    span: Any,
    direction: int,
    delta: bool,
    head: int,
    left: int,
    given: Any,
    out: Any,
    finish: Any,
    room: Any,
    tiny: Any,
) -> None:
    q, k, v, decays, strength, skips, start = given
    h, values, skip = room
    _fill(skip, skips[0, 0, head], left)
    key_head = head // (v.shape[2] // k.shape[2])
    for i in range(len(h)):
        _fill(h[i], start[head, i], left)
    for step in range(span[2]):
        time = span[1] + direction * step
        at, key_at = (span[0], time, head), (span[0], time, key_head)
        _fill(values, v[at], left)
        skipped = load(skip, 0) * load(values, 0)
        store(values, 0, skipped + _step(h, h, values, q[key_at], k[key_at], decays[at], strength[at][0], delta))
        _empty(out[at], left, values)
        if step % SPAN == SPAN - 1:
            _copy_flushed(h, h, tiny)
    for i in range(len(h)):
        _empty(finish[head, i], left, h[i])


@helper
def _strip_back(
    span: Any, direction: int, delta: bool, head: int, left: int, given: Any, found: Any, room: Any, tiny: Any
) -> None:
    q, k, v, decays, strength, start, d_out, d_finish = given
    d_q, d_k, d_v, d_g, d_strength, d_start = found
    checkpoints, history, errors, d_h, values = room
    key_head = head // (v.shape[2] // k.shape[2])
    count = -(-span[2] // SPAN)
    for i in range(len(d_h)):
        _fill(checkpoints[0, i], start[head, i], left)
        _fill(d_h[i], d_finish[head, i], left)

    # Out through the spans, leaving checkpoints, and back again. The last span is made once.
    for visit in range(2 * count - 1):
        n = min(visit, 2 * count - 2 - visit)
        outward = visit < count - 1
        steps = min(SPAN, span[2] - n * SPAN)
        _copy_flushed(history[0], checkpoints[n], tiny)
        for t in range(steps):
            time = span[1] + direction * (n * SPAN + t)
            at, key_at = (span[0], time, head), (span[0], time, key_head)
            new, old = history[0 if outward else t + 1], history[0 if outward else t]
            _fill(errors[t], v[at], left)
            _step(new, old, errors[t], q[key_at], k[key_at], decays[at], strength[at][0], delta)
        if outward:
            _copy_flushed(checkpoints[n + 1], history[0], tiny)
            continue
        for t in range(steps - 1, -1, -1):
            time = span[1] + direction * (n * SPAN + t)
            at, key_at = (span[0], time, head), (span[0], time, key_head)
            _fill(values, d_out[at], left)
            d_values = _step_back(
                d_h, history[t], errors[t], values, q[key_at], k[key_at], decays[at], strength[at][0], delta,
                d_q[at], d_k[at], d_g[at], d_strength[at],
            )  # fmt: skip
            store(values, 0, d_values)
            _empty(d_v[at], left, values)
        _copy_flushed(d_h, d_h, tiny)
    for i in range(len(d_h)):
        _empty(d_start[head, i], left, d_h[i])


def smallest_kept(acc_dtype: str) -> Any:
    """Smaller values become 0, since subnormal numbers are slow."""
    return np.dtype(acc_dtype).type(np.finfo(acc_dtype).tiny * 2.0**12)


def parameters(acc_dtype: str, sources: int, targets: int) -> tuple[Any, ...]:
    settings = array("int64", 2), types.int64, types.boolean
    return *settings, *[array(acc_dtype, 4)] * sources, *[array(acc_dtype, 4, writable=True)] * targets


@functools.cache
def forward_kernel(acc_dtype: str) -> Callable[..., None]:
    tiny = smallest_kept(acc_dtype)

    def matrix_steps(
        first: int, end: int, spans: Any, direction: int, delta: bool,
        q: Any, k: Any, v: Any, decays: Any, strength: Any, skip: Any, start: Any, out: Any, finish: Any,
    ) -> None:  # fmt: skip
        _, heads, keys, size = finish.shape
        pair = aligned_rows(2, WIDTH, out.dtype)
        room = aligned_rows(keys, WIDTH, out.dtype), pair[0], pair[1]
        for task in range(first, end):
            sequence, head = divmod(task, heads)
            given = q, k, v, decays, strength, skip, start[sequence]
            for left in range(0, size, WIDTH):
                _strip(spans[sequence], direction, delta, head, left, given, out, finish[sequence], room, tiny)

    return compile_kernel(matrix_steps, acc_dtype, *parameters(acc_dtype, 7, 2), allocates=True)


@functools.cache
def backward_kernel(acc_dtype: str) -> Callable[..., None]:
    tiny = smallest_kept(acc_dtype)

    def matrix_steps_back(
        first: int, end: int, spans: Any, direction: int, delta: bool,
        q: Any, k: Any, v: Any, decays: Any, strength: Any, skip: Any, start: Any, d_out: Any, d_finish: Any,
        d_q: Any, d_k: Any, d_v: Any, d_g: Any, d_strength: Any, d_start: Any,
    ) -> None:  # fmt: skip
        """Each head adds to its own `d_q` and `d_k`. The rules that come here have no skip."""
        _, heads, keys, size = d_start.shape
        real = d_v.dtype
        history = aligned_rows((SPAN + 1) * keys, WIDTH, real).reshape(SPAN + 1, keys, WIDTH)
        count = 1
        for sequence in range(first // heads, (end - 1) // heads + 1):
            count = max(count, spans[sequence, 2] // SPAN + 1)
        checkpoints = aligned_rows(count * keys, WIDTH, real).reshape(count, keys, WIDTH)
        values = aligned_rows(1, WIDTH, real)[0]
        room = checkpoints, history, aligned_rows(SPAN, WIDTH, real), aligned_rows(keys, WIDTH, real), values
        for task in range(first, end):
            sequence, head = divmod(task, heads)
            given = q, k, v, decays, strength, start[sequence], d_out, d_finish[sequence]
            found = d_q, d_k, d_v, d_g, d_strength, d_start[sequence]
            for left in range(0, size, WIDTH):
                _strip_back(spans[sequence], direction, delta, head, left, given, found, room, tiny)

    return compile_kernel(matrix_steps_back, acc_dtype, *parameters(acc_dtype, 9, 6), allocates=True)
