"""What one unit does in one step, forward or backward, whichever kernel runs the loop."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ...._core.sequences import Sequences
from ...._cuda.language import Scalar, device_function
from ...._cuda.language.matrix import KINDS
from ...._cuda.language.primitives import rough_tanh, tanh
from ...._cuda.tiles.chunks import Chunk, backwards, whole_sequence


class Cell(NamedTuple):
    backward: bool
    clipped: bool
    acc_dtype: str  # the working type
    operand: str  # see `matrix.operand_type`
    aligned: bool  # whether four adjacent units can be moved at once

    @property
    def real(self) -> Any:
        return np.dtype(self.acc_dtype).type


def cell_functions(cell: Cell) -> tuple[Callable[..., Scalar], Callable[..., Chunk]]:
    """The cell, and the order of a sequence's steps."""
    backward = cell.backward
    clipped = cell.clipped
    real = cell.real
    squash = rough_tanh if cell.operand in KINDS else tanh

    @device_function
    def activate(total: Scalar, y: Scalar, limit: Scalar) -> Scalar:
        if not backward:
            return squash(total)
        if clipped:
            total = limit if total > limit else -limit if total < -limit else total  # NaN passes through
        return total * (real(1) - y * y)

    @device_function
    def walk(sequences: Sequences, sequence: int) -> Chunk:
        chunk = whole_sequence(sequences, sequence)
        return backwards(chunk) if backward else chunk

    return activate, walk
