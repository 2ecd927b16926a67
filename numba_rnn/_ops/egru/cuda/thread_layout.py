"""Who owns what in the time loops: a block group some sequences, a block some units of them, a thread a few cells.

Eight adjacent lanes share a sequence. Each holds every eighth unit of a shard, so together they move whole sectors.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from numpy import int32

from ...._algorithms.persistent.plan import WARPS, BlockGroup, Shape, Workspace
from ...._core.sequences import Sequences
from ...._cuda.language import WARP, Array, Index, SharedMemory, cuda, device_function, unrolled
from ...._cuda.language.matrix import KINDS
from ...._cuda.language.primitives import load, store
from ...._cuda.tiles.chunks import backwards, longest_in_warp, whole_sequence
from ...._cuda.tiles.indices import div32

LANES = 8
ROWS_AT_ONCE = WARPS * WARP // LANES
_ROW, _SEQUENCE, _BATCH, _ORIGIN, _STEPS, _UNIT, _COLUMNS = range(7)


def shapes(operand: str, capability: tuple[int, int]) -> tuple[Shape, ...]:
    """Small shards make a step short. Large ones leave room for more block groups, each of which reads less."""
    if operand in KINDS and capability < (8, 0):  # more cells a thread would spill registers
        return Shape(8, 8), Shape(16, 16)
    if operand in KINDS:
        return Shape(8, 8), Shape(16, 16), Shape(32, 24), Shape(128, 24, warp_groups=8)
    return (
        Shape(8, 8),
        Shape(32, 8, warp_groups=2),
        Shape(64, 8, warp_groups=8) if operand == "float64" else Shape(64, 16, warp_groups=4),
    )


class OwnCells(NamedTuple):
    """A thread's cells of one sequence and one shard, at one step."""

    row: int  # of the block group
    sequence: int
    batch: int
    time: int
    left: int  # steps, from this one on; -1 if the row has no sequence
    unit: int  # the first


class CellLayout(NamedTuple):
    deep: int  # sequences of a thread
    across: int  # its units of each shard
    assign_rows: Callable[..., int]
    own_cells: Callable[..., OwnCells]
    read: Callable[..., None]
    write: Callable[..., None]


def cell_layout(group: BlockGroup, shared: SharedMemory, backward: bool) -> CellLayout:
    rows, units, _ = group.shape
    across = group.shape.units // LANES
    table = shared.array((rows, _COLUMNS), int32)

    @device_function
    def assign_rows(sequences: Sequences, space: Workspace, job: int, member: int) -> int:
        """Notes where the job's sequences lie, and gives the length of the longest."""
        row = cuda.threadIdx.x
        cuda.syncthreads()
        if row < rows:
            sequence = job * space.batch + row if row < space.batch else sequences.seqs
            entry = table()[row]
            chunk = whole_sequence(sequences, sequence)
            chunk = backwards(chunk) if backward else chunk
            entry[_ROW] = row
            entry[_SEQUENCE] = sequence
            entry[_BATCH] = chunk.row
            entry[_ORIGIN] = chunk.origin
            entry[_STEPS] = chunk.steps if sequence < sequences.seqs else -1
            entry[_UNIT] = member * units
        cuda.syncthreads()
        longest: Any = int32(0)
        for other in range(row & (WARP - 1), rows, WARP):
            longest = max(longest, table()[other, _STEPS])
        return longest_in_warp(longest)

    @device_function
    def own_cells(sequences: Sequences, space: Workspace, turn: int, j: int, step: int) -> OwnCells:
        """All of it is read anew in each step, or the compiler would keep every array's addresses in registers."""
        row = cuda.threadIdx.x // LANES + j * ROWS_AT_ONCE
        entry = table()[row % rows]
        time: Any = int32(entry[_ORIGIN] - step if sequences.reverse != backward else entry[_ORIGIN] + step)
        left: Any = int32(entry[_STEPS] - step if (row < rows) & (entry[_STEPS] >= 0) else -1)
        unit: Any = int32(entry[_UNIT] + turn * space.members * units + cuda.threadIdx.x % LANES)
        return OwnCells(entry[_ROW], entry[_SEQUENCE], entry[_BATCH], time, left, unit)

    @device_function
    def read(values: Array, array: Array, index: Index, unit: int, end: int) -> None:
        """A thread's cells of `array[place]`. Those from unit `end` on are 0."""
        for i in unrolled(across):
            values[i] = load(array, index + (unit + i * LANES,), unit + i * LANES < end)  # noqa: RUF005 (for numba)

    @device_function
    def write(array: Array, index: Index, unit: int, end: int, values: Array) -> None:
        for i in unrolled(across):
            store(array, index + (unit + i * LANES,), values[i], unit + i * LANES < end)  # noqa: RUF005

    return CellLayout(-(-rows // ROWS_AT_ONCE), across, assign_rows, own_cells, read, write)


@device_function
def jobs_of(sequences: Sequences, space: Workspace) -> int:
    return div32(sequences.seqs + space.batch - 1, space.batch)
