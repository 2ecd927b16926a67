"""The functions of causal-conv1d, for torch tensors on the CPU or a GPU."""

from .._core import optional as _optional

_optional.require("torch", "numba_rnn.compat.causal_conv1d")

from ._causal_conv1d import (  # noqa: E402
    causal_conv1d_fn,
    causal_conv1d_ref,
    causal_conv1d_update,
    causal_conv1d_varlen_states,
)

__all__ = ["causal_conv1d_fn", "causal_conv1d_ref", "causal_conv1d_update", "causal_conv1d_varlen_states"]
