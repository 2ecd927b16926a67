"""The chunked form's gradients of s and g.

That of s is the scores' sum run from the chunk's end: k and v read the states' gradients, which q and the output's
cotangent wrote. That of a gate sums every path from a write before it to a read at or after it. Paths that enter or
leave the chunk are summed directly; those within it are all reads from the gate on, less all writes from the gate on.
"""

from typing import NamedTuple

from numpy import float32

from ...._algorithms.chunked.decays import RUN, decayed_summer, load_tile, own_run
from ...._core.sequences import Sequences
from ...._cuda.language import Array, Kernel, SharedMemory, cuda, device_function, unrolled
from ...._cuda.language.primitives import clear
from ...._cuda.tiles.accumulators import FRAGMENT, PITCH, TILE, GlobalTile, store_shared, tile_at, zero
from ...._cuda.tiles.chunks import Chunk, backwards, chunk_by_id
from ...._cuda.tiles.group import WARPS
from ...._cuda.tiles.indices import ceil_div, div32, divmod32
from ...._cuda.tiles.operands import TileType
from ...._cuda.tiles.steps import runs_of
from .row_products import row_multiplier


class Side(NamedTuple):
    """The arrays of hk, or of hv."""

    channels: Array  # k or v
    readers: Array  # q or the output's cotangent
    read_weights: Array  # the scores' gradient, or the probabilities
    states: Array
    d_states: Array


class Work(NamedTuple):
    chunk: Chunk  # backwards
    chunk_id: int
    head: int
    top: int
    queries: int  # that share the head


def gates_kernel(tile_type: TileType) -> Kernel:
    shared = SharedMemory(per_warp=False)
    add_row_products, free = row_multiplier(tile_type, shared)
    scratch = shared.array((2, TILE, PITCH), float32, over=free)
    within = shared.array((TILE, TILE), float32)
    decays = shared.array((TILE + 1, TILE), float32)
    decayed_sums = decayed_summer(from_state=False)
    steps = runs_of(RUN)

    @device_function
    def add_within(side: Side, work: Work, query: int) -> None:
        """Adds the gradient of s by the paths that end in this chunk, at one query head."""
        pairs = cuda.local.array(FRAGMENT, float32)
        zero(pairs)
        readers = GlobalTile(side.readers, work.chunk, query, 0)
        add_row_products(pairs, readers, GlobalTile(side.channels, work.chunk, work.head, 0))
        cuda.syncthreads()
        store_shared(scratch()[0], pairs)
        load_tile(scratch()[1], GlobalTile(side.read_weights, work.chunk, query, work.top))
        cuda.syncthreads()
        sums = cuda.local.array(RUN, float32)
        for late in range(2):
            slot, first = own_run(late)
            decayed_sums(sums, scratch()[0], scratch()[1], decays(), None, slot, first)
            for i in range(RUN):
                within()[first + i, slot] += sums[i]

    @device_function
    def add_beyond(leaving: Array, passing: Array, side: Side, work: Work) -> None:
        """Adds the paths that leave the chunk: from each of its steps, and on the diagonal, from before it."""
        d_state = tile_at(side.d_states, work.chunk_id, work.top, work.head, 0)
        add_row_products(leaving, GlobalTile(side.channels, work.chunk, work.head, 0), d_state)
        add_row_products(passing, tile_at(side.states, work.chunk_id, work.top, work.head, 0), d_state)

    @device_function
    def sum_paths(s: Array, taken: Array, d_s: Array, d_g: Array, work: Work) -> None:
        """A thread owns a slot. It goes through the chunk from its end, and back again."""
        leaving, passing = scratch()[0], scratch()[1]
        column = cuda.threadIdx.x
        slot = work.top + column
        weights = cuda.local.array(RUN, float32)
        reads = cuda.local.array(RUN, float32)
        run = cuda.local.array(RUN, float32)
        decay = float32(1)
        inner = float32(0)
        for first in range(0, TILE, RUN):
            steps.load(weights, s, work.chunk, first, work.head, slot)
            clear(reads, RUN)
            for query in range(work.head * work.queries, (work.head + 1) * work.queries):
                steps.load(run, taken, work.chunk, first, query, slot)
                for i in range(RUN):
                    reads[i] += run[i]
            for i in unrolled(RUN):
                beyond = leaving[first + i, column] * decay
                near = within()[first + i, column]
                run[i] = beyond + near
                inner += reads[i] - weights[i] * near
                leaving[first + i, column] = weights[i] * beyond
                within()[first + i, column] = inner
                decay *= decays()[first + i + 1, column]
            steps.store(d_s, work.chunk, first, work.head, slot, run)

        outer = passing[column, column] * decay
        for first in range(TILE - RUN, -1, -RUN):
            for i in unrolled(RUN - 1, -1, -1):
                run[i] = within()[first + i, column] + outer
                outer += leaving[first + i, column]
            steps.store(d_g, work.chunk, first, work.head, slot, run)

    def attention_gates(
        keys: Side, values: Side, s: Array, g: Array, taken: Array, d_s: Array, d_g: Array, sequences: Sequences
    ) -> None:
        """A block owns a tile of slots of one chunk of one head. Steps count from the chunk's end."""
        _, _, heads, slots = s.shape
        block, down = divmod32(cuda.blockIdx.x, ceil_div(slots, TILE))
        chunk_id, head = divmod32(block, heads)
        chunk = backwards(chunk_by_id(sequences, chunk_id, TILE))
        if chunk.steps == 0:
            return
        work = Work(chunk, chunk_id, head, down * TILE, div32(taken.shape[2], heads))

        # Going back, a step meets the decay of the one before.
        load_tile(decays()[1:], GlobalTile(g, chunk, head, work.top), exponentiate=True)
        if cuda.threadIdx.x < TILE:
            decays()[0, cuda.threadIdx.x] = 1
        for late in range(2):
            slot, first = own_run(late)
            for i in range(RUN):
                within()[first + i, slot] = 0
        for query in range(head * work.queries, (head + 1) * work.queries):
            add_within(keys, work, query)
            add_within(values, work, query)

        leaving = cuda.local.array(FRAGMENT, float32)
        passing = cuda.local.array(FRAGMENT, float32)
        zero(leaving)
        zero(passing)
        add_beyond(leaving, passing, values, work)
        add_beyond(leaving, passing, keys, work)
        cuda.syncthreads()
        store_shared(scratch()[0], leaving)
        store_shared(scratch()[1], passing)
        cuda.syncthreads()
        if cuda.threadIdx.x < TILE:
            sum_paths(s, taken, d_s, d_g, work)

    return Kernel(attention_gates, shared, WARPS, min_blocks=3)
