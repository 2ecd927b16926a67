"""Gated slot attention by way of `numba_rnn_reference`."""

from typing import Any

from numba_rnn_reference import gated_slot_attention

from ..._core.sequences import Sequences
from ..._cpu.memory import deliver
from .contract import Inputs, Options


def forward(
    inputs: Inputs, sequences: Sequences, options: Options, outputs: Any, saved: Any, acc_dtype: str, device: Any
) -> None:
    o, state = gated_slot_attention.forward(*inputs[:5], **_keywords(inputs, sequences, options))
    for output, value in zip(outputs, (o, *state), strict=True):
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
    d_o, *d_state = cotangents
    found = gated_slot_attention.backward(d_o, d_state, *inputs[:5], **_keywords(inputs, sequences, options))
    for gradient, value in zip(gradients, (*map(found.get, "qkvsg"), *found["initial_state"]), strict=True):
        deliver(gradient, value)


def _keywords(inputs: Inputs, sequences: Sequences, options: Options) -> dict[str, Any]:
    return sequences.keywords() | dict(scale=options.scale(inputs.q.shape[3]), initial_state=inputs[5:])
