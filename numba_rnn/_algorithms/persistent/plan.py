"""Divides a weight, and the sequences that it multiplies, among the teams of `teams`."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..._cuda.language import VECTOR_BYTES, WARP, Array, Kernel, Machine, cuda
from ..._cuda.language.matrix import KINDS, QUAD, QUADS, per_word, stored_type, to_tf32
from ..._cuda.language.primitives import load_run, store_patch, unpack
from ..._cuda.tiles.chunks import quotient

WARPS = 8
PIECE_BYTES = QUAD * VECTOR_BYTES
LOADS = 16  # of the state, that a lane has in flight
CRAMPED = 256  # eights of sequences times columns, above which a warp has registers for half as many
LONGEST_STRETCH = 400  # in `mma` instructions, or eight times as many multiply-adds
COUNTER_PITCH = 16  # a cache line for each team's counter
SPARE_BYTES = 4096  # of shared memory, for the kernel's own use
# Rough costs, that only have to rank the shapes: bytes that a block gets from the L2 cache in the time of ...
MEETING_COST = 75_000  # one meeting,
MMA_COST, MULTIPLY_ADD_COST = 1 / 100, 1 / 8  # and one byte of the weight times one sequence


class Shape(NamedTuple):
    rows: int  # the most sequences of a team
    units: int  # of a slab, a multiple of 8
    groups: int = 1  # of warps, that divide the rows. The warps of a group divide the depth.


class Team(NamedTuple):
    operand: str
    number: str
    shape: Shape
    gates: int  # columns for each unit
    turns: int  # slabs of each member
    pieces: int  # of one warp
    stretch: int  # how many of them make one round of its loop,
    ahead: int  # how many it has in flight,
    resident: int  # and how many stay in shared memory


class Workspace(NamedTuple):
    weights: Array  # (heads, slabs, pieces, eighths of a slab's columns, a warp's operands)
    boards: Array  # (two for each team, pieces, rows, a piece's values)
    counters: Array  # of each team's arrivals
    members: int
    batch: int  # the sequences that a team runs together


def per_vector(operand: str) -> int:
    return 2 if operand == "float64" else 4 * per_word(operand)


def padded(units: int) -> int:
    """The length of a band of the state on a board."""
    return max(_parts(units, QUADS), 1) * QUADS


def _parts(amount: int, size: int) -> int:
    return -(-amount // size)


def prepare(
    machine: Machine, matrix: Array, shapes: Sequence[Shape], operand: str, number: str, heads: int, seqs: int
) -> tuple[Team, Workspace, int]:
    """Plans the teams, and arranges the weight for them. Also counts the blocks.

    `matrix` is (weight heads, bands, depth, gates, units): the state has `bands` parts, each padded.
    """
    weight_heads, bands, depth, gates, units = matrix.shape
    vector, stored = per_vector(operand), stored_type(operand)
    all_pieces = _parts(bands * padded(depth), QUAD * vector)

    def plan(shape: Shape) -> tuple[float, Team, int, int, int]:
        splits, columns, slabs = WARPS // shape.groups, gates * shape.units, _parts(padded(units), shape.units)
        needed, wide = _parts(all_pieces, splits), shape.rows // shape.groups // QUADS
        work = wide * (2 * _parts(columns, 16) if operand in KINDS else columns * vector // 8)
        stretches = _parts(needed, max(LONGEST_STRETCH // work, 1))
        stretch, turns = _parts(needed, stretches), _parts(slabs, machine.multiprocessors)
        pieces, ahead = stretch * stretches, min(stretch, LOADS // wide // (2 if wide * columns > CRAMPED else 1))
        members, fewest = _parts(slabs, turns), _parts(seqs, shape.rows)
        count = min(machine.multiprocessors // members, heads * _parts(seqs, QUADS))
        rounds = _parts(heads * fewest, count)
        batch = _parts(seqs, max(rounds * count // heads, fewest))

        partials = splits * shape.rows * (columns + 4) * np.dtype(number).itemsize
        room = (machine.shared_bytes - SPARE_BYTES - partials) // (splits * columns * PIECE_BYTES)
        resident = min(room, pieces if turns == 1 else 0)
        fetched = pieces * batch + (pieces - resident) * columns * shape.groups
        products = pieces * shape.rows * columns * (MMA_COST if operand in KINDS else MULTIPLY_ADD_COST)
        cost = rounds * (MEETING_COST + turns * splits * PIECE_BYTES * (fetched + products)) if room >= 0 else np.inf
        return cost, Team(operand, number, shape, gates, turns, pieces, stretch, ahead, resident), members, count, batch

    _, team, members, count, batch = min(map(plan, shapes))
    slabs, pieces = members * team.turns, team.pieces * WARPS // team.shape.groups
    weights = machine.scratch((weight_heads, slabs, pieces, gates * team.shape.units // QUADS, WARP * vector), stored)
    machine.launch(arranging_kernel, operand, _parts(weight_heads * slabs * pieces, WARPS), WARPS, matrix, weights)
    boards = machine.scratch((2 * count, pieces, team.shape.rows, QUAD * vector), stored, zeroed=True)
    counters = machine.scratch((count, COUNTER_PITCH), "int64", zeroed=True)
    return team, Workspace(weights, boards, counters, members, batch), count * members


def arranging_kernel(operand: str) -> Kernel:
    vector, rounds, real = per_vector(operand), operand == "tf32", np.float64 if operand == "float64" else np.float32

    def arrange_weights(matrix: Array, weights: Array) -> None:
        """A warp writes one piece of one slab. In each eighth, a quad of lanes holds one column."""
        (heads, slabs, pieces, eighths, _), (_, bands, depth, gates, units) = weights.shape, matrix.shape
        item, lane = cuda.blockIdx.x * WARPS + (cuda.threadIdx.x >> 5), cuda.threadIdx.x & (WARP - 1)
        both, per_gate, pitch = quotient(item, pieces), quotient(eighths, gates), max((depth + 7) // 8, 1) * 8
        head, piece = quotient(both, slabs), item - both * pieces
        slab, first = both - head * slabs, (piece * QUAD + lane % QUAD) * vector
        band, values = quotient(first, pitch), cuda.local.array(vector, real)
        for part in range(eighths if head < heads else 0):
            gate, row = quotient(part, per_gate), first - band * pitch
            unit = ((slab - gate) * per_gate + part) * QUADS + lane // QUAD
            count = depth - row if (band < bands) & (unit < units) else 0
            unpack(values, load_run(matrix, (head, band, row, gate, unit), 2, 1, count, vector))
            if rounds:
                for i in range(vector):
                    values[i] = to_tf32(values[i])
            store_patch(weights, (head, slab, piece, part, lane * vector), 1, 1, vector, 1, vector, vector, values)

    return Kernel(arrange_weights, max_warps=WARPS)
