"""The selective scan of Mamba (Gu and Dao, 2023)."""

from typing import Any, TypeVar

from ..._core.checks import as_flag, check_choice
from ..._core.op import Call, public
from ..._runtime.dispatch import call
from .contract import OP, Inputs, Options

Array = TypeVar("Array")


@public
def selective_scan(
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
    initial_state: Array | None = None,
    cu_seqlens: Any = None,
    lengths: Any = None,
    reverse: bool = False,
    algorithm: str = "auto",
    backend: str | None = None,
) -> tuple[Array, Array]:
    """Mamba's selective scan. Returns `(y, final_state)`.

        dt = delta[t] + delta_bias, through softplus if delta_softplus
        h  = exp(dt * A) * h + dt * u[t] * B[t]
        y  = (sum over states of C[t] * h  +  D * u[t]) * silu(z[t])

    Args:
        u, delta, z: (batch, time, channels). `y` has the shape, type and memory order of `u`.
        A: (channels, states). If it is complex, `B`, `C` and `initial_state` may be, and the sum is replaced by
            twice its real part.
        B, C: each (batch, time, states); (batch, time, groups, states), a group serving adjacent channels; or
            constant, (channels, states).
        D, delta_bias: (channels,).
        initial_state: (seqs, channels, states), as `final_state` is. None is zeros.
        cu_seqlens: for packed sequences, their `seqs + 1` boundaries along time; `batch` is then 1.
        lengths: for padded sequences, (batch,). Padding affects nothing, and its outputs and gradients are 0.
        reverse: runs each sequence from its last step to its first.
        algorithm: "sequential" or "parallel" (over time) forces that GPU algorithm.
        backend: "cuda", "cpu", "reference" or "emulator". None follows the arrays' device.

    >>> import numpy as np
    >>> ones = np.ones((1, 3, 1), np.float32)
    >>> y, state = selective_scan(ones, ones, np.log([[0.5]]), ones, ones)
    >>> y.ravel().tolist(), state.shape
    ([1.0, 1.5, 1.75], (1, 1, 1))
    """
    check_choice("algorithm", algorithm, ("auto", "sequential", "parallel"))
    inputs = Inputs(u, delta, A, B, C, D, z, delta_bias, initial_state)
    options = Options(as_flag("delta_softplus", delta_softplus), algorithm)
    y, final_state = call(Call(OP, inputs, cu_seqlens, lengths, reverse, options, backend))
    return y, final_state
