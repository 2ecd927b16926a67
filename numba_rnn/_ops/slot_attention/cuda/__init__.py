"""Gated slot attention on a GPU or in the emulator: chooses the form."""

from typing import Any

from ...._core.sequences import Sequences
from ...._cuda.language import Machine
from ..contract import Inputs, Options
from . import chunked, means, recurrent, token

SHORTEST_CHUNKED = 8  # steps of the average sequence; below that a chunk would be nearly empty


def forward(
    inputs: Inputs, sequences: Sequences, options: Options, outputs: Any, saved: Any, number: str, machine: Machine
) -> None:
    form = _form(inputs, sequences, options, number, machine)
    if options.algorithm == "auto" and sequences.time == 1 and inputs.s.size:
        form = token
    if inputs.g is None:
        inputs = means.with_gates(machine, inputs, sequences, number)
    form.forward(machine, inputs, sequences, options.scale(inputs.q.shape[3]), outputs, saved[0], number)


def backward(
    inputs: Inputs,
    sequences: Sequences,
    options: Options,
    saved: Any,
    cotangents: Any,
    gradients: Inputs,
    number: str,
    machine: Machine,
) -> None:
    form, d_s, ungated = _form(inputs, sequences, options, number, machine), gradients.s, inputs.g is None
    if ungated:
        inputs = means.with_gates(machine, inputs, sequences, number)
        gradients = gradients._replace(s=machine.scratch(d_s.shape, number), g=machine.scratch(d_s.shape, number))
    if cotangents[0] is None:
        shape = (*inputs.q.shape[:3], inputs.v.shape[3])
        zeros = machine.scratch(shape[3:], str(inputs.q.dtype), zeroed=True)
        cotangents = machine.view(zeros, shape, (0, 0, 0, zeros.itemsize)), *cotangents[1:]
    form.backward(machine, inputs, sequences, options.scale(inputs.q.shape[3]), saved[0], cotangents, gradients, number)
    if ungated:
        means.gather_gradient(machine, d_s, inputs, gradients, sequences, number)


def _form(inputs: Inputs, sequences: Sequences, options: Options, number: str, machine: Machine) -> Any:
    obstacle = chunked.obstacle(machine, number)
    if options.algorithm == "chunked" and obstacle:
        raise ValueError(f"algorithm is 'chunked', but {obstacle}; expected 'recurrent' or 'auto'")
    if options.algorithm == "recurrent" or obstacle or not (inputs.q.size and inputs.v.size and inputs.s.size):
        return recurrent
    long_enough = inputs.q.shape[0] * sequences.time >= SHORTEST_CHUNKED * sequences.seqs
    return chunked if long_enough or options.algorithm == "chunked" else recurrent
