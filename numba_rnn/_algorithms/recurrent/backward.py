"""The recurrence's gradients on a GPU, one step at a time.

    d_h  += outer(q, d_out);                      d_q = h @ d_out
    d_new = beta * k @ d_h;                       d_beta = (k @ d_h) @ new
    d_k   = beta * d_h @ new - decayed @ d_new;   d_v = d_new
    d_h  -= outer(k, d_new);                      d_g = sum of d_h * decayed, where decayed = exp(g) * h before the step
    d_h  *= exp(g)

A step's gradients need the state before it, which decay makes impossible to recover from the one after. So a warp first
leaves a checkpoint every `span` steps, and then, from the last span to the first, makes the states of one span again.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..._core.sequences import Sequences
from ..._cuda.language import WARP, Array, Device, Kernel, cuda, device_function, unrolled
from ..._cuda.language.primitives import clear, store, store_run
from ..._cuda.tiles.chunks import first_chunk_id
from ..._cuda.tiles.indices import ceil_div, div32, lane_id
from ..chunked.problem import Gradients, Problem, Rule
from ..chunked.totals import add_parts
from ..sums import add_many
from .forward import load_skip, place_of
from .patches import SIDE, WARPS, Layout, Place, Steps, index_at, patches_of

LONGEST_SPAN = 64


class Found(NamedTuple):
    """The first four are (batch, time, heads * strips, ·), and are yet to be summed."""

    q: Array
    k: Array
    g: Array
    strength: Array
    v: Array
    start: Array
    skip: Array  # (seqs, heads, values), or None


def backward_kernel(layout: Layout) -> Kernel:
    patches = patches_of(layout)
    real = np.dtype(layout.acc_dtype).type
    keys, strip_values = layout.keys, layout.strip
    delta, per_key = layout.rule.delta, layout.per_key

    @device_function
    def copy(target: Array, source: Array) -> None:
        for i in unrolled(keys):
            for j in unrolled(SIDE):
                target[i, j] = source[i, j]

    @device_function
    def advance(h: Array, steps: Steps, place: Place, step: int) -> None:
        k = cuda.local.array(keys, real)
        decays = cuda.local.array(keys, real)
        errors = cuda.local.array(SIDE, real)
        patches.load_values(errors, steps.v, place, step)
        strength = patches.load_gates(decays, steps, place, step)
        patches.load_keys(k, steps.k, place, step)
        patches.predict(errors, h, decays, k)
        patches.write(h, k, errors, strength)

    @device_function
    def step_back(
        d_h: Array, d_skip: Array, h: Array, steps: Steps, d_out: Array, found: Found, place: Place, step: int
    ) -> None:
        """`h` is the state before the step."""
        rows = cuda.local.array((6, keys), real)
        q, k, decays, d_q, d_k, d_g = rows[0], rows[1], rows[2], rows[3], rows[4], rows[5]
        columns = cuda.local.array((4, SIDE), real)
        errors, d_o, d_v, skip = columns[0], columns[1], columns[2], columns[3]
        size = steps.v.shape[3]
        patches.load_values(errors, steps.v, place, step)
        patches.load_values(d_o, d_out, place, step)
        load_skip(skip, steps.skip, place, size)
        strength = patches.load_gates(decays, steps, place, step)
        key_scale = patches.load_keys(k, steps.k, place, step)
        query_scale = patches.load_keys(q, steps.q, place, step)
        for i in unrolled(keys):
            d_q[i] = d_k[i] = d_g[i] = 0
        for j in unrolled(SIDE):
            d_skip[j] += d_o[j] * errors[j]
        patches.predict(errors, h, decays, k)

        d_strength = real(0)
        for j in unrolled(SIDE):
            written = strength * errors[j]
            d_read = real(steps.scale) * d_o[j]
            d_written = real(0)
            for i in unrolled(keys):
                d_q[i] += query_scale * d_read * (h[i, j] + k[i] * written)
                d_h[i, j] += q[i] * d_read
                d_written += k[i] * d_h[i, j]
            d_written = patches.over_keys(d_written)
            d_strength += d_written * errors[j]
            d_error = strength * d_written
            d_v[j] = d_error + skip[j] * d_o[j]
            for i in unrolled(keys):
                d_k[i] += key_scale * written * d_h[i, j]
                if delta:
                    d_k[i] -= key_scale * d_error * h[i, j]
                    d_h[i, j] -= k[i] * d_error
                d_g[i if per_key else 0] += d_h[i, j] * h[i, j]
                d_h[i, j] *= decays[i]

        part = place.head * ceil_div(size, strip_values) + place.strip
        row, time, _ = index_at(place, step, part)
        patches.store_values(found.v, place, step, d_v)
        patches.store_keys(found.q, place, step, part, d_q)
        patches.store_keys(found.k, place, step, part, d_k)
        if per_key:
            patches.store_keys(found.g, place, step, part, d_g)
        else:
            store(found.g, (row, time, part, 0), patches.over_values(patches.over_keys(d_g[0])), lane_id() == 0)
        store(found.strength, (row, time, part, 0), patches.over_values(d_strength), lane_id() == 0)

    def matrix_steps_back(
        steps: Steps, start: Array, d_out: Array, d_finish: Array, found: Found,
        checkpoints: Array, history: Array, sequences: Sequences,
    ) -> None:  # fmt: skip
        """A warp owns a strip of one head's state through one sequence, and its own part of the two scratch arrays."""
        _, _, heads, size = d_out.shape
        place = place_of(steps, sequences, patches.own(heads, size))
        sequence, length = place.whole.sequence, place.whole.steps
        if sequence >= sequences.seqs:
            return
        span = history.shape[1]
        spans = div32(length + span - 1, span)
        marks = checkpoints[first_chunk_id(sequences, sequence, span) :, place.head, place.strip, :, :, lane_id()]
        states = history[sequence, :, place.head, place.strip, :, :, lane_id()]
        h = cuda.local.array((keys, SIDE), real)
        d_h = cuda.local.array((keys, SIDE), real)
        d_skip = cuda.local.array(SIDE, real)
        clear(d_skip, SIDE)
        patches.load_state(h, start, place)
        for n in range(spans):
            copy(marks[n], h)
            for step in range(n * span, (n + 1) * span if n + 1 < spans else 0):
                advance(h, steps, place, step)

        patches.load_state(d_h, d_finish, place)
        for n in range(spans - 1, -1, -1):
            first = n * span
            count = min(length - first, span)
            copy(h, marks[n])
            for i in range(count):
                copy(states[i], h)
                advance(h, steps, place, first + i)
            for i in range(count - 1, -1, -1):
                copy(h, states[i])
                step_back(d_h, d_skip, h, steps, d_out, found, place, first + i)
        patches.store_state(found.start, place, d_h)
        count = size - place.value if place.key_lane == 0 else 0
        store_run(found.skip, (sequence, place.head, place.value), d_skip, axis=2, count=count, size=SIDE)

    return Kernel(matrix_steps_back, max_warps=WARPS)


def backward(
    device: Device,
    rule: Rule,
    problem: Problem,
    sequences: Sequences,
    cotangents: Sequence[Array],
    gradients: Gradients,
    acc_dtype: str,
) -> None:
    d_out, d_final_state = cotangents
    batch, time, heads, size = problem.v.shape
    keys, seqs = problem.k.shape[3], sequences.seqs
    layout = Layout.of(device, rule, problem, acc_dtype, (gradients.start, d_final_state), d_out, gradients.v)
    strips = ceil_div(size, layout.strip)
    span = min(max(math.isqrt(batch * time // max(seqs, 1)), 1), LONGEST_SPAN)
    patches = heads, strips, layout.keys, SIDE, WARP
    checkpoints = device.scratch((sequences.chunks(span), *patches), acc_dtype)
    history = device.scratch((seqs, span, *patches), acc_dtype)

    widths = keys, keys, keys if layout.per_key else 1, 1
    parts = [device.scratch((batch, time, heads * strips, width), acc_dtype) for width in widths]
    d_skip = None if problem.skip is None else device.scratch((seqs, heads, size), acc_dtype)
    start, d_finish, d_start = (layout.view(device, each) for each in (problem.start, d_final_state, gradients.start))
    found = Found._make([*parts, gradients.v, d_start, d_skip])
    arguments = Steps.of(problem), start, d_out, d_finish, found, checkpoints, history, sequences
    device.launch(backward_kernel, layout, ceil_div(seqs * heads * strips, WARPS), WARPS, *arguments)

    add_parts(device, gradients.q, found.q, sequences, acc_dtype, problem.q if rule.normalize else None)
    add_parts(device, gradients.k, found.k, sequences, acc_dtype, problem.k if rule.normalize else None)
    for total, own in ((gradients.g, found.g), (gradients.strength, found.strength)):
        if total is not None and len(total.shape) == 3:
            total = device.view(total, (*total.shape, 1), (*total.strides, total.itemsize))
        add_parts(device, total, own, sequences, acc_dtype)
    add_many(device, gradients.skip, d_skip, acc_dtype)
