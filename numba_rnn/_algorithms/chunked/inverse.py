"""The delta rule's triangular system (Yang et al., "Parallelizing Linear Transformers with the Delta Rule", 2024).

A step's new value depends on those written earlier in its chunk: `u[t] + sum over j < t of u[j] * M[j, t] = r[t]`.
Here r is the value less what the state before the chunk holds for the key, and M[j, t] is `k[j] @ k[t]` times the decay
and j's beta. So `u = r @ inverse(I + M)`, with the steps across. The inverse is found by substitution. A power series
would be quicker, but its terms grow to 1e18 when a key repeats.

When a key repeats, the inverse's rounding errors are alike in every row, and add up. So in a half type it is split into
two tiles, which hold 16 bits between them.
"""

from collections.abc import Callable

from numpy import float32, int32, uint32

from ..._cuda.language import WARP, Array, SharedMemory, cuda, device_function, unrolled
from ..._cuda.language.matrix import KINDS, QUAD, QUADS, movmatrix, pack, per_word, widen
from ..._cuda.language.primitives import clear, read_vector, shuffle, write_vector
from ..._cuda.tiles.accumulators import FRAGMENT, TILE, is_above_diagonal, store_shared
from ..._cuda.tiles.group import THREADS, uniform, warp_in_group
from ..._cuda.tiles.indices import lane_id, warp_id
from ..._cuda.tiles.operands import TileType, tiles_of
from ..._cuda.tiles.registers import registers_of
from ..._cuda.tiles.squares import ACROSS, SIDE, SPLIT, is_above_in_square, squares_of
from .plan import ALIKE

_CORNER_PITCH = SIDE + 4
_ALIKE = float32(0.5)  # an entry of M. Unrelated keys of 128 values stay below it.


def inverter(tile_type: TileType, shared: SharedMemory, groups: int = 1) -> tuple[Callable[..., None], ...]:
    """`begin(inverse, system, factors)` and then `finish(inverse)`, with a barrier of the group around each.

    The accumulator `system` has M above its diagonal, and `inverse` is a tile for each part. The factors' `ALIKE` is
    set too. In a half type, the block's first `groups` may each invert.
    """
    return _in_halves(tile_type, shared, groups) if per_word(tile_type.operand) == 2 else _in_singles(tile_type, shared)


def _in_halves(tile_type: TileType, shared: SharedMemory, groups: int) -> tuple[Callable[..., None], ...]:
    """By squares. With D[i] the inverse of the square on the diagonal, each column is found from there upwards:

    inverse[j, j] = D[j];    inverse[i, j] = -D[i] @ (sum over i < m <= j of M[i, m] @ inverse[m, j])

    Until then, its two tiles hold D on the diagonal and M above it. These products queue behind the other groups' large
    ones, so their number in the busiest warp sets the time. Columns of 8 values share them out better than rows would.
    """
    kind = KINDS[tile_type.operand]
    squares, registers = squares_of(tile_type), registers_of(tile_type)
    sync = registers.sync
    corners = shared.array((groups * TILE, _CORNER_PITCH), float32)

    @device_function
    def invert_corner(known: Array, warp: int) -> None:
        """In float32. A lane finds a row of D, and each half of the warp writes one of its parts."""
        x = cuda.local.array(SIDE, float32)
        weights = cuda.local.array(SIDE, float32)
        words = cuda.local.array(8, uint32)
        lane = shuffle(int32(lane_id()), lane_id())  # or a loop around this would hold the identity in 16 registers
        row, part = lane % SIDE, uint32(lane // SIDE)
        for t in unrolled(SIDE):
            x[t] = float32(int32(t) == int32(row))
        for j in unrolled(SIDE - 1):
            read_vector(weights, corners(), (warp_id() * SIDE + j, 0), SIDE)
            for t in unrolled(SIDE):
                if t > j:
                    x[t] -= x[j] * weights[t]
        pack(kind, words, x, SIDE)
        widen(kind, weights, words, SIDE)
        for t in unrolled(SIDE):
            x[t] -= float32(part) * weights[t]
        registers.write_piece(known[part], warp * SIDE + row, warp * SIDE, x)
        registers.write_piece(known[part], warp * SIDE + row, warp * SIDE + 8, x[8:])

    @device_function
    def begin(known: Array, system: Array, factors: Array) -> None:
        warp = uniform(int32(warp_in_group()))
        largest = float32(0)
        words = cuda.local.array(SPLIT, uint32)
        row, column = warp_id() * SIDE + lane_id() // QUAD, lane_id() % QUAD * 2
        cuda.syncwarp()  # other lanes may still be reading the last chunk's corner
        for j in unrolled(ACROSS):
            square = system[2 * j : 2 * j + 2]
            if int32(j) == warp:
                for i in unrolled(8):
                    if is_above_in_square(i // 4, i % 4):
                        largest = max(largest, abs(square[i // 4, i % 4]))
                for i in unrolled(4):
                    write_vector(corners(), (row + i % 2 * QUADS, column + i // 2 * 8), 2, square[i // 2, i % 2 * 2 :])
            else:
                clear(words, 8)
                if int32(j) > warp:
                    for i in unrolled(8):
                        largest = max(largest, abs(square[i // 4, i % 4]))
                    squares.split(words, square)
                squares.write(known[0], warp, j, words[0])
                squares.write(known[1], warp, j, words[1])
        if largest > _ALIKE:
            factors[ALIKE, 0] = 1
        cuda.syncwarp()
        invert_corner(known, warp)

    @device_function
    def solve_column(found: Array, known: Array, which: int) -> None:
        """`found[i]` gets the column's part in square i, for each above the diagonal."""
        sums = cuda.local.array((ACROSS, 4), float32)
        right = cuda.local.array(4, uint32)
        clear(sums, 16)
        squares.read_column(right, known, which >> 1, which)
        for m in unrolled(ACROSS - 1, 0, -1):
            if m <= which >> 1:
                for i in unrolled(ACROSS - 2, -1, -1):
                    if i < m:
                        squares.multiply_column(sums[i], known, i, m, right)
                total = sums[m - 1]
                for i in unrolled(4):
                    total[i] = -total[i]
                squares.split_column(right, total)
                movmatrix(right, 4)
                clear(total, 4)
                squares.multiply_column(total, known, m - 1, m - 1, right)
                squares.split_column(found[m - 1], total)
                for i in unrolled(4):
                    right[i] = found[m - 1, i]
                if m > 1:
                    movmatrix(right, 4)

    @device_function
    def finish(known: Array) -> None:
        """The warps take the last four columns. Those with the shorter two take the two before as well."""
        found = cuda.local.array((2, ACROSS, 4), uint32)
        warp = uniform(int32(warp_in_group()))
        which, takes_two = 2 * ACROSS - 1 - warp, warp >= 2
        solve_column(found[0], known, which)
        if takes_two:
            solve_column(found[1], known, 2 + (warp & 1))
        sync()
        for i in unrolled(ACROSS - 1):
            if i < which >> 1:
                squares.write_column(known, i, which, found[0, i])
        if takes_two:
            squares.write_column(known, 0, 2 + (warp & 1), found[1, 0])

    return begin, finish


@device_function
def _substitute(solved: Array, system: Array, row: int) -> None:
    """Finds a row of the inverse, and writes it as a column."""
    x = cuda.local.array(SIDE, float32)
    weights = cuda.local.array(SIDE, float32)
    left = row // WARP * WARP  # before it, all of this warp's rows are 0
    for first in range(0, TILE, SIDE):
        for t in unrolled(SIDE):
            x[t] = float32(first + t == row)
        for earlier in range(left, first, 8):
            for j in unrolled(8):
                known = solved[earlier + j, row]
                read_vector(weights, system, (earlier + j, first), SIDE)
                for t in unrolled(SIDE):
                    x[t] -= weights[t] * known
        if first >= left:
            for j in unrolled(SIDE):
                read_vector(weights, system, (first + j, first), SIDE)
                for t in unrolled(SIDE):
                    if t > j:
                        x[t] -= weights[t] * x[j]
        for t in unrolled(SIDE):
            solved[first + t, row] = x[t]


def _in_singles(tile_type: TileType, shared: SharedMemory) -> tuple[Callable[..., None], Callable[..., None]]:
    registers = registers_of(tile_type)
    solved = tiles_of(tile_type).array(shared)

    @device_function
    def begin(inverse: Array, system: Array, factors: Array) -> None:
        for i in unrolled(32):
            if is_above_diagonal(i // 4, i % 4) and abs(system[i // 4, i % 4]) > _ALIKE:
                factors[ALIKE, 0] = 1
        store_shared(inverse[0], system)

    @device_function
    def finish(inverse: Array) -> None:
        found = cuda.local.array(FRAGMENT, float32)
        row = (cuda.threadIdx.x + WARP * cuda.blockIdx.x) % THREADS  # so that the four schedulers share the work
        if row < TILE:
            _substitute(solved(), inverse[0], row)
        cuda.syncthreads()
        registers.read(found, solved(), True)
        registers.write(inverse[0], found, False)

    return begin, finish
