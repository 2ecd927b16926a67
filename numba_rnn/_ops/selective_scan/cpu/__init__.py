"""The selective scan on the CPU: brings the arrays to the working type, and runs the kernels on several threads."""

import math
from typing import Any

import numpy as np

from ...._core.dtypes import real_type
from ...._core.sequences import Sequences
from ...._cpu.memory import deliver, source, target
from ...._cpu.threads import Threads
from ..contract import CHECKPOINT_STEPS, Inputs, Options, with_groups
from .kernels import WIDTH, Settings, backward_kernel, forward_kernel


def forward(
    inputs: Inputs, sequences: Sequences, options: Options, outputs: Any, saved: Any, acc_dtype: str, device: Threads
) -> None:
    (y, final_state), (checkpoints,) = outputs, saved
    kernel = forward_kernel(acc_dtype, inputs.B.ndim == 2, inputs.C.ndim == 2)
    initial_state = source(inputs.initial_state, final_state.shape, acc_dtype)
    targets = target(y, y.shape, real_type(acc_dtype)), target(final_state, final_state.shape, acc_dtype)
    settings = _settings(inputs, sequences, options)
    kept = target(checkpoints, (0, 0, 0), acc_dtype)
    _run(device, kernel, settings, inputs, sequences, acc_dtype, initial_state, *targets, kept)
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
    d_y, d_final_state = cotangents
    (checkpoints,) = saved
    real = real_type(acc_dtype)
    batch, time, channels = inputs.u.shape
    states = inputs.A.shape[1]
    constant = (inputs.B.ndim == 2, inputs.C.ndim == 2)
    state_shape = (sequences.seqs, channels, states)
    settings = _settings(inputs, sequences, options)

    sources = source(d_final_state, state_shape, acc_dtype), checkpoints, source(d_y, inputs.u.shape, real)
    d_u = target(gradients.u, (), real)
    d_delta = target(gradients.delta, (), real)
    d_z = target(gradients.z, (0, 0, 0), real)
    d_initial = target(gradients.initial_state, state_shape, acc_dtype)
    step_partials = np.zeros((2, settings.blocks, batch, time, states), acc_dtype)
    channel_partials = np.empty((sequences.seqs, channels, 2 + states * (3 if any(constant) else 1)), acc_dtype)
    targets = d_u, d_delta, d_z, d_initial, step_partials, channel_partials
    _run(device, backward_kernel(acc_dtype, *constant), settings, inputs, sequences, acc_dtype, *sources, *targets)

    sums = channel_partials.sum(0)
    d_A, *d_constants = np.split(sums[:, 2:], [states, 2 * states], axis=1)
    d_B, d_C = (
        d_constant if matrix.ndim == 2 else _sum_by_group(partials, matrix.shape)
        for matrix, d_constant, partials in zip((inputs.B, inputs.C), d_constants, step_partials, strict=True)
    )
    values = Inputs(d_u, d_delta, d_A, d_B, d_C, sums[:, 0], d_z, sums[:, 1], d_initial)
    for gradient, value in zip(gradients, values, strict=True):
        deliver(gradient, value)


def _settings(inputs: Inputs, sequences: Sequences, options: Options) -> Settings:
    spans = math.lcm(*(matrix.shape[2] for matrix in (inputs.B, inputs.C) if matrix.ndim == 4))
    span = inputs.u.shape[2] // spans
    blocks = spans * -(-span // WIDTH)
    return Settings(-1 if sequences.reverse else 1, span, blocks, options.delta_softplus, inputs.z is not None)


def _run(
    device: Threads, kernel: Any, settings: Settings, inputs: Inputs, sequences: Sequences, acc_dtype: str, *rest: Any
) -> None:
    u, delta, A, B, C, D, z, delta_bias, _ = with_groups(inputs)
    real = real_type(acc_dtype)
    u, delta, z = (source(array, u.shape, real) for array in (u, delta, z))
    D, delta_bias = (source(array, u.shape[2:], real)[:, None] for array in (D, delta_bias))
    A, B, C = (source(array, (), acc_dtype) for array in (A, B, C))
    arguments = settings, sequences.spans(CHECKPOINT_STEPS), u, delta, A, B, C, D, z, delta_bias, *rest
    device.run(kernel, sequences.seqs * settings.blocks, u.size * A.shape[1], *arguments)


def _sum_by_group(partials: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    groups = shape[2] if len(shape) == 4 else 1
    totals = partials.reshape(groups, len(partials) // groups, *partials.shape[1:]).sum(1)
    return np.moveaxis(totals, 0, 2).reshape(shape)
