"""The products that read the states: `out = readers @ state + mixing @ channels`."""

from typing import NamedTuple

from numpy import float32

from ...._core.sequences import Sequences
from ...._cuda.language import Array, Kernel, SharedMemory, cuda, device_function
from ...._cuda.tiles.accumulators import FRAGMENT, TILE, GlobalTile, tile_at, zero
from ...._cuda.tiles.chunks import Chunk, chunk_by_id, unless
from ...._cuda.tiles.group import WARPS
from ...._cuda.tiles.indices import ceil_div, div32, divmod32
from ...._cuda.tiles.operands import TileType, tiles_of
from ...._cuda.tiles.pipeline import Pipeline, Source
from ...._cuda.tiles.registers import registers_of


class Terms(NamedTuple):
    readers: Array  # decayed to the chunk's start
    states: Array
    mixing: Array  # each tile of the state's rows has its own. On the way back, so has each head that read them.
    channels: Array


class Work(NamedTuple):
    terms: Terms
    chunk: Chunk
    chunk_id: int
    head: int
    state_head: int
    left: int
    mixings: int  # heads of `mixing` for this one
    down: int  # tiles of the state's rows


@device_function
def _find_readers(work: Work, step: int, _: int) -> GlobalTile:
    """The first steps read the state, and the others mix."""
    return GlobalTile(work.terms.readers, unless(step >= work.down, work.chunk), work.head, step * TILE)


@device_function
def _find_state(work: Work, step: int, _: int) -> GlobalTile:
    return tile_at(work.terms.states, work.chunk_id, step * TILE, work.state_head, work.left)


@device_function
def _find_mixing(work: Work, step: int, _: int) -> GlobalTile:
    term, down = divmod32(step, work.down)
    return GlobalTile(work.terms.mixing, work.chunk, work.head * work.mixings + term - 1, down * TILE)


@device_function
def _find_channels(work: Work, step: int, _: int) -> GlobalTile:
    head = _find_mixing(work, step, 0).head if work.mixings > 1 else work.state_head
    return GlobalTile(work.terms.channels, work.chunk, head, work.left)


def outputs_kernel(tile_type: TileType) -> Kernel:
    tiles, store = tiles_of(tile_type), registers_of(tile_type).store
    shared = SharedMemory(per_warp=False)
    lefts = Source(_find_readers, optional=True, otherwise=_find_mixing)
    rights = Source(_find_state, optional=True, otherwise=_find_channels)
    pipeline = Pipeline(tile_type, shared, (lefts, rights), most=tile_type.stages(1))
    advance, (left_at, right_at) = pipeline.advance, pipeline.readers
    staging = tiles.array(shared, over=pipeline.buffer)

    def chunk_outputs(terms: Terms, out: Array, sequences: Sequences, back: bool) -> None:
        """A block owns a tile of one chunk of one head of `out`. On the way back, `mixing` is transposed."""
        heads = out.shape[2]
        block, across = divmod32(cuda.blockIdx.x, ceil_div(out.shape[3], TILE))
        chunk_id, head = divmod32(block, heads)
        chunk = chunk_by_id(sequences, chunk_id, TILE)
        if chunk.steps == 0:
            return
        state_head = div32(head, div32(heads, terms.states.shape[2]))
        mixings = div32(terms.mixing.shape[2], heads)
        down = ceil_div(terms.states.shape[1], TILE)
        work = Work(terms, chunk, chunk_id, head, state_head, across * TILE, mixings, down)

        total = cuda.local.array(FRAGMENT, float32)
        zero(total)
        steps = down * (1 + mixings)
        for step in range(steps):
            advance(work, step, steps)
            left, right = left_at(work, step, 0), right_at(work, step, 0)
            if back and step >= down:
                tiles.mma(total, left, right, transpose_left=True)
            else:
                tiles.mma(total, left, right)
        cuda.syncthreads()
        store(GlobalTile(out, chunk, head, work.left), total, staging(), False)

    return Kernel(chunk_outputs, shared, WARPS, min_blocks=4)
