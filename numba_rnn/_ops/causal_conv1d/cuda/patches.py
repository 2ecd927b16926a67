"""How the convolution's threads divide the work, and how their values travel.

A thread holds a *patch* of a few steps, with a *halo* of the steps around it, which its neighbours read too. Where
channels are contiguous, lanes lie across them, and each takes a vector of channels through a chunk of time. Where time
is, a warp owns a chunk of one channel, and its lanes take adjacent patches.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy import int32

from ...._core.sequences import Sequences
from ...._cuda.language import WARP, Array, Constant, Scalar, SharedMemory, cuda, device_function, unrolled
from ...._cuda.language.primitives import Run, load, load_run, prefetch, store_run, unpack
from ...._cuda.tiles.chunks import Chunk, chunk_by_id, whole_sequence
from ...._cuda.tiles.indices import ceil_div, divmod32, lane_id, warp_id
from ..contract import Inputs

WARPS = 4
HALO_VECTOR = 4  # along time


class Variant(NamedTuple):
    """What is fixed when a kernel is compiled, beside the types of its arguments."""

    acc_dtype: str
    width: int
    silu: bool
    along_time: bool
    vector: int  # values in one access
    steps: int  # of a patch
    min_blocks: int

    @property
    def channels(self) -> int:
        """Of a patch."""
        return 1 if self.along_time else self.vector

    @property
    def block_channels(self) -> int:
        return WARPS if self.along_time else WARPS * WARP * self.vector

    @property
    def stride(self) -> int:
        """From a thread's patch to its next."""
        return self.steps * WARP if self.along_time else self.steps

    @property
    def halo(self) -> int:
        """Steps, in whole accesses."""
        unit = HALO_VECTOR if self.along_time and self.vector > 1 else 1
        return max(ceil_div(self.width - 1, unit), 1) * unit


class Work(NamedTuple):
    whole: Chunk
    chunk_id: int
    channel: int  # the first
    start: int  # this and `end` bound the chunk's steps
    end: int
    offset: int  # of this lane's patch, among its warp's


@device_function
def input_at(inputs: Inputs, whole: Chunk, step: int, channel: int) -> Scalar:
    """Steps before the first are in the initial state."""
    memory = inputs.weight.shape[1] - 1
    within = (step >= 0) & (step < whole.steps)
    given = load(inputs.x, (whole.row, whole.origin + whole.direction * step, channel), within)
    earlier = load(inputs.initial_state, (whole.sequence, channel, memory + step), (step < 0) & (step >= -memory))
    return earlier if step < 0 else given


class Patches(NamedTuple):
    """The device functions of one variant. Patches and halos are local arrays of (steps, channels)."""

    shared: SharedMemory
    find_work: Callable[..., Work]
    load_taps: Callable[..., None]
    prefetch: Callable[..., None]
    fetch: Callable[..., Run]
    fetch_halo: Callable[..., Run]
    unpack_before: Callable[..., None]
    store: Callable[..., None]


def _fetcher(variant: Variant, size: Constant, vector: Constant) -> Callable[..., Run]:
    apart = vector if variant.along_time else 1  # steps from one access to the next
    accesses = size // apart

    @device_function
    def fetch(array: Array, work: Work, first: int) -> Run:
        """Starts reading steps. Those past the sequence's end are 0, and all are if `first` is negative."""
        whole = work.whole
        index = whole.row, whole.origin + whole.direction * first, work.channel
        count = (whole.steps - first) // apart if first >= 0 else 0
        return load_run(array, index, 1, count, accesses, direction=whole.direction * apart, width=vector)

    return fetch


@functools.cache
def patches_of(variant: Variant) -> Patches:
    real = np.dtype(variant.acc_dtype).type
    width = variant.width
    along_time = variant.along_time
    vector = variant.vector
    steps = variant.steps
    channels = variant.channels
    block_channels = variant.block_channels
    stride = variant.stride
    halo = variant.halo
    apart = vector if along_time else 1
    accesses = steps // apart
    staged = along_time and vector == 1
    fetch = _fetcher(variant, steps, vector)
    fetch_halo = _fetcher(variant, halo, min(vector, HALO_VECTOR) if along_time else vector)
    shared = SharedMemory()
    staging = shared.array((WARP * (steps + 1) * staged,), real)  # patches padded, against bank conflicts

    @device_function
    def find_work(sequences: Sequences, chunk_steps: int, all_channels: int) -> Work:
        chunk_id, block = divmod32(cuda.blockIdx.x, ceil_div(all_channels, block_channels))
        channel = block * block_channels + (warp_id() if along_time else cuda.threadIdx.x * channels)
        chunk = chunk_by_id(sequences, chunk_id, chunk_steps)
        start: Any = int32(chunk.first_step)
        end: Any = int32(max(start + chunk.steps, 1))  # an empty sequence still hands its state on
        offset: Any = int32(lane_id() * steps if along_time else 0)
        return Work(whole_sequence(sequences, chunk.sequence), chunk_id, channel, start, end, offset)

    @device_function
    def load_taps(weight: Array, bias: Array, inputs: Inputs, work: Work) -> None:
        for c in unrolled(channels):
            bias[c] = load(inputs.bias, (work.channel + c,), True)
            for j in unrolled(width):
                weight[j, c] = load(inputs.weight, (work.channel + c, j), True)

    @device_function
    def prefetch_chunk(array: Array, work: Work) -> None:
        """Along time, a patch is too little to keep memory busy. So the later ones go to the L2 cache at once."""
        if along_time:
            whole = work.whole
            for first in range(work.start + work.offset + stride, work.end, stride):
                prefetch(array, (whole.row, whole.origin + whole.direction * first, work.channel), True)

    @device_function
    def unpack_before(values: Array, fetched: Run, inputs: Inputs, work: Work, first: int) -> None:
        """The halo before the patch at `first`, which may reach into the initial state."""
        unpack(values, fetched)
        if first < halo and (first > 0 or inputs.initial_state is not None):
            for i in unrolled(halo):
                for c in unrolled(channels):
                    values[i, c] = input_at(inputs, work.whole, first - halo + i, work.channel + c)

    @device_function
    def store_patch(array: Array, work: Work, first: int, values: Array) -> None:
        """It leaves `values` undefined."""
        whole = work.whole
        if staged:  # so that the lanes write adjacent addresses
            stage = staging(warp_id())
            cuda.syncwarp()
            for i in range(steps):
                stage[lane_id() * (steps + 1) + i] = values[i, 0]
            cuda.syncwarp()
            for i in range(steps):
                position = i * WARP + lane_id()
                values[i, 0] = stage[position + position // steps]
            first += lane_id() - work.offset
        distance = WARP if staged else apart
        index = whole.row, whole.origin + whole.direction * first, work.channel
        count = ceil_div(whole.steps - first, distance)
        store_run(array, index, values, 1, count, accesses, direction=whole.direction * distance, width=vector)

    return Patches(shared, find_work, load_taps, prefetch_chunk, fetch, fetch_halo, unpack_before, store_patch)
