"""A rank's steps act on the state as `h -> decay * h + added`. The ranks exchange that pair, and scan again."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, distributed
from torch.autograd.function import once_differentiable
from torch.nn import functional

from ._core.checks import as_flag
from ._ops import linear_attention, scans
from ._ops import selective_scan as mamba
from ._ops import ssd as mamba2
from ._runtime.libraries import whereabouts


def linear_scan(
    a: Tensor,
    x: Tensor,
    *,
    initial_state: Tensor | None = None,
    reverse: bool = False,
    group: Any = None,
    algorithm: str = "auto",
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """`numba_rnn.linear_scan`, where rank i of `group` holds the i-th run of steps. Every rank must make the call.

    Returns this rank's outputs, and the final state of the whole sequence. Only the rank that holds the first step
    reads `initial_state`. Gradients are those of the sum of all ranks' losses, so all must run backward too; an
    argument that the ranks share gets a part of its gradient on each.
    """
    ranks = _Ranks(group, reverse, "x", x)

    def scan(start: Tensor | None) -> tuple[Tensor, Tensor]:
        return scans.linear_scan(a, x, initial_state=start, reverse=reverse, algorithm=algorithm, backend=backend)

    def decay(like: Tensor) -> Tensor:
        gates = a.reshape((1,) * (x.ndim - a.ndim) + a.shape)
        return gates.expand(gates.shape[0], x.shape[1], *gates.shape[2:]).to(like.dtype).prod(1)

    return _in_two_passes(ranks, scan, decay, initial_state)


def selective_scan(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    *,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    initial_state: Tensor | None = None,
    reverse: bool = False,
    group: Any = None,
    algorithm: str = "auto",
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """`numba_rnn.selective_scan`, with time divided among the ranks as for `linear_scan`."""
    ranks = _Ranks(group, reverse, "u", u)

    def scan(start: Tensor | None) -> tuple[Tensor, Tensor]:
        return mamba.selective_scan(
            u, delta, A, B, C, D, z=z, delta_bias=delta_bias, delta_softplus=delta_softplus,
            initial_state=start, reverse=reverse, algorithm=algorithm, backend=backend,
        )  # fmt: skip

    def decay(like: Tensor) -> Tensor:
        return (_step_sizes(delta, delta_bias, delta_softplus, like).sum(1)[..., None] * A).exp()

    return _in_two_passes(ranks, scan, decay, initial_state)


def ssd(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    *,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    delta_limit: tuple[float, float] | None = None,
    initial_state: Tensor | None = None,
    reverse: bool = False,
    group: Any = None,
    algorithm: str = "auto",
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """`numba_rnn.ssd`, with time divided among the ranks as for `linear_scan`."""
    ranks = _Ranks(group, reverse, "u", u)

    def scan(start: Tensor | None) -> tuple[Tensor, Tensor]:
        return mamba2.ssd(
            u, delta, A, B, C, D, z=z, delta_bias=delta_bias, delta_softplus=delta_softplus, delta_limit=delta_limit,
            initial_state=start, reverse=reverse, algorithm=algorithm, backend=backend,
        )  # fmt: skip

    def decay(like: Tensor) -> Tensor:
        dt = _step_sizes(delta, delta_bias, delta_softplus, like)
        elapsed = (dt if delta_limit is None else dt.clamp(*delta_limit)).sum(1)
        return (elapsed * A).exp()[..., None, None]

    return _in_two_passes(ranks, scan, decay, initial_state)


def gated_linear_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    *,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    reverse: bool = False,
    group: Any = None,
    algorithm: str = "auto",
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """`numba_rnn.gated_linear_attention`, with time divided among the ranks as for `linear_scan`."""
    ranks = _Ranks(group, reverse, "q", q)

    def scan(start: Tensor | None) -> tuple[Tensor, Tensor]:
        return linear_attention.gated_linear_attention(
            q, k, v, g, scale=scale, initial_state=start, reverse=reverse, algorithm=algorithm, backend=backend
        )

    def decay(like: Tensor) -> Tensor:
        if g is None:
            return like.new_ones(())
        return (g if g.ndim == 4 else g[..., None]).sum(1, dtype=like.dtype).exp()[..., None]

    return _in_two_passes(ranks, scan, decay, initial_state)


def _step_sizes(delta: Tensor, bias: Tensor | None, softplus: bool, like: Tensor) -> Tensor:
    dt = delta.to(like.real.dtype) + (0 if bias is None else bias)
    return functional.softplus(dt, threshold=40) if softplus else dt


def _in_two_passes(
    ranks: "_Ranks",
    scan: Callable[[Tensor | None], tuple[Tensor, Tensor]],
    decay: Callable[[Tensor], Tensor],
    initial_state: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """`decay` gives the product of this rank's gates, in the type of the state that it is given."""
    start = ranks.own(initial_state)
    _, added = scan(start)
    incoming, final_state = _Exchange.apply(ranks, decay(added).expand_as(added), added)
    return scan(incoming if start is None else incoming + start)[0], final_state


class _Ranks:
    """The ranks of a group, in the order of the recurrence."""

    def __init__(self, group: Any, reverse: bool, name: str, tensor: Any) -> None:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} is {whereabouts(tensor)}; expected a torch tensor")
        if not (distributed.is_available() and distributed.is_initialized()):
            raise RuntimeError("numba_rnn.distributed needs torch.distributed.init_process_group to have been called")
        self.group = group
        self.reverse = as_flag("reverse", reverse)
        rank = distributed.get_rank(group)
        self.count = distributed.get_world_size(group)
        if rank < 0:
            raise ValueError("group does not hold this process; expected a group that it belongs to")
        self.position = self.count - 1 - rank if self.reverse else rank

    def own(self, initial_state: Tensor | None) -> Tensor | None:
        return initial_state if self.position == 0 else None

    def gather(self, *tensors: Tensor) -> list[Tensor]:
        mine = torch.stack(tensors)
        gathered = [torch.empty_like(mine) for _ in range(self.count)]
        distributed.all_gather(gathered, mine, self.group)
        return gathered[::-1] if self.reverse else gathered


class _Exchange(torch.autograd.Function):
    """From each rank's pair, the state that reaches this rank and the one that leaves the last."""

    @staticmethod
    def forward(context: Any, ranks: _Ranks, decay: Tensor, added: Tensor) -> tuple[Tensor, Tensor]:
        pairs = ranks.gather(decay, added)
        states = [torch.zeros_like(added), pairs[0][1].clone()]
        for other_decay, other_added in pairs[1:]:
            states.append(other_decay * states[-1] + other_added)
        context.ranks = ranks
        context.save_for_backward(states[ranks.position], *(pair[0] for pair in pairs))
        return states[ranks.position], states[-1]

    @staticmethod
    @once_differentiable
    def backward(context: Any, d_incoming: Tensor, d_final_state: Tensor) -> tuple[None, Tensor, Tensor]:
        ranks = context.ranks
        incoming, *decays = context.saved_tensors
        cotangents = ranks.gather(d_incoming, d_final_state)
        d_outgoing = torch.stack([pair[1] for pair in cotangents]).sum(0)
        for later in range(ranks.count - 1, ranks.position, -1):
            d_outgoing = cotangents[later][0] + decays[later].conj() * d_outgoing
        return None, incoming.conj() * d_outgoing, d_outgoing
