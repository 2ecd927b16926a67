"""torch layers built on numba_rnn's ops.

Each is called as `layer(x, state=None, *, cu_seqlens=None, lengths=None, reverse=False, inplace=False) -> (y, state)`.
"""

from .._core import optional as _optional

_optional.require("torch", "numba_rnn.nn")

from ._cells import GRU, LSTM, SLSTM  # noqa: E402
from ._egru import EGRU  # noqa: E402
from ._gated_delta_net import GatedDeltaNet, KimiDeltaAttention  # noqa: E402
from ._graphed_step import GraphedStep  # noqa: E402
from ._mamba import Mamba  # noqa: E402
from ._mamba2 import Mamba2  # noqa: E402
from ._mamba3 import Mamba3  # noqa: E402
from ._min_gru import MinGRU  # noqa: E402
from ._rnn import MultiHeadRNN  # noqa: E402
from ._rwkv7 import RWKV7  # noqa: E402
from ._slot_attention import GatedSlotAttention  # noqa: E402

__all__ = [
    "EGRU",
    "GRU",
    "LSTM",
    "RWKV7",
    "SLSTM",
    "GatedDeltaNet",
    "GatedSlotAttention",
    "GraphedStep",
    "KimiDeltaAttention",
    "Mamba",
    "Mamba2",
    "Mamba3",
    "MinGRU",
    "MultiHeadRNN",
]
