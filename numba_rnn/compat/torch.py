"""`torch.nn`'s recurrent layers, with the same constructors, calls, results and `state_dict`s."""

from .._core import optional as _optional

_optional.require("torch", "numba_rnn.compat.torch")

from ._torch import GRU, LSTM, RNN, convert  # noqa: E402

__all__ = ["GRU", "LSTM", "RNN", "convert"]
