"""The time loop for heads too wide for one block: a team of blocks shares the weight, and meets once a step."""

from typing import NamedTuple

from ...._algorithms.persistent.block_group import arrive, team_functions, wait_for_team
from ...._algorithms.persistent.plan import WARPS, Shape, Team, Workspace
from ...._core.sequences import Sequences
from ...._cuda.language import WARP, Kernel, cuda
from ...._cuda.language.matrix import KINDS
from ...._cuda.language.primitives import load_patch, store_patch, unpack
from ...._cuda.tiles.chunks import longest_in_warp, quotient
from ..contract import Loop
from .cell import Cell, cell_functions


class Wide(NamedTuple):
    cell: Cell
    team: Team


def shapes(cell: Cell) -> tuple[Shape, ...]:
    every = Shape(8, 16), Shape(16, 16), Shape(16, 32), Shape(32, 32)
    return every if cell.operand in KINDS else every[: 2 if cell.number == "float64" else 3]  # for the registers' sake


def wide_kernel(variant: Wide) -> Kernel:
    (cell, team), (activate, walk) = variant, cell_functions(variant.cell)
    backward, real, (rows, columns, _) = cell.backward, cell.real, team.shape
    width = max(rows * columns // (WARPS * WARP), 1)
    vector = width if cell.aligned else 1
    shared, load_slab, multiply, product, post = team_functions(team, width)

    def rnn_wide(loop: Loop, space: Workspace, sequences: Sequences, input_group: int, limit: float) -> None:
        """A team owns one head of a few sequences at a time, a block its slabs, and a thread `width` units of each.

        Round 0 starts from `loop.start`, and each later one from the product of what the round before it posted.
        """
        (_, _, heads, size), members, slabs = loop.results.shape, space.members, space.weights.shape[1]
        number, row = quotient(cuda.blockIdx.x, members), cuda.threadIdx.x // (columns // width)
        column, seated = cuda.threadIdx.x % (columns // width) * width, row < space.batch
        member, meetings, bound = cuda.blockIdx.x - number * members, 0, real(limit)
        totals, given, y = cuda.local.array(width, real), cuda.local.array(width, real), cuda.local.array(width, real)

        for job in range(
            number, quotient(sequences.seqs + space.batch - 1, space.batch) * heads, space.counters.shape[0]
        ):
            batch = quotient(job, heads)
            head, sequence = job - batch * heads, batch * space.batch + row if seated else sequences.seqs
            input_head, weight_head = (
                quotient(head, input_group),
                quotient(head, quotient(heads, space.weights.shape[0])),
            )
            chunk = walk(sequences, sequence)
            other = batch * space.batch + min(cuda.threadIdx.x & (WARP - 1), space.batch - 1)
            longest = longest_in_warp(walk(sequences, other).steps)
            load_slab(space, weight_head, member)

            for turn in range(longest + 1):
                step = turn if backward else turn - 1
                running, time = (step >= 0) & (step < chunk.steps), chunk.origin + chunk.direction * step
                for slab in range(member, slabs, members):
                    unit = slab * columns + column
                    units = size - unit if sequence < sequences.seqs else 0
                    live, place, end = units if running else 0, (chunk.row, time, head, unit), (sequence, head, unit)
                    next_given = load_patch(
                        loop.given, (chunk.row, time, input_head, unit), 1, 1, live, 1, width, vector
                    )
                    next_y = load_patch(loop.y, place, 1, 1, live, 1, width, vector)
                    wait_for_team(space, number, meetings)
                    if turn == 0:
                        unpack(totals, load_patch(loop.start, end, 1, 1, units, 1, width, 1))
                    else:
                        multiply(space, weight_head, slab, number, meetings)
                        for i in range(width):
                            totals[i] = product(row % rows, column + i)
                    unpack(given, next_given)
                    unpack(y, next_y)
                    if backward:
                        store_patch(loop.finish, end, 1, 1, units if turn == chunk.steps else 0, 1, width, 1, totals)
                    if step >= 0:
                        for i in range(width):
                            totals[i] = activate(totals[i] + given[i], y[i], bound)
                    post(space, number, meetings + 1, row, unit, totals, seated & (unit < size))
                    store_patch(loop.results, place, 1, 1, live, 1, width, vector, totals)
                    if not backward:
                        store_patch(loop.finish, end, 1, 1, units if turn == chunk.steps else 0, 1, width, 1, totals)
                arrive(space, number)
                meetings += 1

    return Kernel(rnn_wide, shared, WARPS, cooperative=True)
