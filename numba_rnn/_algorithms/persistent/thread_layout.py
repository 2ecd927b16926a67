"""Who owns what in the persistent loop: a group some sequences, a block some units of them, a thread a few of those.

Adjacent lanes, in eights, own adjacent units of one sequence, so that together they move whole sectors.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from numpy import int32

from ..._core.sequences import Sequences
from ..._cuda.language import WARP, Index, SharedMemory, cuda, device_function
from ..._cuda.language.matrix import QUADS
from ..._cuda.tiles.chunks import backwards, longest_in_warp, whole_sequence
from ..._cuda.tiles.indices import ceil_div, div32
from .product import THREADS

_ROW, _SEQUENCE, _BATCH, _ORIGIN, _DIRECTION, _STEPS, _HEAD, _INPUT_HEAD, _UNIT, _COLUMNS = range(10)


class ThreadLayout(NamedTuple):
    deep: int  # sequences of a thread
    across: int  # its units of each shard,
    lanes: int  # which are this far apart

    @classmethod
    def of(cls, rows: int, units: int) -> "ThreadLayout":
        """The one with the least work for a thread, and then the fewest sequences."""
        widths = (lanes for lanes in range(QUADS, min(units, THREADS) + 1, QUADS) if units % lanes == 0)
        layouts = (cls(ceil_div(rows, THREADS // lanes), units // lanes, lanes) for lanes in widths)
        return min(layouts, key=lambda layout: (layout.cells, layout.deep))

    @property
    def cells(self) -> int:
        return self.deep * self.across

    @property
    def rows_at_once(self) -> int:
        return THREADS // self.lanes


class OwnRow(NamedTuple):
    """One of a thread's sequences. Its step i is at `origin + direction * i` in time."""

    row: int  # of the group; -1 if the thread has none
    sequence: int
    batch: int
    origin: int
    direction: int
    steps: int  # -1 if the row has no sequence
    head: int
    input_head: int
    unit: int  # the thread's first


def row_functions(
    layout: ThreadLayout, rows: int, shared: SharedMemory
) -> tuple[Callable[..., int], Callable[[int], OwnRow]]:
    lanes = layout.lanes
    rows_at_once = layout.rows_at_once
    table = shared.array((rows + 1, _COLUMNS), int32)  # the last entry is for threads with no row

    @device_function
    def assign_rows(sequences: Sequences, first: int, count: int, flipped: bool, heads: Index, unit: int) -> int:
        """Notes where `count` sequences from the `first` on lie, and gives the length of the longest."""
        row = cuda.threadIdx.x
        cuda.syncthreads()
        if row <= rows:
            sequence = first + row if row < count else sequences.seqs
            chunk = whole_sequence(sequences, sequence)
            chunk = backwards(chunk) if flipped else chunk
            entry = table()[row]
            entry[_ROW] = row if row < count else -1
            entry[_SEQUENCE] = sequence
            entry[_BATCH] = chunk.row
            entry[_ORIGIN] = chunk.origin
            entry[_DIRECTION] = chunk.direction
            entry[_STEPS] = chunk.steps if sequence < sequences.seqs else -1
            entry[_HEAD], entry[_INPUT_HEAD] = heads
            entry[_UNIT] = unit
        cuda.syncthreads()
        longest: Any = int32(0)
        for other in range(row & (WARP - 1), rows, WARP):
            longest = max(longest, table()[other, _STEPS])
        return longest_in_warp(longest)

    @device_function
    def own_row(j: int) -> OwnRow:
        rank = div32(cuda.threadIdx.x, lanes)
        entry = table()[min(rank + j * rows_at_once, rows) if rank < rows_at_once else rows]
        unit: Any = int32(entry[_UNIT] + cuda.threadIdx.x - rank * lanes)
        return OwnRow(
            entry[_ROW],
            entry[_SEQUENCE],
            entry[_BATCH],
            entry[_ORIGIN],
            entry[_DIRECTION],
            entry[_STEPS],
            entry[_HEAD],
            entry[_INPUT_HEAD],
            unit,
        )

    return assign_rows, own_row
