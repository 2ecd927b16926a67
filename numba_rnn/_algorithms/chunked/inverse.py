"""The delta rule's triangular system (Yang et al., "Parallelizing Linear Transformers with the Delta Rule", 2024).

A step's error depends on the errors written earlier in its chunk: `e[t] + sum over j < t of M[t, j] * e[j] = r[t]`,
where r is the error of the state before the chunk, and M[t, j] is `k[t] @ k[j]` times the decay and j's strength. So
`e = inverse(I + M) @ r`. It is found by forward substitution in float32, in blocks of 16 rows. A power series would be
quicker, but its terms grow to 1e18 when a key repeats.
"""

from numpy import float32

from ..._cuda.language import WARP, Array, cuda, device_function, unrolled
from ..._cuda.language.primitives import read_vector
from ..._cuda.tiles.accumulators import PITCH, THREADS, TILE, store_shared
from ..._cuda.tiles.operands import TileType
from ..._cuda.tiles.registers import registers_of

BLOCK = 16
ROOM = 2, TILE, PITCH
_read = registers_of(TileType("float32", aligned=False)).read


@device_function
def _substitute(solved: Array, system: Array, column: int) -> None:
    x = cuda.local.array(BLOCK, float32)
    weights = cuda.local.array(BLOCK, float32)
    top = column // WARP * WARP  # above it, all of this warp's columns are 0
    for first in range(0, TILE, BLOCK):
        for t in unrolled(BLOCK):
            x[t] = float32(first + t == column)
        for earlier in range(top, first, 8):
            for j in unrolled(8):
                known = solved[earlier + j, column]
                read_vector(weights, system, (earlier + j, first), BLOCK)
                for t in unrolled(BLOCK):
                    x[t] -= weights[t] * known
        if first >= top:
            for j in unrolled(BLOCK):
                read_vector(weights, system, (first + j, first), BLOCK)
                for t in unrolled(BLOCK):
                    if t > j:
                        x[t] -= weights[t] * x[j]
        for t in unrolled(BLOCK):
            solved[first + t, column] = x[t]


@device_function
def invert(matrix: Array, room: Array) -> None:
    """Replaces an accumulator that has `M.T` above its diagonal by the inverse. A thread owns a column of that."""
    system, solved = room[0], room[1]
    cuda.syncthreads()
    store_shared(system, matrix)
    cuda.syncthreads()
    column = (cuda.threadIdx.x + WARP * cuda.blockIdx.x) % THREADS  # so that the four schedulers share the work
    if column < TILE:
        _substitute(solved, system, column)
    cuda.syncthreads()
    _read(matrix, solved, False)
