"""Softmax along any axis."""

from typing import TypeVar

from ..._core.checks import as_axis
from ..._core.op import Call, public
from ..._runtime.dispatch import call
from .contract import OP, Inputs, Options

Array = TypeVar("Array")


@public
def softmax(x: Array, axis: int = -1, *, backend: str | None = None) -> Array:
    """`exp(x) / sum(exp(x))` along an axis, with no overflow.

    Args:
        x: real, of any rank. The result has its shape, type and memory order. An entry of -inf is masked: it gets 0.
            A line with nothing but those is 0 / 0, and gives NaN.
        backend: "cuda", "cpu", "reference" or "emulator". None follows the array's device.

    >>> import numpy as np
    >>> softmax(np.array([1000, -np.inf, 1000])).tolist()
    [0.5, 0.0, 0.5]
    """
    return call(Call(OP, Inputs(x), None, None, False, Options(as_axis(axis)), backend))[0]
