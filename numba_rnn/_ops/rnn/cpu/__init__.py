"""The RNN on the CPU: brings the arrays to the working type, and runs the kernels on several threads."""

import math
from typing import Any

import numpy as np

from ...._algorithms.persistent.cpu_weight_gradient import sum_outer_products
from ...._core.sequences import Sequences
from ...._cpu.memory import deliver, source, target
from ...._cpu.products import ROWS, in_panels
from ...._cpu.threads import Threads
from ..contract import Inputs, Loop, Options
from .kernels import loop_kernel


def forward(
    inputs: Inputs, sequences: Sequences, options: Options, outputs: Any, saved: Any, acc_dtype: str, device: Threads
) -> None:
    targets = [target(output, (), acc_dtype) for output in outputs]
    x = source(inputs.x, (), acc_dtype)
    start = source(inputs.initial_state, outputs[1].shape, acc_dtype)
    _run(device, Loop(x, x, start, *targets), inputs.weight, sequences, math.inf, backward=False)
    for output, value in zip(outputs, targets, strict=True):
        deliver(output, value)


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
    y = source(inputs.x, (), acc_dtype)
    batch, time, heads, size = inputs.x.shape
    state_shape = (sequences.seqs, heads, size)
    shares_inputs = options.input_heads != heads
    d_x = np.zeros(y.shape, acc_dtype) if shares_inputs else target(gradients.x, (), acc_dtype)
    d_initial = target(gradients.initial_state, state_shape, acc_dtype)
    loop = Loop(
        source(cotangents[0], y.shape, acc_dtype), y, source(cotangents[1], state_shape, acc_dtype), d_x, d_initial
    )
    _run(device, loop, inputs.weight.swapaxes(1, 2), sequences, options.limit, backward=True)
    deliver(gradients.initial_state, d_initial)
    deliver(
        gradients.x,
        d_x.reshape(batch, time, options.input_heads, heads // options.input_heads, size).sum(3)
        if shares_inputs
        else d_x,
    )
    if gradients.weight.size:
        start = source(inputs.initial_state, state_shape, acc_dtype)
        [d_weight] = sum_outer_products(device, y, d_x[:, :, None], start, sequences, len(inputs.weight))
        deliver(gradients.weight, d_weight)


def _run(device: Threads, loop: Loop, weight: np.ndarray, sequences: Sequences, limit: float, backward: bool) -> None:
    if not loop.finish.size:
        return
    acc_dtype = loop.finish.dtype
    seqs, heads, size = loop.finish.shape
    panels = in_panels(weight, acc_dtype)
    reverse = sequences.reverse != backward
    spans = sequences._replace(reverse=reverse).spans(1)
    with np.errstate(over="ignore"):
        settings = spans, np.argsort(-spans[:, 2], kind="stable"), -1 if reverse else 1, acc_dtype.type(limit)
    work = loop.results.size * (1 + size // 16)
    device.run(loop_kernel(acc_dtype.name, backward), -(-seqs // ROWS) * heads, work, *settings, panels, *loop)
