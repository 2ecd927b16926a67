"""The chunked form's gradients of s and g.

That of s is the scores' sum run from the chunk's end: k and v read the states' gradients, which q and the output's
cotangent wrote. That of a gate sums every path from a write before it to a read at or after it. Paths that enter or
leave the chunk are summed directly; those within it are all reads from the gate on, less all writes from the gate on.
"""

from typing import NamedTuple

from numpy import float32

from ...._core.sequences import Sequences
from ...._cuda.language import Array, Kernel, SharedMemory, cuda, device_function, unrolled
from ...._cuda.language.primitives import clear, load_patch, store_patch, unpack
from ...._cuda.tiles.chunks import Chunk, backwards, chunk_in_slot, quotient
from ...._cuda.tiles.squares import (
    PITCH,
    SIDE,
    SUMS,
    WARPS,
    Squares,
    block_of_rows,
    clear_sums,
    pipeline,
    put_square,
    row_products,
)
from .decays import RUN, decayed_summer, load_slots, own_run


class Side(NamedTuple):
    """The arrays of hk, or of hv."""

    channels: Array  # k or v
    readers: Array  # q or the output's cotangent
    read_weights: Array  # the scores' gradient, or the probabilities
    states: Array
    d_states: Array


def gates_kernel(squares: Squares) -> Kernel:
    shared = SharedMemory(per_warp=False)
    line, decayed_sums = pipeline(squares, shared, squares.stages(1)), decayed_summer(from_state=False)
    work, add_row_products = shared.array((2, SIDE, PITCH), float32, over=line.tiles), row_products(line)
    within, decays = shared.array((SIDE, SIDE), float32), shared.array((SIDE + 1, SIDE), float32)

    @device_function
    def add_within(side: Side, chunk: Chunk, head: int, query: int, top: int) -> None:
        pairs, values = cuda.local.array(SUMS, float32), cuda.local.array(RUN, float32)
        clear_sums(pairs)
        add_row_products(pairs, side.readers, chunk, query, side.channels, chunk, head)
        cuda.syncthreads()
        put_square(work()[0], pairs)
        load_slots(work()[1], side.read_weights, chunk, query, top, False)
        cuda.syncthreads()
        for turn in range(2):
            slot, first = own_run(turn)
            decayed_sums(values, work()[0], work()[1], decays(), None, slot, first)
            for i in range(RUN):
                within()[first + i, slot] += values[i]

    def attention_gates(
        keys: Side, values: Side, s: Array, g: Array, taken: Array, d_s: Array, d_g: Array, sequences: Sequences
    ) -> None:
        """A block owns a square of slots of one chunk of one head. Steps count from the chunk's end."""
        (_, _, heads, slots), down = s.shape, (s.shape[3] + SIDE - 1) // SIDE
        both = quotient(cuda.blockIdx.x, down)
        number, top = quotient(both, heads), (cuda.blockIdx.x - both * down) * SIDE
        head, chunk = both - number * heads, backwards(chunk_in_slot(sequences, number, SIDE))
        if chunk.steps == 0:
            return
        group, rows = quotient(taken.shape[2], heads), block_of_rows(number, top, slots)
        load_slots(decays()[1:], g, chunk, head, top, True)  # going back, a step meets the decay of the one before
        for turn in range(2):
            slot, first = own_run(turn)
            for i in range(RUN):
                within()[first + i, slot] = 0
        if cuda.threadIdx.x < SIDE:
            decays()[0, cuda.threadIdx.x] = 1
        for query in range(head * group, (head + 1) * group):
            add_within(keys, chunk, head, query, top)
            add_within(values, chunk, head, query, top)

        leaving, passing = cuda.local.array(SUMS, float32), cuda.local.array(SUMS, float32)
        clear_sums(leaving)
        clear_sums(passing)
        add_row_products(leaving, values.channels, chunk, head, values.d_states, rows, head)
        add_row_products(passing, values.states, rows, head, values.d_states, rows, head)  # for its diagonal
        add_row_products(leaving, keys.channels, chunk, head, keys.d_states, rows, head)
        add_row_products(passing, keys.states, rows, head, keys.d_states, rows, head)
        cuda.syncthreads()
        put_square(work()[0], leaving)
        put_square(work()[1], passing)
        cuda.syncthreads()
        if cuda.threadIdx.x >= SIDE:
            return

        slot, wanted, decay, inner = cuda.threadIdx.x, slots - top - cuda.threadIdx.x, float32(1), float32(0)
        weights, reads, run = (
            cuda.local.array(RUN, float32),
            cuda.local.array(RUN, float32),
            cuda.local.array(RUN, float32),
        )
        for first in range(0, SIDE, RUN):
            time, left = chunk.origin + chunk.direction * first, chunk.steps - first
            index = chunk.row, time, head, top + slot
            unpack(weights, load_patch(s, index, chunk.direction, left, wanted, RUN, 1, 1))
            clear(reads, RUN)
            for query in range(head * group, (head + 1) * group):
                unpack(
                    run,
                    load_patch(taken, (chunk.row, time, query, top + slot), chunk.direction, left, wanted, RUN, 1, 1),
                )
                for i in range(RUN):
                    reads[i] += run[i]
            for i in unrolled(RUN):
                beyond, near = work()[0, first + i, slot] * decay, within()[first + i, slot]
                run[i] = beyond + near
                inner += reads[i] - weights[i] * near
                work()[0, first + i, slot], within()[first + i, slot] = weights[i] * beyond, inner
                decay *= decays()[first + i + 1, slot]
            store_patch(d_s, index, chunk.direction, left, wanted, RUN, 1, 1, run)

        outer = work()[1, slot, slot] * decay
        for first in range(SIDE - RUN, -1, -RUN):
            for i in unrolled(RUN - 1, -1, -1):
                run[i] = within()[first + i, slot] + outer
                outer += work()[0, first + i, slot]
            index = chunk.row, chunk.origin + chunk.direction * first, head, top + slot
            store_patch(d_g, index, chunk.direction, chunk.steps - first, wanted, RUN, 1, 1, run)

    return Kernel(attention_gates, shared, WARPS, min_blocks=3)
