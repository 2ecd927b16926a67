"""The gates of the delta rule's layers, and their `Mixer`."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .._ops.linear_attention.contract import DELTA_RULE, Inputs, options_of
from .._ops.scan import scan
from ._gated_norm import Norm
from ._layer import precise
from ._mixing import Mixer

_OPTIONS = options_of(None, True, "auto")


def delta_mixer(key_heads: int, keys: int, heads: int, values: int, norm: Norm | None) -> Mixer:
    return Mixer(DELTA_RULE, _OPTIONS, (("q", key_heads, keys), ("k", key_heads, keys), ("v", heads, values)), norm)


def delta_inputs(g: Tensor, beta: Tensor, state: Tensor | None) -> Inputs:
    return Inputs(None, None, None, g, beta, None, state)


def log_decay(raw: Tensor, A_log: Tensor | None, dt_bias: Tensor | None, lower_bound: float | None = None) -> Tensor:
    """From `raw`, (batch, time, heads) or (batch, time, heads, keys), in float32 at least."""
    rate = 1 if A_log is None else precise(A_log).exp().view(-1, *[1] * (raw.ndim - 3))
    bias = 0 if dt_bias is None else precise(dt_bias).view(raw.shape[2:])

    def gate(raw: Any) -> Any:
        return (
            -rate * functional.softplus(raw + bias)
            if lower_bound is None
            else lower_bound * (rate * (raw + bias)).sigmoid()
        )

    if raw.ndim == 3 or raw.shape[1] == 1 or not raw.is_cuda:
        return gate(precise(raw) if dt_bias is None else raw)
    # One kernel, which keeps nothing for backward. The first input only sets the result's type.
    wide = raw.new_empty((1, 1), dtype=torch.promote_types(raw.dtype, torch.float32))
    return scan(lambda state, _, raw: (gate(raw), state), None, wide, raw)[0]
