"""The time loop for heads too wide for one block: a team of blocks shares the weight, and meets once a step."""

from typing import NamedTuple

from ..._cuda.chunks import longest_in_warp, quotient
from ..._cuda.language import WARP, Kernel, cuda
from ..._cuda.primitives import load_patch, store_patch, unpack
from ..._cuda.teams import WARPS, Team, Workspace, arrive, team_functions, wait_for_team
from ..._interop.sequences import Sequences
from .contract import Loop
from .cuda_cell import Cell, cell_functions


class Wide(NamedTuple):
    cell: Cell
    team: Team


def wide_kernel(variant: Wide) -> Kernel:
    (cell, team), (activate, walk) = variant, cell_functions(variant.cell)
    backward, real, rows, columns, width = cell.backward, cell.real, team.rows, team.columns, team.width
    vector = width if cell.aligned else 1
    shared, seat, load_slab, multiply, post = team_functions(team)

    def rnn_wide(loop: Loop, space: Workspace, sequences: Sequences, input_group: int, limit: float) -> None:
        """A team owns one head of `rows` sequences at a time, a block its slabs, and a thread `width` units of each.

        Round 0 starts from `loop.start`, and each later one from the product of what the round before it posted.
        """
        (_, _, heads, size), members, slabs = loop.results.shape, space.members, space.weights.shape[1]
        number, (row, column) = quotient(cuda.blockIdx.x, members), seat()
        member, meetings, bound = cuda.blockIdx.x - number * members, 0, real(limit)
        totals, given, y = cuda.local.array(width, real), cuda.local.array(width, real), cuda.local.array(width, real)

        for job in range(number, quotient(sequences.seqs + rows - 1, rows) * heads, space.counters.shape[0]):
            batch = quotient(job, heads)
            head, sequence = job - batch * heads, batch * rows + row if row < rows else sequences.seqs
            input_head, weight_head = (
                quotient(head, input_group),
                quotient(head, quotient(heads, space.weights.shape[0])),
            )
            chunk = walk(sequences, sequence)
            longest = longest_in_warp(walk(sequences, batch * rows + (cuda.threadIdx.x & (WARP - 1)) % rows).steps)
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
                        multiply(totals, space, weight_head, slab, number, meetings)
                    unpack(given, next_given)
                    unpack(y, next_y)
                    if backward:
                        store_patch(loop.finish, end, 1, 1, units if turn == chunk.steps else 0, 1, width, 1, totals)
                    if step >= 0:
                        for i in range(width):
                            totals[i] = activate(totals[i] + given[i], y[i], bound)
                    post(space, number, meetings + 1, unit, totals)
                    store_patch(loop.results, place, 1, 1, live, 1, width, vector, totals)
                    if not backward:
                        store_patch(loop.finish, end, 1, 1, units if turn == chunk.steps else 0, 1, width, 1, totals)
                arrive(space, number)
                meetings += 1

    return Kernel(rnn_wide, shared, WARPS, cooperative=True)
