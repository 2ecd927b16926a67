"""Sends a function of `numba_rnn.math` to the library that its operands belong to."""

from typing import Any

from . import on_arrays
from .graph import Symbol


def apply(name: str, *operands: Any) -> Any:
    for operand in operands:
        if isinstance(operand, Symbol):
            return operand.graph.apply(name, *operands)
    if any([hasattr(operand, "requires_grad") for operand in operands]):
        from . import on_tensors

        return on_tensors.FUNCTIONS[name](*operands)
    return on_arrays.FUNCTIONS[name](*operands)
