"""The RNN on the CPU: brings the arrays to the working type, and runs the kernels on several threads."""

import math
from typing import Any

import numpy as np

from ...._core.sequences import Sequences
from ...._cpu.memory import deliver, source, target
from ...._cpu.products import ROWS, in_panels, padded
from ...._cpu.threads import Threads
from ..contract import Inputs, Loop, Options
from .kernels import loop_kernel, weight_kernel

WEIGHT_TASKS = 16  # at least, whatever the number of threads, on which the order of a sum must not depend
SHARE_STEPS = 1024  # at least, for a share to be worth its own copy of the gradient


def forward(
    inputs: Inputs, sequences: Sequences, options: Options, outputs: Any, saved: Any, number: str, machine: Threads
) -> None:
    targets = [target(output, (), number) for output in outputs]
    x, start = source(inputs.x, (), number), source(inputs.initial_state, outputs[1].shape, number)
    _run(machine, Loop(x, x, start, *targets), inputs.weight, sequences, math.inf, backward=False)
    for output, value in zip(outputs, targets, strict=True):
        deliver(output, value)


def backward(
    inputs: Inputs,
    sequences: Sequences,
    options: Options,
    saved: Any,
    cotangents: Any,
    gradients: Inputs,
    number: str,
    machine: Threads,
) -> None:
    y, (batch, time, heads, size) = source(inputs.x, (), number), inputs.x.shape
    state_shape, shares_inputs = (sequences.seqs, heads, size), options.input_heads != heads
    d_x = np.zeros(y.shape, number) if shares_inputs else target(gradients.x, (), number)
    d_initial = target(gradients.initial_state, state_shape, number)
    loop = Loop(source(cotangents[0], y.shape, number), y, source(cotangents[1], state_shape, number), d_x, d_initial)
    _run(machine, loop, inputs.weight.swapaxes(1, 2), sequences, options.limit, backward=True)
    deliver(gradients.initial_state, d_initial)
    deliver(
        gradients.x,
        d_x.reshape(batch, time, options.input_heads, heads // options.input_heads, size).sum(3)
        if shares_inputs
        else d_x,
    )
    if not gradients.weight.size:
        return

    shares = max(min(WEIGHT_TASKS // heads, batch * time // SHARE_STEPS), 1)
    partials = np.zeros((heads, shares, size, padded(size, number)), number)
    arguments = (
        sequences.spans(1),
        -1 if sequences.reverse else 1,
        y,
        d_x,
        source(inputs.initial_state, state_shape, number),
    )
    machine.run(weight_kernel(number), heads * shares, y.size * (1 + size // 16), *arguments, partials)
    deliver(gradients.weight, partials.reshape(len(inputs.weight), -1, *partials.shape[2:]).sum(1)[..., :size])


def _run(machine: Threads, loop: Loop, weight: np.ndarray, sequences: Sequences, limit: float, backward: bool) -> None:
    if not loop.finish.size:
        return
    number, (seqs, heads, size) = loop.finish.dtype, loop.finish.shape
    panels, reverse = in_panels(weight, number), sequences.reverse != backward
    spans = sequences._replace(reverse=reverse).spans(1)
    with np.errstate(over="ignore"):
        settings = spans, np.argsort(-spans[:, 2], kind="stable"), -1 if reverse else 1, number.type(limit)
    work = loop.results.size * (1 + size // 16)
    machine.run(loop_kernel(number.name, backward), -(-seqs // ROWS) * heads, work, *settings, panels, *loop)
