"""torch layers built on numba_rnn's ops. Each is called as `layer(x, state=None) -> (y, state)`."""

from .. import _optional

_optional.require("torch", "numba_rnn.nn")

from ._mamba import Mamba  # noqa: E402

__all__ = ["Mamba"]
