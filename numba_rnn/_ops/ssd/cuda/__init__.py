"""Mamba-2's scan on a GPU or in the emulator. C is the query, B the key, u the value and dt the strength."""

from typing import Any

from ...._algorithms import matrix_state
from ...._algorithms.chunked.problem import Gradients, Problem, Rule
from ...._core.dtypes import name_of
from ...._core.sequences import Sequences
from ...._cuda.language import Array, Device
from ...._cuda.language.views import permuted
from ..contract import Inputs, Options
from . import gates

RULE = Rule(gates.gate)


def forward(
    inputs: Inputs, sequences: Sequences, options: Options, outputs: Any, saved: Any, acc_dtype: str, device: Device
) -> None:
    y, final_state = outputs
    given = _problem(device, inputs, options), sequences, (y, _keys_down(device, final_state)), saved
    matrix_state.forward(device, RULE, *given, options.algorithm, acc_dtype)


def backward(
    inputs: Inputs,
    sequences: Sequences,
    options: Options,
    saved: Any,
    cotangents: Any,
    gradients: Inputs,
    acc_dtype: str,
    device: Device,
) -> None:
    d_y, d_final_state = cotangents
    problem = _problem(device, inputs, options)._replace(z=None)
    if inputs.z is not None:
        ungated = device.scratch(inputs.u.shape, problem.dtype)
        matrix_state.forward(device, RULE, problem, sequences, (ungated, None), [None], options.algorithm, acc_dtype)
        d_y = matrix_state.or_zeros(device, d_y, problem)
        d_y = gates.through_silu(device, ungated, inputs.z, d_y, gradients.z, sequences, acc_dtype)

    batch, time, heads = inputs.delta.shape
    d_g, d_dt = (permuted(device, device.scratch((batch, heads, time), acc_dtype), 0, 2, 1) for _ in range(2))
    d_start = _keys_down(device, gradients.initial_state)
    found = Gradients(gradients.C, gradients.B, gradients.u, d_g, d_dt, d_start, gradients.D)
    cotangents = d_y, _keys_down(device, d_final_state)
    matrix_state.backward(device, RULE, problem, sequences, saved, cotangents, found, options.algorithm, acc_dtype)
    gates.through_step_size(device, problem.gates, d_g, d_dt, gradients, sequences, acc_dtype)


def _keys_down(device: Device, state: Array) -> Array:
    return None if state is None else permuted(device, state, 0, 1, 3, 2)


def _problem(device: Device, inputs: Inputs, options: Options) -> Problem:
    u, delta, A, B, C, D, z, delta_bias, initial_state = inputs
    skip = D if D is None or len(D.shape) == 2 else device.view(D, u.shape[2:], (D.strides[0], 0))
    own = gates.Gates(delta, A, delta_bias, options.delta_softplus, options.low, options.high)
    return Problem(C, B, u, own, None, _keys_down(device, initial_state), 1.0, name_of(u.dtype), skip, z)
