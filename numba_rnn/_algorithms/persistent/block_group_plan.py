"""Divides a weight, and the sequences that it multiplies, among block groups."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..._cuda.language import WARP, Array, Device, Kernel, cuda
from ..._cuda.language.matrix import KINDS, QUAD, QUADS, stored_type, to_tf32
from ..._cuda.language.primitives import load_run, store_patch, unpack
from ..._cuda.language.views import permuted, unflattened
from ..._cuda.tiles.indices import ceil_div, div32, divmod32, lane_id, warp_id
from .cell import Cell
from .product import PIECE_BYTES, SPARE_BYTES, WARPS, Problem, Workspace, padded, per_vector
from .thread_layout import ThreadLayout

LOADS = 16  # of the state, that a lane has in flight
CRAMPED = 256  # eights of sequences times columns, above which a warp has registers for half as many
MOST_SUMS = 288  # the same measure, above which its sums would spill; a third of it with no tensor cores
MOST_VALUES = 180  # that a thread's cells read and carry
LONGEST_STRETCH = 400  # in `mma` instructions, or eight times as many multiply-adds
TURING_STRETCH = 2  # in pieces. Where a member takes several shards, more would spill registers on such a card.
COUNTER_PITCH = 16  # a cache line for each block group's counter
# Rough costs, in bytes that a block gets from the L2 cache in the time of ...
BARRIER_COST = 75_000  # one phase,
WEIGHT_COST = 1.1  # one byte of the weight that is not resident,
MMA_COST = 1 / 100
MULTIPLY_ADD_COST = 1 / 8  # one byte of the weight times one sequence,
BYTES_A_CYCLE = 20  # and one clock cycle


class Shape(NamedTuple):
    rows: int  # the most sequences of a block group
    units: int  # of a shard, a multiple of 8
    warp_groups: int = 1  # of warps, that divide the rows. The warps of a group divide the depth.


class BlockGroup(NamedTuple):
    operand: str
    acc_dtype: str
    rows: int
    units: int
    warp_groups: int
    gates: int  # columns for each unit
    turns: int  # shards of each member
    pieces: int  # of one warp
    stretch: int  # how many of them make one round of its loop,
    ahead: int  # how many it has in flight,
    resident: int  # and how many stay in shared memory


class Plan(NamedTuple):
    cost: float  # in clock cycles
    group: BlockGroup
    groups: int
    members: int
    batch: int


def _shapes(operand: str, capability: tuple[int, int]) -> tuple[Shape, ...]:
    """Small shards make a step short. Large ones leave room for more block groups, each of which reads less."""
    small = Shape(8, 8), Shape(8, 16), Shape(16, 16)
    if capability < (8, 0):  # more cells a thread would spill registers
        return small if operand in KINDS else (Shape(8, 8), Shape(32, 8, warp_groups=2))
    if operand in KINDS:
        large: tuple[Shape, ...] = (
            Shape(16, 32),
            Shape(32, 16),
            Shape(32, 24),
            Shape(32, 32),
            Shape(64, 8, warp_groups=2),
        )
        return *small, *large, Shape(64, 16, warp_groups=4), Shape(128, 24, warp_groups=8)
    large = Shape(64, 8, warp_groups=8), *([] if operand == "float64" else [Shape(64, 16, warp_groups=4)])
    return *small, Shape(16, 32), Shape(32, 8, warp_groups=2), *large


def plans(device: Device, cell: Cell, problem: Problem) -> Iterator[Plan]:
    """One for each shape that suits the cell. The smallest is taken even if it spills registers."""
    operand, seqs, heads, size = problem
    bands, gates = (cell.gates, 1) if cell.backward else (1, cell.gates)
    vector = per_vector(operand)
    all_pieces = ceil_div(bands * padded(size), QUAD * vector)
    itemsize = np.dtype(cell.acc_dtype).itemsize
    most_sums = MOST_SUMS if operand in KINDS else MOST_SUMS // 3 * 4 // itemsize

    for i, shape in enumerate(_shapes(operand, device.capability)):
        splits = WARPS // shape.warp_groups
        columns = gates * shape.units
        wide = shape.rows // shape.warp_groups // QUADS
        values = ThreadLayout.of(shape.rows, shape.units).cells * (cell.states + sum(cell.reads)) * itemsize // 4
        partials = splits * shape.rows * (columns + 4) * itemsize
        room = (device.shared_bytes - SPARE_BYTES - 36 * shape.rows - partials) // (splits * columns * PIECE_BYTES)
        if room < 0 or (i > 0 and (wide * columns > most_sums or values > MOST_VALUES)):
            continue

        shards = ceil_div(padded(size), shape.units)
        turns = ceil_div(shards, device.multiprocessors)
        needed = ceil_div(all_pieces, splits)
        work = wide * (2 * ceil_div(columns, 16) if operand in KINDS else columns * vector // 8)
        longest = max(LONGEST_STRETCH // work, 1)
        if turns > 1 and device.capability < (8, 0):
            longest = min(longest, TURING_STRETCH)
        stretches = ceil_div(needed, longest)
        stretch = ceil_div(needed, stretches)
        pieces = stretch * stretches
        ahead = min(stretch, LOADS // wide // (2 if wide * columns > CRAMPED else 1))
        resident = min(room, pieces if turns == 1 else 0)
        group = BlockGroup(operand, cell.acc_dtype, *shape, gates, turns, pieces, stretch, ahead, resident)

        members = ceil_div(shards, turns)
        most = min(device.multiprocessors // members, heads * ceil_div(seqs, QUADS))
        groups, rounds, batch = problem.shared_out(most, shape.rows)
        fetched = pieces * batch + WEIGHT_COST * (pieces - resident) * columns * shape.warp_groups
        products = pieces * shape.rows * columns * (MMA_COST if operand in KINDS else MULTIPLY_ADD_COST)
        cost = rounds * (BARRIER_COST + turns * splits * PIECE_BYTES * (fetched + products))
        yield Plan(cost / BYTES_A_CYCLE, group, groups, members, batch)


def prepare(device: Device, plan: Plan, weight: Array, backward: bool) -> Workspace:
    """Arranges the weight, which is (weight heads, size, gates, size)."""
    group = plan.group
    vector = per_vector(group.operand)
    stored = stored_type(group.operand)
    matrix = unflattened(device, weight, 1, 1, weight.shape[1])
    matrix = permuted(device, matrix, 0, 3, 4, 1, 2) if backward else matrix
    pieces = group.pieces * WARPS // group.warp_groups
    shape = weight.shape[0], plan.members * group.turns, pieces
    weights = device.scratch((*shape, group.gates * group.units // QUADS, WARP * vector), stored)
    device.launch(arranging_kernel, group.operand, ceil_div(math.prod(shape), WARPS), WARPS, matrix, weights)
    exchange = device.scratch((2 * plan.groups, pieces, group.rows, QUAD * vector), stored, zeroed=True)
    counters = device.scratch((plan.groups, COUNTER_PITCH), "int64", zeroed=True)
    return Workspace(weights, exchange, counters, plan.groups, plan.members, plan.batch)


def arranging_kernel(operand: str) -> Kernel:
    vector = per_vector(operand)
    rounds = operand == "tf32"
    real = np.float64 if operand == "float64" else np.float32

    def arrange_weights(matrix: Array, weights: Array) -> None:
        """A warp writes one piece of one shard. In each eighth, a quad of lanes holds one column.

        `matrix` is (weight heads, bands, depth, gates, units): the operand has `bands` parts, each padded.
        """
        heads, shards, pieces, eighths, _ = weights.shape
        _, bands, depth, gates, units = matrix.shape
        item = cuda.blockIdx.x * WARPS + warp_id()
        lane = lane_id()
        both = div32(item, pieces)
        per_gate = div32(eighths, gates)
        pitch = max((depth + 7) // 8, 1) * 8
        head, shard = divmod32(both, shards)
        piece = item - both * pieces
        first = (piece * QUAD + lane % QUAD) * vector
        band = div32(first, pitch)
        values = cuda.local.array(vector, real)
        for part in range(eighths if head < heads else 0):
            gate = div32(part, per_gate)
            row = first - band * pitch
            unit = ((shard - gate) * per_gate + part) * QUADS + lane // QUAD
            count = depth - row if (band < bands) & (unit < units) else 0
            unpack(values, load_run(matrix, (head, band, row, gate, unit), axis=2, count=count, size=vector))
            if rounds:
                for i in range(vector):
                    values[i] = to_tf32(values[i])
            store_patch(
                weights, (head, shard, piece, part, lane * vector), values, columns=vector, width=vector, vector=vector
            )

    return Kernel(arrange_weights, max_warps=WARPS)
