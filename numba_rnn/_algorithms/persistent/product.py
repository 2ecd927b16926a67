"""What `loop` asks of a way to multiply the state by the weight, step after step."""

from collections.abc import Callable
from typing import NamedTuple

from ..._cuda.language import VECTOR_BYTES, WARP, Array, Scalar, SharedMemory
from ..._cuda.language.matrix import QUAD, QUADS, per_word
from ..._cuda.tiles.indices import ceil_div

WARPS = 8
THREADS = WARPS * WARP
PIECE_BYTES = QUAD * VECTOR_BYTES  # the depth of a product is cut into *pieces*, each read by one quad of lanes
SPARE_BYTES = 4096  # of shared memory, for the loop's own use


class Problem(NamedTuple):
    operand: str  # see `matrix.operand_type`
    seqs: int
    heads: int
    size: int

    def shared_out(self, groups: int, rows: int) -> tuple[int, int, int]:
        """For so many groups, of so many rows: those that get work, their jobs in turn, and a job's sequences."""
        fewest = ceil_div(self.seqs, rows)
        rounds = ceil_div(self.heads * fewest, groups)
        batch = ceil_div(self.seqs, max(rounds * groups // self.heads, fewest))
        return min(groups, self.heads * ceil_div(self.seqs, batch)), rounds, batch


class Workspace(NamedTuple):
    """A *group* of blocks runs one head of a few sequences. Each *member* owns a *shard* of the units, or several."""

    weights: Array  # (weight heads, shards, ...), in the order that they are read
    exchange: Array  # for a block group alone
    counters: Array  # likewise
    groups: int
    members: int
    batch: int  # the sequences that a group runs together


class Shard(NamedTuple):
    group_id: int
    head: int  # of the weight
    rank: int  # among that head's shards


class Product(NamedTuple):
    """Device functions. In each *phase*, every thread posts its operands and arrives. It then has time for other work.

    After `wait`, it can read each `result`. The multiplying is done in `arrive` if the block has all of its operands.
    """

    shared: SharedMemory
    words: int  # of the weight, that a thread keeps in registers
    start: Callable[[], None]
    load_shard: Callable[..., None]
    post: Callable[..., None]
    arrive: Callable[..., None]
    wait: Callable[..., None]
    result: Callable[[int, int, int], Scalar]
    stop: Callable[[], None]


def per_vector(operand: str) -> int:
    return 2 if operand == "float64" else 4 * per_word(operand)


def padded(units: int) -> int:
    """The length of one gate's operands in an exchange buffer."""
    return max(ceil_div(units, QUADS), 1) * QUADS
