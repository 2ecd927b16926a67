"""The recurrences of modern sequence models, as GPU kernels written in Python.

Every op takes NumPy, CuPy or torch arrays. The names here and in `nn`, `cells`, `steps`, `math`, `compat`,
`distributed` and `kernel` are stable; modules that start with an underscore are not.
"""

import sys as _sys

from . import cells as cells
from . import math as math
from . import steps as steps
from ._ops.causal_conv1d import causal_conv1d
from ._ops.egru import egru
from ._ops.linear_attention import gated_delta_rule, gated_linear_attention
from ._ops.recurrence import recurrence
from ._ops.rnn import rnn
from ._ops.scan import explain, scan
from ._ops.scans import cumsum, linear_scan, logcumsumexp
from ._ops.selective_scan import selective_scan
from ._ops.slot_attention import gated_slot_attention
from ._ops.softmax import softmax
from ._ops.ssd import ssd
from ._runtime.vjp import vjp

if _sys.modules.get("torch"):  # so that a saved program finds the ops
    from ._runtime.torch import registered as _registered  # noqa: F401

__version__ = "0.1.0"
__all__ = [
    "causal_conv1d",
    "cumsum",
    "egru",
    "explain",
    "gated_delta_rule",
    "gated_linear_attention",
    "gated_slot_attention",
    "linear_scan",
    "logcumsumexp",
    "recurrence",
    "rnn",
    "scan",
    "selective_scan",
    "softmax",
    "ssd",
    "vjp",
]
