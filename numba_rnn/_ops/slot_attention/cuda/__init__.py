"""Gated slot attention on a GPU or in the emulator: chooses the form."""

from typing import Any

from ...._core.sequences import Sequences
from ...._cuda.language import Device
from ..contract import Inputs, Options
from . import chunked, means, recurrent, token

SHORTEST_CHUNKED = 8  # steps of the average sequence; below that a chunk would be nearly empty


def forward(
    inputs: Inputs, sequences: Sequences, options: Options, outputs: Any, saved: Any, acc_dtype: str, device: Device
) -> None:
    form = _form(inputs, sequences, options, acc_dtype, device)
    if options.algorithm == "auto" and sequences.time == 1 and inputs.s.size:
        form = token
    if inputs.g is None:
        inputs = means.with_gates(device, inputs, sequences, acc_dtype)
    form.forward(device, inputs, sequences, options.scale(inputs.q.shape[3]), outputs, saved[0], acc_dtype)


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
    form = _form(inputs, sequences, options, acc_dtype, device)
    d_s = gradients.s
    ungated = inputs.g is None
    if ungated:
        inputs = means.with_gates(device, inputs, sequences, acc_dtype)
        gradients = gradients._replace(s=device.scratch(d_s.shape, acc_dtype), g=device.scratch(d_s.shape, acc_dtype))
    if cotangents[0] is None:
        shape = (*inputs.q.shape[:3], inputs.v.shape[3])
        zeros = device.scratch(shape[3:], str(inputs.q.dtype), zeroed=True)
        cotangents = device.view(zeros, shape, (0, 0, 0, zeros.itemsize)), *cotangents[1:]
    form.backward(
        device, inputs, sequences, options.scale(inputs.q.shape[3]), saved[0], cotangents, gradients, acc_dtype
    )
    if ungated:
        means.gather_gradient(device, d_s, inputs, gradients, sequences, acc_dtype)


def _form(inputs: Inputs, sequences: Sequences, options: Options, acc_dtype: str, device: Device) -> Any:
    obstacle = chunked.obstacle(device, acc_dtype)
    if options.algorithm == "chunked" and obstacle:
        raise ValueError(f"algorithm is 'chunked', but {obstacle}; expected 'recurrent' or 'auto'")
    if options.algorithm == "recurrent" or obstacle or not (inputs.q.size and inputs.v.size and inputs.s.size):
        return recurrent
    long_enough = inputs.q.shape[0] * sequences.time >= SHORTEST_CHUNKED * sequences.seqs
    return chunked if long_enough or options.algorithm == "chunked" else recurrent
