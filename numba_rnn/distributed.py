"""Scans over one long sequence whose steps are divided among the ranks of `torch.distributed`."""

from ._core import optional as _optional

_optional.require("torch", "numba_rnn.distributed")

from ._distributed import linear_scan, selective_scan  # noqa: E402

__all__ = ["linear_scan", "selective_scan"]
