"""The RNN by way of `numba_rnn_reference`."""

from typing import Any

from numba_rnn_reference import rnn

from ..._core.sequences import Sequences
from .contract import Inputs, Options


def forward(
    inputs: Inputs, sequences: Sequences, options: Options, outputs: Any, saved: Any, acc_dtype: str, device: Any
) -> None:
    for output, value in zip(outputs, rnn.forward(**inputs._asdict(), **sequences.keywords()), strict=True):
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
    arguments = inputs._replace(x=gradients.x)._asdict() | sequences.keywords()
    for name, value in rnn.backward(*cotangents, **arguments, gradient_clipping=options.limit, y=inputs.x).items():
        getattr(gradients, name)[...] = value
