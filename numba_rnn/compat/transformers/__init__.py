"""Makes Hugging Face transformers' Mamba scans, delta rules and causal convolutions use numba_rnn's kernels."""

from ..._core import optional as _optional

_optional.require("torch", "numba_rnn.compat.transformers")

from ._patching import patch, patched, unpatch  # noqa: E402

__all__ = ["patch", "patched", "unpatch"]
