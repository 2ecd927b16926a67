"""The scans by way of `numba_rnn_reference`."""

from typing import Any

import numpy as np

import numba_rnn_reference

from ..._core.sequences import Sequences
from .contract import LinearInputs, Options


def forward(
    inputs: Any, sequences: Sequences, options: Options, outputs: Any, saved: Any, acc_dtype: str, device: Any
) -> None:
    values = getattr(numba_rnn_reference, options.recurrence).forward(**_arguments(inputs, sequences, options))
    for output, value in zip(outputs, values if isinstance(values, tuple) else [values], strict=True):
        output[...] = value


def backward(
    inputs: Any,
    sequences: Sequences,
    options: Options,
    saved: Any,
    cotangents: Any,
    gradients: Any,
    acc_dtype: str,
    device: Any,
) -> None:
    reference = getattr(numba_rnn_reference, options.recurrence)
    d_y = np.zeros(inputs.x.shape) if cotangents[0] is None else cotangents[0]
    for name, value in reference.backward(d_y, *cotangents[1:], **_arguments(inputs, sequences, options)).items():
        getattr(gradients, name)[...] = value


def _arguments(inputs: Any, sequences: Sequences, options: Options) -> dict[str, Any]:
    own = dict(lengths=sequences.lengths) if isinstance(inputs, LinearInputs) else dict(axis=options.axis)
    return inputs._asdict() | own | dict(cu_seqlens=sequences.cu_seqlens, reverse=sequences.reverse)
