"""The scans on the CPU: brings the arrays to the working type, and runs the kernels on several threads."""

import math
from typing import Any

import numpy as np

from ...._algorithms.scan import CHECKPOINT_STEPS
from ...._core.columns import host_view, is_densest
from ...._core.dtypes import working_type
from ...._core.sequences import Sequences
from ...._cpu.columns import RANK, WIDTH, run_on_columns
from ...._cpu.memory import deliver, source, target
from ...._cpu.threads import Threads
from ..contract import Options, in_columns, pair, shared_axes, with_gate
from .kernels import WIDEST, Settings, backward_kernel, forward_kernel

NARROW = 16  # columns in a task when the axis is contiguous, so that each is a stream of its own


def forward(
    inputs: Any, sequences: Sequences, options: Options, outputs: Any, saved: Any, acc_dtype: str, device: Threads
) -> None:
    a, x, initial = with_gate(inputs)
    y, final = pair(outputs)
    kept = pair(saved)
    a, x, initial = _sources(acc_dtype, a, x, initial)
    results = _targets(acc_dtype, y, final)
    along = [results[0], x, *kept]
    states = [initial, results[1]]
    sequences, (a, y, x, *kept_views, initial, final) = in_columns(
        sequences, options.axis, RANK, host_view, a, along, states
    )
    kernel = forward_kernel(options.recurrence, acc_dtype)
    settings = _settings(sequences, keeps=kept[0] is not None)
    _run(device, kernel, WIDEST, settings, sequences, y, *kept_views, final, x, a, initial)
    for output, value in zip(outputs, results, strict=False):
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
    gradients = with_gate(gradients)
    a, x, initial, d_y, d_final = _sources(acc_dtype, *with_gate(inputs), *pair(cotangents))
    gate_gradient, x_gradient, initial_gradient = _targets(acc_dtype, *gradients)
    shared = () if a is None else shared_axes(a, x.shape)
    steady = 1 in shared
    packed = sequences.cu_seqlens is not None
    if steady:
        gate_gradient = np.empty((1, sequences.seqs, *x.shape[2:]) if packed else (len(x), 1, *x.shape[2:]), acc_dtype)
    elif shared:
        gate_gradient = np.zeros_like(x_gradient)

    d_a = None if a is None else gate_gradient[(None,) * (x.ndim - gate_gradient.ndim)]
    along = [x_gradient, d_a, x, d_y, *pair(saved)]
    states = [initial_gradient, initial, d_final]
    sequences, (a, d_x, d_a, x, d_y, *kept, d_initial, initial, d_final) = in_columns(
        sequences, options.axis, RANK, host_view, a, along, states
    )
    kernel = backward_kernel(options.recurrence, acc_dtype)
    settings = _settings(sequences, steady=steady)
    _run(device, kernel, WIDTH, settings, sequences, d_x, d_a, d_initial, x, a, initial, *kept, d_y, d_final)

    if shared:
        with np.errstate(invalid="ignore"):
            gate_gradient = gate_gradient.sum(shared, working_type([acc_dtype, "float64"])).reshape(gradients.a.shape)
    for gradient, value in zip(gradients, (gate_gradient, x_gradient, initial_gradient), strict=True):
        deliver(gradient, value)


def _sources(acc_dtype: str, *arrays: Any) -> list[Any]:
    return [None if array is None else source(array, (), acc_dtype) for array in arrays]


def _targets(acc_dtype: str, *arrays: Any) -> list[Any]:
    return [None if array is None else target(array, (), acc_dtype) for array in arrays]


def _settings(sequences: Sequences, keeps: bool = False, steady: bool = False) -> Settings:
    return Settings(-1 if sequences.reverse else 1, sequences.cu_seqlens is not None, keeps, steady)


def _run(
    device: Threads, kernel: Any, widest: int, settings: Settings, sequences: Sequences, model: Any, *others: Any
) -> None:
    """An array that is None becomes one number, seen at every index: zero to read, or a place to throw writes."""
    shape = (*model.shape[:-1], max(sequences.time, sequences.seqs))
    arrays = [host_view(np.zeros(1, model.dtype), shape, (0,) * len(shape)) if a is None else a for a in others]
    width = NARROW if is_densest(model, model.ndim - 1) else widest
    while width > WIDTH and sequences.seqs * math.prod(model.shape[1:-1]) < device.count * width:
        width //= 2
    run_on_columns(device, kernel, sequences.seqs, width, (settings, sequences.spans(CHECKPOINT_STEPS)), model, *arrays)
