"""Divides a weight, and the sequences that it multiplies, among clusters."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from numpy import float32

from ..._cuda.language import WARP, Array, Device, Kernel, cuda, unrolled
from ..._cuda.language.matrix import KINDS, QUAD, QUADS, per_word, stored_type, to_tf32
from ..._cuda.language.primitives import load_run, store_patch, unpack
from ..._cuda.tiles.indices import ceil_div, divmod32, lane_id, warp_id
from .cell import Cell
from .product import PIECE_BYTES, SPARE_BYTES, WARPS, Problem, Workspace, padded, per_vector
from .thread_layout import ThreadLayout

STRIP = 32  # columns. A *tile* of the weight is one piece of a strip,
FRAGMENTS = 4  # which makes this many left operands of `mma`,
TILE_WORDS = 4 * FRAGMENTS  # in this many registers of each lane.
SIZES = 1, 2, 4, 8, 16  # of a cluster, before those blocks are dropped that would have no units
ROWS = 2, 4, 8, 16
REGISTERS = 184  # of a thread, for its tiles, their sums and its cells
MOST_CELLS = 4  # of a thread
# Rough costs, in clock cycles.
STEP_COST = 750
TILE_COST = 52  # for each eight rows
SHARED_TILE_COST = 70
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
    splits: int  # of the depth, among a block's warps
    strips: int  # of one warp,
    pieces: int  # each with this many tiles,
    in_registers: int  # of which this many are not in shared memory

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
    def shard_shape(self) -> tuple[int, ...]:
        """Of what is in shared memory, in words."""
        return WARPS, self.strips * self.pieces - self.in_registers, FRAGMENTS, 4 * WARP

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
    words = sum(map(math.prod, (cluster.operands_shape, cluster.partials_shape, cluster.shard_shape)))
    if cells > MOST_CELLS or 4 * words > device.shared_bytes - SPARE_BYTES:
        return

    groups, rounds, batch = problem.shared_out(device.resident_clusters(members), rows)
    terms = cluster.partials_shape[1] * (1 if cell.backward else cell.gates)
    step = STEP_COST + tiles * cluster.octets * TILE_COST + (tiles - in_registers) * SHARED_TILE_COST
    step += max(ceil_div(batch * units, 4 * WARP), cells) * (CELL_COST + terms * SUM_COST)
    step += (members * MEMBER_COST + batch * cluster.row_bytes // BYTES_A_CYCLE) * (members > 1)
    yield Plan(rounds * step, cluster, groups, batch)


def prepare(device: Device, plan: Plan, weight: Array) -> Workspace:
    """Arranges the weight, which is (weight heads, size, gates, size)."""
    cluster = plan.cluster
    shape = weight.shape[0], cluster.members, WARPS, cluster.strips * cluster.pieces
    weights = device.scratch((*shape, FRAGMENTS, WARP * per_vector(cluster.operand)), stored_type(cluster.operand))
    variant = cluster.operand, cluster.backward
    sizes = cluster.units, cluster.splits, cluster.pieces
    device.launch(arranging_kernel, variant, math.prod(shape) // WARPS, WARPS, weight, weights, *sizes)
    return Workspace(weights, None, None, plan.groups, cluster.members, plan.batch)


def arranging_kernel(variant: tuple[str, bool]) -> Kernel:
    operand, backward = variant
    vector = per_vector(operand)
    per = per_word(operand)
    rounds = operand == "tf32"

    def arrange_tiles(weight: Array, weights: Array, units: int, splits: int, pieces: int) -> None:
        """A warp writes one tile. A quad of lanes holds four adjacent columns, so that its sums are adjacent too."""
        _, members, _, tiles, _, _ = weights.shape
        _, size, gates, _ = weight.shape
        warp = warp_id()
        lane = lane_id()
        shard, tile = divmod32(cuda.blockIdx.x, tiles)
        head, member = divmod32(shard, members)
        warp_group, split = divmod32(warp, splits)
        strip, piece = divmod32(warp_group * tiles + tile, pieces)
        depth = ((split * pieces + piece) * QUAD + lane % QUAD) * vector

        columns = cuda.local.array((QUAD, vector), float32)
        for i in unrolled(QUAD):
            column = strip * STRIP + lane // QUAD * QUAD + i
            gate, within = divmod32(depth if backward else column, units)
            unit = member * units + within
            if backward:
                count = size - unit if (gate < gates) & (column < size) else 0
                unpack(columns[i], load_run(weight, (head, column, gate, unit), axis=3, count=count, size=vector))
            else:
                count = size - depth if (gate < gates) & (unit < size) else 0
                unpack(columns[i], load_run(weight, (head, depth, gate, unit), axis=1, count=count, size=vector))

        values = cuda.local.array(vector, float32)
        for fragment in unrolled(FRAGMENTS):
            half, pair = divmod(fragment, 2)  # of the piece's depth, and of the columns
            for i in unrolled(vector):
                word = i // per
                value = columns[2 * pair + word % 2, (2 * half + word // 2) * per + i % per]
                values[i] = to_tf32(value) if rounds else value
            index = head, member, warp, tile, fragment, lane * vector
            store_patch(weights, index, values, columns=vector, width=vector, vector=vector)

    return Kernel(arrange_tiles, max_warps=WARPS)
