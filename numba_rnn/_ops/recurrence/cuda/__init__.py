"""A user's recurrence on a GPU or in the emulator: one kernel for the time loop, and then the weight's gradient."""

from typing import Any

from ...._algorithms.copies import copy
from ...._algorithms.persistent import loop, unweighted
from ...._algorithms.persistent.cell import Arrays, Cell, as_fields
from ...._algorithms.persistent.weight_gradient import sum_outer_products, sum_over_steps
from ...._algorithms.sums import add_groups
from ...._core.dtypes import name_of
from ...._core.sequences import Sequences
from ...._cuda.language import Array, Device
from ...._cuda.language.matrix import KINDS, operand_type, stored_type
from ...._cuda.language.views import indexed, permuted, sliced, unflattened
from ...._steps.units import derive
from ..contract import Options, split, split_results
from .cell import cell_of

LIBRARY_SIZE = 256  # from this size of head on, or with one or two heads, cuBLAS finds the weight's gradient faster


class Pass:
    """What both directions know of a call."""

    def __init__(self, device: Device, inputs: Any, sequences: Sequences, options: Options, acc_dtype: str) -> None:
        self.device = device
        self.inputs = inputs
        self.sequences = sequences
        self.bidirectional = options.bidirectional
        self.acc_dtype = acc_dtype
        if options.precision:
            device.tf32 = options.precision == "tf32"
        self.operand = operand_type(name_of(inputs.x.dtype), acc_dtype, device)
        self.gates = derive(options.step).counts.r
        self.rounds = self.gates > 0 and self.operand in KINDS
        self.heads: int = inputs.weight.shape[1] if self.gates else 1
        self.size = inputs.x.shape[3] // self.heads

    def fields(self, array: Array, axis: int | None = None) -> Array:
        has_fields = array is not None and (axis is None or array.shape[axis])
        return as_fields(self.device, array, axis, self.heads) if has_fields else None

    def run(self, cell: Cell, reads: Any, writes: Any, start: Any, finish: Any) -> Array:
        """Gives the cell's sums."""
        start, finish = (tuple(map(self.fields, parts)) for parts in (start, finish))
        arrays = Arrays(reads, writes, start, finish, constants=(self.fields(self.inputs.parameters, 0),))
        if not self.gates:
            return unweighted.run(self.device, cell, arrays, self.sequences, self.size)
        weight = permuted(self.device, self.inputs.weight, 1, 2, 0, 3)
        heads = loop.Heads(self.heads, self.size, bidirectional=int(self.bidirectional))
        return loop.run(self.device, cell, arrays, weight, self.operand, self.sequences, heads)

    def for_each_step(self, like: Array, *sizes: int) -> Array:
        """Scratch for operands, whose batch and time lie in memory as those of `like` do. Padding holds zeros."""
        outer = (1, 0) if like.strides[0] < like.strides[1] else (0, 1)
        shape = *(like.shape[axis] for axis in outer), *sizes
        array = self.device.scratch(shape, stored_type(self.operand), zeroed=self.sequences.lengths is not None)
        return permuted(self.device, array, *outer, *range(2, len(shape)))

    def sequences_of(self, head: int) -> Sequences:
        mirrored = self.bidirectional and 2 * head >= self.heads
        return self.sequences._replace(reverse=self.sequences.reverse != mirrored)


def forward(
    inputs: Any, sequences: Sequences, options: Options, outputs: Any, saved: Any, acc_dtype: str, device: Device
) -> None:
    timed, final_state = split_results(outputs, options)
    if final_state[0].size:
        call = Pass(device, inputs, sequences, options, acc_dtype)
        xs, initial_state = split(inputs, options)
        cell = cell_of(options.step, False, acc_dtype, call.rounds, _counts(xs), options.shown)
        writes = call.fields(timed[0]), call.fields(saved[0], 2), *map(call.fields, timed[1:])
        call.run(cell, tuple(call.fields(x, 2) for x in xs), writes, initial_state, final_state)


def _counts(xs: list[Array]) -> tuple[int, ...]:
    return tuple(x.shape[2] for x in xs)


def backward(
    inputs: Any,
    sequences: Sequences,
    options: Options,
    saved: Any,
    cotangents: Any,
    gradients: Any,
    acc_dtype: str,
    device: Device,
) -> None:
    values, y = saved
    if not sequences.seqs * y.shape[2]:
        _clear(device, gradients.weight, acc_dtype)
        _clear(device, gradients.parameters, acc_dtype)
        return
    call = Pass(device, inputs, sequences, options, acc_dtype)
    derived = derive(options.step)
    # Where a step only adds each r to an x, as the LSTM does, their gradients are the same array.
    shares_d_x = derived.d_r == derived.d_x[: min(call.gates, inputs.x.shape[2])] and name_of(y.dtype) == stored_type(
        call.operand
    )
    writes_d_r = call.gates > 0 and not shares_d_x
    d_r = call.for_each_step(y, call.gates, y.shape[2]) if writes_d_r else None

    xs, (d_xs, d_initial_state) = split(inputs, options)[0], split(gradients, options)
    d_timed, d_final_state = split_results(cotangents, options)
    of_x = (call.fields(x if derived.backward_reads_x else None, 2) for x in xs)
    reads = *of_x, call.fields(values, 2), *map(call.fields, d_timed)
    writes = *(as_fields(device, d_x, 2, call.heads) for d_x in d_xs), call.fields(d_r, 2)
    cell = cell_of(options.step, True, acc_dtype, call.rounds, _counts(xs), options.shown, writes_d_r)
    sums = call.run(cell, reads, writes, d_final_state, d_initial_state)
    if sums is not None:
        add_groups(device, as_fields(device, gradients.parameters, heads=None), sums, 0, acc_dtype)
    if not y.size:
        _clear(device, gradients.weight, acc_dtype)
    elif call.gates:
        by_library = call.heads <= 2 or call.size >= LIBRARY_SIZE or call.bidirectional
        find = _weight_gradient_by_library if by_library else _weight_gradient_of_small_heads
        find(call, gradients.weight, y, d_r if writes_d_r else sliced(device, gradients.x, 2, 0, call.gates))


def _clear(device: Device, gradient: Array, acc_dtype: str) -> None:
    if gradient is not None:
        add_groups(device, gradient, device.scratch(gradient.shape, acc_dtype, zeroed=True), 0, acc_dtype)


def _weight_gradient_by_library(call: Pass, gradient: Array, y: Array, d_r: Array) -> None:
    device = call.device
    gates, heads, size, _ = gradient.shape
    hidden = heads * size
    earlier = call.for_each_step(d_r, size)
    steps = y.shape[0] * y.shape[1]

    def columns(array: Array, first: int, count: int) -> Array:
        """Of a dense array, as a matrix with a row for each step."""
        pitch = min(array.strides[axis] for axis in range(2) if array.shape[axis] > 1 or steps == 1)
        return device.view(array, (steps, count), (pitch, array.itemsize), first * array.itemsize)

    found = device.scratch((heads * size, gates * size), call.acc_dtype)
    together = gates if heads == 1 else 1  # the gates of one head lie side by side only if it is the only one
    for head in range(heads):
        own = head * size, (head + 1) * size
        first = None if call.inputs[3] is None else sliced(device, call.inputs[3], 1, *own)
        copy(device, earlier, sliced(device, y, 2, *own), call.acc_dtype, call.sequences_of(head), lag=1, first=first)
        for gate in range(0, gates, together):
            out = sliced(device, sliced(device, found, 0, *own), 1, gate * size, (gate + together) * size)
            right = columns(d_r, gate * hidden + own[0], together * size)
            sum_over_steps(device, out, columns(earlier, 0, size), right, call.operand)
    by_gate = permuted(device, unflattened(device, found, 1, gates, size), 1, 0, 2)
    heads_as_rows = device.view(gradient, by_gate.shape, (gradient.strides[0], *gradient.strides[2:]))
    copy(device, heads_as_rows, by_gate, call.acc_dtype)


def _weight_gradient_of_small_heads(call: Pass, gradient: Array, y: Array, d_r: Array) -> None:
    device = call.device

    def by_head(array: Array) -> Array:
        return None if array is None else unflattened(device, array, len(array.shape) - 1, call.heads, call.size)

    start = by_head(call.inputs[3])
    for gate in range(call.gates):
        target = indexed(device, gradient, 0, gate)
        d_gate = by_head(indexed(device, d_r, 2, gate))
        sum_outer_products(device, target, by_head(y), d_gate, start, call.sequences, call.operand, call.acc_dtype)
