"""The time loop for heads too wide for one block: a block group shares the weight, and meets once a step."""

from typing import NamedTuple

from ...._algorithms.persistent.block_group import arrive, group_functions, wait_for_group
from ...._algorithms.persistent.plan import WARPS, BlockGroup, Shape, Workspace
from ...._core.sequences import Sequences
from ...._cuda.language import WARP, Kernel, cuda
from ...._cuda.language.matrix import KINDS
from ...._cuda.language.primitives import load_patch, store_patch, unpack
from ...._cuda.tiles.chunks import longest_in_warp
from ...._cuda.tiles.indices import div32, divmod32, lane_id
from ..contract import Loop
from .cell import Cell, cell_functions


class Wide(NamedTuple):
    cell: Cell
    group: BlockGroup


def shapes(cell: Cell) -> tuple[Shape, ...]:
    every = Shape(8, 16), Shape(16, 16), Shape(16, 32), Shape(32, 32)
    return (
        every if cell.operand in KINDS else every[: 2 if cell.acc_dtype == "float64" else 3]
    )  # for the registers' sake


def wide_kernel(variant: Wide) -> Kernel:
    cell, group = variant
    activate, walk = cell_functions(variant.cell)
    backward = cell.backward
    real = cell.real
    rows, columns, _ = group.shape
    width = max(rows * columns // (WARPS * WARP), 1)
    vector = width if cell.aligned else 1
    block = group_functions(group, width)

    def rnn_wide(loop: Loop, space: Workspace, sequences: Sequences, input_group: int, limit: float) -> None:
        """A block group owns one head of a few sequences, a block its shards, and a thread `width` units of each.

        Round 0 starts from `loop.start`, and each later one from the product of what the round before it posted.
        """
        _, _, heads, size = loop.results.shape
        members = space.members
        shards = space.weights.shape[1]
        group_id = div32(cuda.blockIdx.x, members)
        row = cuda.threadIdx.x // (columns // width)
        column = cuda.threadIdx.x % (columns // width) * width
        has_row = row < space.batch
        member = cuda.blockIdx.x - group_id * members
        phases = 0
        bound = real(limit)
        totals = cuda.local.array(width, real)
        given = cuda.local.array(width, real)
        y = cuda.local.array(width, real)

        for job in range(
            group_id, div32(sequences.seqs + space.batch - 1, space.batch) * heads, space.counters.shape[0]
        ):
            batch, head = divmod32(job, heads)
            sequence = batch * space.batch + row if has_row else sequences.seqs
            input_head = div32(head, input_group)
            weight_head = div32(head, div32(heads, space.weights.shape[0]))
            chunk = walk(sequences, sequence)
            other = batch * space.batch + min(lane_id(), space.batch - 1)
            longest = longest_in_warp(walk(sequences, other).steps)
            block.load_shard(space, weight_head, member)

            for turn in range(longest + 1):
                step = turn if backward else turn - 1
                running = (step >= 0) & (step < chunk.steps)
                time = chunk.origin + chunk.direction * step
                for shard in range(member, shards, members):
                    unit = shard * columns + column
                    units = size - unit if sequence < sequences.seqs else 0
                    live = units if running else 0
                    index = (chunk.row, time, head, unit)
                    end = (sequence, head, unit)
                    next_given = load_patch(
                        loop.given, (chunk.row, time, input_head, unit), columns=live, width=width, vector=vector
                    )
                    next_y = load_patch(loop.y, index, columns=live, width=width, vector=vector)
                    wait_for_group(space, group_id, phases)
                    if turn == 0:
                        unpack(totals, load_patch(loop.start, end, columns=units, width=width))
                    else:
                        block.multiply(space, weight_head, shard, group_id, phases)
                        for i in range(width):
                            totals[i] = block.product(row % rows, column + i)
                    unpack(given, next_given)
                    unpack(y, next_y)
                    if backward:
                        store_patch(loop.finish, end, totals, columns=units if turn == chunk.steps else 0, width=width)
                    if step >= 0:
                        for i in range(width):
                            totals[i] = activate(totals[i] + given[i], y[i], bound)
                    block.post(space, group_id, phases + 1, row, unit, totals, has_row & (unit < size))
                    store_patch(loop.results, index, totals, columns=live, width=width, vector=vector)
                    if not backward:
                        store_patch(loop.finish, end, totals, columns=units if turn == chunk.steps else 0, width=width)
                arrive(space, group_id)
                phases += 1

    return Kernel(rnn_wide, block.shared, WARPS, cooperative=True)
