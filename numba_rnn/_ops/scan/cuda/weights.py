"""A vector times a large weight, within a general loop: how the weight is divided, and what that costs.

The weight stays on the chip if it fits. On Hopper the blocks of a cluster can each keep some of its columns. They all
run the whole step, and send each other their columns of the product.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...._algorithms.persistent.cluster_plan import BYTES_A_CYCLE
from ...._algorithms.persistent.product import THREADS, WARPS, per_vector
from ...._algorithms.persistent.shard import STRIP, Tiling
from ...._cuda.language import VECTOR_BYTES, Device
from ...._cuda.language.matrix import KINDS, QUAD, stored_type
from ...._cuda.tiles.indices import ceil_div

MOST_MEMBERS = 8
REGISTER_TILES = 9  # of all a step's weights. The step itself needs the other registers.
# Rough costs, in clock cycles.
STEP_COST = 1000
EXCHANGE_COST = 500
VECTORS_A_CYCLE = 4  # of the weight, without tensor cores


class Weight(NamedTuple):
    depth: int
    columns: int
    operand: str  # see `matrix.operand_type`
    members: int = 1
    is_resident: bool = False
    tiling: Tiling | None = None  # for tensor cores
    is_aligned: bool = False

    @property
    def size(self) -> int:
        return self.depth * self.columns

    @property
    def vector(self) -> int:
        return 8 if self.operand in ("bfloat16", "float16") else VECTOR_BYTES // np.dtype(self.dtype).itemsize

    @property
    def dtype(self) -> str:
        return stored_type(self.operand)

    @property
    def groups(self) -> int:
        """Of a member's columns. Without tensor cores, a thread adds up one group over part of the depth."""
        return ceil_div(self.columns, self.members * self.vector)

    @property
    def share(self) -> int:
        return self.groups * self.vector

    @property
    def splits(self) -> int:
        return min(max(THREADS // self.groups, 1), ceil_div(self.depth, 4))

    @property
    def terms(self) -> int:
        """Of each column of the result, which its readers add."""
        return self.tiling.splits if self.tiling else 1

    @property
    def result_size(self) -> int:
        return self.terms * self.members * self.share

    @property
    def cost(self) -> int:
        product = self.tiling.cost(1) if self.tiling else self.depth * self.groups // VECTORS_A_CYCLE
        return product + (EXCHANGE_COST + 4 * self.result_size // BYTES_A_CYCLE) * (self.members > 1)


def _tiled(weight: Weight, room: int) -> Weight:
    """With the cheapest tiling, of which `room` tiles are in registers."""

    def split(splits: int) -> Weight:
        strips = ceil_div(weight.share, STRIP * WARPS // splits)
        pieces = ceil_div(weight.depth, QUAD * per_vector(weight.operand) * splits)
        return weight._replace(tiling=Tiling(weight.operand, splits, strips, pieces, min(strips * pieces, room)))

    return min(map(split, (1, 2, 4, 8)), key=lambda each: each.cost)


def placements(device: Device, weights: Sequence[Weight], seqs: int) -> Iterator[list[Weight]]:
    """Ways to keep all the weights on the chip, from the quickest on. The last way reads them at each step."""

    def among(members: int) -> list[Weight]:
        """Each weight gets its share of the registers, since a product hides some reading behind those tiles."""
        placed, room = [], REGISTER_TILES
        for n, weight in enumerate(weights):
            weight = weight._replace(members=members, is_resident=True)
            share = round(room * weight.size / sum(each.size for each in weights[n:]))
            placed.append(_tiled(weight, share) if weight.operand in KINDS else weight)
            room -= tiling.in_registers if (tiling := placed[-1].tiling) else 0
        return placed

    def cost(members: int) -> int:
        rounds = ceil_div(seqs, device.resident_clusters(members))
        return rounds * (STEP_COST + sum(weight.cost for weight in among(members)))

    can_send = bool(weights) and weights[0].operand != "float64"
    sizes = [each for each in range(1, (MOST_MEMBERS if can_send else 1) + 1) if device.resident_clusters(each)]
    yield from map(among, sorted(sizes, key=cost))
    yield list(weights)
