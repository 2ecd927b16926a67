"""The products that read the states: `out = readers @ state + mixing @ channels`."""

from typing import NamedTuple

from numpy import float32

from ...._core.sequences import Sequences
from ...._cuda.language import Array, Kernel, SharedMemory, cuda, device_function
from ...._cuda.tiles.accumulators import FRAGMENT, PITCH, TILE, GlobalTile, tile_at, zero
from ...._cuda.tiles.chunks import Chunk, chunk_by_id
from ...._cuda.tiles.group import WARPS
from ...._cuda.tiles.indices import ceil_div, div32, divmod32
from ...._cuda.tiles.operands import TileType, tiles_of
from ...._cuda.tiles.pipeline import Pipeline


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


def outputs_kernel(tile_type: TileType) -> Kernel:
    tiles = tiles_of(tile_type)
    shared = SharedMemory(per_warp=False)
    pipeline = Pipeline(tiles, shared, tile_type.stages(1))
    staging = shared.array((TILE, PITCH), float32, over=pipeline.buffer)

    @device_function
    def fetch(work: Work, step: int, left: Array, right: Array) -> None:
        term, down = divmod32(step, work.down)
        top = down * TILE
        if term == 0:
            tiles.load(left, GlobalTile(work.terms.readers, work.chunk, work.head, top))
            tiles.load(right, tile_at(work.terms.states, work.chunk_id, top, work.state_head, work.left))
        else:
            mixing_head = work.head * work.mixings + term - 1
            channel_head = mixing_head if work.mixings > 1 else work.state_head
            tiles.load(left, GlobalTile(work.terms.mixing, work.chunk, mixing_head, top))
            tiles.load(right, GlobalTile(work.terms.channels, work.chunk, channel_head, work.left))

    advance = pipeline.loop(fetch)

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
            left, right = advance(work, step, steps)
            if back and step >= down:
                tiles.mma(total, left, right, transpose_left=True)
            else:
                tiles.mma(total, left, right)
        cuda.syncthreads()
        tiles.store(GlobalTile(out, chunk, head, work.left), total, staging())

    return Kernel(chunk_outputs, shared, WARPS, min_blocks=4)
