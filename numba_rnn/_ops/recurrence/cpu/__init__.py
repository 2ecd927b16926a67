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
from ...._steps.units import derive
from ..contract import Options, split, split_results
from ..directions import each_direction
from .kernels import ROWS, WIDTH, loop_kernel

UNWEIGHTED_UNITS = 4 * WIDTH  # of a task


def forward(
    inputs: Any, sequences: Sequences, options: Options, outputs: Any, saved: Any, acc_dtype: str, device: Threads
) -> None:
    kernel = loop_kernel(options.step, False, acc_dtype, False, len(split(inputs, options)[0]), options.shown)
    for layout, given, targets, (values,) in each_direction(options, sequences, inputs, outputs, saved):
        (xs, initial_state), (timed, final_state) = split(given, options), split_results(targets, options)
        batch, time, hidden = timed[0].shape
        found = [target(each, (), acc_dtype) for each in timed]
        y, *shown = (each[:, :, None] for each in found)
        results = y, target(values, (batch, time, 0, hidden), acc_dtype), *shown
        state = np.array([source(part, final_state[0].shape, acc_dtype) for part in initial_state])
        _run(device, kernel, given, layout, tuple(source(x, (), acc_dtype) for x in xs), results, state, backward=False)
        for output, value in zip((*timed, *final_state), (*found, *state), strict=True):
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
    writes_d_r = derived.d_r != derived.d_x[: min(gates, inputs.x.shape[2])]
    kernel = loop_kernel(options.step, True, acc_dtype, writes_d_r, len(split(inputs, options)[0]), options.shown)
    directions = each_direction(options, sequences, inputs, saved, cotangents, gradients)
    for layout, given, (values, y), own_cotangents, wanted in directions:
        batch, time, hidden = y.shape
        state_shape = layout.seqs, hidden
        xs, (of_xs, of_initial_state) = split(given, options)[0], split(wanted, options)
        d_timed, d_final_state = split_results(own_cotangents, options)
        reads = (
            *(source(x if derived.backward_reads_x else None, (batch, time, 0, hidden), acc_dtype) for x in xs),
            source(values, (), acc_dtype),
            *(source(each, y.shape, acc_dtype)[:, :, None] for each in d_timed),
        )
        d_xs = [target(gradient, x.shape, acc_dtype) for gradient, x in zip(of_xs, xs, strict=True)]
        d_r = np.empty((batch, time, gates * writes_d_r, hidden), acc_dtype)
        d_state = np.array([source(part, state_shape, acc_dtype) for part in d_final_state])
        sums = _run(device, kernel, given, layout, reads, (*d_xs, d_r), d_state, backward=True)
        targets = *of_xs, wanted.parameters, *of_initial_state
        for gradient, value in zip(targets, (*d_xs, sums.sum(1), *d_state), strict=True):
            deliver(gradient, value)

        if gates and hidden:
            _, heads, size, _ = given.weight.shape
            outputs = source(y, (), acc_dtype).reshape(batch, time, heads, size)
            start = source(given[3], state_shape, acc_dtype).reshape(layout.seqs, heads, size)
            d_gates = (d_r if writes_d_r else d_xs[0])[:, :, :gates].reshape(batch, time, gates, heads, size)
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
