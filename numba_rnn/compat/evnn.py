"""The torch module of EvNN 0.2."""

from .._core import optional as _optional

_optional.require("torch", "numba_rnn.compat.evnn")

from ._evnn import EGRU  # noqa: E402

__all__ = ["EGRU"]
