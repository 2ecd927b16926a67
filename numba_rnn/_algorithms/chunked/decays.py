"""Sums within a chunk that are weighted by each row's own decay, and so are not matrix products.

The decay between two steps is built as a running product of the steps' own, in float32. No factor exceeds 1 and no
logarithms are subtracted, so nothing overflows, and a gate of -100 costs a later one of -0.001 none of its digits.

The tiles here are float32, in shared memory, with the steps down and the state's rows across. A thread works on two
*runs* in turn: either 16 steps of one column, or with the rest of its quad, all of one step.
"""

from collections.abc import Callable

from numpy import float32

from ..._cuda.language import Array, cuda, device_function, unrolled
from ..._cuda.language.matrix import QUAD, QUADS
from ..._cuda.language.primitives import clear, exp, read_vector, store_patch
from ..._cuda.tiles.accumulators import TILE, GlobalTile, columns_from, index_in
from ..._cuda.tiles.indices import lane_id, warp_id
from ..._cuda.tiles.lanes import halve_over_lanes
from ..._cuda.tiles.steps import runs_of

RUN = 16
_HALF = TILE // 2
_halves = runs_of(_HALF)


@device_function
def own_run(late: int) -> tuple[int, int]:
    """This thread's column, and the first step of its early or late run. Later runs take longer, so they pair off."""
    half = cuda.threadIdx.x // TILE
    return cuda.threadIdx.x % TILE, RUN * (3 - half if late else half)


@device_function
def load_tile(target: Array, source: GlobalTile, exponentiate: bool = False) -> None:
    column = cuda.threadIdx.x % TILE
    first = cuda.threadIdx.x // TILE * _HALF
    values = cuda.local.array(_HALF, float32)
    _halves.load(values, source.array, source.rows, first, source.head, source.column + column)
    for i in unrolled(_HALF):
        target[first + i, column] = exp(values[i]) if exponentiate else values[i]


def decayed_summer(from_state: bool, diagonal: bool = True) -> Callable[..., None]:
    @device_function
    def decayed_sums(
        sums: Array, pairs: Array, weights: Array, decays: Array, before: Array, column: int, first: int,
        early: bool = False,
    ) -> None:  # fmt: skip
        """For the run of steps t from `first`: the sum over j <= t of `pairs[j, t] * weights[j] * D[t, j]`.

        With `from_state`, `before[t] * D[t, start]` as well. Without `diagonal`, j stops before t, and the reader
        may be `early`: it reads before its own step's decay.
        """
        row = cuda.local.array(RUN, float32)
        decay = float32(1)
        clear(sums, RUN)
        for end in range(first, 0, -4):
            for j in unrolled(1, 5):
                weight = weights[end - j, column] * decay
                decay *= decays[end - j, column]
                read_vector(row, pairs, (end - j, first), RUN)
                for t in range(RUN):
                    sums[t] += weight * row[t]
        if from_state:
            for t in range(RUN):
                sums[t] += decay * before[first + t, column]
        for j in unrolled(RUN):
            decay = decays[first + j, column]
            weight = weights[first + j, column]
            read_vector(row, pairs, (first + j, first), RUN)
            for t in range(RUN):
                if t > j or (diagonal and t == j):
                    sums[t] = sums[t] * decay + weight * row[t]
                elif t == j:
                    sums[t] *= float32(1) if early else decay

    return decayed_sums


@device_function
def own_step(late: int) -> int:
    """This quad's early or late step, paired off as above."""
    return QUADS * (7 - warp_id() if late else warp_id()) + lane_id() // QUAD


@device_function
def own_column(i: int) -> int:
    """Where value i of this lane's part of a step lies."""
    return i // 4 * RUN + cuda.threadIdx.x % QUAD * 4 + i % 4


@device_function
def read_step(values: Array, tile: Array, step: int) -> None:
    for i in range(0, RUN, 4):
        read_vector(values[i:], tile, (step, own_column(i)), 4)


@device_function
def write_step(target: GlobalTile, step: int, values: Array) -> None:
    rows = target.rows.steps - step
    for i in range(0, RUN, 4):
        index = index_in(target, step, own_column(i))
        columns = columns_from(target, own_column(i))
        store_patch(target.array, index, values[i:], rows=rows, columns=columns, width=4, vector=4)


@device_function
def _write_eight(mixing: GlobalTile, step: int, first: int, pair: Array) -> None:
    index = index_in(mixing, step, first + cuda.threadIdx.x % QUAD * 2)
    store_patch(mixing.array, index, pair, rows=mixing.rows.steps - step, columns=2, width=2, vector=2)


@device_function
def write_mixing(mixing: GlobalTile, step: int, reader: Array, weights: Array, decays: Array) -> None:
    """Writes A[step, j], the sum over columns of `reader * D[step, j] * weights[j]`. Decays `reader` to the start."""
    values = cuda.local.array(RUN, float32)
    sums = cuda.local.array(QUADS, float32)
    last = step // QUADS * QUADS
    clear(sums, QUADS)
    for first in range(last + QUADS, TILE, QUADS):
        _write_eight(mixing, step, first, sums)
    for first in range(last, -1, -QUADS):
        for j in unrolled(QUADS - 1, -1, -1):
            total = float32(0)
            reached = first + j <= step
            read_step(values, weights, first + j)
            for i in range(RUN):
                total += reader[i] * values[i]
            sums[j] = total if reached else float32(0)
            read_step(values, decays, first + j)
            for i in range(RUN):
                reader[i] = reader[i] * values[i] if reached else reader[i]
        # Each round halves what a lane holds, until it has the quad's sums for two adjacent steps.
        halve_over_lanes(sums, 4, 2)
        halve_over_lanes(sums, 2, 1)
        _write_eight(mixing, step, first, sums)


@device_function
def decayed_sums_back(
    sums: Array, pairs: Array, weights: Array, decays: Array, column: int, first: int, early: bool
) -> None:
    """For the run of steps j from `first`: the sum over t > j of `pairs[t, j] * weights[t] * D[t, j]`."""
    row = cuda.local.array(RUN, float32)
    decay = float32(1)
    clear(sums, RUN)
    for start in range(first + RUN, TILE, 4):
        for t in unrolled(4):
            further = decay * decays[start + t, column]
            weight = weights[start + t, column] * (decay if early else further)
            decay = further
            read_vector(row, pairs, (start + t, first), RUN)
            for j in range(RUN):
                sums[j] += weight * row[j]
    for t in unrolled(RUN - 1, 0, -1):
        decay = decays[first + t, column]
        weight = weights[first + t, column] * (float32(1) if early else decay)
        read_vector(row, pairs, (first + t, first), RUN)
        for j in range(RUN):
            if j < t:
                sums[j] = sums[j] * decay + weight * row[j]
