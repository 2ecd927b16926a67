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
from ..sums import add_groups
from . import block_group_plan, cluster_plan
from .block_group import block_group_product
from .block_group_plan import BlockGroup
from .cell import Arrays, Cell, as_fields
from .cluster import cluster_product
from .cluster_plan import Cluster
from .product import WARPS, Problem, Shard, Workspace
from .thread_layout import OwnRow, ThreadLayout, row_functions

MOST_GATES = 12  # the partial sums of more would not fit in every card's shared memory
AHEAD = 3  # steps at which a cluster warms the L2 cache, since one of its steps is shorter than a read from memory
FEW_CELLS = 2  # a thread with more reads its positions anew each step, or their addresses would fill its registers


class Heads(NamedTuple):
    total: int
    size: int
    sharing: int = 1  # how many adjacent heads read the same inputs
    bidirectional: int = 0  # if 1, the second half of them runs the other way


def run(
    device: Device, cell: Cell, arrays: Arrays, weight: Array, operand: str, sequences: Sequences, heads: Heads
) -> Array:
    """Runs the cell with `weight`, (weight heads, size, gates, size). Returns its sums, (1, sums, heads * size)."""
    if cell.gates > MOST_GATES:
        raise ValueError(f"weight has {cell.gates} gates; expected at most {MOST_GATES} on a GPU")
    problem = Problem(operand, sequences.seqs, heads.total, heads.size)
    plans: list[Any] = [*cluster_plan.plans(device, cell, problem), *block_group_plan.plans(device, cell, problem)]
    plan = min(plans, key=lambda plan: plan.cost)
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
    if not cell.sums:
        return None
    by_batch = device.scratch((batches, *shape), cell.acc_dtype)  # a round of its own gives more threads work
    sums = device.scratch((1, *shape), cell.acc_dtype)
    add_groups(device, by_batch, shares, 0, cell.acc_dtype)
    add_groups(device, sums, by_batch, 0, cell.acc_dtype)
    return sums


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
    keeps_row = deep == 1 and across <= FEW_CELLS
    units = group.units
    turns = group.turns
    reads_ahead = keeps_row and turns == 1  # by a whole step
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
    def time_of(own: OwnRow, step: int) -> Any:
        return int32(own.origin + own.direction * step)

    @device_function
    def read(arrays: Arrays, own: OwnRow, step: int, unit: int, size: int) -> Run:
        index = own.batch, time_of(own, step), own.input_head, unit
        return load_fields(arrays.reads, reads, index, 3, size - unit if step < own.steps else 0, across, lanes)

    @device_function
    def prefetch(arrays: Arrays, own: OwnRow, step: int, unit: int, size: int) -> None:
        """Each of a row's first lanes asks for one eight of its units."""
        lane = divmod32(cuda.threadIdx.x, lanes)[1]
        first = unit + lane * (QUADS - 1)
        limit = size - first if (step < own.steps) & (lane < units // QUADS) else 0
        prefetch_fields(arrays.reads, reads, (own.batch, time_of(own, step), own.input_head, first), 3, limit)

    @device_function
    def write_state(arrays: Arrays, own: OwnRow, unit: int, size: int, state: Array) -> None:
        store_fields(arrays.finish, each_state, (own.sequence, own.head, unit), state, 2, size - unit, across, lanes)

    def persistent_loop(arrays: Arrays, shares: Array, space: Workspace, sequences: Sequences, heads: Heads) -> None:
        """A group runs one *job* after another: one head of a few sequences. A thread keeps its state in registers.

        Step -1 only posts the first operands. Backward takes one product more, for the initial state's gradient.
        """
        size = heads.size
        group_id, member = divmod32(cuda.blockIdx.x, space.members)
        rank, lane = divmod32(cuda.threadIdx.x, lanes)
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

            if reads_ahead:
                following = read(arrays, first_row, 0, first_row.unit, size)
            for step in range(-1, steps):
                posts = step + 1 < steps
                for k in range(turns):
                    shift = k * space.members * units
                    shard = Shard(group_id, weight_head, member + k * space.members)
                    clear(gates, all_gates)
                    clear(results, all_results)
                    if step < 0:
                        for j in unrolled(deep):
                            own = own_row(j)
                            index = own.sequence, own.head, own.unit + shift
                            limit = size - own.unit - shift if own.steps >= 0 else 0
                            unpack(state[k, j], load_fields(arrays.start, each_state, index, 2, limit, across, lanes))
                    else:
                        # The product leaves registers for one sequence's inputs. The others' wait in the L2 cache.
                        own = first_row if keeps_row else own_row(0)
                        if reads_ahead:
                            unpack(given[0], following)
                            following = read(arrays, own, step + 1, own.unit, size)
                        else:
                            early = read(arrays, own, step, own.unit + shift, size)
                        for j in unrolled(0 if ahead else 1, deep):
                            own = first_row if keeps_row else own_row(j)
                            prefetch(arrays, own, step + ahead, own.unit + shift, size)
                        product.wait(weights, space, shard, phase)
                        if not reads_ahead:
                            unpack(given[0], early)
                        for j in unrolled(1, deep):
                            own = own_row(j)
                            unpack(given[j], read(arrays, own, step, own.unit + shift, size))

                        for j in unrolled(deep):
                            own = first_row if keeps_row else own_row(j)
                            if backward and step <= own.steps:
                                for i in unrolled(across):
                                    state[k, j, i, 0] += product.result(phase, own.row, lane + i * lanes)
                                if step == own.steps:
                                    write_state(arrays, own, own.unit + shift, size, state[k, j])
                            if step < own.steps:
                                for i in unrolled(across):
                                    own_gates = gates[j, i]
                                    outcome = results[j, i]
                                    for gate in unrolled(0 if backward else gate_count):
                                        own_gates[gate] = product.result(
                                            phase, own.row, gate * units + lane + i * lanes
                                        )
                                    advance(
                                        state[k, j, i],
                                        given[j, i],
                                        own_gates,
                                        constants[k, i],
                                        arrays.settings,
                                        outcome,
                                    )
                                    for n in unrolled(sum_count):
                                        sums[k, i, n] += outcome[written + n]

                    if posts:
                        for j in unrolled(deep):
                            own = first_row if keeps_row else own_row(j)
                            for i in unrolled(across):
                                unit = own.unit + shift + i * lanes
                                for gate in unrolled(posted):
                                    value = gates[j, i, gate] if backward else state[k, j, i, 0]
                                    product.post(
                                        space,
                                        shard,
                                        size,
                                        phase + 1,
                                        own.row,
                                        gate,
                                        unit,
                                        value if unit < size else real(0),
                                    )
                        if k == turns - 1:
                            product.arrive(
                                weights, space, shard, phase + 1
                            )  # before the stores below, which the group need not wait for

                    for j in unrolled(deep):
                        own = first_row if keeps_row else own_row(j)
                        unit = own.unit + shift
                        if (step >= 0) & (step < own.steps):
                            site = own.batch, time_of(own, step), own.head, unit
                            limit = arrays.writes[0].shape[4] - unit
                            store_fields(arrays.writes, writes, site, results[j], 3, limit, across, lanes)
                        if not backward and step + 1 == own.steps:
                            write_state(arrays, own, unit, size, state[k, j])
                phase = int32(phase + int32(posts))

            rows = min(rows_at_once, space.batch)
            for k in range(turns):
                unit = first_row.unit + k * space.members * units
                limit = size - unit if rank < rows else 0
                store_fields((shares,), each_sum, (batch * rows + rank, head, unit), sums[k], 2, limit, across, lanes)
        product.stop()

    if isinstance(group, Cluster):
        return Kernel(persistent_loop, product.shared, WARPS, cluster=group.members)
    return Kernel(persistent_loop, product.shared, WARPS, cooperative=True)
