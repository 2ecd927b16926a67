"""Functions of flash-linear-attention as it was in 2024, where arrays are (batch, heads, time, ...)."""

from ._fla_legacy import cumsum, fused_recurrent_gsa, reversed_cumsum

__all__ = ["cumsum", "fused_recurrent_gsa", "reversed_cumsum"]
