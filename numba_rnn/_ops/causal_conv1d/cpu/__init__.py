"""The causal convolution on the CPU. Its kernels take rows of contiguous channels, so other orders are copied."""

from typing import Any

import numpy as np

from ...._core.sequences import Sequences
from ...._cpu.memory import deliver, source, target
from ...._cpu.threads import Threads
from ..contract import Inputs, Options
from .kernels import BAND, backward_kernel, forward_kernel


def forward(
    inputs: Inputs, sequences: Sequences, options: Options, outputs: Any, saved: Any, acc_dtype: str, device: Threads
) -> None:
    y = _rows_target(outputs[0], acc_dtype)
    state = _state(inputs.initial_state, inputs, sequences, acc_dtype)
    _run(device, forward_kernel, inputs, sequences, options, acc_dtype, state, y)
    deliver(outputs[0], y)
    deliver(outputs[1], state.mT)


def backward(
    inputs: Inputs,
    sequences: Sequences,
    options: Options,
    saved: Any,
    cotangents: Any,
    gradients: Inputs,
    acc_dtype: str,
    device: Threads,
) -> None:
    channels, width = inputs.weight.shape
    state = _state(inputs.initial_state, inputs, sequences, acc_dtype)
    d_state = _state(cotangents[1], inputs, sequences, acc_dtype)
    d_y = _rows(cotangents[0], inputs.x.shape, acc_dtype)
    d_x = _rows_target(gradients.x, acc_dtype)
    sums = np.zeros((sequences.seqs, width + 1, channels))
    _run(device, backward_kernel, inputs, sequences, options, acc_dtype, state, d_y, d_x, d_state, sums)
    totals = sums.sum(0)
    for gradient, value in zip(gradients, (d_x, totals[:width].T, totals[width], d_state.mT), strict=True):
        deliver(gradient, value)


def _rows(array: Any, shape: tuple[int, ...], acc_dtype: str) -> np.ndarray:
    values = source(array, shape, acc_dtype)
    return values if values.strides[2] == values.itemsize else np.ascontiguousarray(values)


def _rows_target(array: np.ndarray, acc_dtype: str) -> np.ndarray:
    return target(array, (), acc_dtype) if array.strides[2] == array.itemsize else np.zeros(array.shape, acc_dtype)


def _state(array: Any, inputs: Inputs, sequences: Sequences, acc_dtype: str) -> np.ndarray:
    """A copy, as (seqs, width - 1, channels)."""
    channels, width = inputs.weight.shape
    return source(array, (sequences.seqs, channels, width - 1), acc_dtype).mT.copy(order="C")


def _run(
    device: Threads, kernel: Any, inputs: Inputs, sequences: Sequences, options: Options, acc_dtype: str, *rest: Any
) -> None:
    channels = len(inputs.weight)
    x = _rows(inputs.x, (), acc_dtype)
    taps = np.vstack([source(inputs.weight, (), acc_dtype).T, source(inputs.bias, (channels,), acc_dtype)])
    settings = sequences.spans(1), -1 if sequences.reverse else 1, options.silu
    tasks = sequences.seqs * -(-channels // BAND)
    device.run(kernel(acc_dtype), tasks, x.size, *settings, x, np.ascontiguousarray(taps), *rest)
