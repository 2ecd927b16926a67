"""Makes Hugging Face transformers' Mamba and FalconMamba models use numba_rnn's kernels."""

from .._core import optional as _optional

_optional.require("torch", "numba_rnn.compat.transformers")

from ._transformers import patch, unpatch  # noqa: E402

__all__ = ["patch", "unpatch"]
