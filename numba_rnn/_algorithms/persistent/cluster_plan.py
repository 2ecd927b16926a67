"""Divides a weight, and the sequences that it multiplies, among clusters."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from ..._cuda.language import WARP, Array, Device
from ..._cuda.language.matrix import KINDS, QUAD, QUADS, per_word
from ..._cuda.tiles.indices import ceil_div
from .cell import Cell
from .product import PIECE_BYTES, SPARE_BYTES, WARPS, Problem, Workspace, padded, per_vector
from .shard import STRIP, TILE_WORDS, Tiling, arrange
from .thread_layout import ThreadLayout

SIZES = 1, 2, 4, 8, 16  # of a cluster, before those blocks are dropped that would have no units
ROWS = 2, 4, 8, 16
REGISTERS = 184  # of a thread, for its tiles, their sums and its cells
MOST_CELLS = 4  # of a thread
# Rough costs, in clock cycles.
STEP_COST = 750
CELL_COST = 200  # for each time that the cells fill four warps
SUM_COST = 4  # of one partial sum, likewise
MEMBER_COST = 20
BYTES_A_CYCLE = 20  # from block to block


class Cluster(NamedTuple):
    operand: str
    backward: bool
    members: int
    rows: int
    units: int  # of a member
    splits: int  # this and the next three are its `Tiling`
    strips: int
    pieces: int
    in_registers: int

    @property
    def tiling(self) -> Tiling:
        return Tiling(self.operand, self.splits, self.strips, self.pieces, self.in_registers)

    @property
    def turns(self) -> int:
        return 1

    @property
    def octets(self) -> int:
        """Of rows. One `mma` multiplies eight."""
        return ceil_div(self.rows, QUADS)

    @property
    def operands_shape(self) -> tuple[int, ...]:
        """In words, for two phases."""
        return 2, self.splits * self.pieces, self.octets * QUADS, PIECE_BYTES // 4

    @property
    def partials_shape(self) -> tuple[int, ...]:
        """Phases, the terms of each sum, rows, and columns with padding against bank conflicts."""
        if self.backward:
            return 2, self.members * self.splits, self.rows, ceil_div(self.units, STRIP) * STRIP + QUADS
        phases = min(self.members, 2)  # a lone block has a barrier between one step's sums and the next's
        return phases, self.splits, self.rows, WARPS // self.splits * self.strips * STRIP + QUADS

    @property
    def row_bytes(self) -> int:
        """That each member receives in each phase, for each sequence."""
        values = self.members * self.units
        return 4 * values * self.splits if self.backward else 4 * values // per_word(self.operand)


class Plan(NamedTuple):
    cost: float
    cluster: Cluster
    groups: int
    batch: int


def plans(device: Device, cell: Cell, problem: Problem) -> Iterator[Plan]:
    """Every way in which the weight fits in a cluster."""
    if problem.operand not in KINDS:
        return
    for units in {padded(ceil_div(problem.size, most)) for most in SIZES}:
        members = ceil_div(problem.size, units)
        if device.resident_clusters(members):
            for rows in ROWS:
                for splits in (1, 2, 4, 8):
                    yield from _plan(device, cell, problem, members, rows, units, splits)


def _plan(
    device: Device, cell: Cell, problem: Problem, members: int, rows: int, units: int, splits: int
) -> Iterator[Plan]:
    own = cell.gates * units
    columns, depth = (members * units, own) if cell.backward else (own, members * units)
    strips = ceil_div(columns, STRIP * WARPS // splits)
    pieces = ceil_div(depth, QUAD * per_vector(problem.operand) * splits)
    tiles = strips * pieces
    cells = ThreadLayout.of(rows, units).cells
    values = cell.states + sum(cell.reads) + sum(cell.constants) + cell.results
    sums = 8 * ceil_div(rows, QUADS) * (1 if cell.backward and members > 1 else strips)
    room = (REGISTERS - cells * values - sums) // TILE_WORDS
    in_registers = tiles if tiles <= room else max(room - 1, 0)  # a tile from shared memory passes through registers
    cluster = Cluster(problem.operand, cell.backward, members, rows, units, splits, strips, pieces, in_registers)
    words = sum(map(math.prod, (cluster.operands_shape, cluster.partials_shape, cluster.tiling.shared_shape)))
    if cells > MOST_CELLS or 4 * words > device.shared_bytes - SPARE_BYTES:
        return

    groups, rounds, batch = problem.shared_out(device.resident_clusters(members), rows)
    terms = cluster.partials_shape[1] * (1 if cell.backward else cell.gates)
    step = STEP_COST + cluster.tiling.cost(cluster.octets)
    step += max(ceil_div(batch * units, 4 * WARP), cells) * (CELL_COST + terms * SUM_COST)
    step += (members * MEMBER_COST + batch * cluster.row_bytes // BYTES_A_CYCLE) * (members > 1)
    yield Plan(rounds * step, cluster, groups, batch)


def prepare(device: Device, plan: Plan, weight: Array) -> Workspace:
    """Arranges the weight, which is (weight heads, size, gates, size)."""
    cluster = plan.cluster
    weights = arrange(device, cluster.tiling, weight, cluster.members, cluster.units, cluster.backward)
    return Workspace(weights, None, None, plan.groups, cluster.members, plan.batch)
