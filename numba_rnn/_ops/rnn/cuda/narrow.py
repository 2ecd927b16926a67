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
from ...._cuda.tiles.chunks import Chunk, longest_in_warp
from ...._cuda.tiles.indices import div32, lane_id, warp_id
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
        return steps // 2 if cramped or self.cell.acc_dtype == "float64" else steps


class Product(NamedTuple):
    """A way to multiply states by the weight."""

    own_position: Callable[[], tuple[int, int]]  # this thread's sequence within the block, and its first unit
    weights: tuple[int, Any]  # the size and type of a thread's share
    load_weights: Callable[..., None]
    multiply: Callable[..., None]


def _on_tensor_cores(variant: Narrow, shared: SharedMemory) -> Product:
    """A quad of lanes owns a sequence, so a block has eight: fewer sequences mean a shorter step.

    The depth and the columns are ordered so that a lane's results are adjacent units, and also its next operands. Four
    words of the state, as read, fill all 16 rows of a left operand. One `mma` then has the weights for the upper rows'
    words and another those for the lower rows', and the other half of each result is dropped.
    """
    width = variant.width
    warps = variant.warps
    kind = KINDS[variant.cell.operand]
    per = per_word(variant.cell.operand)
    words = width // per
    tiles = width // 2
    piece = 2 * per
    cells = 4 * width
    groups, odd = divmod(warps * words // 2, 2)  # of four words; and whether two are left over
    buffer = shared.array((2, groups + odd, WARP, 4), uint32)

    @device_function
    def own_position() -> tuple[int, int]:
        warp = warp_id()
        lane = lane_id()
        return lane // QUAD, (warp * QUAD + lane % QUAD) * width

    @device_function
    def load_weights(weights: Array, matrix: Array, head: int) -> None:
        warp = warp_id()
        lane = lane_id()
        size = matrix.shape[1]
        quad = lane // QUAD
        values = cuda.local.array(piece, float32)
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
        warp = warp_id()
        lane = lane_id()
        state = cuda.local.array(8, uint32)
        sums = cuda.local.array((2, tiles, 4), float32)
        clear(sums, cells)
        pack(kind, state, values, width)
        if warps > 1:
            write_vector(buffer(), (parity, warp * words // 4, lane, warp * words % 4), words, state)
            cuda.syncthreads()
        for group in unrolled(groups):
            left = state if warps > 1 else state[4 * group :]
            if warps > 1:
                read_vector(left, buffer(), (parity, group, lane, 0), 4)
            for half in range(2):
                mma(kind, sums[half], left, weights[2 * (2 * group + half) * tiles :], columns=tiles)
        if odd:
            if warps > 1:
                read_vector(state, buffer(), (parity, groups, lane, 0), 2)
            state[1], state[2], state[3] = 0, state[1], 0
            mma(kind, sums[0], state, weights[4 * groups * tiles :], columns=tiles)
        for i in range(width):
            totals[i] = sums[0, i // 2, i % 2] + sums[1, i // 2, 2 + i % 2] if groups else sums[0, i // 2, i % 2]

    return Product(own_position, (warps * words * tiles, uint32), load_weights, multiply)


def _by_multiply_add(variant: Narrow, shared: SharedMemory) -> Product:
    """A thread owns one unit of one sequence, and that unit's column of the weight."""
    size = variant.size
    warps = variant.warps
    real = variant.cell.real
    lanes = warps * WARP // variant.sequences
    buffer = shared.array((2, variant.sequences, lanes), real)

    @device_function
    def own_position() -> tuple[int, int]:
        return div32(cuda.threadIdx.x, lanes), cuda.threadIdx.x - div32(cuda.threadIdx.x, lanes) * lanes

    @device_function
    def load_weights(weights: Array, matrix: Array, head: int) -> None:
        column = own_position()[1]
        unpack(
            weights,
            load_patch(matrix, (head, 0, column), rows=matrix.shape[1], columns=matrix.shape[2] - column, height=size),
        )

    @device_function
    def multiply(totals: Array, values: Array, weights: Array, parity: int) -> None:
        sequence, unit = own_position()
        state = cuda.local.array(4, real)
        sums = cuda.local.array(4, real)
        buffer()[parity, sequence, unit] = values[0]
        if warps > 1:
            cuda.syncthreads()
        else:
            cuda.syncwarp()
        for first in unrolled(0, size, 4):
            read_vector(state, buffer(), (parity, sequence, first), 4)
            for i in range(4):
                sums[i] = state[i] * weights[first + i] + sums[i] if first else state[i] * weights[i]
        totals[0] = (sums[0] + sums[1]) + (sums[2] + sums[3])

    return Product(own_position, (size, real), load_weights, multiply)


def narrow_kernel(variant: Narrow) -> Kernel:
    cell = variant.cell
    width = variant.width
    steps = variant.steps
    together = variant.sequences
    backward = cell.backward
    real = cell.real
    vector = 4 if cell.aligned and width > 1 else 1
    shared = SharedMemory(per_warp=False)
    activate, walk = cell_functions(cell)
    own_position, (share, word), load_weights, multiply = (_on_tensor_cores if width > 1 else _by_multiply_add)(
        variant, shared
    )

    @device_function
    def fetch(array: Array, chunk: Chunk, first: int, head: int, unit: int, units: int) -> Run:
        index = chunk.row, chunk.origin + chunk.direction * first, head, unit
        return load_patch(
            array,
            index,
            direction=chunk.direction,
            rows=chunk.steps - first,
            columns=units,
            height=steps,
            width=width,
            vector=vector,
        )

    def rnn_narrow(loop: Loop, matrix: Array, sequences: Sequences, input_group: int, limit: float) -> None:
        """A block owns one head of a few sequences, and a thread `width` adjacent units of one of them."""
        _, _, heads, size = loop.results.shape
        batch = div32(cuda.blockIdx.x, heads)
        within, unit = own_position()
        head = cuda.blockIdx.x - batch * heads
        sequence = batch * together + within
        units = size - unit
        chunk = walk(sequences, sequence)
        input_head = div32(head, input_group)
        bound = real(limit)
        next_given = fetch(loop.given, chunk, 0, input_head, unit, units)
        next_y = fetch(loop.y, chunk, 0, head, unit, units)

        weights = cuda.local.array(share, word)
        load_weights(weights, matrix, div32(head, div32(heads, matrix.shape[0])))
        state = cuda.local.array(width, real)
        totals = cuda.local.array(width, real)
        state_units = units if sequence < sequences.seqs else 0
        unpack(state, load_patch(loop.start, (sequence, head, unit), columns=state_units, width=width))
        if backward:
            for i in range(width):
                totals[i] = state[i]
        else:
            multiply(totals, state, weights, 1)

        given = cuda.local.array((steps, width), real)
        y = cuda.local.array((steps, width), real)
        values = cuda.local.array((steps, width), real)
        longest = longest_in_warp(chunk.steps)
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
            store_patch(
                loop.results,
                index,
                values,
                direction=chunk.direction,
                rows=left,
                columns=units,
                height=steps,
                width=width,
                vector=vector,
            )
        store_patch(loop.finish, (sequence, head, unit), state, columns=state_units, width=width)

    return Kernel(rnn_narrow, shared, max_warps=variant.warps)
