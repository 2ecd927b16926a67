"""For a large batch or a wide layer, which its products limit: a library product and one kernel for each step."""

import math
from typing import Any

import numpy as np

from ..._core.sequences import Sequences
from ..._cuda.language import WARP, Array, Device, Kernel, cuda, unrolled
from ..._cuda.language.fields import load_fields, store_fields
from ..._cuda.language.matrix import KINDS, stored_type
from ..._cuda.language.primitives import clear, unpack
from ..._cuda.language.views import indexed, permuted
from ..._cuda.tiles.chunks import backwards, whole_sequence
from ..._cuda.tiles.indices import ceil_div, div32, divmod32, lane_id, warp_in_grid
from ..copies import copy
from .cell import Arrays, Cell, Heads, as_fields, summed

WARPS, ACROSS = 4, 2  # the second is a thread's units
MOST_HEADS = 2  # each has a product of its own
FEWEST_UNITS = 2**17  # of all sequences. With fewer, the host launches the steps more slowly than they run.
LAUNCH_CYCLES = 6_000  # of a product and a kernel that do next to nothing
BYTES_A_CYCLE = 20  # of one multiprocessor
MULTIPLY_ADDS_A_CYCLE = dict(bfloat16=1400, float16=1400, tf32=700, float32=90, float64=90)


def cost(device: Device, cell: Cell, operand: str, sequences: Sequences, heads: Heads) -> float:
    """Of a step, in clock cycles. The host does not know how long packed sequences are."""
    if heads.total > MOST_HEADS or sequences.cu_seqlens is not None or (operand in KINDS and heads.size % 8):
        return math.inf
    units = sequences.seqs * heads.total * heads.size
    if units < FEWEST_UNITS:
        return math.inf
    moved = 4 * (sum(cell.reads) + cell.results + cell.states + cell.gates) / BYTES_A_CYCLE
    multiplied = cell.gates * heads.size / MULTIPLY_ADDS_A_CYCLE[operand]
    return LAUNCH_CYCLES * heads.total + units * (moved + multiplied) / device.multiprocessors


def _matrix(device: Device, weight: Array, operand: str, cell: Cell) -> Array:
    """One head's (size, gates, size) as the product's right operand. The copy keeps the order of its source."""
    size, gates, _ = weight.shape
    is_by_column = weight.strides[0] < weight.strides[2]
    source = permuted(device, weight, 1, 2, 0) if is_by_column else weight
    dense = device.scratch(source.shape, stored_type(operand))
    copy(device, dense, source, cell.acc_dtype)
    strides = (dense.itemsize, dense.strides[1]) if is_by_column else (dense.strides[0], dense.itemsize)
    matrix = device.view(dense, (size, gates * size), strides)
    return permuted(device, matrix, 1, 0) if cell.backward else matrix


def run(
    device: Device, cell: Cell, arrays: Arrays, weight: Array, operand: str, sequences: Sequences, heads: Heads
) -> Array:
    """As `loop.run`."""
    seqs, size = sequences.seqs, heads.size
    posted, fed = (cell.gates, 1) if cell.backward else (1, cell.gates)
    operands = device.scratch((heads.total, seqs, posted, size), stored_type(operand))
    products = device.scratch((heads.total, seqs, fed, size), cell.acc_dtype)
    carried = device.scratch((cell.states, seqs, heads.total, size), cell.acc_dtype)
    shares = device.scratch((seqs, cell.sums, heads.total * size), cell.acc_dtype, zeroed=True) if cell.sums else None

    def rows(array: Array, head: int) -> Array:
        own = indexed(device, array, 0, head)
        return device.view(own, (seqs, own.shape[1] * size), (own.strides[0], own.itemsize))

    matrices = [
        (rows(products, head), rows(operands, head), _matrix(device, indexed(device, weight, 0, head), operand, cell))
        for head in range(heads.total)
    ]
    between = *(permuted(device, each, 2, 1, 0, 3) for each in (operands, products)), carried
    arguments = arrays, *between, as_fields(device, shares, 1, heads.total), sequences, heads
    blocks = ceil_div(seqs * heads.total * ceil_div(size, WARP * ACROSS), WARPS)
    first = 0 if cell.backward else -1
    for step in range(first, first + sequences.time + 1):
        for each in matrices if step > first else ():
            device.multiply(*each, operand)
        device.launch(step_kernel, cell, blocks, WARPS, *arguments, step)
    return summed(device, shares, cell.acc_dtype, math.gcd(seqs, 32))


def step_kernel(cell: Cell) -> Kernel:
    advance, backward, acc_dtype, states, gate_count, reads, writes, constant_counts, sum_count = cell
    real = np.dtype(acc_dtype).type
    first = 0 if backward else -1
    each_state, all_states, each_gate, each_sum = (1,) * states, (states,), (gate_count,), (max(sum_count, 1),)
    fed, posted = ((1,), each_gate) if backward else (each_gate, (1,))
    written, all_gates = sum(writes), ACROSS * gate_count
    state_shape, given_shape, gates_shape, fed_shape, results_shape, constants_shape, sums_shape = (
        (ACROSS, count)
        for count in (states, sum(reads), gate_count, *fed, cell.results, sum(constant_counts), *each_sum)
    )

    def one_step(
        arrays: Arrays, operands: Array, products: Array, carried: Array, shares: Array, sequences: Sequences,
        heads: Heads, step: int,
    ) -> None:  # fmt: skip
        """A thread owns a few units of one sequence. Its steps are numbered as those of the persistent loop are."""
        job, piece = divmod32(warp_in_grid(), div32(heads.size + WARP * ACROSS - 1, WARP * ACROSS))
        sequence, head = divmod32(job, heads.total)
        chunk = whole_sequence(sequences, sequence)
        chunk = backwards(chunk) if backward != ((heads.bidirectional == 1) & (2 * head >= heads.total)) else chunk
        unit = piece * WARP * ACROSS + lane_id()
        owned: Any = np.int32(heads.size - unit if sequence < sequences.seqs else 0)
        live: Any = np.int32(owned if (step >= 0) & (step < chunk.steps) else 0)
        own, timed = (sequence, head, unit), (chunk.row, chunk.origin + chunk.direction * step, head, unit)

        state = cuda.local.array(state_shape, real)
        given = cuda.local.array(given_shape, real)
        gates = cuda.local.array(gates_shape, real)
        product = cuda.local.array(fed_shape, real)
        results = cuda.local.array(results_shape, real)
        constants = cuda.local.array(constants_shape, real)
        sums = cuda.local.array(sums_shape, real)
        inputs = load_fields(arrays.reads, reads, timed, 3, live, ACROSS, WARP)
        unpack(constants, load_fields(arrays.constants, constant_counts, (head, unit), 1, owned, ACROSS, WARP))
        unpack(sums, load_fields((shares,), each_sum, own, 2, live, ACROSS, WARP))
        unpack(product, load_fields((products,), fed, own, 2, owned if step > first else 0, ACROSS, WARP))
        if step == first:
            unpack(state, load_fields(arrays.start, each_state, own, 2, owned, ACROSS, WARP))
        else:
            unpack(state, load_fields((carried,), all_states, own, 2, owned, ACROSS, WARP))
        unpack(given, inputs)

        clear(gates, all_gates)
        for i in unrolled(ACROSS):
            state[i, 0] += product[i, 0] if backward else real(0)
            for gate in unrolled(0 if backward else gate_count):
                gates[i, gate] = product[i, gate]
        if live > 0:
            for i in unrolled(ACROSS):
                advance(state[i], given[i], gates[i], constants[i], arrays.settings, results[i])
                for n in unrolled(sum_count):
                    sums[i, n] += results[i, written + n]
            store_fields(arrays.writes, writes, timed, results, 3, live, ACROSS, WARP)
            store_fields((shares,), each_sum, own, sums, 2, live, ACROSS, WARP)
        if backward:
            store_fields((operands,), posted, own, gates, 2, owned, ACROSS, WARP)
        else:
            store_fields((operands,), posted, own, state, 2, owned, ACROSS, WARP)
        store_fields((carried,), all_states, own, state, 2, owned, ACROSS, WARP)
        if step - first == chunk.steps:
            store_fields(arrays.finish, each_state, own, state, 2, owned, ACROSS, WARP)

    return Kernel(one_step, max_warps=WARPS)
