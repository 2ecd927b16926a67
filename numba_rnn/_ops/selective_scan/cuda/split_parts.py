"""What the kernels share that split a channel's states over the warps of a block.

A block owns 32 channels, a lane one of them, and each of four warps four states, in registers. That gives four times
the threads, which layers of 10,000 or 20,000 channels in all need to fill a card. Time goes by in tiles of 32 steps,
from one checkpoint to the next. Each warp prepares a *quarter* of a tile's steps for all, and finishes them after all
have added their states' share. The values pass through shared memory.
"""

from typing import NamedTuple

from numpy import float32

from ...._cuda.language import WARP, Array, Scalar, cuda, device_function, unrolled
from ...._cuda.language.activations import softplus
from ...._cuda.language.primitives import Run, load, load_run, read_vector, store_run, unpack, write_vector
from ...._cuda.tiles.chunks import chunk_by_id
from ...._cuda.tiles.indices import divmod32, lane_id, warp_id
from ...._cuda.tiles.strips import Strip
from ..contract import CHECKPOINT_STEPS, Inputs
from .parts import Grid, Variant, group_of

WARPS = 4
OWN_STATES = 4
STATES = WARPS * OWN_STATES
TILE = CHECKPOINT_STEPS
QUARTER = TILE // WARPS
STEPS_SHAPE = (TILE // 4, WARP, 4)  # a value for each step and lane, moved 16 bytes at a time without bank conflicts
MATRIX_SHAPE = (STATES, TILE + 4)  # of B or C


def serves(variant: Variant) -> bool:
    """With fewer states, most warps would idle. Where time is contiguous, a quarter is too short to read well."""
    plain = variant.acc_dtype == "float32" and not any(variant.constant) and not any(variant.time_last)
    return plain and STATES // 2 < variant.states <= STATES


class Work(NamedTuple):
    strip: Strip
    chunk_id: int
    block: int  # among those of the chunk
    active: bool
    group_B: int
    group_C: int
    skip: Scalar
    bias: Scalar


@device_function
def find_work(grid: Grid, inputs: Inputs) -> Work:
    chunk_id, block = divmod32(cuda.blockIdx.x, grid.channel_blocks)
    span, part = divmod32(block, grid.blocks_per_span)
    channel = span * grid.span + part * WARP + lane_id()
    strip = Strip(chunk_by_id(grid.sequences, chunk_id, grid.chunk_steps), channel, (span + 1) * grid.span)
    active = channel < strip.channel_end
    group_B = group_of(inputs.B, strip, inputs.u.shape[2])
    group_C = group_of(inputs.C, strip, inputs.u.shape[2])
    skip = load(inputs.D, (channel,), active)
    bias = load(inputs.delta_bias, (channel,), active)
    return Work(strip, chunk_id, block, active, group_B, group_C, skip, bias)


@device_function
def own_quarter() -> int:
    """Its first step, within a tile."""
    return warp_id() * QUARTER


@device_function
def fetch_quarter(array: Array, work: Work, step: int) -> Run:
    """Starts reading this warp's steps of the tile that opens at `step`."""
    chunk = work.strip.chunk
    step += own_quarter()
    index = chunk.row, chunk.origin + chunk.direction * step, work.strip.channel
    count = chunk.steps - step if work.active else 0
    return load_run(array, index, axis=1, count=count, size=QUARTER, direction=chunk.direction)


@device_function
def store_quarter(array: Array, work: Work, step: int, values: Array) -> None:
    chunk = work.strip.chunk
    step += own_quarter()
    index = chunk.row, chunk.origin + chunk.direction * step, work.strip.channel
    count = chunk.steps - step if work.active else 0
    store_run(array, index, values, axis=1, count=count, size=QUARTER, direction=chunk.direction)


@device_function
def step_size(delta: Scalar, through_softplus: bool, i: int, steps: Scalar) -> Scalar:
    """Of step i of `steps`. Past the end it is 0, which leaves the state as it is."""
    dt = softplus(delta) if through_softplus else delta
    return dt if i < steps else float32(0)


@device_function
def put_quarter(shared: Array, first: int, values: Array) -> None:
    for i in unrolled(0, QUARTER, 4):
        write_vector(shared, ((first + i) >> 2, lane_id(), 0), 4, values[i:])


@device_function
def get_quarter(values: Array, shared: Array, first: int) -> None:
    for i in unrolled(0, QUARTER, 4):
        read_vector(values[i:], shared, ((first + i) >> 2, lane_id(), 0), 4)


@device_function
def add_shares(total: Array, shares: Array) -> None:
    """Adds what each warp's states gave to this warp's quarter."""
    share = cuda.local.array(QUARTER, float32)
    for warp in unrolled(WARPS):
        get_quarter(share, shares[warp], own_quarter())
        for i in range(QUARTER):
            total[i] += share[i]


@device_function
def fetch_matrix(matrix: Array, group: int, work: Work, step: int) -> Run:
    """Starts reading a tile of B or C: each thread reads four steps of one state."""
    chunk = work.strip.chunk
    state = cuda.threadIdx.x % STATES
    step += cuda.threadIdx.x // STATES * 4
    index = chunk.row, chunk.origin + chunk.direction * step, group, state
    count = chunk.steps - step if state < matrix.shape[3] else 0
    return load_run(matrix, index, axis=1, count=count, size=4, direction=chunk.direction)


@device_function
def share_matrix(shared: Array, fetched: Run) -> None:
    values = cuda.local.array(4, float32)
    unpack(values, fetched)
    write_vector(shared, (cuda.threadIdx.x % STATES, cuda.threadIdx.x // STATES * 4), 4, values)
