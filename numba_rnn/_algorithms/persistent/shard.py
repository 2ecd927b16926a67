"""A block's columns of a weight, as left operands of `mma`. They stay in registers, and the rest in shared memory.

A *tile* is one piece of the depth of one strip of columns. Within a tile, a quad of lanes holds four adjacent columns,
so that its sums are adjacent too, and a lane holds adjacent values of the depth.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from numpy import float32, uint32

from ..._cuda.language import WARP, Array, Device, Kernel, SharedMemory, cuda, device_function, unrolled
from ..._cuda.language.matrix import KINDS, QUAD, mma, per_word, stored_type, to_tf32
from ..._cuda.language.primitives import load_fresh, load_run, read_vector, store_patch, unpack, write_vector
from ..._cuda.tiles.indices import divmod32, lane_id, warp_id
from .product import WARPS, per_vector

STRIP = 32  # columns,
FRAGMENTS = 4  # of which a tile makes this many left operands,
TILE_WORDS = 4 * FRAGMENTS  # in this many registers of each lane
# Rough costs, in clock cycles.
TILE_COST = 52  # for each eight rows
SHARED_TILE_COST = 70


class Tiling(NamedTuple):
    operand: str
    splits: int  # of the depth, among a block's warps
    strips: int  # of one warp,
    pieces: int  # each with this many tiles,
    in_registers: int  # of which this many are not in shared memory

    @property
    def tiles(self) -> int:
        return self.strips * self.pieces

    @property
    def words(self) -> int:
        """Of a thread's local array."""
        return max(self.in_registers * TILE_WORDS, 1)

    @property
    def shared_shape(self) -> tuple[int, ...]:
        """In words."""
        return WARPS, self.tiles - self.in_registers, FRAGMENTS, 4 * WARP

    def cost(self, octets: int) -> int:
        return self.tiles * octets * TILE_COST + (self.tiles - self.in_registers) * SHARED_TILE_COST


def arrange(device: Device, tiling: Tiling, weight: Array, members: int, units: int, backward: bool = False) -> Array:
    """From (heads, rows, gates, size), of which each member owns `units`, to (heads, members, ...)."""
    shape = weight.shape[0], members, WARPS, tiling.tiles
    weights = device.scratch((*shape, FRAGMENTS, WARP * per_vector(tiling.operand)), stored_type(tiling.operand))
    arguments = weight, weights, units, tiling.splits, tiling.pieces
    device.launch(arranging_kernel, (tiling.operand, backward), math.prod(shape) // WARPS, WARPS, *arguments)
    return weights


def shard_functions(
    tiling: Tiling, shared: SharedMemory, octets: int, chains: int
) -> tuple[Callable[..., None], Callable[..., None]]:
    """Each `mma` multiplies one of `octets` of rows. Those of different `chains` need not wait for each other."""
    kind, vector = KINDS[tiling.operand], per_vector(tiling.operand)
    tiles, in_registers = tiling.tiles, tiling.in_registers
    others = shared.array(tiling.shared_shape, uint32)

    @device_function
    def load_tiles(weights: Array, arranged: Array) -> None:
        """A lane reads back only what it has put in shared memory itself, so no barrier is needed."""
        warp = warp_id()
        lane = lane_id()
        own = arranged[warp]
        for i in unrolled(in_registers * FRAGMENTS):
            load_fresh(weights[4 * i :], own, (i // FRAGMENTS, i % FRAGMENTS, lane * vector))
        words = cuda.local.array((FRAGMENTS, 4), uint32)
        for tile in range(in_registers, tiles):
            for i in unrolled(FRAGMENTS):
                load_fresh(words[i], own, (tile, i, lane * vector))
            for i in unrolled(FRAGMENTS):
                write_vector(others(), (warp, tile - in_registers, i, 4 * lane), 4, words[i])

    @device_function
    def add_tile(sums: Array, weights: Array, tile: int, rows: Array) -> None:
        """`sums` is (chains, 2, octets, 4), and `rows` has four words of each octet."""
        left = cuda.local.array((FRAGMENTS, 4), uint32)
        right = cuda.local.array((octets, 2), uint32)
        for i in unrolled(FRAGMENTS):
            if tile < in_registers:
                for word in unrolled(4):
                    left[i, word] = weights[tile * TILE_WORDS + 4 * i + word]
            else:
                read_vector(left[i], others(), (warp_id(), tile - in_registers, i, 4 * lane_id()), 4)
        for half in unrolled(2):
            for n in unrolled(octets):
                right[n, 0] = rows[n, 2 * half]
                right[n, 1] = rows[n, 2 * half + 1]
            mma(kind, sums[half % chains], left[2 * half :], right, rows=2, columns=octets)

    return load_tiles, add_tile


def arranging_kernel(variant: tuple[str, bool]) -> Kernel:
    operand, backward = variant
    vector = per_vector(operand)
    per = per_word(operand)
    rounds = operand == "tf32"

    def arrange_tiles(weight: Array, weights: Array, units: int, splits: int, pieces: int) -> None:
        """A warp writes one tile."""
        _, members, _, tiles, _, _ = weights.shape
        _, rows, gates, size = weight.shape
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
                count = size - unit if (gate < gates) & (column < rows) else 0
                unpack(columns[i], load_run(weight, (head, column, gate, unit), axis=3, count=count, size=vector))
            else:
                count = rows - depth if (gate < gates) & (unit < size) else 0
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
