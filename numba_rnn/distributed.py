"""Scans over one long row whose steps are divided among the ranks of `torch.distributed`."""

from ._core import optional as _optional

_optional.require("torch", "numba_rnn.distributed")

from ._distributed import causal_conv1d, gated_delta_rule, gated_linear_attention, linear_scan, selective_scan, ssd  # noqa: E402

__all__ = ["causal_conv1d", "gated_delta_rule", "gated_linear_attention", "linear_scan", "selective_scan", "ssd"]
