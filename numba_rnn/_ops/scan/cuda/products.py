"""The device functions that multiply a vector by one of a general loop's `weights`.

The result has room for two steps, since another member of the cluster may be a step ahead.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy import float32, int32, uint32

from ...._algorithms.persistent.product import THREADS, per_vector
from ...._algorithms.persistent.shard import STRIP, Tiling, shard_functions
from ...._cuda.language import Array, SharedMemory, cuda, device_function, unrolled
from ...._cuda.language.clusters import st_async
from ...._cuda.language.matrix import KINDS, QUAD, pack, per_word
from ...._cuda.language.mbarriers import mbarrier_expect, mbarrier_init, mbarrier_wait
from ...._cuda.language.primitives import clear, load_patch, read_vector, unpack, write_vector
from ...._cuda.tiles.indices import ceil_div, divmod32, lane_id, warp_id
from .weights import Weight


class Multiplier(NamedTuple):
    start: Callable[..., None]  # (registers, weight, member)
    multiply: Callable[..., None]  # (workspace, operand's offset, result's, registers, weight, member, steps done)
    receive: Callable[[int], None]  # (steps done), until the other members' columns have come
    words: int = 1  # of those registers


class _Exchange(NamedTuple):
    start: Callable[[], None]
    deliver: Callable[..., None]  # (workspace, place, values, member, steps done)
    receive: Callable[[int], None]


def _exchange(weight: Weight, width: int, shared: SharedMemory) -> _Exchange:
    """`width` adjacent values are delivered at once."""
    barriers = shared.array((2, 2), int32)
    amount = 4 * weight.result_size

    @device_function
    def start() -> None:
        if cuda.threadIdx.x == 0:
            for which in unrolled(2):
                mbarrier_init(barriers(), which)

    @device_function
    def send(w: Array, place: int, values: Array, member: int, done: int) -> None:
        st_async(w, (place,), width, values, member, barriers(), done & 1)

    @device_function
    def wait(done: int) -> None:
        if cuda.threadIdx.x == 0:
            mbarrier_expect(barriers(), done & 1, amount)
        mbarrier_wait(barriers(), done & 1, done >> 1 & 1, remote=1)

    @device_function
    def keep(w: Array, place: int, values: Array, member: int, done: int) -> None:
        write_vector(w, (place,), width, values)

    @device_function
    def start_alone() -> None:
        """A lone block needs no mbarrier."""

    @device_function
    def go_on(done: int) -> None:
        """A barrier comes before the result is read."""

    return _Exchange(start, send, wait) if weight.members > 1 else _Exchange(start_alone, keep, go_on)


def _on_tensor_cores(weight: Weight, tiling: Tiling, shared: SharedMemory) -> Multiplier:
    """All eight columns of `mma`'s right operand are the vector. So a quad's lanes have the same sums to hand out."""
    operand, splits, strips, pieces, _ = tiling
    depth, members, share, size = weight.depth, weight.members, weight.share, weight.result_size
    kind, per = KINDS[operand], per_word(operand)
    words = splits * pieces * QUAD * per_vector(operand) // per
    rounded = shared.array((words,), uint32)
    entry_type = np.uint16 if per == 2 else uint32
    by_entry = shared.array((words * per,), entry_type, over=rounded)
    together = next(each for each in (3, 2, 1) if strips % each == 0)  # strips whose `mma`s hide each other's latency
    chains = 2 if together == 1 else 1
    sums_shape, sum_count = (together, chains, 2, 1, 4), together * chains * 8
    load_tiles, add_tile = shard_functions(tiling, shared, octets=1, chains=chains)
    start_exchange, deliver, receive = _exchange(weight, 4, shared)

    @device_function
    def start(registers: Array, arranged: Array, member: int) -> None:
        load_tiles(registers, arranged[0, member])
        start_exchange()

    @device_function
    def round_operand(w: Array, offset: int) -> None:
        """Each thread takes its own entries, so that no barrier need come first; see `barriers`."""
        values = cuda.local.array(2, float32)
        word = cuda.local.array(1, uint32)
        for first in unrolled(0, words * per, THREADS):
            place = first + cuda.threadIdx.x
            if place < words * per:
                values[0], values[1] = w[uint32(offset + place)] if place < depth else float32(0), float32(0)
                pack(kind, word, values, per)
                by_entry()[uint32(place)] = entry_type(word[0])

    @device_function
    def hand_out(w: Array, result: int, sums: Array, strip: int, member: int, done: int) -> None:
        quad, rank = divmod32(lane_id(), QUAD)
        warp_group, split = divmod32(warp_id(), splits)
        totals = cuda.local.array(4, float32)
        for i in unrolled(4):
            totals[i] = sums[0, i // 2, 0, i % 2 * 2]
            if chains == 2:
                totals[i] += sums[chains - 1, i // 2, 0, i % 2 * 2]
        column = int32((warp_group * strips + strip) * STRIP + quad * QUAD)
        place = result + (done & 1) * size + (split * members + member) * share + column
        for first in unrolled(0, members, QUAD):
            if (column < share) & (first + rank < members):
                deliver(w, place, totals, first + rank, done)

    @device_function
    def multiply(w: Array, offset: int, result: int, registers: Array, arranged: Array, member: int, done: int) -> None:
        round_operand(w, offset)
        cuda.syncthreads()
        rank, split = lane_id() % QUAD, warp_id() % splits
        vector = cuda.local.array((1, 4), uint32)
        sums = cuda.local.array(sums_shape, float32)
        for first in unrolled(0, strips, together):
            clear(sums, sum_count)
            for piece in unrolled(pieces):
                read_vector(vector, rounded(), (((split * pieces + piece) * QUAD + rank) * 4,), 4)
                for i in unrolled(together):
                    add_tile(sums[i], registers, (first + i) * pieces + piece, vector)
            for i in unrolled(together):
                hand_out(w, result, sums[i], first + i, member, done)

    return Multiplier(start, multiply, receive, tiling.words)


def _by_threads(weight: Weight, acc_dtype: str, shared: SharedMemory) -> Multiplier:
    depth, members, is_resident = weight.depth, weight.members, weight.is_resident
    vector, groups, share, splits, size = weight.vector, weight.groups, weight.share, weight.splits, weight.result_size
    access, rounds = vector if weight.is_aligned else 1, ceil_div(depth, splits)
    real: Any = np.dtype(acc_dtype).type
    kept = shared.array((depth if is_resident else 1, share), real)
    partials = shared.array((splits, share), real)
    start_exchange, deliver, receive = _exchange(weight, 1, shared)

    @device_function
    def fetch(values: Array, array: Array, member: int, row: int, group: int) -> None:
        column = member * share + group * vector
        unpack(values, load_patch(array, (0, 0, row, column), 1, 1, array.shape[3] - column, 1, vector, access))

    @device_function
    def start(registers: Array, array: Array, member: int) -> None:
        values = cuda.local.array(vector, real)
        for item in range(cuda.threadIdx.x, depth * groups if is_resident else 0, THREADS):
            row, group = divmod32(item, groups)
            fetch(values, array, member, row, group)
            write_vector(kept(), (row, group * vector), vector, values)
        start_exchange()

    @device_function
    def add_row(sums: Array, factor: Any, array: Array, member: int, row: int, group: int) -> None:
        values = cuda.local.array(vector, real)
        if is_resident:
            read_vector(values, kept(), (row, group * vector), vector)
        else:
            fetch(values, array, member, row, group)
        for i in unrolled(vector):
            sums[i] += factor * values[i]

    @device_function
    def multiply(w: Array, offset: int, result: int, registers: Array, array: Array, member: int, done: int) -> None:
        sums = cuda.local.array(vector, real)
        total = cuda.local.array(4, real)
        for item in range(cuda.threadIdx.x, splits * groups, THREADS):
            split, group = divmod32(item, groups)
            clear(sums, vector)
            for first in range(0, rounds, 16):
                for n in unrolled(16):
                    row = split + (first + n) * splits
                    if depth % (16 * splits) == 0 or row < depth:
                        add_row(sums, w[uint32(offset + row)], array, member, row, group)
            write_vector(partials(), (split, group * vector), vector, sums)
        cuda.syncthreads()
        for column in range(cuda.threadIdx.x, share, THREADS):
            clear(total, 4)
            for split in unrolled(splits):
                total[split & 3] += partials()[split, uint32(column)]
            total[0] = (total[0] + total[1]) + (total[2] + total[3])
            for other in unrolled(members):
                deliver(w, result + (done & 1) * size + member * share + column, total, other, done)

    return Multiplier(start, multiply, receive)


def multiplier(weight: Weight, acc_dtype: str, shared: SharedMemory) -> Multiplier:
    return _on_tensor_cores(weight, weight.tiling, shared) if weight.tiling else _by_threads(weight, acc_dtype, shared)
