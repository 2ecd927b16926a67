"""Gated linear attention (Yang et al., 2024) and the gated delta rule (Yang, Kautz and Hatamizadeh, 2025)."""

from typing import Any, TypeVar

from ..._core.op import Call, public
from ..._runtime.dispatch import call
from .contract import DELTA_RULE, LINEAR_ATTENTION, Inputs, options_of

Array = TypeVar("Array")


@public
def gated_linear_attention(
    q: Array,
    k: Array,
    v: Array,
    g: Array | None = None,
    *,
    scale: float | None = None,
    initial_state: Array | None = None,
    cu_seqlens: Any = None,
    lengths: Any = None,
    reverse: bool = False,
    algorithm: str = "auto",
    backend: str | None = None,
) -> tuple[Array, Array]:
    """Attention with no softmax, over a matrix of state that decays. Returns `(o, final_state)`.

        h = exp(g[t])[:, None] * h + outer(k[t], v[t])
        o = scale * q[t] @ h

    Args:
        q, k: (batch, time, key_heads, keys). A key head serves adjacent heads.
        v: (batch, time, heads, values). `o` has its shape, and the type of `q`.
        g: the log decay, (batch, time, heads) or (batch, time, heads, keys); None for no decay.
        scale: None is `keys ** -0.5`.
        initial_state: (seqs, heads, keys, values), as `final_state` is. None is zeros.
        cu_seqlens: for packed sequences, their `seqs + 1` boundaries along time; `batch` is then 1.
        lengths: for padded sequences, (batch,). Padding affects nothing, and its outputs and gradients are 0.
        reverse: runs each sequence from its last step to its first.
        algorithm: "recurrent" or "chunked" forces that GPU form.
        backend: "cuda", "cpu", "reference" or "emulator". None follows the arrays' device.

    >>> import numpy as np
    >>> ones = np.ones((1, 3, 1, 1))
    >>> o, state = gated_linear_attention(ones, ones, ones, np.log(ones / 2))
    >>> o.ravel().tolist(), state.shape
    ([1.0, 1.5, 1.75], (1, 1, 1, 1))
    """
    inputs = Inputs(q, k, v, g, None, None, initial_state)
    options = options_of(scale, False, algorithm)
    o, final_state = call(Call(LINEAR_ATTENTION, inputs, cu_seqlens, lengths, reverse, options, backend))
    return o, final_state


@public
def gated_delta_rule(
    q: Array,
    k: Array,
    v: Array,
    g: Array | None,
    beta: Array,
    *,
    scale: float | None = None,
    normalize_qk: bool = False,
    initial_state: Array | None = None,
    cu_seqlens: Any = None,
    lengths: Any = None,
    reverse: bool = False,
    algorithm: str = "auto",
    backend: str | None = None,
) -> tuple[Array, Array]:
    """Linear attention that writes only what its state fails to predict. Returns `(o, final_state)`.

        h = exp(g[t])[:, None] * h
        h = h + outer(k[t], beta[t] * (v[t] - k[t] @ h))
        o = scale * q[t] @ h

    Args:
        q, k: (batch, time, key_heads, keys). A key head serves adjacent heads.
        v: (batch, time, heads, values). `o` has its shape, and the type of `q`.
        g: the log decay, (batch, time, heads) or (batch, time, heads, keys); None for no decay.
        beta: (batch, time, heads), from 0 to 2. Keys longer than 1 can make the state grow without bound.
        scale: None is `keys ** -0.5`.
        normalize_qk: first multiplies each of `q` and `k` by `rsqrt(its sum of squares + 1e-6)`.
        initial_state: (seqs, heads, keys, values), as `final_state` is. None is zeros.
        cu_seqlens: for packed sequences, their `seqs + 1` boundaries along time; `batch` is then 1.
        lengths: for padded sequences, (batch,). Padding affects nothing, and its outputs and gradients are 0.
        reverse: runs each sequence from its last step to its first.
        algorithm: "recurrent" or "chunked" forces that GPU form.
        backend: "cuda", "cpu", "reference" or "emulator". None follows the arrays' device.

    >>> import numpy as np
    >>> ones = np.ones((1, 3, 1, 1))
    >>> o, state = gated_delta_rule(ones, ones, ones, None, ones[..., 0] / 2)
    >>> o.ravel().tolist(), state.shape
    ([0.5, 0.75, 0.875], (1, 1, 1, 1))
    """
    inputs = Inputs(q, k, v, g, beta, None, initial_state)
    options = options_of(scale, normalize_qk, algorithm)
    o, final_state = call(Call(DELTA_RULE, inputs, cu_seqlens, lengths, reverse, options, backend))
    return o, final_state
