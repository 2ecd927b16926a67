"""A vector times a large weight, within a general loop.

The weight stays in shared memory if it fits. On Hopper the blocks of a cluster can each keep some of its columns. They
all run the whole step, and send each other their columns of the product.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy import int32, uint32

from ...._cuda.language import VECTOR_BYTES, Array, SharedMemory, cuda, device_function, unrolled
from ...._cuda.language.clusters import mbarrier_expect, mbarrier_init, mbarrier_wait, st_async
from ...._cuda.language.matrix import KINDS, pack, widen
from ...._cuda.language.primitives import clear, load_patch, read_vector, unpack, write_vector
from ...._cuda.tiles.indices import ceil_div, divmod32

THREADS = 256
LEAST_SIZE = 2048  # of a weight that is multiplied here, and not as any other sum
MEMBERS = 1, 2, 4, 8


class Weight(NamedTuple):
    depth: int
    columns: int
    dtype: str
    members: int = 1
    is_resident: bool = False
    is_aligned: bool = False

    @property
    def vector(self) -> int:
        return VECTOR_BYTES // (2 if self.dtype in KINDS else np.dtype(self.dtype).itemsize)

    @property
    def groups(self) -> int:
        """Of a member's columns. A thread adds up one group over part of the depth."""
        return ceil_div(self.columns, self.members * self.vector)

    @property
    def splits(self) -> int:
        return min(max(THREADS // self.groups, 1), ceil_div(self.depth, 4))

    @property
    def padded_columns(self) -> int:
        return self.members * self.groups * self.vector

    @property
    def resident_bytes(self) -> int:
        return self.depth * self.groups * VECTOR_BYTES


class Multiplier(NamedTuple):
    start: Callable[..., None]  # (weight, member)
    multiply: Callable[..., None]  # (workspace, operand's offset, result's offset, weight, member, steps done)


def multiplier(weight: Weight, acc_dtype: str, shared: SharedMemory) -> Multiplier:
    """The result has room for two steps' padded columns, since another member may be a step ahead."""
    depth, _, dtype, members, is_resident, is_aligned = weight
    real = np.dtype(acc_dtype).type
    vector, groups, splits, padded = weight.vector, weight.groups, weight.splits, weight.padded_columns
    share, access, rounds = groups * vector, vector if is_aligned else 1, ceil_div(depth, splits)
    in_halves, kind = dtype in KINDS, KINDS.get(dtype, 0)
    word: Any = uint32 if in_halves else real
    words = 4 if in_halves else vector
    kept = shared.array((depth if is_resident else 1, groups * words), word)
    partials = shared.array((splits, share), real)
    barriers = shared.array((2, 2), int32)

    @device_function
    def fetch(values: Array, array: Array, member: int, row: int, group: int) -> None:
        column = member * share + group * vector
        unpack(values, load_patch(array, (0, 0, row, column), 1, 1, array.shape[3] - column, 1, vector, access))

    @device_function
    def to_words(target: Array, values: Array) -> None:
        pack(kind, target, values, vector)

    @device_function
    def from_words(values: Array, source: Array) -> None:
        widen(kind, values, source, vector)

    @device_function
    def as_they_are(target: Array, source: Array) -> None:
        for i in unrolled(vector):
            target[i] = source[i]

    narrowed, widened = (to_words, from_words) if in_halves else (as_they_are, as_they_are)

    @device_function
    def start(array: Array, member: int) -> None:
        values = cuda.local.array(vector, real)
        stored = cuda.local.array(words, word)
        for item in range(cuda.threadIdx.x, depth * groups if is_resident else 0, THREADS):
            row, group = divmod32(item, groups)
            fetch(values, array, member, row, group)
            narrowed(stored, values)
            write_vector(kept(), (row, group * words), words, stored)
        if members > 1 and cuda.threadIdx.x < 2:
            mbarrier_init(barriers(), cuda.threadIdx.x)

    @device_function
    def add_row(sums: Array, factor: Any, array: Array, member: int, row: int, group: int) -> None:
        values = cuda.local.array(vector, real)
        stored = cuda.local.array(words, word)
        if is_resident:
            read_vector(stored, kept(), (row, group * words), words)
            widened(values, stored)
        else:
            fetch(values, array, member, row, group)
        for i in unrolled(vector):
            sums[i] += factor * values[i]

    @device_function
    def send(w: Array, place: int, total: Array, done: int) -> None:
        for member in unrolled(members):
            st_async(w, (place,), 1, total, member, barriers(), done & 1)

    @device_function
    def wait(done: int) -> None:
        if cuda.threadIdx.x == 0:
            mbarrier_expect(barriers(), done & 1, 4 * padded)
        mbarrier_wait(barriers(), done & 1, done >> 1 & 1)

    @device_function
    def keep(w: Array, place: int, total: Array, done: int) -> None:
        w[uint32(place)] = total[0]

    @device_function
    def go_on(done: int) -> None:
        """A lone block has the barrier that ends the phase."""

    deliver, receive = (send, wait) if members > 1 else (keep, go_on)

    @device_function
    def multiply(w: Array, operand: int, result: int, array: Array, member: int, done: int) -> None:
        sums = cuda.local.array(vector, real)
        total = cuda.local.array(4, real)
        for item in range(cuda.threadIdx.x, splits * groups, THREADS):
            split, group = divmod32(item, groups)
            clear(sums, vector)
            for first in range(0, rounds, 16):
                for n in unrolled(16):
                    row = split + (first + n) * splits
                    if depth % (16 * splits) == 0 or row < depth:
                        add_row(sums, w[uint32(operand + row)], array, member, row, group)
            write_vector(partials(), (split, group * vector), vector, sums)
        cuda.syncthreads()
        for column in range(cuda.threadIdx.x, share, THREADS):
            clear(total, 4)
            for split in unrolled(splits):
                total[split & 3] += partials()[split, uint32(column)]
            total[0] = (total[0] + total[1]) + (total[2] + total[3])
            deliver(w, result + (done & 1) * padded + member * share + column, total, done)
        receive(done)

    return Multiplier(start, multiply)
