"""The selective scan by way of `numba_rnn_reference`."""

from typing import Any

from numba_rnn_reference import selective_scan

from ..._core.sequences import Sequences
from .contract import Inputs, Options


def forward(
    inputs: Inputs, sequences: Sequences, options: Options, outputs: Any, saved: Any, acc_dtype: str, device: Any
) -> None:
    for output, value in zip(outputs, selective_scan.forward(**_arguments(inputs, sequences, options)), strict=True):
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
    for name, value in selective_scan.backward(*cotangents, **_arguments(inputs, sequences, options)).items():
        getattr(gradients, name)[...] = value


def _arguments(inputs: Inputs, sequences: Sequences, options: Options) -> dict[str, Any]:
    return inputs._asdict() | sequences.keywords() | dict(delta_softplus=options.delta_softplus)
