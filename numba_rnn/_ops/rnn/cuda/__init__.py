"""Chooses and launches the RNN's kernels."""

import math
from typing import Any

from ...._algorithms.persistent.weight_gradient import sum_outer_products
from ...._algorithms.sums import add_groups
from ...._core.dtypes import name_of
from ...._core.sequences import Sequences
from ...._cuda.language import Array, Device
from ...._cuda.language.matrix import operand_type
from ...._cuda.language.views import in_vectors, permuted
from ..contract import Inputs, Loop, Options
from . import narrow, wide
from .cell import Cell
from .narrow import Narrow, narrow_kernel


def forward(
    inputs: Inputs, sequences: Sequences, options: Options, outputs: Any, saved: Any, acc_dtype: str, device: Device
) -> None:
    loop = Loop(inputs.x, None, inputs.initial_state, *outputs)
    _run(device, loop, inputs.weight, sequences, math.inf, acc_dtype)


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
    y = inputs.x
    shares_inputs = gradients.x.shape != inputs.x.shape
    d_x = device.scratch(y.shape, name_of(y.dtype), sequences.lengths is not None) if shares_inputs else gradients.x
    loop = Loop(cotangents[0], y, cotangents[1], d_x, gradients.initial_state)
    _run(device, loop, inputs.weight, sequences, options.limit, acc_dtype)
    if shares_inputs:
        add_groups(device, gradients.x, d_x, 2, acc_dtype)
    if gradients.weight.size:
        operand = operand_type(name_of(y.dtype), acc_dtype, device)
        sum_outer_products(device, gradients.weight, y, d_x, inputs.initial_state, sequences, operand, acc_dtype)


def _run(device: Device, loop: Loop, weight: Array, sequences: Sequences, limit: float, acc_dtype: str) -> None:
    _, _, heads, size = loop.results.shape
    if sequences.seqs * heads * size == 0:
        return
    operand = operand_type(name_of(loop.results.dtype), acc_dtype, device)
    aligned = in_vectors(device, 4, loop.given, loop.y, loop.results)
    cell = Cell(loop.y is not None, limit < math.inf, acc_dtype, operand, aligned)
    rest = sequences, 1 if loop.given is None else heads // loop.given.shape[2], limit
    if size <= narrow.LARGEST[operand]:
        variant = Narrow.of(cell, size)
        matrix = permuted(device, weight, 0, 2, 1) if cell.backward else weight
        device.launch(
            narrow_kernel, variant, -(-sequences.seqs // variant.sequences) * heads, variant.warps, loop, matrix, *rest
        )
    else:
        wide.run(device, cell, loop, weight, *rest)
