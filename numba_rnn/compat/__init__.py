"""Other libraries' signatures over numba_rnn's ops, so that a program moves over by changing an import."""

from . import _pickles  # noqa: F401
from ._install import install

__all__ = ["install"]
