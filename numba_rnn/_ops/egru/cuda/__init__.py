"""The event-based GRU on a GPU or in the emulator: library products before and after one kernel for the time loop."""

from typing import Any

from ...._algorithms.persistent import plan
from ...._algorithms.persistent.plan import WARPS, Team, Workspace, padded
from ...._algorithms.sums import add_groups
from ...._core.dtypes import name_of
from ...._core.sequences import Sequences
from ...._cuda.language import VECTOR_BYTES, Array, Machine
from ...._cuda.language.matrix import operand_type, stored_type
from ...._cuda.language.views import in_vectors, permuted, sliced, unflattened
from ..contract import Inputs, Options, Outputs
from .backward_pass import SUMS, Findings, Record, backward_kernel
from .clipping import clipping_factor
from .copies import copy
from .forward_pass import forward_kernel
from .thread_layout import ROWS_AT_ONCE, shapes

LONGEST_SUM = 2**15  # the steps that one product sums; beyond that its rounding shows


class Operands:
    """x and its weight as aligned matrices of the operands' type, with each gate's units padded with zeros."""

    def __init__(self, machine: Machine, inputs: Inputs, sequences: Sequences, number: str) -> None:
        self.machine, self.inputs, self.sequences, self.number = machine, inputs, sequences, number
        x, (batch, time, size), self.hidden = inputs.x, inputs.x.shape, inputs.thr.shape[0]
        self.operand = operand_type(name_of(x.dtype), number, machine)
        self.stored, self.pitch, self.steps = stored_type(self.operand), padded(self.hidden), batch * time

        dense = size > 0 and x.strides[1:] == (size * x.itemsize, x.itemsize) and x.strides[0] == time * x.strides[1]
        usable = dense and name_of(x.dtype) == self.stored and in_vectors(machine, VECTOR_BYTES // x.itemsize, x)
        self.x = x if usable and sequences.lengths is None else self.for_each_step(padded(size))
        if self.x is not x:
            copy(machine, self.x, x, number, sequences)
        self.kernel = machine.scratch((self.x.shape[2], 3 * self.pitch), self.stored, zeroed=self.x.shape[2] > size)
        copy(machine, self.by_gate(sliced(machine, self.kernel, 0, 0, size)), self.by_gate(inputs.kernel), number)

    def for_each_step(self, columns: int) -> Array:
        shape = *self.inputs.x.shape[:2], columns
        return self.machine.scratch(shape, self.stored, zeroed=self.sequences.lengths is not None)

    def by_gate(self, array: Array, gates: int = 3) -> Array:
        return unflattened(self.machine, array, len(array.shape) - 1, gates, array.shape[-1] // gates)

    def columns(self, array: Array, first: int = 0, end: int | None = None) -> Array:
        """An array with a row for each step as a matrix, or those of its gates from `first` to `end`."""
        matrix = self.machine.view(
            array, (self.steps, array.shape[2]), (array.shape[2] * array.itemsize, array.itemsize)
        )
        return matrix if end is None else self.gates(matrix, first, end)

    def gates(self, matrix: Array, first: int, end: int) -> Array:
        return sliced(self.machine, matrix, 1, first * self.pitch, end * self.pitch)

    def teams(self, transposed: bool) -> tuple[Team, Workspace, int]:
        machine, weight = self.machine, self.by_gate(self.inputs.recurrent_kernel)
        weight = machine.view(weight, (1, 1, *weight.shape), (0, 0, *weight.strides))
        matrix = permuted(machine, weight, 0, 3, 4, 1, 2) if transposed else weight
        return plan.prepare(machine, matrix, shapes(self.operand), self.operand, self.number, 1, self.sequences.seqs)

    def sum_over_steps(self, out: Array, left: Array, right: Array) -> None:
        for first in range(0, self.steps, LONGEST_SUM):
            tall, wide = (sliced(self.machine, factor, 0, first, first + LONGEST_SUM) for factor in (left, right))
            self.machine.multiply(out, permuted(self.machine, tall, 1, 0), wide, self.operand, adds=first > 0)


def forward(
    inputs: Inputs, sequences: Sequences, options: Options, outputs: Any, saved: Any, number: str, machine: Machine
) -> None:
    if not sequences.seqs:
        return
    call, [gates] = Operands(machine, inputs, sequences, number), saved
    if gates is None:
        gates = machine.scratch((*inputs.x.shape[:2], 3 * call.pitch), number)
    if call.steps:
        machine.multiply(call.columns(gates, 0, 3), call.columns(call.x), call.kernel, call.operand)
    team, space, blocks = call.teams(transposed=False)
    read = inputs._replace(x=None, kernel=None, recurrent_kernel=None)
    arguments = read, call.by_gate(gates, gates.shape[2] // call.pitch), Outputs(*outputs), space, sequences
    machine.launch(forward_kernel, team, blocks, WARPS, *arguments, 1 - options.zoneout)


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
    call, (gates, y, h, output_gate) = Operands(machine, inputs, sequences, number), saved
    d_gates, d_state = call.for_each_step(4 * call.pitch), machine.scratch((3, sequences.seqs, call.hidden), number)
    sums = machine.scratch((1, SUMS, call.hidden), number, zeroed=not sequences.seqs)
    if sequences.seqs:
        team, space, blocks = call.teams(transposed=True)
        shares = machine.scratch((blocks // space.members * ROWS_AT_ONCE, *sums.shape[1:]), number)
        record = Record(call.by_gate(gates, 4), h, output_gate, inputs.thr, inputs.zoneout_mask, inputs.initial_h)
        arrays = record, Outputs(*cotangents), Findings(call.by_gate(d_gates, 4), d_state, shares), space, sequences
        machine.launch(backward_kernel, team, blocks, WARPS, *arrays, 1 - options.zoneout, *options[:2])
        by_team = machine.scratch((blocks // space.members, *sums.shape[1:]), number)
        add_groups(machine, by_team, shares, 0, number)  # a round of its own, so that the teams' threads share the work
        add_groups(machine, sums, by_team, 0, number)

    if gradients.x.size:
        d_x = gradients.x if call.x is inputs.x else call.for_each_step(call.x.shape[2])
        transposed = permuted(machine, call.kernel, 1, 0)
        machine.multiply(call.columns(d_x), call.columns(d_gates, 0, 3), transposed, call.operand)
        if d_x is not gradients.x:
            copy(machine, gradients.x, d_x, number, sequences)
    _deliver(call, gradients, options.max_grad_norm, *_weight_gradients(call, d_gates, y), sums, d_state)


def _weight_gradients(call: Operands, d_gates: Array, y: Array) -> tuple[Array, Array]:
    """Padded. To save memory, the first takes the place of the weight's copy, and each step's earlier y that of Ag."""
    machine, pitch, reuses = call.machine, call.pitch, call.stored == call.number and call.steps > 0
    d_kernel = call.kernel if reuses else machine.scratch(call.kernel.shape, call.number, zeroed=not call.steps)
    d_recurrent = machine.scratch((pitch, 3 * pitch), call.number, zeroed=not call.steps)
    call.sum_over_steps(d_kernel, call.columns(call.x), call.columns(d_gates, 0, 3))

    earlier = sliced(machine, d_gates, 2, 2 * pitch, 3 * pitch)
    copy(machine, earlier, y, call.number, call.sequences, lag=1, first=call.inputs.initial_y)
    call.sum_over_steps(call.gates(d_recurrent, 0, 2), call.columns(d_gates, 2, 3), call.columns(d_gates, 0, 2))
    call.sum_over_steps(call.gates(d_recurrent, 2, 3), call.columns(d_gates, 2, 3), call.columns(d_gates, 3, 4))
    return d_kernel, d_recurrent


def _deliver(
    call: Operands, gradients: Inputs, limit: float, d_kernel: Array, d_recurrent: Array, sums: Array, d_state: Array
) -> None:
    """Clips, drops the padding, and rounds to each gradient's type."""
    machine, factor = call.machine, None
    if limit > 0:
        counted = [machine.view(array, array.shape[1:], array.strides[1:]) for array in (sums, d_state)]
        factor = clipping_factor(machine, [d_kernel, d_recurrent, *counted], limit, call.number)

    def lifted(array: Array) -> Array:
        missing = 3 - len(array.shape)
        return machine.view(array, (*[1] * missing, *array.shape), (*[0] * missing, *array.strides))

    targets = *map(call.by_gate, gradients[1:5]), gradients.thr, *gradients[-3:]
    sources = [call.by_gate(d_kernel), call.by_gate(d_recurrent)]
    sources += [sliced(machine, sums, 1, first, first + 3) for first in range(0, SUMS, 3)]
    sources += [sliced(machine, d_state, 0, part, part + 1) for part in range(3)]
    for target, source in zip(targets, sources, strict=True):
        if target is not None:
            copy(machine, lifted(target), source, call.number, factor=factor)
