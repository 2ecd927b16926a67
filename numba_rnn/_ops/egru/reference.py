"""The event-based GRU by way of `numba_rnn_reference`."""

from typing import Any

from numba_rnn_reference import egru

from ..._core.sequences import Sequences
from ..._cpu.memory import deliver
from .contract import Inputs, Options


def forward(
    inputs: Inputs, sequences: Sequences, options: Options, outputs: Any, saved: Any, acc_dtype: str, device: Any
) -> None:
    timed, state = egru.forward(*inputs[:6], **_keywords(inputs, sequences, options))
    for output, value in zip(outputs, (*timed, *state), strict=True):
        deliver(output, value)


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
    found = egru.backward(cotangents[:4], cotangents[4:], *inputs[:6], **_keywords(inputs, sequences, options))
    for gradient, value in zip(gradients, (*map(found.get, Inputs._fields[:7]), *found["initial_state"]), strict=True):
        deliver(gradient, value)


def _keywords(inputs: Inputs, sequences: Sequences, options: Options) -> dict[str, Any]:
    return sequences.keywords() | options._asdict() | dict(zoneout_mask=inputs.zoneout_mask, initial_state=inputs[7:])
