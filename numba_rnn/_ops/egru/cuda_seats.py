"""Who owns what in the two time loops: a team some sequences, a block some units of them, and a thread a few cells.

Eight adjacent lanes share a sequence. Each holds every eighth unit of a slab, so that together they move whole sectors.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from numpy import int32

from ..._cuda.chunks import backwards, longest_in_warp, quotient, whole_sequence
from ..._cuda.language import WARP, SharedMemory, cuda, device_function
from ..._cuda.matrix import KINDS
from ..._cuda.team_plan import WARPS, Shape, Team, Workspace
from ..._interop.sequences import Sequences

LANES = 8
ROWS_AT_ONCE = WARPS * WARP // LANES


def shapes(operand: str) -> tuple[Shape, ...]:
    """Small slabs make a step short. Large ones leave room for more teams, which read less of the state each."""
    if operand in KINDS:
        return Shape(8, 8), Shape(16, 16), Shape(32, 24), Shape(128, 24, groups=8)
    return Shape(8, 8), Shape(32, 8, groups=2), Shape(64, 8, groups=8) if operand == "float64" else Shape(128, 16, 8)


class Seat(NamedTuple):
    """One sequence of a thread, at one step."""

    row: int  # of the team
    sequence: int
    batch: int
    time: int
    left: int  # steps, from this one on; -1 if the row has no sequence


class Seating(NamedTuple):
    deep: int  # sequences of a thread
    across: int  # its units of each slab
    take_seats: Callable[..., int]
    seat_of: Callable[..., Seat]


def seating(team: Team, shared: SharedMemory, backward: bool) -> Seating:
    rows = team.shape.rows
    table = shared.array((rows, 4), int32)

    @device_function
    def take_seats(sequences: Sequences, space: Workspace, job: int) -> int:
        """Notes where the job's sequences lie, and gives the length of the longest."""
        row = cuda.threadIdx.x
        cuda.syncthreads()
        if row < rows:
            sequence = job * space.batch + row if row < space.batch else sequences.seqs
            chunk = whole_sequence(sequences, sequence)
            chunk = backwards(chunk) if backward else chunk
            table()[row, 0], table()[row, 1], table()[row, 2] = sequence, chunk.row, chunk.origin
            table()[row, 3] = chunk.steps if sequence < sequences.seqs else -1
        cuda.syncthreads()
        longest: Any = int32(0)
        for other in range(row & (WARP - 1), rows, WARP):
            longest = max(longest, table()[other, 3])
        return longest_in_warp(longest)

    @device_function
    def seat_of(sequences: Sequences, j: int, step: int) -> Seat:
        """It is read anew in each step, or the compiler would keep every array's addresses in registers."""
        row: Any = int32(cuda.threadIdx.x // LANES + j * ROWS_AT_ONCE)
        sequence, batch, origin, steps = (
            table()[row % rows, 0],
            table()[row % rows, 1],
            table()[row % rows, 2],
            table()[row % rows, 3],
        )
        time: Any = int32(origin - step if sequences.reverse != backward else origin + step)
        left: Any = int32(steps - step if (row < rows) & (steps >= 0) else -1)
        return Seat(row, sequence, batch, time, left)

    return Seating(-(-rows // ROWS_AT_ONCE), team.shape.units // LANES, take_seats, seat_of)


@device_function
def cells_within(unit: int, size: int) -> int:
    """How many of `unit`, `unit + LANES` and so on lie below `size`."""
    return quotient(max(size - unit + LANES - 1, 0), LANES)


@device_function
def jobs_of(sequences: Sequences, space: Workspace) -> int:
    return quotient(sequences.seqs + space.batch - 1, space.batch)
