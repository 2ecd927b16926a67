"""The two ops on a GPU or in the emulator."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ..._algorithms import matrix_state
from ..._core.sequences import Sequences
from ..._cuda.language import Array, Device, Index, Scalar, device_function
from ..._cuda.language.primitives import load
from .contract import Inputs, Options, gradients_of, problem_of, rule_of


@functools.cache
def _gate(acc_dtype: str) -> Callable[..., Any]:
    real = np.dtype(acc_dtype).type

    @device_function
    def strength_of(beta: Array, index: Index, valid: bool) -> Scalar:
        return real(1) if beta is None else real(load(beta, index, valid))

    @device_function
    def gate(gates: tuple[Array, Array], index: Index, valid: bool) -> tuple[Scalar, Scalar]:
        return real(load(gates[0], index, valid)), strength_of(gates[1], index, valid)

    return gate


def forward(
    inputs: Inputs, sequences: Sequences, options: Options, outputs: Any, saved: Any, acc_dtype: str, device: Device
) -> None:
    given = problem_of(inputs, options), sequences, outputs, saved
    matrix_state.forward(device, rule_of(inputs, options, _gate), *given, options.algorithm, acc_dtype)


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
    given = problem_of(inputs, options), sequences, saved, cotangents, gradients_of(gradients)
    matrix_state.backward(device, rule_of(inputs, options, _gate), *given, options.algorithm, acc_dtype)
