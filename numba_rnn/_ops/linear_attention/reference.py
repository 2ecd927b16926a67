"""The two ops by way of `numba_rnn_reference`."""

from typing import Any

from numba_rnn_reference import gated_delta_rule, gated_linear_attention

from ..._core.sequences import Sequences
from .contract import Inputs, Options


def forward(
    inputs: Inputs, sequences: Sequences, options: Options, outputs: Any, saved: Any, acc_dtype: str, device: Any
) -> None:
    module, arguments = _chosen(inputs, sequences, options)
    for output, value in zip(outputs, module.forward(**arguments), strict=True):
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
    module, arguments = _chosen(inputs, sequences, options)
    for name, value in module.backward(*cotangents, **arguments).items():
        getattr(gradients, name)[...] = value


def _chosen(inputs: Inputs, sequences: Sequences, options: Options) -> tuple[Any, dict[str, Any]]:
    arguments = inputs._asdict() | sequences.keywords() | dict(scale=options.scale(inputs.q.shape[3]))
    del arguments["erase"]
    if inputs.beta is not None:
        return gated_delta_rule, arguments | dict(normalize_qk=options.normalize_qk)
    del arguments["beta"]
    return gated_linear_attention, arguments
