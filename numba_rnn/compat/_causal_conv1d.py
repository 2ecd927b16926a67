"""causal-conv1d's functions, over `numba_rnn.causal_conv1d`."""

from typing import Any

import torch
from torch import Tensor

from .._core.op import Call
from .._ops.causal_conv1d import causal_conv1d
from .._ops.causal_conv1d.contract import OP, Inputs, options_of
from ..nn._convolution import advance, last_inputs
from ._tensors import Rows, as_one_row, boundaries_of, check_rank, update_rows


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Returns `out`, or `(out, final_states)`. `x` and `out` are (batch, channels, time), in either memory order.

    `seq_idx`, (batch, time), numbers the sequences within each row; a negative one is padding. The host reads it.
    The states are then those of each row's first sequence and of its last.
    """
    check_rank("x", x, "batch, channels, time")
    if seq_idx is None:
        y, state = causal_conv1d(x.mT, weight, bias, activation=activation, initial_state=initial_states)
    else:
        rows = Rows(boundaries_of(seq_idx, len(x), x.shape[2]), len(x), x.shape[2])
        packed: Any = dict(initial_state=rows.initial_states(initial_states), cu_seqlens=rows.edges)
        y, state = causal_conv1d(as_one_row(x.mT), weight, bias, activation=activation, **packed)
        y, state = y.view(x.mT.shape).where(seq_idx[..., None] >= 0, 0), rows.final_states(state)
    if not return_final_states:
        return y.mT
    if final_states_out is not None and final_states_out.shape != state.shape:
        raise ValueError(f"final_states_out has shape {tuple(final_states_out.shape)}; expected {tuple(state.shape)}")
    return y.mT, state if final_states_out is None else final_states_out.copy_(state)


def causal_conv1d_ref(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, initial_states: Tensor | None = None,
    return_final_states: bool = False, final_states_out: Tensor | None = None, activation: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:  # fmt: skip
    """`causal_conv1d_fn` without `seq_idx`."""
    return causal_conv1d_fn(x, weight, bias, None, initial_states, return_final_states, final_states_out, activation)


def causal_conv1d_varlen_states(x: Tensor, cu_seqlens: Tensor, state_len: int) -> Tensor:
    """The last inputs of each packed sequence, (seqs, channels, state_len), from `x` of (tokens, channels)."""
    check_rank("x", x, "tokens, channels")
    return last_inputs(x.new_zeros(len(cu_seqlens) - 1, x.shape[1], state_len), x[None], cu_seqlens.to(x.device))


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
) -> Tensor:
    """Continues from `conv_state`, which it updates in place. `x` and the result are (batch, channels[, time]).

    Args:
        conv_state: (batch, channels, at least width - 1), the last inputs.
        cache_seqlens: (batch,). `conv_state` is then a ring, and these many inputs have been written to it.
        conv_state_indices: (batch,), the rows of a larger `conv_state` to use. A negative one is padding, and gives 0.
    """
    check_rank("x", x, "batch, channels", "batch, channels, time")
    check_rank("weight", weight, "channels, width")
    check_rank("conv_state", conv_state, "batch, channels, inputs")
    if conv_state_indices is not None:

        def update(rows: Tensor) -> Tensor:
            return causal_conv1d_update(x, rows, weight, bias, activation, cache_seqlens)

        return update_rows("conv_state_indices", conv_state_indices, conv_state, len(x), update)
    if x.ndim == 2:
        return causal_conv1d_update(x[..., None], conv_state, weight, bias, activation, cache_seqlens)[..., 0]

    size = conv_state.shape[2]
    spare = size - (weight.shape[1] - 1)
    if spare < 0 or conv_state.shape[:2] != x.shape[:2]:
        expected = f"({x.shape[0]}, {x.shape[1]}, at least {weight.shape[1] - 1})"
        raise ValueError(f"conv_state has shape {tuple(conv_state.shape)}; expected {expected}")
    if cache_seqlens is not None:
        if cache_seqlens.shape != x.shape[:1]:
            raise ValueError(f"cache_seqlens has shape {tuple(cache_seqlens.shape)}; expected (batch,) = ({len(x)},)")
        history = conv_state.gather(2, _ring(cache_seqlens, conv_state))
        y = causal_conv1d_update(x, history, weight, bias, activation)
        conv_state.scatter_(2, _ring(cache_seqlens + x.shape[2], conv_state), history)
        return y
    inputs = Inputs(x.mT, weight, bias, conv_state)
    return advance(Call(OP, inputs, None, None, False, options_of(activation), None)).mT


def _ring(written: Tensor, state: Tensor) -> Any:
    """Where the ring's inputs lie, oldest first."""
    size = state.shape[2]
    return ((written[:, None, None].long() + torch.arange(size, device=state.device)) % size).expand(state.shape)
