"""The recurrence between chunks."""

from typing import NamedTuple

from numpy import float32

from ...._core.sequences import Sequences
from ...._cuda.language import Array, Kernel, SharedMemory, cuda, device_function
from ...._cuda.tiles.accumulators import (
    FRAGMENT,
    TILE,
    GlobalTile,
    load_accumulator,
    load_row_factors,
    scale_rows,
    store_accumulator,
    tile_at,
)
from ...._cuda.tiles.chunks import Chunk, first_chunk_id, nth_chunk, whole_sequence
from ...._cuda.tiles.group import WARPS
from ...._cuda.tiles.indices import ceil_div, div32, divmod32
from ...._cuda.tiles.operands import TileType, tiles_of
from ...._cuda.tiles.pipeline import Pipeline, Source
from ...._cuda.tiles.registers import registers_of


class Walk(NamedTuple):
    """One state's way through the chunks, or its gradient's. The last three are (seqs or chunks, rows, heads, ·)."""

    weights: Array  # decayed to the chunk's end
    channels: Array
    start: Array  # this and `finish` have no sequences where there is none, so that one kernel serves every pass
    states: Array  # before each chunk
    finish: Array


class Work(NamedTuple):
    """A block's tile of one head's state, through one sequence."""

    walk: Walk
    whole: Chunk
    head: int
    top: int
    left: int
    chunks: int
    writers: int  # heads of `weights` and `channels` that add to the state: on the way back, each that read it
    back: bool


@device_function
def find_work(walk: Walk, sequences: Sequences, block: int, back: bool) -> Work:
    _, rows, heads, _ = walk.states.shape
    block, across = divmod32(block, ceil_div(walk.channels.shape[3], TILE))
    block, down = divmod32(block, ceil_div(rows, TILE))
    sequence, head = divmod32(block, heads)
    whole = whole_sequence(sequences, sequence)
    writers = div32(walk.channels.shape[2], heads)
    return Work(walk, whole, head, down * TILE, across * TILE, ceil_div(whole.steps, TILE), writers, back)


@device_function
def chunk_and_writer(work: Work, step: int) -> tuple[int, int]:
    done, writer = divmod32(step, work.writers)
    return work.chunks - 1 - done if work.back else done, writer


@device_function
def own_tile(array: Array, index: int, work: Work) -> GlobalTile:
    return tile_at(array, index, work.top, work.head, work.left)


@device_function
def _steps_of(array: Array, work: Work, step: int, column: int) -> GlobalTile:
    n, writer = chunk_and_writer(work, step)
    return GlobalTile(array, nth_chunk(work.whole, n, TILE), work.head * work.writers + writer, column)


@device_function
def _find_weights(work: Work, step: int, _: int) -> GlobalTile:
    return _steps_of(work.walk.weights, work, step, work.top)


@device_function
def _find_channels(work: Work, step: int, _: int) -> GlobalTile:
    return _steps_of(work.walk.channels, work, step, work.left)


def states_kernel(tile_type: TileType) -> Kernel:
    tiles = tiles_of(tile_type)
    shared = SharedMemory(per_warp=False)
    pipeline = Pipeline(tile_type, shared, (Source(_find_weights), Source(_find_channels)), most=tile_type.stages(2))
    advance, (weights_at, channels_at) = pipeline.advance, pipeline.readers
    staging = tiles.array(shared)
    store = registers_of(tile_type._replace(aligned=True)).store  # as the states are, whatever the inputs

    @device_function
    def carry_state(walk: Walk, decays: Array, sequences: Sequences, block: int, back: bool) -> None:
        work = find_work(walk, sequences, block, back)
        first_id = first_chunk_id(sequences, work.whole.sequence, TILE)
        steps = work.chunks * work.writers

        state = cuda.local.array(FRAGMENT, float32)
        load_accumulator(state, own_tile(walk.start, work.whole.sequence, work))
        for step in range(steps):
            n, writer = chunk_and_writer(work, step)
            decay = load_row_factors(decays[first_id + n, work.head], work.top, writer == 0)
            advance(work, step, steps)
            weights, channels = weights_at(work, step, 0), channels_at(work, step, 0)
            if writer == 0:
                store(own_tile(walk.states, first_id + n, work), state, staging(), False)
                scale_rows(state, decay)  # state *= decay
            tiles.mma(state, weights, channels, transpose_left=True)  # state += weights.T @ channels
        store_accumulator(own_tile(walk.finish, work.whole.sequence, work), state)

    def chunk_states(one: Walk, other: Walk, decays: Array, sequences: Sequences, split: int, back: bool) -> None:
        """A block owns a tile of one head's state through one sequence; from block `split` on, of a second state."""
        if cuda.blockIdx.x < split:
            carry_state(one, decays, sequences, cuda.blockIdx.x, back)
        else:
            carry_state(other, decays, sequences, cuda.blockIdx.x - split, back)

    return Kernel(chunk_states, shared, WARPS)
