"""The scans on a GPU or in the emulator: chooses the tiles, the algorithm and the grid, and launches the kernels."""

import math
from typing import Any, NamedTuple

from ..._cuda.columns import can_use_vectors, ceil_div, count_columns, make_seating, power_above
from ..._cuda.language import WARP, Array, Index, KernelFactory, Machine
from ..._interop.checks import memory_order
from ..._interop.columns import as_columns, broadcast, is_densest
from ..._interop.dtypes import numpy_dtype
from ..._interop.sequences import Sequences
from .contract import CHECKPOINT_STEPS, Options, in_columns, pair, shared_axes, with_gate
from .cuda_backward import backward_kernel
from .cuda_forward import Parts, forward_kernel
from .cuda_parts import Grid, Variant
from .cuda_recurrences import RECURRENCES

LONGEST_AXIS, LONGEST_CHUNK = 3 * 2**30, 2**30  # a chunk's steps are counted in 32 bits, and the axis unsigned
LEAST_RANK = 2  # of the columns, so that a batch of one needs no kernel of its own
LINE_COLUMNS = 64  # the most contiguous columns that a warp covers, unless a few more finish the row
SPLIT_BELOW_FILL = 1 / 3  # splitting the axis reads the input twice, so the card must be well short of full
SPLIT_ABOVE_TILES = 8  # and the walk long enough to pay for a second launch
MOST_SUMMARIES = 32  # of earlier chunks that one thread joins
NO_PARTS = (None, None, None)


class Tuning(NamedTuple):
    width: int
    steps: int
    max_warps: int
    min_blocks: int


def _tuning(recurrence: str, number: str, backward: bool, vectors: bool) -> Tuning:
    """As many values a thread, and threads a multiprocessor, as the registers hold."""
    if number != "float32":
        return Tuning(1, 8, 8, 1)
    if recurrence == "linear_scan":
        return Tuning(1, 16, 4, 3 if backward else 4)
    if backward:
        return Tuning(1, 16, 8, 2)
    return Tuning(4, 8, 16, 1) if vectors else Tuning(1, 16, 16, 2)


def forward(
    inputs: Any, sequences: Sequences, options: Options, outputs: Any, saved: Any, number: str, machine: Machine
) -> None:
    (a, x, initial), (y, final) = with_gate(inputs), pair(outputs)
    along = [y, x, *pair(saved)]
    sequences, views = in_columns(sequences, options.axis, LEAST_RANK, machine.view, a, along, [initial, final])
    a, y, x, values, exponents, initial, final = views
    variant = _variant(options.recurrence, number, sequences, y, [a, x, y], machine)
    grid, warps = _grid(variant, y, sequences, options.algorithm, machine)

    summaries = None
    if grid.chunk_steps <= sequences.time:
        summaries = _summaries(variant, grid, y, machine)
        _launch(machine, forward_kernel, variant, grid, warps, a, x, None, None, None, NO_PARTS, None, summaries)
    arguments = a, x, initial, summaries, y, (values, exponents, None), final, NO_PARTS
    _launch(machine, forward_kernel, variant, grid, warps, *arguments)


def backward(
    inputs: Any,
    sequences: Sequences,
    options: Options,
    saved: Any,
    cotangents: Any,
    gradients: Any,
    number: str,
    machine: Machine,
) -> None:
    (a, x, initial), (d_a, d_x, d_initial), (d_y, d_final) = with_gate(inputs), with_gate(gradients), pair(cotangents)

    def folded(d_gate: Array) -> tuple[Sequences, list[Array]]:
        along, states = [d_x, x, d_y, d_gate, *pair(saved)], [initial, d_final, d_initial]
        return in_columns(sequences, options.axis, LEAST_RANK, machine.view, a, along, states)

    own, (_, model, *_) = folded(None)
    variant = _variant(options.recurrence, number, own, model, None, machine)
    grid, warps = _grid(variant, model, own, options.algorithm, machine, backward=True)

    # A gate that is broadcast gets its gradient in parts, which are then added up.
    shared = () if a is None else shared_axes(a, x.shape)
    d_gate = d_a if a is None else broadcast(d_a, (1,) * (x.ndim - a.ndim) + a.shape, machine.view)
    partials, steady = d_gate, 1 in shared
    if shared:
        segments = grid.seating.warps_along * variant.lanes
        shape = (x.shape[0], _slots_in_row(grid) * segments if steady else x.shape[1], *x.shape[2:])
        partials = _scratch_like(d_x, shape, number, machine, zeroed=sequences.lengths is not None and not steady)

    _, (a, d_x, x, d_y, d_a, values, exponents, initial, d_final, d_initial) = folded(partials)
    variant, given = variant._replace(rank=len(x.shape) - 2), (a, x, initial, (values, exponents, None), d_y)
    grid, summaries = grid._replace(shape=x.shape), None
    if grid.chunk_steps <= sequences.time:
        summaries = _summaries(variant, grid, x, machine)
        needed = given if a is None else (a, None, None, NO_PARTS, d_y)  # a linear scan's adjoint ignores the states
        _launch(machine, backward_kernel, variant, grid, warps, *needed, None, None, None, None, None, summaries)
    arguments = *given, d_final, summaries, d_a, d_x, d_initial, NO_PARTS
    _launch(machine, backward_kernel, variant._replace(steady=steady), grid, warps, *arguments)

    for axis in sorted(shared, key=lambda axis: -partials.shape[axis]):
        shape, shared = (*partials.shape[:axis], 1, *partials.shape[axis + 1 :]), shared[1:]
        source, partials = partials, _scratch_like(partials, shape, number, machine) if shared else d_gate
        source, total = as_columns([source, partials], axis, False, LEAST_RANK, machine.view)
        _add_up(source, total, number, "auto", machine)


def _add_up(source: Array, total: Array, number: str, algorithm: str, machine: Machine) -> None:
    """Sums the last axis in a fixed order: a cumulative sum that writes its final state alone."""
    sequences = Sequences(1, source.shape[-1], None, None)
    variant = _variant("cumsum", number, sequences, source, [source], machine)
    grid, warps = _grid(variant, source, sequences, algorithm, machine)
    split = grid.chunk_steps <= sequences.time
    final, summaries = (None, _summaries(variant, grid, source, machine)) if split else (total, NO_PARTS)
    _launch(machine, forward_kernel, variant, grid, warps, None, source, None, None, None, NO_PARTS, final, summaries)
    if split:
        _add_up(summaries[0], total, number, "sequential", machine)


def _variant(
    recurrence: str, number: str, sequences: Sequences, model: Array, streamed: list[Array] | None, machine: Machine
) -> Variant:
    """For the memory order of `model`. `streamed` are the arrays that a forward pass reads and writes whole."""
    rank, length = len(model.shape) - 2, _mean_length(sequences)
    contiguous = is_densest(model, rank + 1)
    tuning = _tuning(recurrence, number, streamed is None, vectors=not contiguous)
    if tuning.width > 1 and not can_use_vectors(streamed or [], -2, tuning.width, machine):
        tuning = _tuning(recurrence, number, streamed is None, vectors=False)
    if contiguous:
        lanes = WARP if length > 16 * tuning.steps else 8 if length > 2 * tuning.steps else 2
    else:
        shape = _seated_shape(model, tuning.width)
        line = shape[-2] if LINE_COLUMNS < shape[-2] <= WARP * tuning.width else LINE_COLUMNS
        lanes = WARP // min(power_above(min(count_columns(shape), line) // tuning.width), WARP)
    return Variant(recurrence, number, rank, contiguous, lanes, *tuning)


def _seated_shape(model: Array, width: int) -> Index:
    """Pads a row of vectors that fits a warp, so that no two blocks write halves of the same sectors of memory."""
    *outer, inner, time = model.shape
    return *outer, power_above(inner) if width > 1 and 0 < inner <= WARP * width else inner, time


def _mean_length(sequences: Sequences) -> int:
    return sequences.time if sequences.cu_seqlens is None else ceil_div(sequences.time, max(sequences.seqs, 1))


def _grid(
    variant: Variant,
    model: Array,
    sequences: Sequences,
    algorithm: str,
    machine: Machine,
    backward: bool = False,
) -> tuple[Grid, int]:
    """The grid and the warps of a block. They depend on shapes alone, so results do not change under graph capture."""
    shape = _seated_shape(model, variant.width)
    time, columns, lanes = sequences.time, count_columns(shape) // variant.width, variant.lanes
    longest = LONGEST_CHUNK - 1 if algorithm == "sequential" else LONGEST_AXIS
    if time > longest:
        raise ValueError(f"x has {time} steps; expected at most {longest} on a GPU with algorithm={algorithm!r}")
    room = machine.multiprocessors * variant.min_blocks * variant.max_warps * WARP  # threads that run at once
    # Packed sequences may be even or be mostly one; take the geometric mean of the two.
    abreast = sequences.seqs if sequences.cu_seqlens is None else math.sqrt(sequences.seqs)
    lines = max(columns * abreast, 1)

    useful = power_above(ceil_div(_mean_length(sequences), variant.steps * (4 if algorithm == "parallel" else 1)))
    segments = useful // 2 if variant.contiguous else min(useful, power_above(int(room / lines) + 1) // 2)
    if backward:
        segments = max(segments, min(power_above(ceil_div(time, variant.steps)), CHECKPOINT_STEPS // variant.steps))
    warps_along = min(max(segments // lanes, 1), variant.max_warps)
    seating, warps = make_seating(columns, lanes, warps_along, most_warps=4)

    segments = lanes * warps_along
    tile, fill = segments * variant.steps, max(seating.blocks * abreast, 1) * warps * WARP / room
    walk = time if sequences.cu_seqlens is None else time / max(abreast, 1)
    pays = fill < SPLIT_BELOW_FILL and walk > SPLIT_ABOVE_TILES * tile
    chunk_steps = time + 1
    if algorithm == "parallel" or (algorithm == "auto" and (pays or time >= LONGEST_CHUNK)):
        chunks = max(min(int(1 / fill), MOST_SUMMARIES * segments), 3)
        unit = max(tile, CHECKPOINT_STEPS) if backward else tile
        chunk_steps = max(ceil_div(time, chunks * unit), 1) * unit
    return Grid(sequences, chunk_steps, seating, shape), warps


def _slots_in_row(grid: Grid) -> int:
    sequences = grid.sequences
    return (sequences._replace(seqs=1) if sequences.cu_seqlens is None else sequences).slots(grid.chunk_steps)


def _summaries(variant: Variant, grid: Grid, model: Array, machine: Machine) -> Parts:
    parts = RECURRENCES[variant.recurrence](variant.number).forward.parts
    scratch = machine.scratch((parts, *model.shape[:-1], _slots_in_row(grid)), variant.number)
    value, exponent, scale = (scratch[part] if part < parts else None for part in range(3))
    return value, exponent, scale


def _scratch_like(model: Array, shape: Index, number: str, machine: Machine, zeroed: bool = False) -> Array:
    """In the memory order of `model`."""
    strides, stride = [0] * len(shape), numpy_dtype(number).itemsize
    for axis in reversed(memory_order(model.shape, model.strides)):
        strides[axis], stride = stride, stride * shape[axis]
    return machine.view(machine.scratch(shape, number, zeroed), shape, tuple(strides))


def _launch(machine: Machine, kernel: KernelFactory, variant: Variant, grid: Grid, warps: int, *arguments: Any) -> None:
    blocks = grid.sequences.slots(grid.chunk_steps) * grid.seating.blocks
    machine.launch(kernel, variant, blocks, warps, grid, *arguments)
