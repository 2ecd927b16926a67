"""NumPy references for numba_rnn: one module an op, each with a `forward` and a hand-derived `backward`."""

from . import selective_scan

__all__ = ["selective_scan"]
