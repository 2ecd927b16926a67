"""The one description of dense, padded, packed and reversed sequences, and its checks."""

import functools
from typing import Any, NamedTuple

import numpy as np

from .checks import Spec, check_dtype, check_shape
from .dtypes import INDEX


class Sequences(NamedTuple):
    """How a (batch, time, ...) array divides into `seqs` sequences. At most one of the two arrays is given."""

    seqs: int
    time: int
    cu_seqlens: Any
    lengths: Any
    reverse: bool = False

    def keywords(self) -> dict[str, Any]:
        """As the public functions and the references take them."""
        return dict(cu_seqlens=self.cu_seqlens, lengths=self.lengths, reverse=self.reverse)

    def chunks(self, steps: int) -> int:
        """Room for every sequence's chunks of `steps` steps, at least one each, whatever the lengths turn out to be."""
        if self.cu_seqlens is not None:
            return self.time // steps + self.seqs
        return self.seqs * ((self.time + steps - 1) // steps if self.time else 1)

    def spans(self, steps: int) -> np.ndarray:
        """On the host, for each sequence: its row, the position of its first step, its length, its first chunk id."""
        is_dense = self.cu_seqlens is None and self.lengths is None
        return _dense_spans(self, steps).copy() if is_dense else self._spans(steps)

    def _spans(self, steps: int) -> np.ndarray:
        index = np.arange(self.seqs)
        if self.cu_seqlens is not None:
            edges = self.cu_seqlens.astype(np.int64).clip(0, self.time)
            row = 0 * index
            start = edges[:-1]
            length = np.diff(edges).clip(0)
            chunk_id = start // steps + index
        else:
            length = np.full(self.seqs, self.time) if self.lengths is None else self.lengths.clip(0, self.time)
            row = index
            start = 0 * index
            chunk_id = index * self._replace(seqs=1).chunks(steps)
        return np.stack([row, start + length - 1 if self.reverse else start, length, chunk_id], axis=1, dtype=np.int64)


_dense_spans = functools.lru_cache(8)(Sequences._spans)  # generation asks for the same few at every token


def describe(batch: int, time: int, cu_seqlens: Spec | None, lengths: Spec | None) -> Sequences:
    """Checks the shapes and types of the two arguments; `check_values` does the rest."""
    if cu_seqlens is None:
        if lengths is not None:
            check_dtype("lengths", lengths, INDEX)
            check_shape("lengths", lengths, batch=batch)
        return Sequences(batch, time, None, lengths)
    if lengths is not None:
        raise ValueError("cu_seqlens and lengths were both given; expected at most one of them")
    check_dtype("cu_seqlens", cu_seqlens, INDEX)
    if len(cu_seqlens.shape) != 1 or cu_seqlens.shape[0] < 1:
        raise ValueError(f"cu_seqlens has shape {cu_seqlens.shape}; expected (seqs + 1,)")
    if batch != 1:
        raise ValueError(f"cu_seqlens was given with a batch of {batch}; expected packed sequences in a batch of 1")
    return Sequences(cu_seqlens.shape[0] - 1, time, cu_seqlens, None)


def check_values(name: str, values: np.ndarray, time: int) -> None:
    """Checks the contents of `cu_seqlens` or `lengths`, as `name` says."""
    if name == "lengths":
        if len(bad := np.flatnonzero((values < 0) | (values > time))):
            raise ValueError(f"lengths[{bad[0]}] is {values[bad[0]]}; expected 0 to time = {time}")
    elif values[0] != 0:
        raise ValueError(f"cu_seqlens starts at {values[0]}; expected 0")
    elif len(bad := np.flatnonzero(values[1:] < values[:-1])):
        at = bad[0] + 1
        raise ValueError(f"cu_seqlens falls from {values[at - 1]} to {values[at]} at index {at}; expected no decrease")
    elif values[-1] != time:
        raise ValueError(f"cu_seqlens ends at {values[-1]}; expected time = {time}")
