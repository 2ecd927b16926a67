"""The scans on a GPU or in the emulator: views the arrays as columns, and launches the kernels."""

from typing import Any

from ...._algorithms.scan.backward import backward_kernel
from ...._algorithms.scan.forward import Parts, forward_kernel
from ...._algorithms.scan.skeleton import Grid, Variant
from ...._algorithms.scan.tiling import choose_grid, choose_variant
from ...._core.checks import memory_order
from ...._core.columns import as_columns, broadcast
from ...._core.dtypes import numpy_dtype
from ...._core.sequences import Sequences
from ...._cuda.language import Array, Device, Index, KernelFactory
from ..contract import Options, in_columns, pair, shared_axes, with_gate
from .recurrences import RECURRENCES, cumsum

LEAST_RANK = 2  # of the columns, so that a batch of one needs no kernel of its own
NO_PARTS = (None, None, None)


def forward(
    inputs: Any, sequences: Sequences, options: Options, outputs: Any, saved: Any, acc_dtype: str, device: Device
) -> None:
    a, x, initial = with_gate(inputs)
    y, final = pair(outputs)
    along = [y, x, *pair(saved)]
    sequences, views = in_columns(sequences, options.axis, LEAST_RANK, device.view, a, along, [initial, final])
    a, y, x, values, exponents, initial, final = views
    variant = choose_variant(RECURRENCES[options.recurrence], acc_dtype, sequences, y, [a, x, y], device)
    grid, warps = choose_grid(variant, y, sequences, options.algorithm, device)

    summaries = None
    if grid.chunk_steps <= sequences.time:
        summaries = _summaries(variant, grid, y, device)
        _launch(device, forward_kernel, variant, grid, warps, a, x, None, None, None, NO_PARTS, None, summaries)
    arguments = a, x, initial, summaries, y, (values, exponents, None), final, NO_PARTS
    _launch(device, forward_kernel, variant, grid, warps, *arguments)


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
    a, x, initial = with_gate(inputs)
    d_a, d_x, d_initial = with_gate(gradients)
    d_y, d_final = pair(cotangents)

    def folded(d_gate: Array) -> tuple[Sequences, list[Array]]:
        along = [d_x, x, d_y, d_gate, *pair(saved)]
        states = [initial, d_final, d_initial]
        return in_columns(sequences, options.axis, LEAST_RANK, device.view, a, along, states)

    own, (_, model, *_) = folded(None)
    variant = choose_variant(RECURRENCES[options.recurrence], acc_dtype, own, model, None, device)
    grid, warps = choose_grid(variant, model, own, options.algorithm, device, backward=True)

    # A gate that is broadcast gets its gradient in parts, which are then added up.
    shared = () if a is None else shared_axes(a, x.shape)
    d_gate = d_a if a is None else broadcast(d_a, (1,) * (len(x.shape) - len(a.shape)) + a.shape, device.view)
    partials = d_gate
    steady = 1 in shared
    if shared:
        segments = grid.layout.warps_along * variant.lanes
        shape = (x.shape[0], _chunks_in_row(grid) * segments if steady else x.shape[1], *x.shape[2:])
        partials = _scratch_like(d_x, shape, acc_dtype, device, zeroed=sequences.lengths is not None and not steady)

    _, (a, d_x, x, d_y, d_a, values, exponents, initial, d_final, d_initial) = folded(partials)
    variant = variant._replace(rank=len(x.shape) - 2)
    given = (a, x, initial, (values, exponents, None), d_y)
    grid = grid._replace(shape=x.shape)
    summaries = None
    if grid.chunk_steps <= sequences.time:
        summaries = _summaries(variant, grid, x, device)
        needed = given if a is None else (a, None, None, NO_PARTS, d_y)  # a linear scan's adjoint ignores the states
        _launch(device, backward_kernel, variant, grid, warps, *needed, None, None, None, None, None, summaries)
    arguments = *given, d_final, summaries, d_a, d_x, d_initial, NO_PARTS
    _launch(device, backward_kernel, variant._replace(steady=steady), grid, warps, *arguments)
    _add_up_axes(partials, d_gate, shared, acc_dtype, device)


def _add_up_axes(source: Array, total: Array, axes: tuple[int, ...], acc_dtype: str, device: Device) -> None:
    remaining = sorted(axes, key=lambda axis: source.shape[axis])
    while remaining:
        axis = remaining.pop()
        shape = (*source.shape[:axis], 1, *source.shape[axis + 1 :])
        target = _scratch_like(source, shape, acc_dtype, device) if remaining else total
        summands, sums = as_columns([source, target], axis, False, LEAST_RANK, device.view)
        _add_up(summands, sums, acc_dtype, "auto", device)
        source = target


def _add_up(source: Array, total: Array, acc_dtype: str, algorithm: str, device: Device) -> None:
    """Sums the last axis in a fixed order: a cumulative sum that writes its final state alone."""
    sequences = Sequences(1, source.shape[-1], None, None)
    variant = choose_variant(cumsum, acc_dtype, sequences, source, [source], device)
    grid, warps = choose_grid(variant, source, sequences, algorithm, device)
    split = grid.chunk_steps <= sequences.time
    final, summaries = (None, _summaries(variant, grid, source, device)) if split else (total, NO_PARTS)
    _launch(device, forward_kernel, variant, grid, warps, None, source, None, None, None, NO_PARTS, final, summaries)
    if split:
        _add_up(summaries[0], total, acc_dtype, "sequential", device)


def _chunks_in_row(grid: Grid) -> int:
    sequences = grid.sequences
    return (sequences._replace(seqs=1) if sequences.cu_seqlens is None else sequences).chunks(grid.chunk_steps)


def _summaries(variant: Variant, grid: Grid, model: Array, device: Device) -> Parts:
    parts = variant.recurrence(variant.acc_dtype).forward.parts
    scratch = device.scratch((parts, *model.shape[:-1], _chunks_in_row(grid)), variant.acc_dtype)
    value, exponent, scale = (scratch[part] if part < parts else None for part in range(3))
    return value, exponent, scale


def _scratch_like(model: Array, shape: Index, acc_dtype: str, device: Device, zeroed: bool = False) -> Array:
    """In the memory order of `model`."""
    strides = [0] * len(shape)
    stride = numpy_dtype(acc_dtype).itemsize
    for axis in reversed(memory_order(model.shape, model.strides)):
        strides[axis] = stride
        stride = stride * shape[axis]
    return device.view(device.scratch(shape, acc_dtype, zeroed), shape, tuple(strides))


def _launch(device: Device, kernel: KernelFactory, variant: Variant, grid: Grid, warps: int, *arguments: Any) -> None:
    blocks = grid.sequences.chunks(grid.chunk_steps) * grid.layout.blocks
    device.launch(kernel, variant, blocks, warps, grid, *arguments)
