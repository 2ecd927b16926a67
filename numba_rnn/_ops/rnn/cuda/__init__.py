"""Chooses and launches the RNN's kernels."""

import math
from typing import Any

from ...._algorithms.persistent import plan
from ...._algorithms.sums import add_groups
from ...._core.dtypes import name_of
from ...._core.sequences import Sequences
from ...._cuda.language import Array, Device
from ...._cuda.language.matrix import QUADS, operand_type
from ...._cuda.language.views import in_vectors, permuted, unflattened
from ..contract import Inputs, Loop, Options
from . import narrow, weight
from .cell import Cell
from .narrow import Narrow, narrow_kernel
from .wide import Wide, shapes, wide_kernel

LONGEST_SHARE = 2**15  # in steps. Tensor cores round their sums towards zero, which shows in much longer ones.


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
    _run(device, loop, permuted(device, inputs.weight, 0, 2, 1), sequences, options.limit, acc_dtype)
    if shares_inputs:
        add_groups(device, gradients.x, d_x, 2, acc_dtype)
    if gradients.weight.size:
        _weight_gradient(device, gradients.weight, inputs, d_x, sequences, acc_dtype)


def _run(device: Device, loop: Loop, matrix: Array, sequences: Sequences, limit: float, acc_dtype: str) -> None:
    _, _, heads, size = loop.results.shape
    if sequences.seqs * heads * size == 0:
        return
    operand = operand_type(name_of(loop.results.dtype), acc_dtype, device)
    aligned = in_vectors(device, 4, loop.given, loop.y, loop.results)
    cell = Cell(loop.y is not None, limit < math.inf, acc_dtype, operand, aligned)
    rest = sequences, 1 if loop.given is None else heads // loop.given.shape[2], limit
    if size <= narrow.LARGEST[operand]:
        variant = Narrow.of(cell, size)
        device.launch(
            narrow_kernel, variant, -(-sequences.seqs // variant.sequences) * heads, variant.warps, loop, matrix, *rest
        )
    else:
        matrix = unflattened(device, unflattened(device, matrix, 2, 1, size), 1, 1, size)
        group, space, blocks = plan.prepare(device, matrix, shapes(cell), operand, acc_dtype, heads, sequences.seqs)
        device.launch(wide_kernel, Wide(cell, group), blocks, plan.WARPS, loop, space, *rest)


def _weight_gradient(
    device: Device, gradient: Array, inputs: Inputs, d_x: Array, sequences: Sequences, acc_dtype: str
) -> None:
    y = inputs.x
    batch, time, heads, size = inputs.x.shape
    operand = operand_type(name_of(y.dtype), acc_dtype, device)
    width = 2 if size <= 16 else 4
    tiles = heads * (-(-size // (QUADS * width))) ** 2
    # As many shares as fill the card once, each with several chunks, so that uneven ones even out.
    shares = max(device.multiprocessors * weight.WARPS * weight.MIN_BLOCKS // tiles, 1)
    chunk_steps = 256 if batch * time >= 1024 * shares else 64
    chunks = sequences.chunks(chunk_steps)
    shares = max(min(max(shares, batch * time // LONGEST_SHARE), chunks), 1)

    partials = device.scratch((heads * shares, size, size), acc_dtype)
    by_head = device.view(partials, (heads, shares, size, size), (shares * partials.strides[0], *partials.strides))
    variant = weight.Outer(acc_dtype, operand, in_vectors(device, 4, y, d_x), width)
    arguments = y, d_x, inputs.initial_state, by_head, sequences, chunk_steps, chunks
    device.launch(weight.weight_kernel, variant, -(-tiles * shares // weight.WARPS), weight.WARPS, *arguments)
    add_groups(device, gradient, partials, 0, acc_dtype)
