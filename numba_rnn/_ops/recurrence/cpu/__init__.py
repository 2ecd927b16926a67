"""A user's recurrence on the CPU: brings the arrays to the working type, and runs the kernels on several threads."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ...._algorithms.persistent.cpu_weight_gradient import sum_outer_products
from ...._core.sequences import Sequences
from ...._cpu.memory import aligned, deliver, source, target
from ...._cpu.products import ROWS as FEWEST_ROWS
from ...._cpu.products import in_panels
from ...._cpu.threads import Threads
from ...._steps.derivatives import derive
from ..contract import Options
from ..directions import each_direction
from .kernels import ROWS, WIDTH, loop_kernel

UNWEIGHTED_UNITS = 4 * WIDTH  # of a task


def forward(
    inputs: Any, sequences: Sequences, options: Options, outputs: Any, saved: Any, acc_dtype: str, device: Threads
) -> None:
    kernel = loop_kernel(options.step, False, acc_dtype, False)
    for layout, given, (y, *final_state), (values,) in each_direction(options, sequences, inputs, outputs, saved):
        found = target(y, (), acc_dtype)
        results = found[:, :, None], target(values, (*y.shape[:2], 0, y.shape[2]), acc_dtype)
        state = np.array([source(part, final_state[0].shape, acc_dtype) for part in given[3:]])
        _run(device, kernel, given, layout, (source(given.x, (), acc_dtype),), results, state, backward=False)
        for output, value in zip((y, *final_state), (found, *state), strict=True):
            deliver(output, value)


def backward(
    inputs: Any,
    sequences: Sequences,
    options: Options,
    saved: Any,
    cotangents: Any,
    gradients: Any,
    acc_dtype: str,
    device: Threads,
) -> None:
    derived = derive(options.step)
    gates = derived.counts.r
    writes_d_r = derived.d_r != derived.d_x[:gates]
    kernel = loop_kernel(options.step, True, acc_dtype, writes_d_r)
    directions = each_direction(options, sequences, inputs, saved, cotangents, gradients)
    for layout, given, (values, y), (d_y, *d_final_state), wanted in directions:
        batch, time, hidden = y.shape
        state_shape = layout.seqs, hidden
        reads = (
            source(given.x if derived.backward_reads_x else None, (batch, time, 0, hidden), acc_dtype),
            source(values, (), acc_dtype),
            source(d_y, y.shape, acc_dtype)[:, :, None],
        )
        d_x = target(wanted.x, (), acc_dtype)
        d_r = np.empty((batch, time, gates * writes_d_r, hidden), acc_dtype)
        d_state = np.array([source(part, state_shape, acc_dtype) for part in d_final_state])
        sums = _run(device, kernel, given, layout, reads, (d_x, d_r), d_state, backward=True)
        for gradient, value in zip((wanted.x, *wanted[2:]), (d_x, sums.sum(1), *d_state), strict=True):
            deliver(gradient, value)

        if gates and hidden:
            _, heads, size, _ = given.weight.shape
            outputs = source(y, (), acc_dtype).reshape(batch, time, heads, size)
            start = source(given[3], state_shape, acc_dtype).reshape(layout.seqs, heads, size)
            d_gates = (d_r if writes_d_r else d_x)[:, :, :gates].reshape(batch, time, gates, heads, size)
            deliver(wanted.weight, sum_outer_products(device, outputs, d_gates, start, layout, heads))


def _run(
    device: Threads,
    kernel: Callable[..., None],
    inputs: Any,
    sequences: Sequences,
    given: tuple[np.ndarray, ...],
    results: tuple[np.ndarray, ...],
    state: np.ndarray,
    backward: bool,
) -> np.ndarray:
    """Takes arrays of (batch, time, fields, hidden). Returns the parameters' gradients, (count, seqs, hidden)."""
    _, seqs, hidden = state.shape
    constants = source(inputs.parameters, (0, hidden), state.dtype.name)
    sums = np.zeros((len(constants) * backward, seqs, hidden))
    if not state.size:
        return sums
    if inputs.weight is None or not len(inputs.weight):
        rows, size, panels = 1, UNWEIGHTED_UNITS, np.zeros((0, 0, 0, 0), state.dtype)
    else:
        gates, heads, size, _ = inputs.weight.shape
        matrices = inputs.weight.transpose(1, 2, 0, 3).reshape(heads, size, gates * size)
        panels = in_panels(matrices.mT if backward else matrices, state.dtype)
        # With one task for each thread, a thread that starts late would hold up the call.
        rows = ROWS if seqs * heads >= 2 * ROWS * device.count else FEWEST_ROWS
    reverse = sequences.reverse != backward
    spans = sequences._replace(reverse=reverse).spans(1)
    settings = spans, np.argsort(-spans[:, 2], kind="stable"), rows, -1 if reverse else 1, size, panels
    given, results = (tuple(np.moveaxis(each, 2, 0) for each in group) for group in (given, results))
    for each in given:
        each.flags.writeable = False  # so that all have one type
    work = given[0].shape[1] * given[0].shape[2] * (4 * hidden + panels.size // 16)
    tasks = -(-seqs // rows) * -(-hidden // size)
    _, panel_count, depth, panel = panels.shape
    scratch = (aligned((tasks, rows, columns), state.dtype) for columns in (depth, panel_count * panel))
    device.run(kernel, tasks, work, *settings, given, constants, results, state, sums, *scratch)
    return sums
