"""Chooses the scans' tiles, algorithm and grid for a GPU, from the shapes and strides of arrays viewed as columns."""

import math

from ..._core.columns import is_densest
from ..._core.sequences import Sequences
from ..._cuda.language import WARP, Array, Device, Index
from ..._cuda.tiles.columns import can_use_vectors, count_columns, thread_layout
from ..._cuda.tiles.indices import ceil_div, power_above
from . import CHECKPOINT_STEPS
from .recurrence import RecurrenceFactory, Tuning
from .skeleton import Grid, Variant

LONGEST_AXIS = 3 * 2**30
LONGEST_CHUNK = 2**30  # a chunk's steps are counted in 32 bits, and the axis unsigned
LINE_COLUMNS = 64  # the most contiguous columns that a warp covers, unless a few more finish the row
SPLIT_BELOW_FILL = 1 / 3  # splitting the axis reads the input twice, so the card must be well short of full
SPLIT_ABOVE_TILES = 8  # and the walk long enough to pay for a second launch
MOST_SUMMARIES = 32  # of earlier chunks that one thread joins


def _tuning(recurrence: RecurrenceFactory, acc_dtype: str, backward: bool, vectors: bool) -> Tuning:
    return recurrence(acc_dtype).tuning(backward, vectors) if acc_dtype == "float32" else Tuning(1, 8, 8, 1)


def choose_variant(
    recurrence: RecurrenceFactory,
    acc_dtype: str,
    sequences: Sequences,
    model: Array,
    streamed: list[Array] | None,
    device: Device,
) -> Variant:
    """For the memory order of `model`. `streamed` are the arrays that a forward pass reads and writes whole."""
    rank = len(model.shape) - 2
    length = _mean_length(sequences)
    contiguous = is_densest(model, rank + 1)
    tuning = _tuning(recurrence, acc_dtype, streamed is None, vectors=not contiguous)
    if tuning.width > 1 and not can_use_vectors(streamed or [], -2, tuning.width, device):
        tuning = _tuning(recurrence, acc_dtype, streamed is None, vectors=False)
    if contiguous:
        lanes = WARP if length > 16 * tuning.steps else 8 if length > 2 * tuning.steps else 2
    else:
        shape = _padded_shape(model, tuning.width)
        line = shape[-2] if LINE_COLUMNS < shape[-2] <= WARP * tuning.width else LINE_COLUMNS
        lanes = WARP // min(power_above(min(count_columns(shape), line) // tuning.width), WARP)
    return Variant(recurrence, acc_dtype, rank, contiguous, lanes, *tuning)


def _padded_shape(model: Array, width: int) -> Index:
    """Pads a row of vectors that fits a warp, so that no two blocks write halves of the same sectors of memory."""
    *outer, inner, time = model.shape
    return *outer, power_above(inner) if width > 1 and 0 < inner <= WARP * width else inner, time


def _mean_length(sequences: Sequences) -> int:
    return sequences.time if sequences.cu_seqlens is None else ceil_div(sequences.time, max(sequences.seqs, 1))


def choose_grid(
    variant: Variant,
    model: Array,
    sequences: Sequences,
    algorithm: str,
    device: Device,
    backward: bool = False,
) -> tuple[Grid, int]:
    """The grid and the warps of a block. They depend on shapes alone, so results do not change under graph capture."""
    shape = _padded_shape(model, variant.width)
    time = sequences.time
    columns = count_columns(shape) // variant.width
    lanes = variant.lanes
    longest = LONGEST_CHUNK - 1 if algorithm == "sequential" else LONGEST_AXIS
    if time > longest:
        raise ValueError(f"x has {time} steps; expected at most {longest} on a GPU with algorithm={algorithm!r}")
    room = device.multiprocessors * variant.min_blocks * variant.max_warps * WARP  # threads that run at once
    # Packed sequences may be even or be mostly one; take the geometric mean of the two.
    abreast = sequences.seqs if sequences.cu_seqlens is None else math.sqrt(sequences.seqs)
    lines = max(columns * abreast, 1)

    useful = power_above(ceil_div(_mean_length(sequences), variant.steps * (4 if algorithm == "parallel" else 1)))
    segments = useful // 2 if variant.contiguous else min(useful, power_above(int(room / lines) + 1) // 2)
    if backward:  # its tiles must open on checkpoints
        segments = max(segments, min(power_above(ceil_div(time, variant.steps)), CHECKPOINT_STEPS // variant.steps))
    warps_along = min(max(segments // lanes, 1), variant.max_warps)
    layout, warps = thread_layout(columns, lanes, warps_along, most_warps=4)

    segments = lanes * warps_along
    tile = segments * variant.steps
    fill = max(layout.blocks * abreast, 1) * warps * WARP / room
    walk = time if sequences.cu_seqlens is None else time / max(abreast, 1)
    pays = fill < SPLIT_BELOW_FILL and walk > SPLIT_ABOVE_TILES * tile
    chunk_steps = time + 1
    if algorithm == "parallel" or (algorithm == "auto" and (pays or time >= LONGEST_CHUNK)):
        chunks = max(min(int(1 / fill), MOST_SUMMARIES * segments), 3)
        unit = max(tile, CHECKPOINT_STEPS) if backward else tile
        chunk_steps = max(ceil_div(time, chunks * unit), 1) * unit
    return Grid(sequences, chunk_steps, layout, shape), warps
