"""Functions of flash-linear-attention as it was in 2024, where arrays are (batch, heads, time, ...)."""

from ._fla_legacy import cumsum, reversed_cumsum

__all__ = ["cumsum", "reversed_cumsum"]
