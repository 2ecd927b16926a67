"""mamba-ssm's functions for Mamba-2, over `numba_rnn.ssd`."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..._core.checks import check_choice
from ..._ops.causal_conv1d import contract as convolution
from ..._ops.linear_attention import gated_linear_attention
from ..._ops.ssd import ssd
from ...nn._checks import check_tensor
from ...nn._gated_norm import Norm
from ...nn._layer import SequenceLayout
from ...nn._mamba2_mixing import Sizes, beside_mlp, scan_inputs
from ...nn._mixing import Operands, mix
from .._tensors import Rows, as_one_row, boundaries_of, check_rank, end_of, padded_to


def mamba_chunk_scan_combined(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    return_varlen_states: bool = False,
    state_dtype: torch.dtype | None = None,
) -> Any:
    """`numba_rnn.ssd`, with the same shapes. Returns `out`, or a tuple of it and the states that are asked for.

    Args:
        initial_states: (batch, heads, size, states), for the first sequence of each row.
        seq_idx: (batch, time), which numbers the sequences within each row. The host reads it.
        cu_seqlens: the same sequences' boundaries, with a batch of 1. What follows the last is padding.
        return_final_states: adds the state after each row.
        return_varlen_states: adds the state after each sequence of `cu_seqlens`.
        state_dtype: the type of those states; float32 by default.
        chunk_size: is not needed.
    """
    check_rank("x", x, "batch, time, heads, size")
    if return_varlen_states and cu_seqlens is None:
        raise ValueError("return_varlen_states is True, but cu_seqlens is None; expected the sequences' boundaries")
    batch, time = x.shape[:2]
    steps: dict[str, Any] = dict(u=x, delta=dt, B=B, C=C, z=z)
    if seq_idx is not None and not return_varlen_states:
        cu_seqlens = boundaries_of(seq_idx, batch, time) if batch * time else None
        steps = {name: _in_one_row(name, each, batch, time) for name, each in steps.items()} if batch * time else steps
    end = time
    if cu_seqlens is not None and batch == 1 and (end := end_of(cu_seqlens, time)) < time:
        steps = {name: None if each is None else each[:, :end] for name, each in steps.items()}
    rows = None if cu_seqlens is None else Rows(torch.as_tensor(cu_seqlens), batch, end)
    y, states = ssd(
        **steps,
        A=A,
        D=D,
        delta_bias=dt_bias,
        delta_softplus=dt_softplus,
        delta_limit=dt_limit,
        initial_state=rows.initial_states(initial_states) if rows else initial_states,
        cu_seqlens=cu_seqlens,
    )
    results = [(y if end == time else padded_to(y, time)).view(x.shape)]
    if return_final_states:
        results.append((rows.final_states(states) if rows else states).to(state_dtype))
    if return_varlen_states:
        results.append(states.to(state_dtype))
    return tuple(results) if len(results) > 1 else results[0]


def _in_one_row(name: str, steps: Tensor | None, batch: int, time: int) -> Tensor | None:
    if steps is not None:
        check_tensor(name, steps)
        if steps.shape[:2] != (batch, time):
            raise ValueError(f"{name} has shape {tuple(steps.shape)}; expected (batch, time) = {(batch, time)} first")
    return as_one_row(steps)


def mamba_split_conv1d_scan_combined(
    zxbcdt: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    dt_bias: Tensor,
    A: Tensor,
    D: Tensor,
    chunk_size: int,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    activation: str = "silu",
    rmsnorm_weight: Tensor | None = None,
    rmsnorm_eps: float = 1e-6,
    outproj_weight: Tensor | None = None,
    outproj_bias: Tensor | None = None,
    headdim: int | None = None,
    ngroups: int = 1,
    norm_before_gate: bool = True,
    state_dtype: torch.dtype | None = None,
) -> Any:
    """A Mamba-2 layer after `in_proj`, whose output is `zxbcdt`. Returns `out`, or `(out, final_states)`.

    `conv1d_weight` is (channels, width). `D` is (heads, size), or else (heads,) and `headdim` gives the size. The other
    arguments are as for `mamba_chunk_scan_combined`.
    """
    check_choice("activation", activation, ("silu", "swish"))
    check_rank("zxbcdt", zxbcdt, "batch, time, channels")
    check_rank("conv1d_weight", conv1d_weight, "channels, width")
    check_rank("D", D, "heads", "heads, size")
    size = D.shape[1] if D.ndim == 2 else headdim
    if size is None:
        raise ValueError("headdim is None; expected the size of a head, since D is (heads,)")
    states = (len(conv1d_weight) - len(D) * size) // (2 * ngroups)
    sizes = Sizes(len(D), size, ngroups, states)
    if states < 0 or sizes.convolved != len(conv1d_weight):
        expected = f"{sizes.channels} + 2 * {ngroups} * states channels"
        raise ValueError(f"conv1d_weight has shape {tuple(conv1d_weight.shape)}; expected {expected}")
    batch, time, width = zxbcdt.shape
    of_mlp = width - sum(sizes.cuts)
    if of_mlp < 0 or of_mlp % 2:
        raise ValueError(f"zxbcdt has {width} channels; expected {sum(sizes.cuts)}, and an even number for an MLP")

    rows = None if seq_idx is None or not batch * time else Rows(boundaries_of(seq_idx, batch, time), batch, time)
    projected = as_one_row(zxbcdt) if rows else zxbcdt
    start = rows.initial_states(initial_states) if rows else initial_states
    layout = SequenceLayout(len(rows.edges) - 1, rows.edges.to(zxbcdt.device)) if rows else SequenceLayout(batch)
    scanned = projected[..., of_mlp:] if of_mlp else projected
    norm = None if rmsnorm_weight is None else Norm(rmsnorm_eps, sizes.channels // ngroups, norm_before_gate)
    conv = convolution.Inputs(None, conv1d_weight, conv1d_bias, None)
    given = Operands((scanned,), (conv,), scan_inputs(A, D, dt_bias, start), rmsnorm_weight)
    y, _, final_states = mix(sizes.mixer(dt_limit, norm), given, layout)
    y = beside_mlp(projected, of_mlp // 2, y)
    y = y.view(batch, time, y.shape[2])
    out = y if outproj_weight is None else functional.linear(y, outproj_weight, outproj_bias)
    if not return_final_states:
        return out
    return out, (rows.final_states(final_states) if rows else final_states).to(state_dtype)


def ssd_minimal_discrete(
    X: Tensor, A: Tensor, B: Tensor, C: Tensor, block_len: int, initial_states: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The paper's listing: `A` is each step's log decay. `initial_states` is (batch, 1, heads, size, states)."""
    start = None if initial_states is None else initial_states[:, 0].mT
    y, state = gated_linear_attention(C, B, X, A, scale=1.0, initial_state=start)
    return y.to(X.dtype), state.mT
