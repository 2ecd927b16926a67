"""Chooses and launches the RNN's kernels."""

import math
from typing import Any

from ...._algorithms.persistent import plan
from ...._algorithms.sums import add_groups
from ...._core.dtypes import name_of
from ...._core.sequences import Sequences
from ...._cuda.language import Array, Machine
from ...._cuda.language.matrix import QUADS, operand_type
from ...._cuda.language.views import in_vectors, permuted, unflattened
from ..contract import Inputs, Loop, Options
from . import narrow, weight
from .cell import Cell
from .narrow import Narrow, narrow_kernel
from .wide import Wide, shapes, wide_kernel

LONGEST_SHARE = 2**15  # in steps. Tensor cores round their sums towards zero, which shows in much longer ones.


def forward(
    inputs: Inputs, sequences: Sequences, options: Options, outputs: Any, saved: Any, number: str, machine: Machine
) -> None:
    loop = Loop(inputs.x, None, inputs.initial_state, *outputs)
    _run(machine, loop, inputs.weight, sequences, math.inf, number)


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
    y, shares_inputs = inputs.x, gradients.x.shape != inputs.x.shape
    d_x = machine.scratch(y.shape, name_of(y.dtype), sequences.lengths is not None) if shares_inputs else gradients.x
    loop = Loop(cotangents[0], y, cotangents[1], d_x, gradients.initial_state)
    _run(machine, loop, permuted(machine, inputs.weight, 0, 2, 1), sequences, options.limit, number)
    if shares_inputs:
        add_groups(machine, gradients.x, d_x, 2, number)
    if gradients.weight.size:
        _weight_gradient(machine, gradients.weight, inputs, d_x, sequences, number)


def _run(machine: Machine, loop: Loop, matrix: Array, sequences: Sequences, limit: float, number: str) -> None:
    _, _, heads, size = loop.results.shape
    if sequences.seqs * heads * size == 0:
        return
    operand = operand_type(name_of(loop.results.dtype), number, machine)
    aligned = in_vectors(machine, 4, loop.given, loop.y, loop.results)
    cell = Cell(loop.y is not None, limit < math.inf, number, operand, aligned)
    rest = sequences, 1 if loop.given is None else heads // loop.given.shape[2], limit
    if size <= narrow.LARGEST[operand]:
        variant = Narrow.of(cell, size)
        machine.launch(
            narrow_kernel, variant, -(-sequences.seqs // variant.sequences) * heads, variant.warps, loop, matrix, *rest
        )
    else:
        matrix = unflattened(machine, unflattened(machine, matrix, 2, 1, size), 1, 1, size)
        team, space, blocks = plan.prepare(machine, matrix, shapes(cell), operand, number, heads, sequences.seqs)
        machine.launch(wide_kernel, Wide(cell, team), blocks, plan.WARPS, loop, space, *rest)


def _weight_gradient(
    machine: Machine, gradient: Array, inputs: Inputs, d_x: Array, sequences: Sequences, number: str
) -> None:
    y, (batch, time, heads, size) = inputs.x, inputs.x.shape
    operand, width = operand_type(name_of(y.dtype), number, machine), 2 if size <= 16 else 4
    tiles = heads * (-(-size // (QUADS * width))) ** 2
    # As many shares as fill the card once, each with several chunks, so that uneven ones even out.
    shares = max(machine.multiprocessors * weight.WARPS * weight.MIN_BLOCKS // tiles, 1)
    chunk_steps = 256 if batch * time >= 1024 * shares else 64
    slots = sequences.slots(chunk_steps)
    shares = max(min(max(shares, batch * time // LONGEST_SHARE), slots), 1)

    partials = machine.scratch((heads * shares, size, size), number)
    by_head = machine.view(partials, (heads, shares, size, size), (shares * partials.strides[0], *partials.strides))
    variant = weight.Outer(number, operand, in_vectors(machine, 4, y, d_x), width)
    arguments = y, d_x, inputs.initial_state, by_head, sequences, chunk_steps, slots
    machine.launch(weight.weight_kernel, variant, -(-tiles * shares // weight.WARPS), weight.WARPS, *arguments)
    add_groups(machine, gradient, partials, 0, number)
