"""NumPy references for numba_rnn: one module an op, each with a `forward` and a hand-derived `backward`."""

from . import (
    causal_conv1d,
    cumsum,
    egru,
    gated_delta_rule,
    gated_linear_attention,
    gated_slot_attention,
    linear_scan,
    logcumsumexp,
    rnn,
    selective_scan,
    softmax,
    ssd,
)

__all__ = [
    "causal_conv1d",
    "cumsum",
    "egru",
    "gated_delta_rule",
    "gated_linear_attention",
    "gated_slot_attention",
    "linear_scan",
    "logcumsumexp",
    "rnn",
    "selective_scan",
    "softmax",
    "ssd",
]
