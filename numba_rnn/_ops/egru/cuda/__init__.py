"""The event-based GRU on a GPU or in the emulator: library products before and after one kernel for the time loop."""

from typing import Any

from ...._algorithms.persistent import plan
from ...._algorithms.persistent.plan import WARPS, BlockGroup, Workspace, padded
from ...._algorithms.sums import add_groups
from ...._core.dtypes import name_of
from ...._core.sequences import Sequences
from ...._cuda.language import VECTOR_BYTES, Array, Device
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

    def __init__(self, device: Device, inputs: Inputs, sequences: Sequences, acc_dtype: str) -> None:
        self.device = device
        self.inputs = inputs
        self.sequences = sequences
        self.acc_dtype = acc_dtype
        x = inputs.x
        batch, time, size = inputs.x.shape
        self.hidden = inputs.thr.shape[0]
        self.operand = operand_type(name_of(x.dtype), acc_dtype, device)
        self.stored = stored_type(self.operand)
        self.pitch = padded(self.hidden)
        self.steps = batch * time

        dense = size > 0 and x.strides[1:] == (size * x.itemsize, x.itemsize) and x.strides[0] == time * x.strides[1]
        usable = dense and name_of(x.dtype) == self.stored and in_vectors(device, VECTOR_BYTES // x.itemsize, x)
        self.x = x if usable and sequences.lengths is None else self.for_each_step(padded(size))
        if self.x is not x:
            copy(device, self.x, x, acc_dtype, sequences)
        self.kernel = device.scratch((self.x.shape[2], 3 * self.pitch), self.stored, zeroed=self.x.shape[2] > size)
        copy(device, self.by_gate(sliced(device, self.kernel, 0, 0, size)), self.by_gate(inputs.kernel), acc_dtype)

    def for_each_step(self, columns: int) -> Array:
        shape = *self.inputs.x.shape[:2], columns
        return self.device.scratch(shape, self.stored, zeroed=self.sequences.lengths is not None)

    def by_gate(self, array: Array, gates: int = 3) -> Array:
        return unflattened(self.device, array, len(array.shape) - 1, gates, array.shape[-1] // gates)

    def columns(self, array: Array, first: int = 0, end: int | None = None) -> Array:
        """An array with a row for each step as a matrix, or those of its gates from `first` to `end`."""
        matrix = self.device.view(
            array, (self.steps, array.shape[2]), (array.shape[2] * array.itemsize, array.itemsize)
        )
        return matrix if end is None else self.gates(matrix, first, end)

    def gates(self, matrix: Array, first: int, end: int) -> Array:
        return sliced(self.device, matrix, 1, first * self.pitch, end * self.pitch)

    def groups(self, transposed: bool) -> tuple[BlockGroup, Workspace, int]:
        device = self.device
        weight = self.by_gate(self.inputs.recurrent_kernel)
        weight = device.view(weight, (1, 1, *weight.shape), (0, 0, *weight.strides))
        matrix = permuted(device, weight, 0, 3, 4, 1, 2) if transposed else weight
        choices = shapes(self.operand, device.capability)
        return plan.prepare(device, matrix, choices, self.operand, self.acc_dtype, 1, self.sequences.seqs)

    def sum_over_steps(self, out: Array, left: Array, right: Array) -> None:
        for first in range(0, self.steps, LONGEST_SUM):
            tall, wide = (sliced(self.device, factor, 0, first, first + LONGEST_SUM) for factor in (left, right))
            self.device.multiply(out, permuted(self.device, tall, 1, 0), wide, self.operand, adds=first > 0)


def forward(
    inputs: Inputs, sequences: Sequences, options: Options, outputs: Any, saved: Any, acc_dtype: str, device: Device
) -> None:
    if not sequences.seqs:
        return
    call = Operands(device, inputs, sequences, acc_dtype)
    [gates] = saved
    if gates is None:
        gates = device.scratch((*inputs.x.shape[:2], 3 * call.pitch), acc_dtype)
    if call.steps:
        device.multiply(call.columns(gates, 0, 3), call.columns(call.x), call.kernel, call.operand)
    group, space, blocks = call.groups(transposed=False)
    read = inputs._replace(x=None, kernel=None, recurrent_kernel=None)
    arguments = read, call.by_gate(gates, gates.shape[2] // call.pitch), Outputs(*outputs), space, sequences
    device.launch(forward_kernel, group, blocks, WARPS, *arguments, 1 - options.zoneout)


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
    call = Operands(device, inputs, sequences, acc_dtype)
    gates, y, h, output_gate = saved
    d_gates = call.for_each_step(4 * call.pitch)
    d_state = device.scratch((3, sequences.seqs, call.hidden), acc_dtype)
    sums = device.scratch((1, SUMS, call.hidden), acc_dtype, zeroed=not sequences.seqs)
    if sequences.seqs:
        group, space, blocks = call.groups(transposed=True)
        shares = device.scratch((blocks // space.members * ROWS_AT_ONCE, *sums.shape[1:]), acc_dtype)
        record = Record(call.by_gate(gates, 4), h, output_gate, inputs.thr, inputs.zoneout_mask, inputs.initial_h)
        arrays = record, Outputs(*cotangents), Findings(call.by_gate(d_gates, 4), d_state, shares), space, sequences
        device.launch(backward_kernel, group, blocks, WARPS, *arrays, 1 - options.zoneout, *options[:2])
        by_group = device.scratch((blocks // space.members, *sums.shape[1:]), acc_dtype)
        add_groups(
            device, by_group, shares, 0, acc_dtype
        )  # a round of its own, so that the block groups' threads share the work
        add_groups(device, sums, by_group, 0, acc_dtype)

    if gradients.x.size:
        d_x = gradients.x if call.x is inputs.x else call.for_each_step(call.x.shape[2])
        transposed = permuted(device, call.kernel, 1, 0)
        device.multiply(call.columns(d_x), call.columns(d_gates, 0, 3), transposed, call.operand)
        if d_x is not gradients.x:
            copy(device, gradients.x, d_x, acc_dtype, sequences)
    _deliver(call, gradients, options.max_grad_norm, *_weight_gradients(call, d_gates, y), sums, d_state)


def _weight_gradients(call: Operands, d_gates: Array, y: Array) -> tuple[Array, Array]:
    """Padded. To save memory, the first takes the place of the weight's copy, and each step's earlier y that of Ag."""
    device = call.device
    pitch = call.pitch
    reuses = call.stored == call.acc_dtype and call.steps > 0
    d_kernel = call.kernel if reuses else device.scratch(call.kernel.shape, call.acc_dtype, zeroed=not call.steps)
    d_recurrent = device.scratch((pitch, 3 * pitch), call.acc_dtype, zeroed=not call.steps)
    call.sum_over_steps(d_kernel, call.columns(call.x), call.columns(d_gates, 0, 3))

    earlier = sliced(device, d_gates, 2, 2 * pitch, 3 * pitch)
    copy(device, earlier, y, call.acc_dtype, call.sequences, lag=1, first=call.inputs.initial_y)
    call.sum_over_steps(call.gates(d_recurrent, 0, 2), call.columns(d_gates, 2, 3), call.columns(d_gates, 0, 2))
    call.sum_over_steps(call.gates(d_recurrent, 2, 3), call.columns(d_gates, 2, 3), call.columns(d_gates, 3, 4))
    return d_kernel, d_recurrent


def _deliver(
    call: Operands, gradients: Inputs, limit: float, d_kernel: Array, d_recurrent: Array, sums: Array, d_state: Array
) -> None:
    """Clips, drops the padding, and rounds to each gradient's type."""
    device, factor = call.device, None
    if limit > 0:
        counted = [device.view(array, array.shape[1:], array.strides[1:]) for array in (sums, d_state)]
        factor = clipping_factor(device, [d_kernel, d_recurrent, *counted], limit, call.acc_dtype)

    def lifted(array: Array) -> Array:
        missing = 3 - len(array.shape)
        return device.view(array, (*[1] * missing, *array.shape), (*[0] * missing, *array.strides))

    targets = *map(call.by_gate, gradients[1:5]), gradients.thr, *gradients[-3:]
    sources = [call.by_gate(d_kernel), call.by_gate(d_recurrent)]
    sources += [sliced(device, sums, 1, first, first + 3) for first in range(0, SUMS, 3)]
    sources += [sliced(device, d_state, 0, part, part + 1) for part in range(3)]
    for target, source in zip(targets, sources, strict=True):
        if target is not None:
            copy(device, lifted(target), source, call.acc_dtype, factor=factor)
