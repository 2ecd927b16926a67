"""Runs of steps of a (batch, time, heads, columns) array, for kernels in which a thread owns a few columns."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from ..language import Array, Constant, cuda, device_function
from ..language.primitives import load_patch, store_patch, unpack
from .chunks import Chunk


class Steps(NamedTuple):
    load: Callable[..., None]
    store: Callable[..., None]


@functools.cache
def runs_of(size: Constant, width: Constant = 1, vector: Constant = 1) -> Steps:
    """`size` steps of `width` adjacent columns, of which `vector` move in one access."""

    @device_function
    def load_steps(values: Array, array: Array, chunk: Chunk, first: int, head: int, column: int) -> None:
        """Steps `first` to `first + size` of the chunk. Beyond it, or beyond the last column, they are 0."""
        index = chunk.row, chunk.origin + chunk.direction * first, head, column
        rows = chunk.steps - first
        columns = array.shape[3] - column
        unpack(values, load_patch(array, index, chunk.direction, rows, columns, size, width, vector))

    @device_function
    def store_steps(array: Array, chunk: Chunk, first: int, head: int, column: int, values: Array) -> None:
        if array is not None:
            index = chunk.row, chunk.origin + chunk.direction * first, head, column
            rows = chunk.steps - first
            columns = array.shape[3] - column
            store_patch(array, index, values, chunk.direction, rows, columns, size, width, vector)

    return Steps(load_steps, store_steps)


PATCH = 4, 8  # steps and columns. The 128 threads of a block cover a tile, and each warp its own 16 rows.


@device_function
def own_patch() -> tuple[int, int]:
    """The first step and column of this thread's."""
    return cuda.threadIdx.x // 8 * 4, cuda.threadIdx.x % 8 * 8


def patches_of(aligned: bool) -> Steps:
    return runs_of(*PATCH, PATCH[1] if aligned else 1)
