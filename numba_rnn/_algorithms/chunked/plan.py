"""What the kernels that keep the state on the chip are compiled for, and the arrays that they share."""

from typing import Any, NamedTuple

from numpy import int32

from ..._cuda.language import Array, device_function
from ..._cuda.language.matrix import per_word
from ..._cuda.tiles.accumulators import TILE, GlobalTile
from ..._cuda.tiles.chunks import Chunk
from ..._cuda.tiles.operands import TileType

# The *factors* of each chunk and head are vectors with an entry for each step.
HIGH, LOW = 0, 1  # the log2 of the decay from the chunk's start, and what its rounding lost
BETA = 2
READ = 3  # what a query's reading of the state before the chunk is multiplied by
WRITE = 4  # and a step's outer product, in the state after it
ERASE = 5  # as `READ`, for a key. This and the rest are the delta rule's alone.
QUERY_SCALE, KEY_SCALE = 6, 7
ALIKE = 8  # its first entry is 1 if two of the chunk's keys are much alike; see `delta_steps`

# So are the *sums* from which the gates' gradients are made. Each tile of keys has its own copy of the last three.
D_BETA_WITHIN, D_GATE_WITHIN = 0, 1  # by paths from a write to a read in the same chunk
ENTERING = 2  # by paths from before the chunk to a read
LEAVING = 3  # from a write to beyond the chunk, before the write's factor
PASSING = 4  # from before to beyond, before the chunk's decay. Only the sum of its entries counts.
SUMS_A_TILE = 3


class Variant(NamedTuple):
    tile_type: TileType
    room: int  # bytes of shared memory
    key_tiles: int
    value_tiles: int
    delta: bool
    per_key: bool  # whether each key has its own decay. The gate's is then 0.
    skips: bool
    own_erase: bool  # whether the erase keys are not the keys
    erase_first: bool

    @property
    def premixed(self) -> bool:
        """Whether each head's mixing matrix is made before the walk. If not, a group's heads share their scores."""
        return self.delta or self.per_key

    @property
    def parts(self) -> int:
        """The tiles that hold a matrix which must keep more digits than a half has."""
        return per_word(self.tile_type.operand)

    @property
    def sharing(self) -> int:
        """The blocks for which a gradient's kernel leaves room. A product in float32 outlasts a load."""
        return 2 if self.parts == 1 else 1

    @property
    def step_factors(self) -> int:
        return step_factors(self.delta)

    @property
    def factors(self) -> int:
        """With a decay for each key, the whole chunk's follow the steps' vectors."""
        return self.step_factors + self.per_key * self.key_tiles


def step_factors(delta: bool) -> int:
    return ALIKE + 1 if delta else WRITE + 1


@device_function
def whole_tile(array: Array, chunk_id: int, head: int, wanted: bool) -> GlobalTile:
    """Of an array of (chunks, 64, heads, 64)."""
    rows: Any = int32(TILE if wanted else 0)
    return GlobalTile(array, Chunk(0, 0, rows, chunk_id, 0, 1), head, 0)
