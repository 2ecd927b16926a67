"""The two scan functions of mamba-ssm, for torch tensors on the CPU or a GPU."""

from .._core import optional as _optional

_optional.require("torch", "numba_rnn.compat.mamba")

from ._mamba import selective_scan_fn, selective_state_update  # noqa: E402

__all__ = ["selective_scan_fn", "selective_state_update"]
