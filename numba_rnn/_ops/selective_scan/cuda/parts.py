"""What the selective scan's kernels share.

In each of them a warp owns 32 adjacent channels of one chunk of time, and a lane one channel. The lane holds a tile
of 16 steps in registers and takes the states through it one after another, so the number of states costs no
registers. What it must remember of each state lives in its column of a table in shared memory, or in global memory
when the states are too many. B and C reach the lanes through shared memory, a ring of up to 16 states at a time.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import float32

from ...._core.dtypes import real_type
from ...._core.sequences import Sequences
from ...._cuda.language import WARP, Array, Scalar, cuda, device_function
from ...._cuda.language.activations import softplus
from ...._cuda.language.primitives import (
    Run,
    conjugate,
    exp2,
    load,
    load_run,
    prefetch,
    read_vector,
    store,
    unpack,
    write_vector,
)
from ...._cuda.tiles.chunks import chunk_by_id, first_chunk_id
from ...._cuda.tiles.indices import div32, divmod32, lane_id
from ...._cuda.tiles.strips import PITCH, TILE, Strip
from ..contract import CHECKPOINT_STEPS

ABREAST = 8  # states in one round of a loop, so that one's latencies hide behind the others' work
HALF_TILE = TILE // 2
RING_SHAPE = (TILE, PITCH)


class Variant(NamedTuple):
    """What is fixed when a kernel is compiled, beside the types of its arguments."""

    states: int
    acc_dtype: str  # the type of the states
    softplus: bool
    gated: bool
    constant: tuple[bool, bool]  # B, C
    time_last: tuple[bool, bool, bool, bool]  # u, delta, z, the cotangent of y
    resident: bool = True  # whether the table is in shared memory

    @property
    def ring(self) -> int:
        """How many states are taken together. The last ring is padded with zeros, and each has a fixed cost."""
        return min((16, 8, 4), key=lambda ring: -(-self.states // ring) * (ring + 3))

    @property
    def padded_states(self) -> int:
        """Whole rings, and at least one."""
        return max(-(-self.states // self.ring), 1) * self.ring

    @property
    def scalars(self) -> tuple[Any, Any]:
        """The real type, and that of the states."""
        return np.dtype(real_type(self.acc_dtype)).type, np.dtype(self.acc_dtype).type

    @property
    def twice(self) -> Scalar:
        """The factor on the sum over states."""
        real, scalar = self.scalars
        return real(1 if real is scalar else 2)

    def table_shape(self, kinds: int) -> tuple[int, int, int]:
        return kinds, self.padded_states, WARP

    def resident_shape(self, kinds: int) -> tuple[int, int, int]:
        return self.table_shape(kinds) if self.resident else (0, 0, 0)


class Grid(NamedTuple):
    """How the work is dealt out. No block crosses a span, a run of channels with the same B and the same C."""

    sequences: Sequences
    chunk_steps: int
    span: int
    blocks_per_span: int
    channel_blocks: int


@device_function
def find_work(grid: Grid) -> tuple[int, int, Strip]:
    """This block's chunk and its index among the blocks of that chunk, and this thread's strip."""
    chunk_id, block = divmod32(cuda.blockIdx.x, grid.channel_blocks)
    span = div32(block, grid.blocks_per_span)
    channel = span * grid.span + (block - span * grid.blocks_per_span) * cuda.blockDim.x + cuda.threadIdx.x
    return (
        chunk_id,
        block,
        Strip(chunk_by_id(grid.sequences, chunk_id, grid.chunk_steps), channel, (span + 1) * grid.span),
    )


@device_function
def first_checkpoint(grid: Grid, strip: Strip) -> int:
    return (
        first_chunk_id(grid.sequences, strip.chunk.sequence, CHECKPOINT_STEPS)
        + strip.chunk.first_step // CHECKPOINT_STEPS
    )


@device_function
def group_of(matrix: Array, strip: Strip, channels: int) -> int:
    return div32(max(strip.channel_end - 1, 0), max(div32(channels, max(matrix.shape[2], 1)), 1))


@device_function
def state_at(row: int, skew: int, ring: int) -> int:
    """The state in a row of the table, for a lane that starts each ring `skew` states in."""
    return (row & -ring) + ((row + skew) & (ring - 1))


@device_function
def start_table(
    rates: Array,
    values: Array,
    A: Array,
    entry: Array,
    chunk_id: int,
    strip: Strip,
    skew: int,
    ring: int,
    scale: Scalar,
) -> None:
    """Fills `rates` with `A * scale`, and `values` with `entry[chunk_id]`."""
    lane = lane_id()
    for row in range(rates.shape[0]):
        state = state_at(row, skew, ring)
        valid = (strip.channel < strip.channel_end) & (state < A.shape[1])
        rates[row, lane] = load(A, (strip.channel, state), valid) * scale
        values[row, lane] = load(entry, (chunk_id, strip.channel, state), valid)


@device_function
def write_states(target: Array, chunk_id: int, strip: Strip, values: Array, skew: int, ring: int, states: int) -> None:
    lane = lane_id()
    for row in range(values.shape[0]):
        state = state_at(row, skew, ring)
        valid = (strip.channel < strip.channel_end) & (state < states)
        store(target, (chunk_id, strip.channel, state), values[row, lane], valid)


@device_function
def make_step_sizes(dt: Array, bias: Scalar, through_softplus: bool, strip: Strip, step: int) -> None:
    """Turns a tile of delta into dt. Past the chunk's end dt is 0, which leaves the state as it is."""
    for i in range(TILE):
        dt[i] = softplus(dt[i] + bias) if through_softplus else dt[i] + bias
    clear_past_end(dt, strip, step)


@device_function
def clear_past_end(values: Array, strip: Strip, step: int) -> None:
    count = np.int32(strip.chunk.steps - step)
    if count < TILE:
        cuda.syncwarp()  # keeps this a branch, which whole tiles skip, rather than a selection for each value
        for i in range(TILE):
            values[i] = values[i] if i < count else float32(0)


@device_function
def fetch_ring(matrix: Array, group: int, strip: Strip, step: int, first_state: int, constant: bool) -> Run:
    """Starts reading a tile of B or C: each lane reads half the steps of one state."""
    chunk = strip.chunk
    state = first_state + (cuda.threadIdx.x & (TILE - 1))
    step += (cuda.threadIdx.x & TILE) >> 1
    count = chunk.steps - step if state < matrix.shape[3] and not constant else 0
    index = (chunk.row, chunk.origin + chunk.direction * step, group, state)
    return load_run(matrix, index, axis=1, direction=chunk.direction, count=count, size=HALF_TILE)


@device_function
def prefetch_matrix(matrix: Array, group: int, strip: Strip, step: int, first_state: int) -> None:
    """Warms the L2 cache with 32 states of a tile of B or C. A diagonal touches all of it, in either memory order."""
    chunk = strip.chunk
    state = first_state + (lane_id())
    position = chunk.origin + chunk.direction * (step + (cuda.threadIdx.x & (TILE - 1)))
    prefetch(matrix, (chunk.row, position, group, state), (step >= 0) & (state < matrix.shape[3]))


@device_function
def share_ring(shared: Array, fetched: Run) -> None:
    """Puts what `fetch_ring` read into shared memory, a row for each state."""
    values = cuda.local.array(HALF_TILE, shared.dtype)
    unpack(values, fetched)
    cuda.syncwarp()
    write_vector(shared, (cuda.threadIdx.x & (TILE - 1), (cuda.threadIdx.x & TILE) >> 1), HALF_TILE, values)
    cuda.syncwarp()


@device_function
def read_state(
    values: Array, shared: Array, matrix: Array, strip: Strip, first: int, column: int, constant: bool
) -> None:
    """B or C of state `first + column`, for each step of the tile."""
    if constant:
        valid = (strip.channel < strip.channel_end) & (first + column < matrix.shape[3])
        value = load(matrix, (0, 0, strip.channel, first + column), valid)
        for i in range(TILE):
            values[i] = value
    else:
        read_vector(values, shared, (column, 0), TILE)


@device_function
def advance_ring(
    values: Array, rates: Array, dt: Array, drive: Array, shared: Array, matrix: Array, strip: Strip,
    first: int, skew: int, ring: int, constant: bool, adjoint: bool,
) -> None:  # fmt: skip
    """Takes a ring of states through a tile, with no output; or, if `adjoint`, their adjoints back through it."""
    lane = lane_id()
    weights = cuda.local.array(TILE, values.dtype)
    h = cuda.local.array(ABREAST, values.dtype)
    abreast = min(ring, ABREAST)
    for turn in range(0, ring, abreast):
        row = first + turn
        for k in range(abreast):
            h[k] = values[row + k, lane]
            rate = rates[row + k, lane]
            read_state(weights, shared, matrix, strip, first, state_at(turn + k, skew, ring), constant)
            if adjoint:
                for i in range(TILE - 1, -1, -1):
                    h[k] = conjugate(exp2(dt[i] * rate)) * (h[k] + drive[i] * conjugate(weights[i]))
            else:
                for i in range(TILE):
                    h[k] = exp2(dt[i] * rate) * h[k] + drive[i] * weights[i]
        for k in range(abreast):
            values[row + k, lane] = h[k]
