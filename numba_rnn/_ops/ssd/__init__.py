"""The scan of Mamba-2, or state space duality (Dao and Gu, 2024)."""

from typing import Any, TypeVar

from ..._core.op import Call, public
from ..._runtime.dispatch import call
from .contract import OP, Inputs, options_of

Array = TypeVar("Array")


@public
def ssd(
    u: Array,
    delta: Array,
    A: Array,
    B: Array,
    C: Array,
    D: Array | None = None,
    *,
    z: Array | None = None,
    delta_bias: Array | None = None,
    delta_softplus: bool = False,
    delta_limit: tuple[float, float] | None = None,
    initial_state: Array | None = None,
    cu_seqlens: Any = None,
    lengths: Any = None,
    reverse: bool = False,
    algorithm: str = "auto",
    backend: str | None = None,
) -> tuple[Array, Array]:
    """Mamba-2's scan. Returns `(y, final_state)`.

        dt = delta[t] + delta_bias, through softplus if delta_softplus, then clamped to delta_limit
        h  = exp(dt * A) * h + dt * outer(u[t], B[t])
        y  = (h @ C[t] + D * u[t]) * silu(z[t])

    Args:
        u, z: (batch, time, heads, size). `y` has the shape and type of `u`.
        delta: (batch, time, heads).
        A, delta_bias: (heads,).
        B, C: (batch, time, groups, states). A group serves adjacent heads.
        D: (heads,) or (heads, size).
        delta_limit: `(low, high)`, or None for no limit.
        initial_state: (seqs, heads, size, states), as `final_state` is. None is zeros.
        cu_seqlens: for packed sequences, their `seqs + 1` boundaries along time; `batch` is then 1.
        lengths: for padded sequences, (batch,). Padding affects nothing, and its outputs and gradients are 0.
        reverse: runs each sequence from its last step to its first.
        algorithm: "recurrent" or "chunked" forces that GPU form.
        backend: "cuda", "cpu", "reference" or "emulator". None follows the arrays' device.

    >>> import numpy as np
    >>> ones = np.ones((1, 3, 1, 1))
    >>> y, state = ssd(ones, ones[..., 0], np.log([0.5]), ones, ones)
    >>> y.ravel().tolist(), state.shape
    ([1.0, 1.5, 1.75], (1, 1, 1, 1))
    """
    inputs = Inputs(u, delta, A, B, C, D, z, delta_bias, initial_state)
    options = options_of(delta_softplus, delta_limit, algorithm)
    y, final_state = call(Call(OP, inputs, cu_seqlens, lengths, reverse, options, backend))
    return y, final_state
