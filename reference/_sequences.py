"""Which positions make up each sequence, and in what order they are visited."""

from itertools import pairwise

import numpy as np


def walks(
    batch: int, time: int, cu_seqlens: np.ndarray | None, lengths: np.ndarray | None, reverse: bool
) -> list[tuple[int, range]]:
    """For each sequence, its row of the batch and its positions in time, in the order of the recurrence."""
    if cu_seqlens is not None:
        spans = [(0, range(start, end)) for start, end in pairwise(cu_seqlens)]
    else:
        spans = [(row, range(time if lengths is None else lengths[row])) for row in range(batch)]
    return [(row, positions[::-1] if reverse else positions) for row, positions in spans]


def walks_along(length: int, cu_seqlens: np.ndarray | None, reverse: bool) -> list[range]:
    """The positions of each sequence on an axis that all other axes share."""
    return [positions for _, positions in walks(1, length, cu_seqlens, None, reverse)]


def filled(shape: tuple[int, ...], values: np.ndarray | None) -> np.ndarray:
    """A copy in double precision; for None, zeros."""
    return np.zeros(shape) if values is None else values.astype(np.float64)
