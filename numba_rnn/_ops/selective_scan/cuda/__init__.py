"""The selective scan on a GPU or in the emulator: launches the kernels of the grid that `grids` chooses."""

import functools
from typing import Any

from ...._core.checks import is_time_last
from ...._core.dtypes import real_type
from ...._core.sequences import Sequences
from ...._cuda.language import WARP, Array, Device, KernelFactory
from ...._cuda.language.views import permuted
from ...._cuda.tiles.indices import ceil_div
from ..contract import Inputs, Options, with_groups
from . import backward_pass, forward_pass, parallel, split_backward, split_forward, split_parts, token, totals
from .grids import (
    BACKWARD_PARALLEL_COST,
    CHUNK_OVERHEAD,
    FORWARD_PARALLEL_COST,
    backward_warps,
    choose_grid,
    turns,
    with_warps,
)
from .parts import Grid, Variant


def forward(
    inputs: Inputs, sequences: Sequences, options: Options, outputs: Any, saved: Any, acc_dtype: str, device: Device
) -> None:
    (y, final_state), (checkpoints,) = outputs, saved
    variant = _variant(inputs, options, acc_dtype)
    inputs = with_groups(inputs)
    batch, time, channels = inputs.u.shape
    dense = sequences.cu_seqlens is None and sequences.lengths is None
    if time == 1 and dense and checkpoints is None and options.algorithm == "auto":
        blocks = ceil_div(batch * channels * token.LANES, token.WARPS * WARP)
        device.launch(token.token_kernel, variant, blocks, token.WARPS, inputs, y, final_state)
        return

    may_split = split_parts.serves(variant)
    grid, split = choose_grid(inputs, variant, sequences, options.algorithm, device, FORWARD_PARALLEL_COST, may_split)
    entering, leaving = inputs.initial_state, final_state
    if grid.chunk_steps <= time:
        entering = _carry(device, variant, grid, inputs, inputs.u, entering, leaving, adjoint=False)
        leaving = None
    arguments = (inputs, entering, leaving, y, checkpoints)
    if split:
        _launch_split(device, split_forward.split_forward_kernel, variant, grid, *arguments)
    else:
        _launch(device, forward_pass.forward_kernel, variant, forward_pass.TABLE_KINDS, grid, 1, *arguments)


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
    (d_y, d_final_state), (checkpoints,) = cotangents, saved
    variant = _variant(inputs, options, acc_dtype, d_y)
    inputs = with_groups(inputs)
    gradients = with_groups(gradients)
    batch, time, channels = inputs.u.shape

    may_split = split_parts.serves(variant) and device.shared_bytes >= split_backward.SHARED_BYTES
    grid, split = choose_grid(inputs, variant, sequences, options.algorithm, device, BACKWARD_PARALLEL_COST, may_split)
    entering, leaving = d_final_state, gradients.initial_state
    if grid.chunk_steps <= time:
        entering = _carry(device, variant, grid, inputs, d_y, entering, leaving, adjoint=True)
        leaving = None

    chunks = sequences.chunks(grid.chunk_steps)
    kernel = backward_pass.backward_kernel
    warps = 1 if split else backward_warps(device, grid, chunks, _placed(kernel, variant, device.shared_bytes)[1])
    grid = with_warps(grid, warps)
    padded = sequences.lengths is not None
    sums = backward_pass.summed_kinds(variant)
    step_partials = device.scratch((2, grid.channel_blocks, batch, time, variant.states), acc_dtype, padded)
    channel_partials = device.scratch((sums, chunks, channels, variant.states + 2), acc_dtype)
    whole = (gradients.u, gradients.delta, gradients.z)
    arguments = (inputs, entering, leaving, d_y, checkpoints, whole, step_partials, channel_partials)
    if split:
        _launch_split(device, split_backward.split_backward_kernel, variant, grid, *arguments)
    else:
        _launch(device, kernel, variant, backward_pass.table_kinds(variant), grid, warps, *arguments)

    blocks = ceil_div(channels * (variant.states + 2) + batch * time * variant.states, totals.WARPS * WARP)
    arguments_of_totals = (gradients, totals.fewer(device, step_partials, grid, acc_dtype), channel_partials)
    device.launch(totals.totals_kernel, variant, blocks, totals.WARPS, *arguments_of_totals)


def _variant(inputs: Inputs, options: Options, acc_dtype: str, d_y: Array = None) -> Variant:
    orders = [a is not None and is_time_last(a.shape, a.strides) for a in (inputs.u, inputs.delta, inputs.z, d_y)]
    constant = inputs.B.ndim == 2, inputs.C.ndim == 2
    time_last = orders[0], orders[1], orders[2], orders[3]
    return Variant(inputs.A.shape[1], acc_dtype, options.delta_softplus, inputs.z is not None, constant, time_last)


@functools.cache
def _placed(factory: KernelFactory, variant: Variant, shared_bytes: int) -> tuple[Variant, int]:
    """Keeps the table in shared memory while two warps fit. Returns the variant, and its bytes for each warp."""
    if 2 * factory(variant).shared_bytes(1) > shared_bytes:
        variant = variant._replace(resident=False)
    return variant, factory(variant).shared_bytes(1)


def _launch(
    device: Device, factory: KernelFactory, variant: Variant, kinds: int, grid: Grid, warps: int, *arguments: Any
) -> None:
    variant, _ = _placed(factory, variant, device.shared_bytes)
    blocks = grid.sequences.chunks(grid.chunk_steps) * grid.channel_blocks
    spilled = (
        None if variant.resident else device.scratch((blocks * warps, *variant.table_shape(kinds)), variant.acc_dtype)
    )
    device.launch(factory, variant, blocks, warps, grid, spilled, *arguments)


def _launch_split(device: Device, factory: KernelFactory, variant: Variant, grid: Grid, *arguments: Any) -> None:
    blocks = grid.sequences.chunks(grid.chunk_steps) * grid.channel_blocks
    device.launch(factory, variant, blocks, split_parts.WARPS, grid, *arguments)


def _carry(
    device: Device,
    variant: Variant,
    grid: Grid,
    inputs: Inputs,
    source: Array,
    start: Array,
    end: Array,
    adjoint: bool,
) -> Array:
    """Returns the state, or the adjoint, that enters each chunk, and writes what leaves each sequence to `end`."""
    sequences = grid.sequences
    channels, states = inputs.A.shape
    # The first chunk's summary would only serve the initial state's gradient.
    skipped_steps = grid.chunk_steps if adjoint and end is None else 0

    def duration(parts: int) -> int:
        steps = grid.chunk_steps // parts
        busy = sequences.chunks(steps) - sequences.seqs * skipped_steps // steps
        return turns(device, max(busy, 1) * grid.channel_blocks) * (steps + CHUNK_OVERHEAD)

    parts = min((1, 2), key=duration)  # halves may share out more evenly
    finer = grid._replace(chunk_steps=grid.chunk_steps // parts)
    entering, summaries = (  # with channels adjacent in memory, as a warp's lanes are
        permuted(device, device.scratch((sequences.chunks(steps), states, channels), variant.acc_dtype), 0, 2, 1)
        for steps in (grid.chunk_steps, finer.chunk_steps)
    )
    elapsed = device.scratch(summaries.shape[:2], real_type(variant.acc_dtype))
    kernel = parallel.adjoint_summary_kernel if adjoint else parallel.state_summary_kernel
    summary_arguments = (inputs, source, inputs.C if adjoint else inputs.B, summaries, elapsed, skipped_steps)
    _launch(device, kernel, variant, parallel.TABLE_KINDS, finer, 1, *summary_arguments)

    blocks = ceil_div(grid.sequences.seqs * channels * states, parallel.CARRY_WARPS * WARP)
    arguments = (grid, parts, adjoint, inputs.A, summaries, elapsed, start, entering, end)
    device.launch(parallel.carry_kernel, variant, blocks, parallel.CARRY_WARPS, *arguments)
    return entering
