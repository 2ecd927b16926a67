"""The persistent loop: one kernel runs every step of a cell, forward or backward, while its weight stays on chip."""

from typing import Any, NamedTuple

import numpy as np
from numpy import int32, uint32

from ..._core.sequences import Sequences
from ..._cuda.language import Array, Device, Kernel, cuda, device_function, unrolled
from ..._cuda.language.fields import load_fields, prefetch_fields, store_fields
from ..._cuda.language.matrix import QUADS
from ..._cuda.language.primitives import Run, clear, unpack
from ..._cuda.tiles.indices import ceil_div, div32, divmod32
from . import block_group_plan, cluster_plan, narrow, stepwise
from .block_group import block_group_product
from .block_group_plan import BlockGroup
from .cell import Arrays, Cell, Heads, as_fields, summed
from .cluster import cluster_product
from .cluster_plan import Cluster
from .product import WARPS, Problem, Shard, Workspace
from .thread_layout import OwnRow, ThreadLayout, row_functions

MOST_GATES = 12  # the partial sums of more would not fit in every card's shared memory
AHEAD = 3  # steps at which a cluster warms the L2 cache, since one of its steps is shorter than a read from memory
# A thread with no more than this has the registers to keep their addresses, and to read its inputs a whole step ahead.
FEW_CELLS = 2


class Registers(NamedTuple):
    """A thread's local arrays for one shard. Their axes are its sequences (but for the last two), units and values."""

    state: Array
    given: Array
    gates: Array
    results: Array
    constants: Array
    sums: Array


def run(
    device: Device, cell: Cell, arrays: Arrays, weight: Array, operand: str, sequences: Sequences, heads: Heads
) -> Array:
    """Runs the cell with `weight`, (weight heads, size, gates, size). Returns its sums, (1, sums, heads * size)."""
    if cell.gates > MOST_GATES:
        raise ValueError(f"weight has {cell.gates} gates; expected at most {MOST_GATES} on a GPU")
    is_plain = heads.sharing == 1 and weight.shape[0] == heads.total and arrays.writes[0].shape[4] == heads.size
    if is_plain and narrow.suits(device, cell, sequences, heads):
        return narrow.run(device, cell, arrays, weight, sequences, heads)
    problem = Problem(operand, sequences.seqs, heads.total, heads.size)
    plans: list[Any] = [*cluster_plan.plans(device, cell, problem), *block_group_plan.plans(device, cell, problem)]
    plan = min(plans, key=lambda plan: plan.cost)
    if is_plain and stepwise.cost(device, cell, operand, sequences, heads) < plan.cost:
        return stepwise.run(device, cell, arrays, weight, operand, sequences, heads)
    if isinstance(plan, cluster_plan.Plan):
        group, space = plan.cluster, cluster_plan.prepare(device, plan, weight)
    else:
        group, space = plan.group, block_group_plan.prepare(device, plan, weight, cell.backward)

    batches = ceil_div(sequences.seqs, space.batch)
    shape = cell.sums, heads.total * heads.size
    rows = min(ThreadLayout.of(group.rows, group.units).rows_at_once, space.batch)
    shares = device.scratch((batches * rows, *shape), cell.acc_dtype) if cell.sums else None
    arguments = arrays, as_fields(device, shares, 1, heads.total), space, sequences, heads
    device.launch(loop_kernel, (cell, group), space.groups * space.members, WARPS, *arguments)
    return summed(device, shares, cell.acc_dtype, batches)


def loop_kernel(variant: tuple[Cell, Cluster | BlockGroup]) -> Kernel:
    cell, group = variant
    advance, backward, acc_dtype, states, gate_count, reads, writes, constant_counts, sum_count = cell
    real = np.dtype(acc_dtype).type
    product = cluster_product(group) if isinstance(group, Cluster) else block_group_product(group)
    ahead = AHEAD if isinstance(group, Cluster) else 0
    layout = ThreadLayout.of(group.rows, group.units)
    assign_rows, own_row = row_functions(layout, group.rows, product.shared)
    deep, across, lanes = layout
    rows_at_once = layout.rows_at_once
    units = group.units
    turns = group.turns
    has_few_cells = deep == turns == 1 and across <= FEW_CELLS
    words = product.words
    each_state = (1,) * states
    each_sum = (sum_count,)
    written = sum(writes)
    posted = gate_count if backward else 1
    state_shape = turns, deep, across, states
    given_shape = deep, across, sum(reads)
    gates_shape = deep, across, gate_count
    results_shape = deep, across, cell.results
    constants_shape = turns, across, sum(constant_counts)
    sums_shape = turns, across, max(sum_count, 1)
    all_sums, all_gates, all_results = (int(np.prod(shape)) for shape in (sums_shape, gates_shape, results_shape))

    @device_function
    def row_of(first_row: OwnRow, j: int, shift: int) -> OwnRow:
        """The thread's sequence j, in the shard that lies `shift` units after its first."""
        own = first_row if has_few_cells else own_row(j)
        return OwnRow(
            own.row,
            own.sequence,
            own.batch,
            own.origin,
            own.direction,
            own.steps,
            own.head,
            own.input_head,
            own.unit + shift,
        )

    @device_function
    def time_of(own: OwnRow, step: int) -> Any:
        return int32(own.origin + own.direction * step)

    @device_function
    def read(arrays: Arrays, own: OwnRow, step: int, size: int) -> Run:
        index = own.batch, time_of(own, step), own.input_head, own.unit
        return load_fields(arrays.reads, reads, index, 3, size - own.unit if step < own.steps else 0, across, lanes)

    @device_function
    def prefetch(arrays: Arrays, own: OwnRow, step: int, size: int) -> None:
        """Each of a row's first lanes asks for eight of its units."""
        lane = divmod32(cuda.threadIdx.x, lanes)[1]
        first = own.unit + lane * (QUADS - 1)
        limit = size - first if (step < own.steps) & (lane < units // QUADS) else 0
        prefetch_fields(arrays.reads, reads, (own.batch, time_of(own, step), own.input_head, first), 3, limit)

    @device_function
    def read_state(state: Array, arrays: Arrays, own: OwnRow, size: int) -> None:
        limit = size - own.unit if own.steps >= 0 else 0
        index = own.sequence, own.head, own.unit
        unpack(state, load_fields(arrays.start, each_state, index, 2, limit, across, lanes))

    @device_function
    def write_state(arrays: Arrays, own: OwnRow, size: int, state: Array) -> None:
        index = own.sequence, own.head, own.unit
        store_fields(arrays.finish, each_state, index, state, 2, size - own.unit, across, lanes)

    @device_function
    def take_step(mine: Registers, j: int, arrays: Arrays, own: OwnRow, step: int, phase: int, size: int) -> None:
        """Runs the cell on the thread's units of one sequence, with the block's product."""
        lane = divmod32(cuda.threadIdx.x, lanes)[1]
        state = mine.state[j]
        gates = mine.gates[j]
        results = mine.results[j]
        if backward and step <= own.steps:
            for i in unrolled(across):
                state[i, 0] += product.result(phase, own.row, lane + i * lanes)
            if step == own.steps:
                write_state(arrays, own, size, state)
        if step < own.steps:
            for i in unrolled(across):
                for gate in unrolled(0 if backward else gate_count):
                    gates[i, gate] = product.result(phase, own.row, gate * units + lane + i * lanes)
                advance(state[i], mine.given[j, i], gates[i], mine.constants[i], arrays.settings, results[i])
                for n in unrolled(sum_count):
                    mine.sums[i, n] += results[i, written + n]

    @device_function
    def post(mine: Registers, j: int, space: Workspace, shard: Shard, own: OwnRow, phase: int, size: int) -> None:
        """A unit beyond the last may hold NaN, which no weight of 0 would hide."""
        for i in unrolled(across):
            unit = own.unit + i * lanes
            for gate in unrolled(posted):
                value = mine.gates[j, i, gate] if backward else mine.state[j, i, 0]
                product.post(space, shard, size, phase, own.row, gate, unit, value if unit < size else real(0))

    @device_function
    def write(mine: Registers, j: int, arrays: Arrays, own: OwnRow, step: int, size: int) -> None:
        if (step >= 0) & (step < own.steps):
            index = own.batch, time_of(own, step), own.head, own.unit
            limit = arrays.writes[0].shape[4] - own.unit
            store_fields(arrays.writes, writes, index, mine.results[j], 3, limit, across, lanes)
        if not backward and step + 1 == own.steps:
            write_state(arrays, own, size, mine.state[j])

    def persistent_loop(arrays: Arrays, shares: Array, space: Workspace, sequences: Sequences, heads: Heads) -> None:
        """A group runs one *job* after another: one head of a few sequences. A thread keeps its state in registers.

        Step -1 only posts the first operands. Backward takes one product more, for the initial state's gradient.
        """
        size = heads.size
        group_id, member = divmod32(cuda.blockIdx.x, space.members)
        shards = div32(space.weights.shape[1], space.members)  # `turns`, but a loop over this is not written out
        phase: Any = int32(0)
        weights = cuda.local.array(words, uint32)
        state = cuda.local.array(state_shape, real)
        given = cuda.local.array(given_shape, real)
        gates = cuda.local.array(gates_shape, real)
        results = cuda.local.array(results_shape, real)
        constants = cuda.local.array(constants_shape, real)
        sums = cuda.local.array(sums_shape, real)
        product.start()

        for job in range(group_id, div32(sequences.seqs + space.batch - 1, space.batch) * heads.total, space.groups):
            batch, head = divmod32(job, heads.total)
            both_heads = head, div32(head, heads.sharing)
            weight_head = div32(head, div32(heads.total, space.weights.shape[0]))
            flipped = backward != ((heads.bidirectional == 1) & (2 * head >= heads.total))
            steps = assign_rows(sequences, batch * space.batch, space.batch, flipped, both_heads, member * units)
            steps += int(backward)
            first_row = own_row(0)
            product.load_shard(weights, space, Shard(group_id, weight_head, member))
            clear(sums, all_sums)
            for k in range(turns):
                unit = first_row.unit + k * space.members * units
                run = load_fields(arrays.constants, constant_counts, (head, unit), 1, size - unit, across, lanes)
                unpack(constants[k], run)
            if has_few_cells:
                following = read(arrays, first_row, 0, size)

            for step in range(-1, steps):
                posts = step + 1 < steps
                for k in range(shards if turns > 1 else 1):
                    shift = k * space.members * units
                    shard = Shard(group_id, weight_head, member + k * space.members)
                    mine = Registers(state[k], given, gates, results, constants[k], sums[k])
                    clear(gates, all_gates)
                    clear(results, all_results)
                    if step < 0:
                        for j in unrolled(deep):
                            read_state(state[k, j], arrays, row_of(first_row, j, shift), size)
                    else:
                        # The product leaves registers for one sequence's inputs. The others' wait in the L2 cache.
                        if has_few_cells:
                            unpack(given[0], following)
                            following = read(arrays, first_row, step + 1, size)
                        else:
                            early = read(arrays, row_of(first_row, 0, shift), step, size)
                        for j in unrolled(0 if ahead else 1, deep):
                            prefetch(arrays, row_of(first_row, j, shift), step + ahead, size)
                        product.wait(weights, space, shard, phase)
                        if not has_few_cells:
                            unpack(given[0], early)
                        for j in unrolled(1, deep):
                            unpack(given[j], read(arrays, row_of(first_row, j, shift), step, size))
                        for j in unrolled(deep):
                            take_step(mine, j, arrays, row_of(first_row, j, shift), step, phase, size)

                    if posts:  # before the writes, which the group need not wait for
                        for j in unrolled(deep):
                            post(mine, j, space, shard, row_of(first_row, j, shift), phase + 1, size)
                        if k == turns - 1:
                            product.arrive(weights, space, shard, phase + 1)
                    for j in unrolled(deep):
                        write(mine, j, arrays, row_of(first_row, j, shift), step, size)
                phase = int32(phase + int32(posts))

            rank = div32(cuda.threadIdx.x, lanes)
            rows = min(rows_at_once, space.batch)
            for k in range(turns):
                unit = first_row.unit + k * space.members * units
                limit = size - unit if rank < rows else 0
                store_fields((shares,), each_sum, (batch * rows + rank, head, unit), sums[k], 2, limit, across, lanes)
        product.stop()

    if isinstance(group, Cluster):
        return Kernel(persistent_loop, product.shared, WARPS, cluster=group.members)
    return Kernel(persistent_loop, product.shared, WARPS, cooperative=True)
