"""Mamba-2's scan on the CPU. C is the query, B the key, u the value and dt the strength."""

from typing import Any

import numpy as np

from ..._algorithms.chunked.problem import Gradients, Problem, Rule
from ..._algorithms.recurrent import cpu
from ..._core.sequences import Sequences
from ..._cpu.memory import deliver, source
from ..._cpu.threads import Threads
from .contract import Inputs, Options


def forward(
    inputs: Inputs, sequences: Sequences, options: Options, outputs: Any, saved: Any, acc_dtype: str, device: Threads
) -> None:
    y, final_state = outputs
    problem, _ = _problem(inputs, sequences, options, acc_dtype)
    cpu.forward(device, Rule(), problem, sequences, (y, final_state.mT), acc_dtype)


@np.errstate(all="ignore")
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
    problem, slope = _problem(inputs, sequences, options, acc_dtype)
    if inputs.z is not None:
        ungated = np.zeros(inputs.u.shape, acc_dtype)
        cpu.forward(device, Rule(), problem._replace(z=None), sequences, (ungated, None), acc_dtype)
        z, d_y = (
            cpu.unpadded(source(each, ungated.shape, acc_dtype), sequences, acc_dtype) for each in (inputs.z, d_y)
        )
        opening = 1 / (1 + np.exp(-z))
        deliver(gradients.z, d_y * ungated * opening * (1 + z * (1 - opening)))
        d_y = d_y * z * opening

    d_g, d_dt = np.zeros((2, *inputs.delta.shape), acc_dtype)
    found = Gradients(
        gradients.C, gradients.B, gradients.u, d_g, d_dt, _keys_down(gradients.initial_state), gradients.D
    )
    cpu.backward(device, Rule(), problem, sequences, (d_y, _keys_down(d_final_state)), found, acc_dtype)
    d_delta = slope * (d_dt + d_g * inputs.A.astype(acc_dtype))
    deliver(gradients.delta, d_delta)
    deliver(gradients.delta_bias, d_delta.sum((0, 1), np.float64))
    deliver(gradients.A, (d_g * problem.gates[1]).sum((0, 1), np.float64))


def _keys_down(state: Any) -> Any:
    return None if state is None else state.mT


@np.errstate(all="ignore")
def _problem(inputs: Inputs, sequences: Sequences, options: Options, acc_dtype: str) -> tuple[Problem, np.ndarray]:
    """The problem, and the derivative of dt."""
    u, delta, A, B, C, D, z, delta_bias, initial_state = inputs
    raw = cpu.unpadded(delta, sequences, acc_dtype) + source(delta_bias, A.shape, acc_dtype)
    free, slope = (np.logaddexp(0, raw), 1 / (1 + np.exp(-raw))) if options.delta_softplus else (raw, np.ones_like(raw))
    dt = free.clip(options.low, options.high)
    skip = None if D is None else D if D.ndim == 2 else D[:, None]
    problem = Problem(C, B, u, (dt * A.astype(acc_dtype), dt), None, _keys_down(initial_state), 1, acc_dtype, skip, z)
    return problem, np.where((free < options.low) | (free > options.high), 0, slope)
