"""A rank's steps take a state h to `transition(h) + added`. The ranks exchange that pair, and scan again."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed
from torch.autograd.function import once_differentiable

from .._core.checks import as_flag
from .._runtime.libraries import whereabouts
from .._runtime.torch.tensors import boundaries_beside


class Recurrence(NamedTuple):
    """`scan(steps, start, cu_seqlens)` runs a slice of this rank's steps. `transition(steps, state)` gives theirs."""

    scan: Callable[[slice, Any, Any], tuple[Tensor, Tensor]]
    transition: Callable[[slice, Tensor], Tensor]
    is_matrix: bool = False  # which multiplies the state from the left. Otherwise it is a decay.


class Ranks:
    """The ranks of a group, in the order of the recurrence. `tensor` is this rank's (batch, time, ...)."""

    def __init__(self, group: Any, reverse: bool, name: str, tensor: Any) -> None:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} is {whereabouts(tensor)}; expected a torch tensor")
        if not (distributed.is_available() and distributed.is_initialized()):
            raise RuntimeError("numba_rnn.distributed needs torch.distributed.init_process_group to have been called")
        self.group, self.tensor = group, tensor
        self.reverse = as_flag("reverse", reverse)
        self.rank = distributed.get_rank(group)
        self.count = distributed.get_world_size(group)
        if self.rank < 0:
            raise ValueError("group does not hold this process; expected a group that it belongs to")
        self.position = self.count - 1 - self.rank if self.reverse else self.rank

    def gather(self, *tensors: Tensor) -> list[list[Tensor]]:
        """Each rank's tensors, in one message."""
        mine = torch.cat([tensor.flatten() for tensor in tensors])
        gathered = [torch.empty_like(mine) for _ in range(self.count)]
        distributed.all_gather(gathered, mine, self.group)
        pieces = [each.split([tensor.numel() for tensor in tensors]) for each in gathered]
        shaped = [[piece.view(like.shape) for piece, like in zip(each, tensors, strict=True)] for each in pieces]
        return shaped[::-1] if self.reverse else shaped

    def run(self, recurrence: Recurrence, initial_state: Tensor | None, cu_seqlens: Any) -> tuple[Tensor, Tensor]:
        if cu_seqlens is not None:
            return self._run_packed(recurrence, initial_state, cu_seqlens)
        start = initial_state if self.position == 0 else None
        incoming, final_state = self._exchange(recurrence, slice(None), start, passes_on=True)
        return recurrence.scan(slice(None), incoming if start is None else incoming + start, None)[0], final_state

    def _exchange(self, recurrence: Recurrence, steps: slice, start: Any, passes_on: bool) -> tuple[Tensor, Tensor]:
        """Unless this rank `passes_on` the state that reaches it, its transition is 0."""
        _, added = recurrence.scan(steps, start, None)
        transition = recurrence.transition(steps, added)
        transition = transition if recurrence.is_matrix else transition.expand_as(added)
        return _Exchange.apply(self, recurrence.is_matrix, passes_on, transition, added)

    def _run_packed(self, recurrence: Recurrence, initial_state: Any, cu_seqlens: Any) -> tuple[Tensor, Tensor]:
        """Only the sequence that holds a rank's last step can reach the next rank."""
        x = self.tensor
        lengths = [int(length) for [length] in self.gather(torch.tensor(x.shape[1], device=x.device))]
        ends = torch.tensor(lengths[::-1] if self.reverse else lengths, device="cpu").cumsum(0)
        whole_row = x.new_empty(()).expand(x.shape[0], int(ends[-1]))
        edges = boundaries_beside(whole_row, cu_seqlens, None)[0].long().cpu()
        own_edges = (edges - (ends[self.rank] - x.shape[1])).clamp(0, x.shape[1])

        steps = edges[:-1], torch.maximum(edges[1:] - 1, edges[:-1])
        holders = [torch.searchsorted(ends, step, right=True).clamp(max=self.count - 1) for step in steps]
        opens, closes = (holder == self.rank for holder in (holders[::-1] if self.reverse else holders))
        is_here = own_edges.diff() > 0
        present = is_here.nonzero()[:, 0].tolist() or [0]
        last = present[0 if self.reverse else -1]

        begins = bool(opens[last] and is_here[last])
        start = initial_state[last : last + 1] if begins and initial_state is not None else None
        incoming, _ = self._exchange(recurrence, slice(*own_edges[last : last + 2].tolist()), start, not begins)

        def rows(mask: Tensor) -> Tensor:
            return mask.to(x.device).view(-1, *[1] * (incoming.ndim - 1))

        starts = torch.where(rows(is_here & ~opens), incoming, 0)
        starts = starts if initial_state is None else torch.where(rows(opens), initial_state, starts)
        y, states = recurrence.scan(slice(None), starts, own_edges)
        return y, _Sum.apply(self, torch.where(rows(closes), states, 0))


class _Sum(torch.autograd.Function):
    """Over the ranks."""

    @staticmethod
    def forward(context: Any, ranks: Ranks, part: Tensor) -> Tensor:
        context.ranks = ranks
        total = part.resolve_conj().clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total, group=ranks.group)
        return total

    @staticmethod
    def backward(context: Any, d_total: Tensor) -> tuple[None, Tensor]:
        return None, _Sum.apply(context.ranks, d_total)


def _product(left: Tensor, right: Tensor) -> Tensor:
    """In float64, where neither autocast nor the setting of TF32 rounds a state."""
    return (left.double() @ right.double()).to(right.dtype)


class _Exchange(torch.autograd.Function):
    """From each rank's pair, the state that reaches this rank and the one that leaves the last."""

    @staticmethod
    def forward(
        context: Any, ranks: Ranks, is_matrix: bool, passes_on: bool, transition: Tensor, added: Tensor
    ) -> tuple[Tensor, Tensor]:
        pairs = ranks.gather(transition if passes_on else torch.zeros_like(transition), added)
        states = [torch.zeros_like(added), pairs[0][1].clone()]
        for other, other_added in pairs[1:]:
            states.append((_product(other, states[-1]) if is_matrix else other * states[-1]) + other_added)
        context.settings = ranks, is_matrix, passes_on
        context.save_for_backward(states[ranks.position], *(pair[0] for pair in pairs))
        return states[ranks.position], states[-1]

    @staticmethod
    @once_differentiable
    def backward(context: Any, d_incoming: Tensor, d_final_state: Tensor) -> tuple[Any, ...]:
        ranks, is_matrix, passes_on = context.settings
        incoming, *transitions = context.saved_tensors
        cotangents = ranks.gather(d_incoming, d_final_state)
        d_added = torch.stack([pair[1] for pair in cotangents]).sum(0)
        for later in range(ranks.count - 1, ranks.position, -1):
            other = transitions[later]
            d_added = cotangents[later][0] + (_product(other.mT, d_added) if is_matrix else other.conj() * d_added)
        d_transition = _product(d_added, incoming.mT) if is_matrix else incoming.conj() * d_added
        return None, None, None, d_transition if passes_on else None, d_added
