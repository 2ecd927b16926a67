"""The short causal convolution that precedes the recurrence in Mamba and its successors."""

from typing import Any, TypeVar

from ..._core.op import Call, public
from ..._runtime.dispatch import call
from .contract import OP, Inputs, options_of

Array = TypeVar("Array")


@public
def causal_conv1d(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    activation: str | None = None,
    initial_state: Array | None = None,
    cu_seqlens: Any = None,
    lengths: Any = None,
    reverse: bool = False,
    backend: str | None = None,
) -> tuple[Array, Array]:
    """A convolution of each channel with its own past. Returns `(y, final_state)`.

        y[t] = activation(bias + sum over j of weight[:, j] * x[t - (width - 1) + j])

    Args:
        x: (batch, time, channels). `y` has its shape, type and memory order.
        weight: (channels, width), with a width from 1 to 32.
        bias: (channels,).
        activation: None, "silu" or its alias "swish".
        initial_state: (seqs, channels, width - 1), the last inputs read, oldest first. None is zeros. `final_state`
            has the type of `x`.
        cu_seqlens: for packed sequences, their `seqs + 1` boundaries along time; `batch` is then 1.
        lengths: for padded sequences, (batch,). Padding affects nothing, and its outputs and gradients are 0.
        reverse: runs each sequence from its last step to its first.
        backend: "cuda", "cpu", "reference" or "emulator". None follows the arrays' device.

    >>> import numpy as np
    >>> y, state = causal_conv1d(np.array([[[1.0], [2], [3]]]), np.array([[10.0, 1]]))
    >>> y.ravel().tolist(), state.tolist()
    ([1.0, 12.0, 23.0], [[[3.0]]])
    """
    inputs = Inputs(x, weight, bias, initial_state)
    y, final_state = call(Call(OP, inputs, cu_seqlens, lengths, reverse, options_of(activation), backend))
    return y, final_state
