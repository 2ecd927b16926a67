"""Moves tiles of a (batch, time, channels) array between global memory and a warp's registers.

A tile is 16 steps of 32 adjacent channels, and each lane ends up with the 16 steps of its own channel. Whichever
axis is contiguous, adjacent lanes touch adjacent addresses: when time is, lanes run along it, and each half warp
then transposes its 16 by 16 values through shared memory. Whatever lies outside the strip reads as 0.
"""

from typing import NamedTuple

from ..language import Array, cuda, device_function
from ..language.primitives import Run, load_run, prefetch, store_run, unpack, write_vector
from .chunks import Chunk
from .indices import lane_id

TILE = 16
PITCH = TILE + 4  # rows this far apart in shared memory can be moved 16 bytes at a time without bank conflicts
SWAP_SHAPE = (2, TILE * PITCH + TILE)  # for each half warp; the padding puts the two in different banks


class Strip(NamedTuple):
    """A chunk of one channel. Lanes at or beyond `channel_end` idle, but take part in the warp's operations."""

    chunk: Chunk
    channel: int
    channel_end: int


@device_function
def _along_time(strip: Strip, step: int) -> tuple[tuple[int, int, int], int]:
    chunk = strip.chunk
    count = chunk.steps - step if strip.channel < strip.channel_end else 0
    return (chunk.row, chunk.origin + chunk.direction * step, strip.channel), count


@device_function
def _along_channels(strip: Strip, step: int) -> tuple[tuple[int, int, int], int]:
    chunk = strip.chunk
    column = cuda.threadIdx.x & (TILE - 1)
    count = strip.channel_end - strip.channel + column if step + column < chunk.steps else 0
    return (chunk.row, chunk.origin + chunk.direction * (step + column), strip.channel - column), count


@device_function
def _transpose(values: Array, swap: Array) -> None:
    half = lane_id() // TILE
    column = cuda.threadIdx.x & (TILE - 1)
    cuda.syncwarp()
    write_vector(swap, (half, column * PITCH), TILE, values)
    cuda.syncwarp()
    for i in range(TILE):
        values[i] = swap[half, i * PITCH + column]


@device_function
def fetch_tile(array: Array, strip: Strip, step: int, time_last: bool) -> Run:
    """Starts reading the tile that opens at `step`. `time_last` must be a constant."""
    if time_last:
        index, count = _along_channels(strip, step)
        return load_run(array, index, axis=2, count=count, size=TILE)
    index, count = _along_time(strip, step)
    return load_run(array, index, axis=1, direction=strip.chunk.direction, count=count, size=TILE)


@device_function
def unpack_tile(values: Array, fetched: Run, time_last: bool, swap: Array) -> None:
    unpack(values, fetched)
    if time_last:
        _transpose(values, swap)


@device_function
def write_tile(array: Array, strip: Strip, step: int, values: Array, time_last: bool, swap: Array) -> None:
    """Writes the tile that opens at `step`, and leaves `values` undefined."""
    if time_last:
        _transpose(values, swap)
        index, count = _along_channels(strip, step)
        store_run(array, index, values, axis=2, count=count, size=TILE)
    else:
        index, count = _along_time(strip, step)
        store_run(array, index, values, axis=1, direction=strip.chunk.direction, count=count, size=TILE)


@device_function
def prefetch_tile(array: Array, strip: Strip, step: int, time_last: bool) -> None:
    """Warms the L2 cache with a tile, for kernels that have no registers to hold it: one request a lane."""
    chunk = strip.chunk
    column = 0 if time_last else cuda.threadIdx.x & (TILE - 1)
    channel = strip.channel - column
    step = step + column
    valid = (step >= 0) & (step < chunk.steps) & (channel < strip.channel_end)
    prefetch(array, (chunk.row, chunk.origin + chunk.direction * step, channel), valid)
