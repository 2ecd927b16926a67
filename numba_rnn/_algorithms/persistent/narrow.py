"""For a few sequences of a narrow cell, which latency limits: a block for each, with the weight in its registers."""

from typing import Any

import numpy as np
from numpy import int32

from ..._core.sequences import Sequences
from ..._cuda.language import WARP, Array, Device, Kernel, SharedMemory, cuda, unrolled
from ..._cuda.language.fields import load_fields, store_fields
from ..._cuda.language.primitives import clear, load, read_vector, shuffle, unpack
from ..._cuda.tiles.chunks import backwards, whole_sequence
from ..._cuda.tiles.indices import ceil_div, divmod32
from .cell import Arrays, Cell, Heads, as_fields, summed

PARTS = 4  # adjacent threads share a unit's products, and each takes that part of their depth
MOST_SIZE, MOST_WEIGHTS = 64, 64  # the second is a thread's
VALUES, MOST_STEPS = 32, 4  # that a thread reads ahead


def _depth(size: int) -> int:
    """Of a thread's part, in whole vectors."""
    return ceil_div(size, 4 * PARTS) * 4


def suits(device: Device, cell: Cell, sequences: Sequences, heads: Heads) -> bool:
    fits = heads.size <= MOST_SIZE and cell.gates * _depth(heads.size) <= MOST_WEIGHTS and sum(cell.reads) <= VALUES
    return fits and cell.acc_dtype == "float32" and sequences.seqs * heads.total <= device.multiprocessors


def run(device: Device, cell: Cell, arrays: Arrays, weight: Array, sequences: Sequences, heads: Heads) -> Array:
    """As `loop.run`."""
    depth, shape = _depth(heads.size), (sequences.seqs, cell.sums, heads.total * heads.size)
    shares = device.scratch(shape, cell.acc_dtype) if cell.sums else None
    arguments = arrays, weight, as_fields(device, shares, 1, heads.total), sequences, heads
    device.launch(narrow_kernel, (cell, depth), sequences.seqs * heads.total, depth * PARTS * PARTS // WARP, *arguments)
    return summed(device, shares, cell.acc_dtype)


def narrow_kernel(variant: tuple[Cell, int]) -> Kernel:
    cell, depth = variant
    advance, backward, _, states, gate_count, reads, writes, constant_counts, sum_count = cell
    real = np.float32
    steps = min(VALUES // sum(reads), MOST_STEPS)
    each_state, each_sum = (1,) * states, (sum_count,)
    posted, fed = (gate_count, 1) if backward else (1, gate_count)
    written, constant_count, sums_room = sum(writes), sum(constant_counts), max(sum_count, 1)
    given_shape, results_shape = (steps, sum(reads)), (1, cell.results)
    shared = SharedMemory(per_warp=False)
    operands = shared.array((2, posted, PARTS, depth + 4), real)  # the padding puts the parts in different banks

    def narrow_loop(arrays: Arrays, weight: Array, shares: Array, sequences: Sequences, heads: Heads) -> None:
        """A block owns one head of one sequence. The threads of a unit all take its step, and the first one writes."""
        sequence, head = divmod32(cuda.blockIdx.x, heads.total)
        unit, part = divmod32(cuda.threadIdx.x, PARTS)
        place = divmod32(unit, depth)
        owned: Any = int32(unit < heads.size)
        writing: Any = int32(owned * (part == 0))
        chunk = whole_sequence(sequences, sequence)
        chunk = backwards(chunk) if backward != ((heads.bidirectional == 1) & (2 * head >= heads.total)) else chunk
        direction = chunk.direction
        weights = cuda.local.array((gate_count, depth), real)
        state = cuda.local.array((1, states), real)
        given = cuda.local.array(given_shape, real)
        gates = cuda.local.array(gate_count, real)
        totals = cuda.local.array(gate_count, real)
        values = cuda.local.array(4, real)
        results = cuda.local.array(results_shape, real)
        constants = cuda.local.array(constant_count, real)
        sums = cuda.local.array((1, sums_room), real)
        for gate in unrolled(gate_count):
            for i in unrolled(depth):
                other = part * depth + i
                index = head, unit if backward else other, gate, other if backward else unit
                weights[gate, i] = load(weight, index, (other < heads.size) & (owned > 0))
        clear(sums, sums_room)
        clear(gates, gate_count)
        unpack(state, load_fields(arrays.start, each_state, (sequence, head, unit), 2, owned))
        unpack(constants, load_fields(arrays.constants, constant_counts, (head, unit), 1, owned))

        time, left = chunk.origin, int32(chunk.steps)
        following = load_fields(
            arrays.reads, reads, (chunk.row, time, head, unit), 1, owned * left, steps, 1, direction
        )
        phase: Any = int32(0)
        while left >= 0:
            unpack(given, following)
            if left > steps:
                ahead = chunk.row, time + direction * steps, head, unit
                following = load_fields(arrays.reads, reads, ahead, 1, owned * (left - steps), steps, 1, direction)
            for step in unrolled(steps):
                if step < left + backward:  # backward takes one product more, for the initial state's gradient
                    if part == 0:
                        for n in unrolled(posted):
                            value = gates[n] if backward else state[0, 0]
                            operands()[phase, n, place[0], place[1]] = value if owned else real(0)
                    cuda.syncthreads()
                    clear(totals, gate_count)
                    for n in unrolled(posted):
                        for i in unrolled(depth // 4):
                            read_vector(values, operands(), (phase, n, part, 4 * i), 4)
                            for gate in unrolled(fed):
                                for j in unrolled(4):
                                    totals[n + gate] += values[j] * weights[n + gate, 4 * i + j]
                    for n in unrolled(1, posted):
                        totals[0] += totals[n]
                    for gate in unrolled(fed):
                        total = totals[gate] + shuffle(totals[gate], cuda.threadIdx.x ^ 1)
                        gates[gate] = total + shuffle(total, cuda.threadIdx.x ^ 2)
                    state[0, 0] += gates[0] if backward else real(0)
                    phase = int32(1 - phase)
                if step < left:
                    advance(state[0], given[step], gates, constants, arrays.settings, results[0])
                    at = chunk.row, time + direction * step, head, unit
                    store_fields(arrays.writes, writes, at, results, 1, writing)
                    for n in unrolled(sum_count):
                        sums[0, n] += results[0, written + n]
            left = int32(left - steps)
            time += direction * steps

        store_fields(arrays.finish, each_state, (sequence, head, unit), state, 2, writing)
        store_fields((shares,), each_sum, (sequence, head, unit), sums, 2, writing)

    return Kernel(narrow_loop, shared, depth * PARTS * PARTS // WARP)
