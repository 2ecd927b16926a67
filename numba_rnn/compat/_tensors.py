"""What the adapters for tensors share."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.weak import WeakTensorKeyDictionary

from .._runtime.torch.tensors import is_being_captured, is_plain_eager
from ..nn._checks import check_tensor

_ends: Any = WeakTensorKeyDictionary()


def check_rank(name: str, tensor: Tensor, *forms: str) -> None:
    check_tensor(name, tensor)
    if tensor.ndim not in [form.count(",") + 1 for form in forms]:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; expected " + " or ".join(f"({f})" for f in forms))


def update_rows(name: str, indices: Tensor, state: Tensor, batch: int, update: Callable[[Tensor], Tensor]) -> Tensor:
    """Has `update` change the rows of a pool of states that `indices` picks. A negative one is padding, and gives 0."""
    check_rank(name, indices, "batch")
    if len(indices) != batch or indices.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"{name} is {tuple(indices.shape)} of {indices.dtype}; expected {batch} integers")
    if not is_being_captured(indices) and (indices >= len(state)).any():
        raise ValueError(f"{name} holds {indices.max()}; expected less than the {len(state)} rows of the state")
    used = indices >= 0
    rows = state[indices.clamp(min=0)]
    kept = rows.clone()
    y = update(rows)
    if batch:
        # So that shapes stay fixed, padding repeats the write of a row in use, or else rewrites one unchanged.
        stand_in = torch.arange(batch, device=indices.device).where(used, used.int().argmax())
        state[indices[stand_in].clamp(min=0)] = rows[stand_in].where(used.any(), kept)
    return y.where(used.view(-1, *[1] * (y.ndim - 1)), 0)


def boundaries_of(seq_idx: Tensor, batch: int, time: int) -> Tensor:
    """`cu_seqlens` for the rows laid end to end, where `seq_idx` numbers the sequences within each row."""
    check_rank("seq_idx", seq_idx, "batch, time")
    if seq_idx.shape != (batch, time):
        raise ValueError(f"seq_idx has shape {tuple(seq_idx.shape)}; expected (batch, time) = {(batch, time)}")
    opens = torch.ones_like(seq_idx, dtype=torch.bool)
    opens[:, 1:] = seq_idx[:, 1:] != seq_idx[:, :-1]
    return boundaries_at(opens)


def boundaries_at(opens: Tensor) -> Tensor:
    """The same, where `opens`, (batch, time), marks the first step of each sequence."""
    starts, is_compiling = opens.flatten().nonzero()[:, 0], torch.compiler.is_compiling()
    if is_compiling:  # It cannot count them, but with an empty sequence at the end it knows that there are several.
        torch._check(starts.shape[0] >= 1)
    return functional.pad(starts, (0, 1 + is_compiling), value=opens.numel())


def end_of(cu_seqlens: Any, time: int) -> int:
    """Other libraries let the boundaries end early. An unchanged tensor is read once, and never while it is traced."""
    if not isinstance(cu_seqlens, Tensor):
        return min(int(cu_seqlens[-1]), time) if len(cu_seqlens) else time
    is_capturing = is_being_captured(cu_seqlens)
    if not is_plain_eager() or cu_seqlens.ndim != 1 or not len(cu_seqlens) or cu_seqlens.is_meta or is_capturing:
        return time
    if cu_seqlens.is_cpu or cu_seqlens.is_inference():
        return min(int(cu_seqlens[-1]), time)
    if _ends.get(cu_seqlens, (None,))[0] != cu_seqlens._version:
        _ends[cu_seqlens] = cu_seqlens._version, int(cu_seqlens[-1])
    return min(_ends[cu_seqlens][1], time)


def padded_to(steps: Tensor, time: int) -> Tensor:
    return functional.pad(steps, (0, 0) * (steps.ndim - 2) + (0, time - steps.shape[1]))


def as_one_row(steps: Any) -> Any:
    return None if steps is None else steps.flatten(0, 1)[None]


class Rows(NamedTuple):
    """Rows of packed sequences, laid end to end. Upstream has one state for each row, and not for each sequence."""

    edges: Tensor
    batch: int
    time: int

    def initial_states(self, of_rows: Tensor | None) -> Tensor | None:
        if of_rows is None:
            return None
        check_tensor("initial_states", of_rows)
        if of_rows.shape[:1] != (self.batch,):
            raise ValueError(f"initial_states has shape {tuple(of_rows.shape)}; expected batch = {self.batch}")
        zeros = of_rows.new_zeros(len(self.edges) - 1, *of_rows.shape[1:])
        return zeros.index_copy(0, self._holding(0).to(of_rows.device), of_rows)

    def final_states(self, of_sequences: Tensor) -> Tensor:
        return of_sequences[self._holding(self.time - 1).to(of_sequences.device)]

    def _holding(self, step: int) -> Tensor:
        """The sequence that has that step of each row."""
        places = torch.arange(self.batch, device=self.edges.device) * self.time + step
        return torch.searchsorted(self.edges.long(), places, right=True) - 1
