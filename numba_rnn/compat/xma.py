"""The RNN of accelerated-model-architectures (`xma`), with its signature."""

from ._xma import rnn

__all__ = ["rnn"]
