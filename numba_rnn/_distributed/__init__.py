"""The ops over a row of steps that is divided among ranks. Each says how to scan a slice, and gives its transition."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .._ops import causal_conv1d as convolution
from .._ops import linear_attention, scans
from .._ops import selective_scan as mamba
from .._ops import ssd as mamba2
from .exchange import Ranks, Recurrence


def linear_scan(
    a: Tensor,
    x: Tensor,
    *,
    initial_state: Tensor | None = None,
    cu_seqlens: Any = None,
    reverse: bool = False,
    group: Any = None,
    algorithm: str = "auto",
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """`numba_rnn.linear_scan`, where rank i of `group` holds the i-th run of steps. Every rank must make the call.

    Returns this rank's outputs, and the final state of the whole sequence. Only the rank that holds the first step
    reads `initial_state`. Gradients are those of the sum of all ranks' losses, so all must run backward too; an
    argument that the ranks share gets a part of its gradient on each. `cu_seqlens` is that of the whole row.
    """
    ranks = Ranks(group, reverse, "x", x)
    options: dict[str, Any] = dict(reverse=reverse, algorithm=algorithm, backend=backend)

    def gates(steps: slice) -> Any:
        padded = a.reshape((1,) * (x.ndim - a.ndim) + a.shape)
        return padded.expand(padded.shape[0], x.shape[1], *padded.shape[2:])[:, steps]

    def scan(steps: slice, start: Any, edges: Any) -> tuple[Tensor, Tensor]:
        return scans.linear_scan(gates(steps), x[:, steps], initial_state=start, cu_seqlens=edges, **options)

    def decay(steps: slice, like: Tensor) -> Tensor:
        return gates(steps).to(like.dtype).prod(1)

    return ranks.run(Recurrence(scan, decay), initial_state, cu_seqlens)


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
    cu_seqlens: Any = None,
    reverse: bool = False,
    group: Any = None,
    algorithm: str = "auto",
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """`numba_rnn.selective_scan`, with time divided among the ranks as for `linear_scan`."""
    ranks = Ranks(group, reverse, "u", u)
    options: dict[str, Any] = dict(reverse=reverse, algorithm=algorithm, backend=backend)
    options |= dict(delta_bias=delta_bias, delta_softplus=delta_softplus)

    def scan(steps: slice, start: Any, edges: Any) -> tuple[Tensor, Tensor]:
        x, dt, b, c, gate = _sliced(steps, u, delta, B, C, z)
        return mamba.selective_scan(x, dt, A, b, c, D, z=gate, initial_state=start, cu_seqlens=edges, **options)

    def decay(steps: slice, like: Tensor) -> Tensor:
        return (_step_sizes(delta[:, steps], delta_bias, delta_softplus, like).sum(1)[..., None] * A).exp()

    return ranks.run(Recurrence(scan, decay), initial_state, cu_seqlens)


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
    cu_seqlens: Any = None,
    reverse: bool = False,
    group: Any = None,
    algorithm: str = "auto",
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """`numba_rnn.ssd`, with time divided among the ranks as for `linear_scan`."""
    ranks = Ranks(group, reverse, "u", u)
    options: dict[str, Any] = dict(reverse=reverse, algorithm=algorithm, backend=backend)
    options |= dict(delta_bias=delta_bias, delta_softplus=delta_softplus, delta_limit=delta_limit)

    def scan(steps: slice, start: Any, edges: Any) -> tuple[Tensor, Tensor]:
        x, dt, b, c, gate = _sliced(steps, u, delta, B, C, z)
        return mamba2.ssd(x, dt, A, b, c, D, z=gate, initial_state=start, cu_seqlens=edges, **options)

    def decay(steps: slice, like: Tensor) -> Tensor:
        dt = _step_sizes(delta[:, steps], delta_bias, delta_softplus, like)
        elapsed = (dt if delta_limit is None else dt.clamp(*delta_limit)).sum(1)
        return (elapsed * A).exp()[..., None, None]

    return ranks.run(Recurrence(scan, decay), initial_state, cu_seqlens)


def gated_linear_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    *,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    cu_seqlens: Any = None,
    reverse: bool = False,
    group: Any = None,
    algorithm: str = "auto",
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """`numba_rnn.gated_linear_attention`, with time divided among the ranks as for `linear_scan`."""
    ranks = Ranks(group, reverse, "q", q)
    options: dict[str, Any] = dict(scale=scale, reverse=reverse, algorithm=algorithm, backend=backend)

    def scan(steps: slice, start: Any, edges: Any) -> tuple[Tensor, Tensor]:
        arrays = _sliced(steps, q, k, v, g)
        return linear_attention.gated_linear_attention(*arrays, initial_state=start, cu_seqlens=edges, **options)

    def decay(steps: slice, like: Tensor) -> Tensor:
        if g is None:
            return like.new_ones(())
        return (g if g.ndim == 4 else g[..., None])[:, steps].sum(1, dtype=like.dtype).exp()[..., None]

    return ranks.run(Recurrence(scan, decay), initial_state, cu_seqlens)


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor,
    *,
    scale: float | None = None,
    normalize_qk: bool = False,
    initial_state: Tensor | None = None,
    cu_seqlens: Any = None,
    reverse: bool = False,
    group: Any = None,
    algorithm: str = "auto",
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """`numba_rnn.gated_delta_rule`, with time divided among the ranks as for `linear_scan`."""
    ranks = Ranks(group, reverse, "q", q)
    options: dict[str, Any] = dict(reverse=reverse, algorithm=algorithm, backend=backend)
    options |= dict(scale=scale, normalize_qk=normalize_qk)

    def scan(steps: slice, start: Any, edges: Any, values: Tensor = v) -> tuple[Tensor, Tensor]:
        arrays = _sliced(steps, q, k, values, g, beta)
        return linear_attention.gated_delta_rule(*arrays, initial_state=start, cu_seqlens=edges, **options)

    def transition(steps: slice, like: Tensor) -> Tensor:
        """What the steps make of the identity, when their values are 0."""
        keys = k.shape[3]
        identity = torch.eye(keys, dtype=like.dtype, device=like.device).expand(*like.shape[:3], keys)
        return scan(steps, identity, None, v.new_zeros(keys).expand(*v.shape[:3], keys))[1]

    return ranks.run(Recurrence(scan, transition, is_matrix=True), initial_state, cu_seqlens)


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    initial_state: Tensor | None = None,
    cu_seqlens: Any = None,
    reverse: bool = False,
    group: Any = None,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """`numba_rnn.causal_conv1d`, with time divided among the ranks as for `linear_scan`."""
    ranks = Ranks(group, reverse, "x", x)
    options: dict[str, Any] = dict(activation=activation, reverse=reverse, backend=backend)

    # The exchange wants a state with its steps down, so that a shift multiplies it from the left.
    def scan(steps: slice, start: Any, edges: Any) -> tuple[Tensor, Tensor]:
        start = None if start is None else start.mT
        y, state = convolution.causal_conv1d(
            x[:, steps], weight, bias, initial_state=start, cu_seqlens=edges, **options
        )
        return y, state.mT

    def shift(steps: slice, like: Tensor) -> Tensor:
        places = torch.arange(like.shape[1], device=like.device)
        return (places[:, None] + x[:, steps].shape[1] == places).to(like.dtype).expand(len(like), -1, -1)

    start = None if initial_state is None else initial_state.mT
    y, state = ranks.run(Recurrence(scan, shift, is_matrix=True), start, cu_seqlens)
    return y, state.mT


def _sliced(steps: slice, *arrays: Any) -> list[Any]:
    """The selective scan's B and C have no time if they have two axes."""
    return [each[:, steps] if getattr(each, "ndim", 0) > 2 else each for each in arrays]


def _step_sizes(delta: Tensor, bias: Tensor | None, softplus: bool, like: Tensor) -> Tensor:
    dt = delta.to(like.real.dtype) + (0 if bias is None else bias)
    return functional.softplus(dt, threshold=40) if softplus else dt
