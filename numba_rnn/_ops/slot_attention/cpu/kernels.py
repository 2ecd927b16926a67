"""Gated slot attention's CPU kernels. Rows are padded to whole vectors, and the padding holds zeros."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types

from ...._core.numerics import LOG2_E
from ...._cpu.jit import array, compile_kernel, helper
from ...._cpu.primitives import as_contiguous, copy_row, exp2, sigmoid, softplus
from ...._cpu.products import add_product, padded

CHUNK_STEPS = 16


@helper
def _decay(values: Any, decays: Any, tiny: Any) -> None:
    for m in range(len(decays)):
        value = values[m] * decays[m]
        values[m] = 0 if abs(value) < tiny else value  # subnormal numbers are slow


@functools.cache
def sweep_kernel(acc_dtype: str) -> Callable[..., None]:
    real = np.dtype(acc_dtype).type
    panel = padded(1, acc_dtype)
    tiny = real(np.finfo(acc_dtype).tiny * 2.0**24)
    log2_e = real(LOG2_E)

    def attention_sweep(
        first: int, end: int, spans: Any, direction: int, back: bool, steps: int, scale: Any,
        channels: Any, weights: Any, g: Any, start: Any, finish: Any,
        channel_reader: Any, by_slot: Any, slot_reader: Any, by_channel: Any,
    ) -> None:  # fmt: skip
        """A task is one query head of one sequence, in chunks of `steps`. See `contract.Sweep`.

        Each step's state is read over its channels into `by_slot`, and over its slots into `by_channel`, unless that
        array is empty. `scale` goes on those, or on the way back on the weights.
        """
        _, heads, slots, size = finish.shape
        group = finish.shape[1] // g.shape[2]
        wide = -(-size // panel) * panel
        tall = -(-slots // panel) * panel
        state = np.zeros((slots, wide), real)
        written = np.zeros((steps, wide), real)
        out = np.zeros((steps, wide), real)
        turned = np.zeros((size, CHUNK_STEPS), real)
        dots = np.zeros((slots + steps, CHUNK_STEPS), real)
        decayed = np.zeros((steps, tall), real)
        decays = np.zeros((steps, tall), real)
        readers = np.zeros((steps, tall), real)
        mixing = np.zeros((steps, steps), real)
        sums = np.zeros((1, tall), real)
        so_far = np.zeros(tall, real)
        for task in range(first, end):
            sequence, head = divmod(task, heads)
            row = spans[sequence, 0]
            origin = spans[sequence, 1]
            length = spans[sequence, 2]
            written_head, reader_head = (head, head // group) if back else (head // group, head)
            state[:] = 0
            for m in range(slots if not back or head % group == 0 else 0):
                copy_row(state[m], start[sequence, head // group, m])

            for done in range(0, length, steps):
                count = min(steps, length - done)
                opening = origin + direction * done
                decays[:] = 0
                for t in range(count):
                    time = opening + direction * t
                    copy_row(written[t], channels[row, time, written_head])
                    copy_row(decayed[t], weights[row, time, written_head])
                    if done + t or not back:  # going back, a step meets the decay of the one before
                        copy_row(decays[t], g[row, time - direction * back, head // group])
                    if by_slot.size:
                        copy_row(turned[:, t], channel_reader[row, time, reader_head])
                    if by_channel.size:
                        copy_row(readers[t], slot_reader[row, time, reader_head])
                    for m in range(tall):
                        decays[t, m] = exp2(decays[t, m] * log2_e)
                        decayed[t, m] *= scale if back else real(1)
                if by_slot.size:
                    dots[:] = 0
                    add_product(dots, state, turned, slots, count, size)
                    add_product(dots[slots:], written, turned, count, count, size)

                so_far[:] = 1
                mixing[:] = 0
                factor = real(1) if back else scale
                for t in range(count):
                    _decay(so_far, decays[t], tiny)
                    for j in range(t):
                        _decay(decayed[j], decays[t], tiny)
                    if by_slot.size:
                        sums[:] = 0
                        add_product(sums, dots[slots:].T[t:], decayed, 1, slots, t + 1)
                        for m in range(slots):
                            sums[0, m] = (sums[0, m] + so_far[m] * dots[m, t]) * factor
                        copy_row(by_slot[row, opening + direction * t, head], sums[0, :slots])
                    if by_channel.size:
                        for j in range(t + 1):
                            total = real(0)
                            for m in range(tall):
                                total += readers[t, m] * decayed[j, m]
                            mixing[t, j] = total * factor
                        for m in range(tall):
                            readers[t, m] *= so_far[m] * factor
                if by_channel.size:
                    out[:] = 0
                    add_product(out, readers, state, count, size, slots)
                    add_product(out, mixing, written, count, size, count)
                    for t in range(count):
                        copy_row(by_channel[row, opening + direction * t, head], out[t, :size])
                for m in range(slots):
                    for x in range(wide):
                        state[m, x] *= so_far[m]
                add_product(state, decayed.T, written, slots, size, count)

            for m in range(slots):
                if back and length:
                    last = exp2(g[row, origin + direction * (length - 1), head // group, m] * log2_e)
                    for x in range(wide):
                        state[m, x] *= last
                copy_row(finish[sequence, head, m], state[m, :size])

    source = array(acc_dtype, 4)
    target = array(acc_dtype, 4, writable=True)
    settings = array("int64", 2), types.int64, types.boolean, types.int64, getattr(types, acc_dtype)
    arrays = source, source, source, source, target, source, target, source, target
    return compile_kernel(attention_sweep, acc_dtype, *settings, *arrays, allocates=True)


@functools.cache
def gates_kernel(acc_dtype: str) -> Callable[..., None]:
    def attention_gates(first: int, end: int, spans: Any, direction: int, products: Any, changes: Any) -> None:
        """Replaces each step's `changes` by `products` plus the changes before it, summed in double precision."""
        for task in range(first, end):
            sequence, head = divmod(task, changes.shape[2])
            total = as_contiguous(products[sequence, head])
            for step in range(spans[sequence, 2]):
                values = as_contiguous(changes[spans[sequence, 0], spans[sequence, 1] + direction * step, head])
                for m in range(len(total)):
                    values[m], total[m] = total[m], total[m] + values[m]

    arrays = array("float64", 3, writable=True), array(acc_dtype, 4, writable=True)
    return compile_kernel(attention_gates, acc_dtype, array("int64", 2), types.int64, *arrays)


@functools.cache
def means_kernel(acc_dtype: str) -> Callable[..., None]:
    log2_e = np.dtype(acc_dtype).type(LOG2_E)
    real = np.dtype(acc_dtype).type
    nothing = real(-np.inf)

    def attention_means(
        first: int,
        end: int,
        spans: Any,
        direction: int,
        backward: bool,
        weights: Any,
        gates: Any,
        d_weights: Any,
        d_gates: Any,
    ) -> None:
        """For `g=None`, as `cuda.means` explains. In place: s becomes `weights`, or `d_weights` the gradient of s."""
        total = np.zeros(weights.shape[3], weights.dtype)  # Z less the peak, or Z's gradient
        peak = np.empty(len(total))  # in double precision, since the compiler may reorder a sum
        for task in range(first, end):
            sequence, head = divmod(task, weights.shape[2])
            row = spans[sequence, 0]
            origin = spans[sequence, 1]
            length = spans[sequence, 2]
            total[:] = 0
            peak[:] = nothing
            for step in range(length - 1, -1, -1) if backward else range(0, length, 1):
                at = row, origin + direction * step, head
                weight = as_contiguous(weights[at])
                gate = as_contiguous(gates[at])
                if backward:
                    d_weight = as_contiguous(d_weights[at])
                    d_gate = as_contiguous(d_gates[at])
                    for m in range(len(total)):
                        d_lead = weight[m] * (d_weight[m] * exp2(gate[m] * log2_e) - d_gate[m] + total[m])
                        d_weight[m] = total[m] if (weight[m] == 1) & (gate[m] == 0) else d_lead
                        total[m] = total[m] - d_weight[m]
                else:
                    for m in range(len(total)):
                        given = weight[m]
                        lead = nothing if given == nothing else real(given - peak[m] - total[m])
                        weight[m] = sigmoid(lead)
                        gate[m] = 0 if peak[m] == nothing else -softplus(lead)
                        total[m] = softplus(-lead) if given > peak[m] else total[m] + softplus(lead)
                        peak[m] = max(peak[m], given)

    arrays = [array(acc_dtype, 4, writable=True)] * 4
    return compile_kernel(
        attention_means, acc_dtype, array("int64", 2), types.int64, types.boolean, *arrays, allocates=True
    )
