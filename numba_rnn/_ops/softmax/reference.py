"""Softmax by way of `numba_rnn_reference`."""

from typing import Any

import numpy as np

from numba_rnn_reference import softmax

from ..._core.sequences import Sequences
from .contract import Inputs, Options


def forward(
    inputs: Inputs, sequences: Sequences, options: Options, outputs: Any, saved: Any, acc_dtype: str, device: Any
) -> None:
    outputs[0][...] = softmax.forward(inputs.x, options.axis)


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
    with np.errstate(divide="ignore"):
        logits = np.log(inputs.x.astype(np.float64))  # these have the same softmax as the input had
    gradients.x[...] = 0 if cotangents[0] is None else softmax.backward(cotangents[0], logits, options.axis)["x"]
