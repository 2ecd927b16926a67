"""Plans the way back: the *rounds* of heads whose states are in memory together, and each round's shares."""

from collections.abc import Iterator

from ..._core.dtypes import numpy_dtype
from ..._cuda.tiles.indices import ceil_div
from .passes import Heads, Pass

STATES_BUDGET = 1.75  # times the size of q, k and v
SMALL_BYTES = 2**26  # that the states may always take
BLOCKS_A_MULTIPROCESSOR = 3  # below which a group's heads are divided into more shares
MOST_TOGETHER = 4  # heads whose gradients of q and k TMA adds up. It rounds each sum.


def _budget(call: Pass) -> int:
    """The bytes that a round's states may take. The per-key delta rule keeps most from forward, and so gets half."""
    given = sum(array.size * array.itemsize for array in call.problem[:3])
    budget = STATES_BUDGET / 2 if call.rule.delta and call.variant.per_key else STATES_BUDGET
    return max(int(budget * given), SMALL_BYTES)


def _shares_of(call: Pass, groups: int, members: int) -> int:
    """The shares of one group, in a round that has so many `members` of each of so many `groups`."""
    enough = BLOCKS_A_MULTIPROCESSOR * call.device.multiprocessors
    if not call.variant.premixed:
        return min(ceil_div(enough, call.count * groups * call.variant.key_tiles), members)
    most = MOST_TOGETHER if call.plan.fuses and call.plan.tma else 1
    choices = (members // together for together in range(most, 1, -1) if members % together == 0)
    return next((shares for shares in choices if call.count * groups * shares >= enough), members)


def rounds_of(call: Pass) -> Iterator[Heads]:
    """Divides the heads so that each round's states keep to the budget."""
    shape = call.shape
    states = 2 * call.count * shape.heads * shape.keys * shape.values * numpy_dtype(call.stored).itemsize
    wanted = ceil_div(states, _budget(call))
    group = shape.heads // shape.key_heads
    groups = ceil_div(shape.key_heads, wanted)
    size = ceil_div(group, ceil_div(wanted, shape.key_heads))
    share = 0
    for first in range(0, shape.key_heads, groups):
        key_heads = range(first, min(first + groups, shape.key_heads))
        for offset in range(0, group, size):
            members = min(size, group - offset)
            heads = range(first * group + offset, (key_heads.stop - 1) * group + offset + members)
            shares = range(share, share + len(key_heads) * _shares_of(call, groups, members))
            yield Heads(heads, key_heads, shares)
            share = shares.stop
