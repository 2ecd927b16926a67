"""Sums within a chunk that are weighted by each slot's own decay, and so are not matrix products.

The decay between two steps is built as a running product of the steps' own, in float32. No factor exceeds 1 and no
logarithms are subtracted, so nothing overflows, and a gate of -100 costs a later one of -0.001 none of its digits.
"""

from collections.abc import Callable

from numpy import float32

from ...._cuda.language import WARP, Array, cuda, device_function, unrolled
from ...._cuda.language.matrix import QUAD, QUADS
from ...._cuda.language.primitives import clear, exp, load_patch, read_vector, shuffle, store_patch, unpack
from ...._cuda.tiles.chunks import Chunk
from ...._cuda.tiles.squares import SIDE

RUN = 16  # steps of a slot, or slots of a step, that a thread holds


@device_function
def own_run(turn: int) -> tuple[int, int]:
    """This thread's slot, and the first step of its first or second run. Late runs take longer, so they pair off."""
    half = cuda.threadIdx.x // SIDE
    return cuda.threadIdx.x % SIDE, RUN * (3 - half if turn else half)


@device_function
def load_slots(target: Array, array: Array, chunk: Chunk, head: int, top: int, decays: bool) -> None:
    """Fills a square in shared memory with a chunk's slots from `top` on, padded with 0, or with `exp` of those."""
    slot, first, values = cuda.threadIdx.x % SIDE, cuda.threadIdx.x // SIDE * 32, cuda.local.array(32, float32)
    index = chunk.row, chunk.origin + chunk.direction * first, head, top + slot
    unpack(
        values, load_patch(array, index, chunk.direction, chunk.steps - first, array.shape[3] - top - slot, 32, 1, 1)
    )
    for i in unrolled(32):
        target[first + i, slot] = exp(values[i]) if decays else values[i]


def decayed_summer(from_state: bool) -> Callable[..., None]:
    @device_function
    def decayed_sums(
        sums: Array, pairs: Array, weights: Array, decays: Array, before: Array, slot: int, first: int
    ) -> None:
        """For the run of steps t from `first`: the sum over j <= t of `pairs[j, t] * weights[j] * D[t, j]`.

        With `from_state`, `before[t] * D[t, start]` as well.
        """
        row, decay = cuda.local.array(RUN, float32), float32(1)
        clear(sums, RUN)
        for end in range(first, 0, -4):
            for j in unrolled(1, 5):
                weight = weights[end - j, slot] * decay
                decay *= decays[end - j, slot]
                read_vector(row, pairs, (end - j, first), RUN)
                for t in range(RUN):
                    sums[t] += weight * row[t]
        if from_state:
            for t in range(RUN):
                sums[t] += decay * before[first + t, slot]
        for j in unrolled(RUN):
            decay, weight = decays[first + j, slot], weights[first + j, slot]
            read_vector(row, pairs, (first + j, first), RUN)
            for t in range(RUN):
                if t >= j:
                    sums[t] = sums[t] * decay + weight * row[t]

    return decayed_sums


@device_function
def own_step(turn: int) -> int:
    """Where a quad of lanes owns a step: this thread's first or second, paired off as above."""
    warp = cuda.threadIdx.x >> 5
    return QUADS * (7 - warp if turn else warp) + (cuda.threadIdx.x & (WARP - 1)) // QUAD


@device_function
def own_column(i: int) -> int:
    """The place in a square's row of value i of this lane's run."""
    return i // 4 * RUN + cuda.threadIdx.x % QUAD * 4 + i % 4


@device_function
def read_step(values: Array, square: Array, step: int) -> None:
    for i in range(0, RUN, 4):
        read_vector(values[i:], square, (step, own_column(i)), 4)


@device_function
def write_step(array: Array, chunk: Chunk, step: int, head: int, top: int, values: Array) -> None:
    for i in range(0, RUN, 4):
        index = chunk.row, chunk.origin + chunk.direction * step, head, top + own_column(i)
        store_patch(array, index, 1, chunk.steps - step, array.shape[3] - index[3], 1, 4, 4, values[i:])


@device_function
def write_mixing(
    mixing: Array, chunk: Chunk, step: int, head: int, top: int, reader: Array, weights: Array, decays: Array
) -> None:
    """Writes A[step, j], the sum over slots of `reader * D[step, j] * weights[j]`. Decays `reader` to the start."""
    place, values, sums = cuda.threadIdx.x % QUAD, cuda.local.array(RUN, float32), cuda.local.array(QUADS, float32)
    time, last = chunk.origin + chunk.direction * step, step // QUADS * QUADS
    clear(sums, QUADS)
    for first in range(last + QUADS, SIDE, QUADS):
        store_patch(mixing, (chunk.row, time, head, top + first + 2 * place), 1, chunk.steps - step, 2, 1, 2, 2, sums)
    for first in range(last, -1, -QUADS):
        for j in unrolled(QUADS - 1, -1, -1):
            total, reached = float32(0), first + j <= step
            read_step(values, weights, first + j)
            for i in range(RUN):
                total += reader[i] * values[i]
            sums[j] = total if reached else float32(0)
            read_step(values, decays, first + j)
            for i in range(RUN):
                reader[i] = reader[i] * values[i] if reached else reader[i]
        # Each round halves what a lane holds, until it has the quad's sums for two adjacent steps.
        for level in unrolled(2):
            half, upper = 4 >> level, (place & (2 >> level)) != 0
            for j in unrolled(half):
                kept, given = (sums[j + half], sums[j]) if upper else (sums[j], sums[j + half])
                sums[j] = kept + shuffle(given, cuda.threadIdx.x ^ (2 >> level))
        store_patch(mixing, (chunk.row, time, head, top + first + 2 * place), 1, chunk.steps - step, 2, 1, 2, 2, sums)
