"""The event-based GRU on a GPU or in the emulator: library products before and after the persistent loop."""

from typing import Any

from ...._algorithms.copies import copy
from ...._algorithms.persistent import loop
from ...._algorithms.persistent.cell import Arrays, Cell, as_fields
from ...._algorithms.persistent.product import padded
from ...._algorithms.persistent.weight_gradient import sum_over_steps
from ...._core.dtypes import name_of
from ...._core.sequences import Sequences
from ...._cuda.language import VECTOR_BYTES, Array, Device
from ...._cuda.language.matrix import operand_type, stored_type
from ...._cuda.language.views import in_vectors, indexed, permuted, sliced, unflattened
from ..contract import Inputs, Options
from .cell import SAVED, SUMS, backward_cell, forward_cell
from .clipping import clipping_factor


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
        return self.device.scratch(shape, self.stored, zeroed=self.sequences.lengths is not None or not self.hidden)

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

    def fields(self, *arrays: Array) -> tuple[Array, ...]:
        """Each as one field of one head."""
        return tuple(as_fields(self.device, array) for array in arrays)

    def gate_fields(self, array: Array, gates: int) -> Array:
        return as_fields(self.device, self.by_gate(array, gates), len(array.shape) - 1)

    def run(self, cell: Cell, arrays: Arrays) -> Array:
        weight = as_fields(self.device, self.by_gate(self.inputs.recurrent_kernel), heads=None)
        return loop.run(self.device, cell, arrays, weight, self.operand, self.sequences, loop.Heads(1, self.hidden))

    def sum_over_steps(self, out: Array, left: Array, right: Array) -> None:
        sum_over_steps(self.device, out, left, right, self.operand)


def _kept(inputs: Inputs, options: Options) -> float:
    """What the cells add to the mask."""
    return 1 - options.zoneout if inputs.zoneout_mask is None else 0.0


def forward(
    inputs: Inputs, sequences: Sequences, options: Options, outputs: Any, saved: Any, acc_dtype: str, device: Device
) -> None:
    if not outputs[-1].size:
        return
    call = Operands(device, inputs, sequences, acc_dtype)
    [gates] = saved
    if gates is None:
        gates = device.scratch((*inputs.x.shape[:2], 3 * call.pitch), acc_dtype)
    if call.steps:
        device.multiply(call.columns(gates, 0, 3), call.columns(call.x), call.kernel, call.operand)
    fields = call.gate_fields(gates, gates.shape[2] // call.pitch)
    arrays = Arrays(
        reads=(fields, *call.fields(inputs.zoneout_mask)),
        writes=(*call.fields(*outputs[:4]), None if saved[0] is None else fields),
        start=call.fields(*inputs[-3:]),
        finish=call.fields(*outputs[4:]),
        constants=(
            call.gate_fields(inputs.bias, 3),
            call.gate_fields(inputs.recurrent_bias, 3),
            *call.fields(inputs.thr),
        ),
        settings=(_kept(inputs, options),),
    )
    call.run(forward_cell(acc_dtype), arrays)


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
    if d_state.size:
        arrays = Arrays(
            reads=(call.gate_fields(gates, SAVED), *call.fields(h, output_gate, inputs.zoneout_mask, *cotangents[:4])),
            writes=(call.gate_fields(d_gates, 4),),
            start=call.fields(*cotangents[4:]),
            finish=call.fields(*(indexed(device, d_state, 0, part) for part in range(3))),
            constants=call.fields(inputs.thr),
            settings=(_kept(inputs, options), *options[:2]),
        )
        sums = call.run(backward_cell(acc_dtype), arrays)
    else:
        sums = device.scratch((1, SUMS, call.hidden), acc_dtype, zeroed=True)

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

    def lifted(array: Array) -> Array:
        missing = 3 - len(array.shape)
        return device.view(array, (*[1] * missing, *array.shape), (*[0] * missing, *array.strides))

    def summed(first: int, end: int) -> Array:
        return sliced(device, sums, 1, first, end)

    if limit > 0:  # the two biases share their first two gradients, which count twice
        counted = [indexed(device, each, 0, 0) for each in (sums, summed(0, 2), d_state)]
        factor = clipping_factor(device, [d_kernel, d_recurrent, *counted], limit, call.acc_dtype)

    d_recurrent_bias = call.by_gate(gradients.recurrent_bias)
    deliveries = [
        (call.by_gate(gradients.kernel), call.by_gate(d_kernel)),
        (call.by_gate(gradients.recurrent_kernel), call.by_gate(d_recurrent)),
        (call.by_gate(gradients.bias), summed(0, 3)),
        (sliced(device, d_recurrent_bias, 0, 0, 2), summed(0, 2)),
        (sliced(device, d_recurrent_bias, 0, 2, 3), summed(3, 4)),
        (gradients.thr, summed(4, 5)),
        *((gradient, sliced(device, d_state, 0, part, part + 1)) for part, gradient in enumerate(gradients[-3:])),
    ]
    for target, source in deliveries:
        if target is not None:
            copy(device, lifted(target), source, call.acc_dtype, factor=factor)
