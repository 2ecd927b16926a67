"""The causal convolution by way of `numba_rnn_reference`."""

from typing import Any

from numba_rnn_reference import causal_conv1d

from ..._core.sequences import Sequences
from .contract import Inputs, Options


def forward(
    inputs: Inputs, sequences: Sequences, options: Options, outputs: Any, saved: Any, acc_dtype: str, device: Any
) -> None:
    for output, value in zip(outputs, causal_conv1d.forward(**_arguments(inputs, sequences, options)), strict=True):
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
    for name, value in causal_conv1d.backward(*cotangents, **_arguments(inputs, sequences, options)).items():
        getattr(gradients, name)[...] = value


def _arguments(inputs: Inputs, sequences: Sequences, options: Options) -> dict[str, Any]:
    return inputs._asdict() | sequences.keywords() | dict(activation="silu" if options.silu else None)
