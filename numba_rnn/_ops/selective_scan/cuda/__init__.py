"""The selective scan on a GPU or in the emulator: chooses the algorithm and the grid, and launches the kernels."""

import functools
import math
from typing import Any

from ...._core.checks import is_time_last
from ...._core.dtypes import real_type
from ...._core.sequences import Sequences
from ...._cuda.language import WARP, Array, Device, KernelFactory
from ...._cuda.language.views import permuted
from ...._cuda.tiles.indices import ceil_div
from ..contract import CHECKPOINT_STEPS, Inputs, Options, with_groups
from . import backward_pass, forward_pass, parallel, split_backward, split_forward, split_parts, token, totals
from .parts import Grid, Variant

LARGEST_AXIS = 2**30  # kernels count steps and channels in 32 bits; addresses have 64
SCHEDULERS = 4  # in a multiprocessor; each runs its own warps
WARPS_TO_FILL = 16  # a multiprocessor, when time is split
FORWARD_SPLIT_COST, BACKWARD_SPLIT_COST = 1.8, 1.2  # the parallel algorithm's work over the sequential one's
CHUNK_OVERHEAD = 16  # starting and ending a chunk costs about this many steps
SPLIT_THRESHOLD = 16384  # steps times states below which the extra launches cost more than they save
USE = [True, True]
FORCE: list[Any] = [None, None]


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

    split = split_parts.serves(variant) and USE[0]
    grid = _grid(inputs, variant, sequences, options.algorithm, device, FORWARD_SPLIT_COST, split)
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

    split = split_parts.serves(variant) and device.shared_bytes >= split_backward.SHARED_BYTES and USE[1]
    grid = _grid(inputs, variant, sequences, options.algorithm, device, BACKWARD_SPLIT_COST, split)
    entering, leaving = d_final_state, gradients.initial_state
    if grid.chunk_steps <= time:
        entering = _carry(device, variant, grid, inputs, d_y, entering, leaving, adjoint=True)
        leaving = None

    chunks = sequences.chunks(grid.chunk_steps)
    kernel = backward_pass.backward_kernel
    warps = 1 if split else _backward_warps(device, grid, chunks, _placed(kernel, variant, device.shared_bytes)[1])
    grid = _with_warps(grid, warps)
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
    arguments_of_totals = (gradients, step_partials, channel_partials)
    device.launch(totals.totals_kernel, variant, blocks, totals.WARPS, *arguments_of_totals)


def _variant(inputs: Inputs, options: Options, acc_dtype: str, d_y: Array = None) -> Variant:
    orders = [a is not None and is_time_last(a.shape, a.strides) for a in (inputs.u, inputs.delta, inputs.z, d_y)]
    constant = inputs.B.ndim == 2, inputs.C.ndim == 2
    time_last = orders[0], orders[1], orders[2], orders[3]
    return Variant(inputs.A.shape[1], acc_dtype, options.delta_softplus, inputs.z is not None, constant, time_last)


def _grid(
    inputs: Inputs,
    variant: Variant,
    sequences: Sequences,
    algorithm: str,
    device: Device,
    split_cost: float,
    split: bool,
) -> Grid:
    """The grid for blocks of one warp. It depends on shapes alone, so results do not change under graph capture."""
    batch, time, channels = inputs.u.shape
    if max(time, channels) > LARGEST_AXIS:
        raise ValueError(f"u has shape {inputs.u.shape}; expected at most {LARGEST_AXIS} steps and channels on a GPU")
    groups_B = 1 if variant.constant[0] else inputs.B.shape[2]
    groups_C = 1 if variant.constant[1] else inputs.C.shape[2]
    spans = math.lcm(groups_B, groups_C)
    blocks_per_span = ceil_div(channels // spans, WARP) or 1
    channel_blocks = spans * blocks_per_span
    whole = _whole_checkpoints(time + 1)
    if algorithm == "sequential" or not sequences.seqs * time:
        return Grid(sequences, whole, channels // spans, blocks_per_span, channel_blocks)

    if FORCE[split_cost < 1.5] is not None:
        n = FORCE[split_cost < 1.5]
        return Grid(
            sequences,
            whole if n == 1 else _whole_checkpoints(ceil_div(time, n)),
            channels // spans,
            blocks_per_span,
            channel_blocks,
        )

    def turns(steps: int) -> int:
        return _turns(device, sequences.chunks(steps) * channel_blocks)

    def duration(steps: int) -> int:
        return turns(steps) * (steps + CHUNK_OVERHEAD)

    # The scan over chunks is serial, so they must stay few. Of the counts near the best, some leave less idle.
    most = max(min(WARPS_TO_FILL * device.multiprocessors // (batch * channel_blocks), math.isqrt(time)), 2)
    steps = min(
        [_whole_checkpoints(ceil_div(time, max(most * share // 8, 2))) for share in range(8, 3, -1)], key=duration
    )
    if algorithm == "auto":
        # Packed sequences may be even or be mostly one; take the geometric mean of the two for the longest.
        longest = time if sequences.cu_seqlens is None else time / math.sqrt(sequences.seqs)
        undivided = max(longest, turns(whole) * batch * time / sequences.seqs)
        if longest * variant.states <= SPLIT_THRESHOLD or undivided <= split_cost * duration(steps):
            steps = whole
    return Grid(sequences, steps, channels // spans, blocks_per_span, channel_blocks)


def _turns(device: Device, warps: int) -> int:
    """How many of them the busiest scheduler runs."""
    return ceil_div(warps, SCHEDULERS * device.multiprocessors)


def _whole_checkpoints(steps: int) -> int:
    return ceil_div(steps, CHECKPOINT_STEPS) * CHECKPOINT_STEPS


def _with_warps(grid: Grid, warps: int) -> Grid:
    blocks_per_span = ceil_div(grid.blocks_per_span, warps)
    spans = grid.channel_blocks // grid.blocks_per_span
    return Grid(grid.sequences, grid.chunk_steps, grid.span, blocks_per_span, spans * blocks_per_span)


def _backward_warps(device: Device, grid: Grid, chunks: int, shared_bytes_per_warp: int) -> int:
    """The widest block that costs the busiest scheduler little more: wide blocks leave fewer partial sums."""
    turns = {}
    for warps in (4, 2, 1):
        if warps * shared_bytes_per_warp <= device.shared_bytes and warps < 2 * grid.blocks_per_span:
            blocks_each = ceil_div(chunks * _with_warps(grid, warps).channel_blocks, device.multiprocessors)
            turns[warps] = ceil_div(blocks_each * warps, SCHEDULERS)
    return max(warps for warps, count in turns.items() if count <= 1.15 * min(turns.values()))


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
        return _turns(device, max(busy, 1) * grid.channel_blocks) * (steps + CHUNK_OVERHEAD)

    parts = min((1, 2, 4, 8), key=duration)  # parts may share out more evenly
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
