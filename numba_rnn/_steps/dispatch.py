"""Sends a function of `numba_rnn.math` to the library that its operands belong to."""

from typing import Any

from . import on_arrays
from .spellings import OWN
from .traced import Traced


def apply(name: str, *operands: Any) -> Any:
    if any([isinstance(operand, Traced) for operand in operands]):
        return OWN[name](*operands)
    if any([hasattr(operand, "requires_grad") for operand in operands]):
        from . import on_tensors

        return on_tensors.FUNCTIONS[name](*operands)
    return on_arrays.FUNCTIONS[name](*operands)
