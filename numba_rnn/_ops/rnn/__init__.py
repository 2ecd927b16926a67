"""The tanh RNN (Elman, 1990) with several heads, which is to say with a block-diagonal weight."""

import math
from typing import Any, TypeVar

from ..._core.checks import as_number
from ..._core.op import Call, public
from ..._runtime.dispatch import call
from .contract import OP, Inputs, Options

Array = TypeVar("Array")


@public
def rnn(
    x: Array,
    weight: Array,
    *,
    gradient_clipping: float | None = None,
    initial_state: Array | None = None,
    cu_seqlens: Any = None,
    lengths: Any = None,
    reverse: bool = False,
    backend: str | None = None,
) -> tuple[Array, Array]:
    """The multi-head tanh RNN. Returns `(y, final_state)`.

        y[t] = h = tanh(h @ weight + x[t]), for each head

    `heads` is the larger of the two counts below. The smaller must divide it, and its heads serve adjacent ones.

    Args:
        x: (batch, time, input_heads, size), already projected. `y` is (batch, time, heads, size), in its type.
        weight: (weight_heads, size, size).
        gradient_clipping: clamps the whole gradient that reaches each h, before tanh's derivative, to this size.
        initial_state: (seqs, heads, size), as `final_state` is. None is zeros.
        cu_seqlens: for packed sequences, their `seqs + 1` boundaries along time; `batch` is then 1.
        lengths: for padded sequences, (batch,). Padding affects nothing, and its outputs and gradients are 0.
        reverse: runs each sequence from its last step to its first.
        backend: "cuda", "cpu", "reference" or "emulator". None follows the arrays' device.

    >>> import numpy as np
    >>> y, state = rnn(np.ones((1, 3, 1, 1)), np.full((1, 1, 1), -1.0))
    >>> y.ravel().round(3).tolist(), state.shape
    ([0.762, 0.234, 0.645], (1, 1, 1))
    """
    limit = math.inf if gradient_clipping is None else abs(as_number("gradient_clipping", gradient_clipping))
    shape: Any = getattr(x, "shape", ())
    options = Options(limit, shape[2] if len(shape) == 4 else 0)
    y, final_state = call(Call(OP, Inputs(x, weight, initial_state), cu_seqlens, lengths, reverse, options, backend))
    return y, final_state
