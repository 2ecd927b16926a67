"""Softmax on a GPU or in the emulator: chooses the tiles and the grid, and launches the kernels."""

from typing import Any

from ...._core.columns import as_columns, is_densest
from ...._core.sequences import Sequences
from ...._cuda.language import VECTOR_BYTES, WARP, Array, Device
from ...._cuda.tiles.columns import can_use_vectors, count_columns, thread_layout
from ...._cuda.tiles.indices import ceil_div, power_above
from ..contract import Inputs, Options
from .kernels import MAX_WARPS, Variant, softmax_kernel

WARPS = 4  # in a block whose warps have columns of their own
LEAST_PEERS = 16  # adjacent columns that a warp reads together, where those are contiguous
BLOCKS_TO_FILL = 8  # a multiprocessor, when the axis is split
MOST_STATISTICS = 32  # of chunks that one thread joins
LONGEST_CHUNK = 2**30  # its steps are counted in 32 bits


def forward(
    inputs: Inputs, sequences: Sequences, options: Options, outputs: Any, saved: Any, acc_dtype: str, device: Device
) -> None:
    run(inputs.x, None, outputs[0], options.axis, acc_dtype, device, backward=False)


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
    run(inputs.x, cotangents[0], gradients.x, options.axis, acc_dtype, device, backward=True)


def _tuning(x: Array, acc_dtype: str, backward: bool) -> tuple[int, int]:
    """Values a thread, enough for 64 bytes in flight, and the blocks a multiprocessor that their registers allow."""
    if acc_dtype == "float64":
        return 8, 1
    return (32, 1) if x.itemsize == 2 and not backward else (16, 2)


def run(x: Array, d_y: Array, out: Array, axis: int, acc_dtype: str, device: Device, backward: bool) -> None:
    if not x.size:
        return
    arrays = out, x, d_y = as_columns([out, x, d_y], axis % x.ndim, False, 1, device.view)
    rank = len(x.shape) - 2
    length = x.shape[-1]
    columns = count_columns(x.shape)
    contiguous = is_densest(out, rank + 1)
    width = VECTOR_BYTES // x.itemsize
    width = width if can_use_vectors(arrays, -1, width, device) else 1
    variant = Variant(backward, acc_dtype, rank, contiguous, width, *_tuning(x, acc_dtype, backward))

    needed = power_above(ceil_div(length, variant.size))
    if contiguous:
        lanes = min(needed, WARP)
    else:  # narrower rows of columns, if that lets them fit one tile
        lanes = max(WARP // min(power_above(columns), WARP), min(ceil_div(needed, MAX_WARPS), WARP // LEAST_PEERS))
    warps_along = min(ceil_div(length, lanes * variant.size), MAX_WARPS)
    layout, warps = thread_layout(columns, lanes, warps_along, WARPS)
    segments = lanes * warps_along
    tile = segments * variant.size
    if length <= tile:
        device.launch(softmax_kernel, variant, layout.blocks, warps, layout, tile, x, d_y, None, out, None)
        return

    chunks = min(ceil_div(BLOCKS_TO_FILL * device.multiprocessors, layout.blocks), MOST_STATISTICS * segments)
    chunk_steps = ceil_div(min(ceil_div(length, chunks), LONGEST_CHUNK), tile) * tile
    chunks = ceil_div(length, chunk_steps)
    statistics = device.scratch((2, chunks, columns), acc_dtype)
    for last in ((None, None, statistics), (statistics, out, None)):
        device.launch(softmax_kernel, variant, chunks * layout.blocks, warps, layout, chunk_steps, x, d_y, *last)
