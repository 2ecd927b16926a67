"""The time loop of a cell with no weight. Its units are independent, so only the speed of memory limits it."""

from typing import Any

import numpy as np

from ..._core.sequences import Sequences
from ..._cuda.language import WARP, Array, Device, Kernel, cuda, unrolled
from ..._cuda.language.fields import load_fields, store_fields
from ..._cuda.language.primitives import clear, unpack
from ..._cuda.tiles.chunks import backwards, whole_sequence
from ..._cuda.tiles.indices import ceil_div, div32, divmod32, lane_id, warp_in_grid
from .cell import Arrays, Cell, as_fields, summed

WARPS, MIN_BLOCKS = 4, 4
VALUES = 32  # that a thread has on their way from memory: enough to outlast its latency
MOST_STEPS = 16


def run(device: Device, cell: Cell, arrays: Arrays, sequences: Sequences, size: int) -> Array:
    """Runs the cell on one head. Returns its sums, (1, sums, size)."""
    all_warps = sequences.seqs * ceil_div(size, WARP)
    warps = min(all_warps, WARPS)
    shares = device.scratch((sequences.seqs, cell.sums, size), cell.acc_dtype) if cell.sums else None
    blocks = ceil_div(all_warps, warps)
    device.launch(unweighted_kernel, cell, blocks, warps, arrays, as_fields(device, shares, 1), sequences, size)
    return summed(device, shares, cell.acc_dtype)


def unweighted_kernel(cell: Cell) -> Kernel:
    advance, backward, acc_dtype, states, _, reads, writes, constant_counts, sum_count = cell
    real = np.dtype(acc_dtype).type
    steps = min(max(VALUES * 4 // np.dtype(real).itemsize // sum(reads), 1), MOST_STEPS)
    each_state = (1,) * states
    each_sum = (sum_count,)
    written = sum(writes)
    given_shape = steps, sum(reads)
    results_shape = 1, cell.results
    constant_count = sum(constant_counts)
    sums_room = max(sum_count, 1)

    def unweighted_loop(arrays: Arrays, shares: Array, sequences: Sequences, size: int) -> None:
        """A thread owns one unit of one sequence. It works on a run of steps while the next is being read."""
        sequence, warp_in_sequence = divmod32(warp_in_grid(), div32(size + WARP - 1, WARP))
        unit = warp_in_sequence * WARP + lane_id()
        owned: Any = np.int32((sequence < sequences.seqs) & (unit < size))  # 0 stops every load and store
        chunk = whole_sequence(sequences, sequence)
        chunk = backwards(chunk) if backward else chunk
        direction = chunk.direction
        state = cuda.local.array((1, states), real)
        given = cuda.local.array(given_shape, real)
        results = cuda.local.array(results_shape, real)
        constants = cuda.local.array(constant_count, real)
        sums = cuda.local.array((1, sums_room), real)
        subtotals = cuda.local.array(sums_room, real)
        no_gates = cuda.local.array(1, real)
        clear(sums, sums_room)
        unpack(state, load_fields(arrays.start, each_state, (sequence, 0, unit), 2, owned))
        unpack(constants, load_fields(arrays.constants, constant_counts, (0, unit), 1, owned))

        following = load_fields(
            arrays.reads, reads, (chunk.row, chunk.origin, 0, unit), 1, owned * chunk.steps, steps, 1, direction
        )
        left: Any = np.int32(chunk.steps)
        time = chunk.origin
        # With no barrier, the warps would drift apart in time, and memory is slower for scattered accesses.
        while cuda.syncthreads_or(np.int32(left > 0)):
            unpack(given, following)
            if left > steps:  # the branch also stops the assembler from putting these loads off
                index = chunk.row, time + direction * steps, 0, unit
                following = load_fields(arrays.reads, reads, index, 1, owned * (left - steps), steps, 1, direction)
            clear(subtotals, sums_room)
            for step in unrolled(steps):
                if step < left:
                    advance(state[0], given[step], no_gates, constants, arrays.settings, results[0])
                    index = chunk.row, time + direction * step, 0, unit
                    store_fields(arrays.writes, writes, index, results, 1, owned)
                    for n in unrolled(sum_count):
                        subtotals[n] += results[0, written + n]
            for n in unrolled(sum_count):
                sums[0, n] += subtotals[n]
            left = np.int32(left - steps)
            time += direction * steps

        store_fields(arrays.finish, each_state, (sequence, 0, unit), state, 2, owned)
        store_fields((shares,), each_sum, (sequence, 0, unit), sums, 2, owned)

    return Kernel(unweighted_loop, max_warps=WARPS, min_blocks=MIN_BLOCKS)
