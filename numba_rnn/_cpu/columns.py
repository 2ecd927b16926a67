"""Deals out arrays that `as_columns` has viewed as (row, *columns, axis), and moves tiles of them.

A task is a block of adjacent columns. Its innermost loops run across them, and become vector instructions.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .jit import helper, viewing_helper
from .primitives import copy_row
from .threads import Threads

RANK = 3  # of the columns in a kernel; the caller loops over any further axes
WIDTH = 256

Array = np.ndarray


class Block(NamedTuple):
    sequence: int
    outer: int
    middle: int
    first: int
    end: int


def run_on_columns(
    device: Threads, kernel: Callable[..., None], sequences: int, width: int, settings: tuple[Any, ...], *arrays: Array
) -> None:
    """Calls `kernel(first, end, width, *settings, *arrays)` on the tasks that `find_block` tells apart."""
    *further, outer, middle, inner, _ = arrays[0].shape[1:]
    tasks = sequences * outer * middle * -(-inner // width)
    for index in np.ndindex(*further):
        parts = [array[:, *index] for array in arrays]
        device.run(kernel, tasks, parts[0].size, width, *settings, *parts)


@helper
def find_block(task: int, shape: tuple[int, ...], width: int) -> Block:
    rest, block = divmod(task, (shape[3] + width - 1) // width)
    rest, middle = divmod(rest, shape[2])
    sequence, outer = divmod(rest, shape[1])
    return Block(sequence, outer, middle, block * width, min(block * width + width, shape[3]))


@viewing_helper
def lines(array: Array, row: int, block: Block) -> Array:
    """The block's part of an array, as (column, axis)."""
    return array[row, block.outer, block.middle, block.first : block.end]


@helper
def gather(tile: Array, source: Array, origin: int, direction: int, steps: int) -> None:
    """`tile[t, w] = source[w, origin + direction * t]`, read in the order of memory."""
    if 0 < abs(source.strides[1]) < abs(source.strides[0]) or len(source) == 1:
        for w in range(len(source)):
            for t in range(steps):
                tile[t, w] = source[w, np.uintp(origin + direction * t)]
    else:
        for t in range(steps):
            copy_row(tile[t], source[:, origin + direction * t])


@helper
def scatter(target: Array, tile: Array, origin: int, direction: int, steps: int) -> None:
    """The reverse of `gather`."""
    if abs(target.strides[1]) < abs(target.strides[0]) or len(target) == 1:
        for w in range(len(target)):
            for t in range(steps):
                target[w, np.uintp(origin + direction * t)] = tile[t, w]
    else:
        for t in range(steps):
            copy_row(target[:, origin + direction * t], tile[t, : len(target)])
