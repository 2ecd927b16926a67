"""Functions of flash-linear-attention 0.6, where arrays are (batch, time, heads, ...)."""

from ._fla import chunk_gsa, fused_recurrent_gsa

__all__ = ["chunk_gsa", "fused_recurrent_gsa"]
