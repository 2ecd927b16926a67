"""Divides a weight, and the sequences that it multiplies, among block groups."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..._cuda.language import VECTOR_BYTES, WARP, Array, Device, Kernel, cuda
from ..._cuda.language.matrix import KINDS, QUAD, QUADS, per_word, stored_type, to_tf32
from ..._cuda.language.primitives import load_run, store_patch, unpack
from ..._cuda.tiles.indices import div32, divmod32, lane_id, warp_id

WARPS = 8
PIECE_BYTES = QUAD * VECTOR_BYTES
LOADS = 16  # of the state, that a lane has in flight
CRAMPED = 256  # eights of sequences times columns, above which a warp has registers for half as many
LONGEST_STRETCH = 400  # in `mma` instructions, or eight times as many multiply-adds
TURING_STRETCH = 2  # in pieces. Where a member takes several shards, more would spill registers on such a card.
COUNTER_PITCH = 16  # a cache line for each block group's counter
SPARE_BYTES = 4096  # of shared memory, for the kernel's own use
# Rough costs, that only have to rank the shapes: bytes that a block gets from the L2 cache in the time of ...
BARRIER_COST = 75_000  # one phase,
MMA_COST = 1 / 100
MULTIPLY_ADD_COST = 1 / 8  # and one byte of the weight times one sequence


class Shape(NamedTuple):
    rows: int  # the most sequences of a block group
    units: int  # of a shard, a multiple of 8
    warp_groups: int = 1  # of warps, that divide the rows. The warps of a group divide the depth.


class BlockGroup(NamedTuple):
    operand: str
    acc_dtype: str
    shape: Shape
    gates: int  # columns for each unit
    turns: int  # shards of each member
    pieces: int  # of one warp
    stretch: int  # how many of them make one round of its loop,
    ahead: int  # how many it has in flight,
    resident: int  # and how many stay in shared memory


class Workspace(NamedTuple):
    weights: Array  # (heads, shards, pieces, eighths of a shard's columns, a warp's operands)
    exchange: Array  # (two for each block group, pieces, rows, a piece's values)
    counters: Array  # of each block group's arrivals
    members: int
    batch: int  # the sequences that a block group runs together


def per_vector(operand: str) -> int:
    return 2 if operand == "float64" else 4 * per_word(operand)


def padded(units: int) -> int:
    """The length of a band of the state in an exchange buffer."""
    return max(_parts(units, QUADS), 1) * QUADS


def _parts(amount: int, size: int) -> int:
    return -(-amount // size)


def prepare(
    device: Device, matrix: Array, shapes: Sequence[Shape], operand: str, acc_dtype: str, heads: int, seqs: int
) -> tuple[BlockGroup, Workspace, int]:
    """Plans the block groups, and arranges the weight for them. Also counts the blocks.

    `matrix` is (weight heads, bands, depth, gates, units): the state has `bands` parts, each padded.
    """
    weight_heads, bands, depth, gates, units = matrix.shape
    vector = per_vector(operand)
    stored = stored_type(operand)
    all_pieces = _parts(bands * padded(depth), QUAD * vector)

    def plan(shape: Shape) -> tuple[float, BlockGroup, int, int, int]:
        splits = WARPS // shape.warp_groups
        columns = gates * shape.units
        shards = _parts(padded(units), shape.units)
        needed = _parts(all_pieces, splits)
        wide = shape.rows // shape.warp_groups // QUADS
        work = wide * (2 * _parts(columns, 16) if operand in KINDS else columns * vector // 8)
        turns = _parts(shards, device.multiprocessors)
        longest = max(LONGEST_STRETCH // work, 1)
        if turns > 1 and device.capability < (8, 0):
            longest = min(longest, TURING_STRETCH)
        stretches = _parts(needed, longest)
        stretch = _parts(needed, stretches)
        pieces = stretch * stretches
        ahead = min(stretch, LOADS // wide // (2 if wide * columns > CRAMPED else 1))
        members = _parts(shards, turns)
        fewest = _parts(seqs, shape.rows)
        count = min(device.multiprocessors // members, heads * _parts(seqs, QUADS))
        rounds = _parts(heads * fewest, count)
        batch = _parts(seqs, max(rounds * count // heads, fewest))

        partials = splits * shape.rows * (columns + 4) * np.dtype(acc_dtype).itemsize
        room = (device.shared_bytes - SPARE_BYTES - partials) // (splits * columns * PIECE_BYTES)
        resident = min(room, pieces if turns == 1 else 0)
        fetched = pieces * batch + (pieces - resident) * columns * shape.warp_groups
        products = pieces * shape.rows * columns * (MMA_COST if operand in KINDS else MULTIPLY_ADD_COST)
        cost = rounds * (BARRIER_COST + turns * splits * PIECE_BYTES * (fetched + products)) if room >= 0 else np.inf
        return (
            cost,
            BlockGroup(operand, acc_dtype, shape, gates, turns, pieces, stretch, ahead, resident),
            members,
            count,
            batch,
        )

    _, group, members, count, batch = min(map(plan, shapes))
    shards = members * group.turns
    pieces = group.pieces * WARPS // group.shape.warp_groups
    weights = device.scratch((weight_heads, shards, pieces, gates * group.shape.units // QUADS, WARP * vector), stored)
    device.launch(arranging_kernel, operand, _parts(weight_heads * shards * pieces, WARPS), WARPS, matrix, weights)
    exchange = device.scratch((2 * count, pieces, group.shape.rows, QUAD * vector), stored, zeroed=True)
    counters = device.scratch((count, COUNTER_PITCH), "int64", zeroed=True)
    return group, Workspace(weights, exchange, counters, members, batch), count * members


def arranging_kernel(operand: str) -> Kernel:
    vector = per_vector(operand)
    rounds = operand == "tf32"
    real = np.float64 if operand == "float64" else np.float32

    def arrange_weights(matrix: Array, weights: Array) -> None:
        """A warp writes one piece of one shard. In each eighth, a quad of lanes holds one column."""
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
