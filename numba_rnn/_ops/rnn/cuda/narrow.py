"""The time loop for heads whose weight fits in the registers of a warp or a block.

A step cannot start before the last has ended, so its latency is all that counts. The weight never moves, the inputs of
the next steps are already on their way, and the state crosses shared memory at most once a step.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from numpy import float32, int32, uint32

from ...._core.sequences import Sequences
from ...._cuda.language import WARP, Array, Kernel, SharedMemory, cuda, device_function, unrolled
from ...._cuda.language.matrix import KINDS, QUAD, QUADS, mma, pack, per_word
from ...._cuda.language.primitives import Run, clear, load, load_patch, read_vector, store_patch, unpack, write_vector
from ...._cuda.tiles.chunks import Chunk, longest_in_warp, quotient
from ..contract import Loop
from .cell import Cell, cell_functions

# The largest head for each type of operand. Beyond it the weight would crowd the loads out of the registers.
LARGEST = {"bfloat16": 256, "float16": 256, "tf32": 160, "float32": 160, "float64": 80}


class Narrow(NamedTuple):
    cell: Cell
    size: int  # padded
    width: int  # adjacent units that a thread owns
    warps: int
    sequences: int  # that a block runs together

    @classmethod
    def of(cls, cell: Cell, size: int) -> "Narrow":
        if cell.operand in KINDS:
            tiles = -(-size // 16)
            return cls(cell, 16 * tiles, *((4 * tiles, 1) if tiles <= 2 else (4, tiles)), QUADS)
        if size <= WARP:
            lanes = max(1 << (size - 1).bit_length(), 4)
            return cls(cell, -(-size // 4) * 4, 1, 1, WARP // lanes)
        return cls(cell, -(-size // 8) * 8, 1, -(-size // WARP), 1)

    @property
    def steps(self) -> int:
        """How many are loaded at once: enough to outlast the memory's latency, and few enough for the registers."""
        steps = 16 if self.size <= 16 else 8 if self.size <= 144 else 4
        cramped = self.width > 1 and (self.cell.operand == "tf32" or not self.cell.aligned)
        return steps // 2 if cramped or self.cell.number == "float64" else steps


class Product(NamedTuple):
    """A way to multiply states by the weight."""

    seat: Callable[[], tuple[int, int]]  # this thread's sequence within the block, and its first unit
    weights: tuple[int, Any]  # the size and type of a thread's share
    load_weights: Callable[..., None]
    multiply: Callable[..., None]


def _on_tensor_cores(variant: Narrow, shared: SharedMemory) -> Product:
    """A quad of lanes owns a sequence, so a block has eight: fewer sequences mean a shorter step.

    The depth and the columns are ordered so that a lane's results are adjacent units, and also its next operands. Four
    words of the state, as read, fill all 16 rows of a left operand. One `mma` then has the weights for the upper rows'
    words and another those for the lower rows', and the other half of each result is dropped.
    """
    width, warps, kind, per = variant.width, variant.warps, KINDS[variant.cell.operand], per_word(variant.cell.operand)
    words, tiles, piece, cells = width // per, width // 2, 2 * per, 4 * width
    groups, odd = divmod(warps * words // 2, 2)  # of four words; and whether two are left over
    board = shared.array((2, groups + odd, WARP, 4), uint32)

    @device_function
    def seat() -> tuple[int, int]:
        warp, lane = cuda.threadIdx.x >> 5, cuda.threadIdx.x & (WARP - 1)
        return lane // QUAD, (warp * QUAD + lane % QUAD) * width

    @device_function
    def load_weights(weights: Array, matrix: Array, head: int) -> None:
        warp, lane, size = cuda.threadIdx.x >> 5, cuda.threadIdx.x & (WARP - 1), matrix.shape[1]
        quad, values = lane // QUAD, cuda.local.array(piece, float32)
        for turn in unrolled(2 * groups + odd):
            for tile in range(tiles):
                column = (warp * QUAD + quad // 2) * width + 2 * tile + quad % 2
                for i in range(piece):
                    word = turn // 2 * 4 + turn % 2 + i // per * (2 if turn < 2 * groups else 1)
                    row = (word // words * QUAD + lane % QUAD) * width + word % words * per + i % per
                    values[i] = load(matrix, (head, row, column), (row < size) & (column < size))
                pack(kind, weights[2 * (turn * tiles + tile) :], values, piece)

    @device_function
    def multiply(totals: Array, values: Array, weights: Array, parity: int) -> None:
        warp, lane = cuda.threadIdx.x >> 5, cuda.threadIdx.x & (WARP - 1)
        state, sums = cuda.local.array(8, uint32), cuda.local.array((2, tiles, 4), float32)
        clear(sums, cells)
        pack(kind, state, values, width)
        if warps > 1:
            write_vector(board(), (parity, warp * words // 4, lane, warp * words % 4), words, state)
            cuda.syncthreads()
        for group in unrolled(groups):
            left = state if warps > 1 else state[4 * group :]
            if warps > 1:
                read_vector(left, board(), (parity, group, lane, 0), 4)
            for half in range(2):
                mma(kind, sums[half], left, weights[2 * (2 * group + half) * tiles :], 1, tiles)
        if odd:
            if warps > 1:
                read_vector(state, board(), (parity, groups, lane, 0), 2)
            state[1], state[2], state[3] = 0, state[1], 0
            mma(kind, sums[0], state, weights[4 * groups * tiles :], 1, tiles)
        for i in range(width):
            totals[i] = sums[0, i // 2, i % 2] + sums[1, i // 2, 2 + i % 2] if groups else sums[0, i // 2, i % 2]

    return Product(seat, (warps * words * tiles, uint32), load_weights, multiply)


def _by_multiply_add(variant: Narrow, shared: SharedMemory) -> Product:
    """A thread owns one unit of one sequence, and that unit's column of the weight."""
    size, warps, real = variant.size, variant.warps, variant.cell.real
    lanes = warps * WARP // variant.sequences
    board = shared.array((2, variant.sequences, lanes), real)

    @device_function
    def seat() -> tuple[int, int]:
        return quotient(cuda.threadIdx.x, lanes), cuda.threadIdx.x - quotient(cuda.threadIdx.x, lanes) * lanes

    @device_function
    def load_weights(weights: Array, matrix: Array, head: int) -> None:
        column = seat()[1]
        unpack(weights, load_patch(matrix, (head, 0, column), 1, matrix.shape[1], matrix.shape[2] - column, size, 1, 1))

    @device_function
    def multiply(totals: Array, values: Array, weights: Array, parity: int) -> None:
        (sequence, unit), state, sums = seat(), cuda.local.array(4, real), cuda.local.array(4, real)
        board()[parity, sequence, unit] = values[0]
        if warps > 1:
            cuda.syncthreads()
        else:
            cuda.syncwarp()
        for first in unrolled(0, size, 4):
            read_vector(state, board(), (parity, sequence, first), 4)
            for i in range(4):
                sums[i] = state[i] * weights[first + i] + sums[i] if first else state[i] * weights[i]
        totals[0] = (sums[0] + sums[1]) + (sums[2] + sums[3])

    return Product(seat, (size, real), load_weights, multiply)


def narrow_kernel(variant: Narrow) -> Kernel:
    cell, width, steps, together = variant.cell, variant.width, variant.steps, variant.sequences
    backward, real, vector = cell.backward, cell.real, 4 if cell.aligned and width > 1 else 1
    shared, (activate, walk) = SharedMemory(per_warp=False), cell_functions(cell)
    seat, (share, word), load_weights, multiply = (_on_tensor_cores if width > 1 else _by_multiply_add)(variant, shared)

    @device_function
    def fetch(array: Array, chunk: Chunk, first: int, head: int, unit: int, units: int) -> Run:
        index = chunk.row, chunk.origin + chunk.direction * first, head, unit
        return load_patch(array, index, chunk.direction, chunk.steps - first, units, steps, width, vector)

    def rnn_narrow(loop: Loop, matrix: Array, sequences: Sequences, input_group: int, limit: float) -> None:
        """A block owns one head of a few sequences, and a thread `width` adjacent units of one of them."""
        _, _, heads, size = loop.results.shape
        batch, (within, unit) = quotient(cuda.blockIdx.x, heads), seat()
        head, sequence, units = cuda.blockIdx.x - batch * heads, batch * together + within, size - unit
        chunk, input_head, bound = walk(sequences, sequence), quotient(head, input_group), real(limit)
        next_given = fetch(loop.given, chunk, 0, input_head, unit, units)
        next_y = fetch(loop.y, chunk, 0, head, unit, units)

        weights = cuda.local.array(share, word)
        load_weights(weights, matrix, quotient(head, quotient(heads, matrix.shape[0])))
        state, totals = cuda.local.array(width, real), cuda.local.array(width, real)
        state_units = units if sequence < sequences.seqs else 0
        unpack(state, load_patch(loop.start, (sequence, head, unit), 1, 1, state_units, 1, width, 1))
        if backward:
            for i in range(width):
                totals[i] = state[i]
        else:
            multiply(totals, state, weights, 1)

        given, y = cuda.local.array((steps, width), real), cuda.local.array((steps, width), real)
        values, longest = cuda.local.array((steps, width), real), longest_in_warp(chunk.steps)
        for first in range(0, longest, steps):
            unpack(given, next_given)
            unpack(y, next_y)
            if first + steps < longest:  # the branch also stops the assembler from putting these loads off
                next_given = fetch(loop.given, chunk, first + steps, input_head, unit, units)
                next_y = fetch(loop.y, chunk, first + steps, head, unit, units)
            left: Any = int32(chunk.steps - first)
            for step in unrolled(steps):
                for i in range(width):
                    values[step, i] = activate(totals[i] + given[step, i], y[step, i], bound)
                multiply(totals, values[step], weights, step & 1)
                for i in range(width):
                    state[i] = (totals[i] if backward else values[step, i]) if step < left else state[i]
            index = chunk.row, chunk.origin + chunk.direction * first, head, unit
            store_patch(loop.results, index, chunk.direction, left, units, steps, width, vector, values)
        store_patch(loop.finish, (sequence, head, unit), 1, 1, state_units, 1, width, 1, state)

    return Kernel(rnn_narrow, shared, max_warps=variant.warps)
