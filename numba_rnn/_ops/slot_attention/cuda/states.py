"""The chunked form's recurrence between chunks, and the products that read its states.

With D[t, j] the decay from step j to step t of a chunk, for each slot, and H the state before it:

    next H = D[end, start] * H + (s * D[end, :]).T @ channels
    out    = (p * D[:, start]) @ H + A @ channels,   where A[t, j] = sum over slots of p[t] * D[t, j] * s[j]

The state's gradient, and from it that of k or v, follow the same two lines from the other end.
"""

from typing import NamedTuple

from numpy import float32

from ...._core.sequences import Sequences
from ...._cuda.language import WARP, Array, Kernel, SharedMemory, cuda, device_function, unrolled
from ...._cuda.language.matrix import QUAD, QUADS
from ...._cuda.language.primitives import exp, load, load_patch, store, store_patch, unpack
from ...._cuda.tiles.chunks import backwards, chunk_in_slot, first_slot, piece_of, quotient, whole_sequence
from ...._cuda.tiles.squares import (
    PITCH,
    SIDE,
    SUMS,
    VECTOR,
    WARPS,
    Squares,
    block_of_rows,
    clear_sums,
    pipeline,
    sender,
)

GATE_WARPS = SIDE // WARP


class Walk(NamedTuple):
    """One state's way through the chunks, or its gradient's. The last three are (seqs or chunks, slots, heads, ·)."""

    weights: Array
    channels: Array
    start: Array  # this and `finish` have no sequences where there is none, so that one kernel serves every pass
    states: Array
    finish: Array


def weights_kernel(_: None) -> Kernel:
    def attention_weights(s: Array, g: Array, weights: Array, decays: Array, sequences: Sequences) -> None:
        """A thread owns a slot of a chunk. It writes s as decayed to the chunk's end, and the whole chunk's decay."""
        (_, _, heads, slots), tiles = s.shape, (s.shape[3] + SIDE - 1) // SIDE
        both = quotient(cuda.blockIdx.x, tiles)
        number, slot = quotient(both, heads), (cuda.blockIdx.x - both * tiles) * SIDE + cuda.threadIdx.x
        head, chunk = both - number * heads, backwards(chunk_in_slot(sequences, number, SIDE))
        values, gates, decay = cuda.local.array(32, float32), cuda.local.array(32, float32), float32(1)
        for first in range(0, chunk.steps, 32):
            index, left = (chunk.row, chunk.origin + chunk.direction * first, head, slot), chunk.steps - first
            unpack(values, load_patch(s, index, chunk.direction, left, slots - slot, 32, 1, 1))
            unpack(gates, load_patch(g, index, chunk.direction, left, slots - slot, 32, 1, 1))
            for i in unrolled(32):
                values[i] *= decay
                decay *= exp(gates[i])
            store_patch(weights, index, chunk.direction, left, weights.shape[3] - slot, 32, 1, 1, values)
        store(decays, (number, head, slot), decay, slot < slots)

    return Kernel(attention_weights, max_warps=GATE_WARPS)


def states_kernel(squares: Squares) -> Kernel:
    shared, stages = SharedMemory(per_warp=False), squares.stages(2)
    (_, fetch, advance, multiplier), send = pipeline(squares, shared, stages), sender(VECTOR)
    staging, multiply, ahead = shared.array((SIDE, PITCH), float32), multiplier(1, 1), stages - 1

    @device_function
    def walk(arrays: Walk, decays: Array, sequences: Sequences, block: int, back: bool) -> None:
        weights, channels, start, states, finish = arrays
        (_, slots, heads, _), size, lane = states.shape, channels.shape[3], cuda.threadIdx.x & (WARP - 1)
        across, down, group = (size + SIDE - 1) // SIDE, (slots + SIDE - 1) // SIDE, quotient(channels.shape[2], heads)
        band = quotient(block, across)
        both = quotient(band, down)
        sequence, left, top = quotient(both, heads), (block - band * across) * SIDE, (band - both * down) * SIDE
        head, whole, first = (
            both - sequence * heads,
            whole_sequence(sequences, sequence),
            first_slot(sequences, sequence, SIDE),
        )
        slot, column = top + (cuda.threadIdx.x >> 5) * 16 + lane // QUAD, left + lane % QUAD * 2
        chunks, own_slots = (whole.steps + SIDE - 1) // SIDE, (slots - slot + QUADS - 1) // QUADS

        sums, given = cuda.local.array(SUMS, float32), own_slots if start.shape[0] else 0
        for i in unrolled(SUMS[0]):
            at = column + i * QUADS
            unpack(sums[i], load_patch(start, (sequence, slot, head, at), QUADS, given, size - at, 2, 2, 1))
        for turn in range(chunks * group + ahead):
            coming, due = quotient(turn, group), quotient(max(turn - ahead, 0), group)
            opens, number = turn - ahead == due * group, first + (chunks - 1 - due if back else due)
            upper = load(decays, (number, head, slot), opens & (own_slots > 0))
            lower = load(decays, (number, head, slot + QUADS), opens & (own_slots > 1))
            cuda.syncthreads()
            if coming < chunks:
                rows, member = (
                    piece_of(whole, chunks - 1 - coming if back else coming, SIDE),
                    (head - coming) * group + turn,
                )
                fetch(turn, 0, weights, rows, member, top)
                fetch(turn, 1, channels, rows, member, left)
            if opens:
                send(states, block_of_rows(number, top, slots), head, left, sums, staging())
                for i in unrolled(4 * SUMS[0]):
                    sums[i // 4, i % 4] *= upper if i % 4 < 2 else lower
            advance()
            if turn >= ahead:
                multiply(sums, turn - ahead)
        wanted = own_slots if finish.shape[0] else 0
        for i in unrolled(SUMS[0]):
            at = column + i * QUADS
            store_patch(finish, (sequence, slot, head, at), QUADS, wanted, size - at, 2, 2, 1, sums[i])

    def attention_states(keys: Walk, values: Walk, decays: Array, sequences: Sequences, split: int, back: bool) -> None:
        """A block owns a square of one head's hk, or from block `split` on of its hv, through one sequence.

        It writes the square out before each chunk. On the way back, all of a head's query heads add to it.
        """
        if cuda.blockIdx.x < split:
            walk(keys, decays, sequences, cuda.blockIdx.x, back)
        else:
            walk(values, decays, sequences, cuda.blockIdx.x - split, back)

    return Kernel(attention_states, shared, WARPS)


def outputs_kernel(squares: Squares) -> Kernel:
    shared, stages = SharedMemory(per_warp=False), squares.stages(1)
    tiles, fetch, advance, multiplier = pipeline(squares, shared, stages)
    staging, send = shared.array((SIDE, PITCH), float32, over=tiles), sender(VECTOR if squares.aligned else 1)
    multiply, multiply_transposed, ahead = multiplier(0, 1), multiplier(1, 1), stages - 1

    def attention_outputs(
        weights: Array, states: Array, mixing: Array, channels: Array, out: Array, sequences: Sequences, back: bool
    ) -> None:
        """A block owns a square of `weights @ states + mixing @ channels`: one chunk of one head of `out`.

        Each square of slots has its own `mixing`. On the way back that is transposed, and each query head has one.
        """
        heads, slots, across = out.shape[2], states.shape[1], (out.shape[3] + SIDE - 1) // SIDE
        both = quotient(cuda.blockIdx.x, across)
        number, left = quotient(both, heads), (cuda.blockIdx.x - both * across) * SIDE
        head, chunk = both - number * heads, chunk_in_slot(sequences, number, SIDE)
        if chunk.steps == 0:
            return
        members, state_head = quotient(mixing.shape[2], heads), quotient(head, quotient(heads, states.shape[2]))
        down, sums = (slots + SIDE - 1) // SIDE, cuda.local.array(SUMS, float32)
        clear_sums(sums)
        for turn in range(down * (1 + members) + ahead):
            term = quotient(turn, down)
            top, member = (turn - term * down) * SIDE, head * members + term - 1
            cuda.syncthreads()
            if term == 0:
                fetch(turn, 0, weights, chunk, head, top)
                fetch(turn, 1, states, block_of_rows(number, top, slots), state_head, left)
            elif term <= members:
                fetch(turn, 0, mixing, chunk, member, top)
                fetch(turn, 1, channels, chunk, member if members > 1 else state_head, left)
            advance()
            if back and turn - ahead >= down:
                multiply_transposed(sums, turn - ahead)
            elif turn >= ahead:
                multiply(sums, turn - ahead)
        cuda.syncthreads()
        send(out, chunk, head, left, sums, staging())

    return Kernel(attention_outputs, shared, WARPS, min_blocks=4)
