"""The recurrence between chunks."""

from typing import NamedTuple

from numpy import float32

from ...._core.sequences import Sequences
from ...._cuda.language import Array, Kernel, SharedMemory, cuda, device_function
from ...._cuda.tiles.accumulators import (
    FRAGMENT,
    PITCH,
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
from ...._cuda.tiles.operands import VECTOR, TileType, storer, tiles_of
from ...._cuda.tiles.pipeline import Pipeline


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


def states_kernel(tile_type: TileType) -> Kernel:
    tiles = tiles_of(tile_type)
    shared = SharedMemory(per_warp=False)
    pipeline = Pipeline(tiles, shared, tile_type.stages(2))
    staging = shared.array((TILE, PITCH), float32)
    store = storer(VECTOR)

    @device_function
    def fetch(work: Work, step: int, weights: Array, channels: Array) -> None:
        n, writer = chunk_and_writer(work, step)
        chunk = nth_chunk(work.whole, n, TILE)
        head = work.head * work.writers + writer
        tiles.load(weights, GlobalTile(work.walk.weights, chunk, head, work.top))
        tiles.load(channels, GlobalTile(work.walk.channels, chunk, head, work.left))

    advance = pipeline.loop(fetch)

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
            weights, channels = advance(work, step, steps)
            if writer == 0:
                store(own_tile(walk.states, first_id + n, work), state, staging())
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
