"""The two functions of causal-conv1d, for torch tensors on the CPU or a GPU."""

from .._core import optional as _optional

_optional.require("torch", "numba_rnn.compat.causal_conv1d")

from ._causal_conv1d import causal_conv1d_fn, causal_conv1d_update  # noqa: E402

__all__ = ["causal_conv1d_fn", "causal_conv1d_update"]
