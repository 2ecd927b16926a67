"""Mamba-2's scan by way of `numba_rnn_reference`."""

from typing import Any

from numba_rnn_reference import ssd

from ..._core.sequences import Sequences
from .contract import Inputs, Options


def forward(
    inputs: Inputs, sequences: Sequences, options: Options, outputs: Any, saved: Any, acc_dtype: str, device: Any
) -> None:
    for output, value in zip(outputs, ssd.forward(**_arguments(inputs, sequences, options)), strict=True):
        output[...] = value


def backward(
    inputs: Inputs,
    sequences: Sequences,
    options: Options,
    saved: Any,
    cotangents: Any,
    gradients: Inputs,
    acc_dtype: str,
    device: Any,
) -> None:
    for name, value in ssd.backward(*cotangents, **_arguments(inputs, sequences, options)).items():
        getattr(gradients, name)[...] = value


def _arguments(inputs: Inputs, sequences: Sequences, options: Options) -> dict[str, Any]:
    settings = dict(delta_softplus=options.delta_softplus, delta_limit=(options.low, options.high))
    return inputs._asdict() | sequences.keywords() | settings
