"""Gated slot attention (Zhang et al., 2024)."""

from typing import Any, TypeVar

from ..._core.checks import as_number, as_parts, check_choice
from ..._core.op import Call, public
from ..._runtime.dispatch import call
from .contract import OP, Inputs, Options

Array = TypeVar("Array")


@public
def gated_slot_attention(
    q: Array,
    k: Array,
    v: Array,
    s: Array,
    g: Array | None = None,
    *,
    scale: float | None = None,
    initial_state: tuple[Array | None, Array | None] | None = None,
    cu_seqlens: Any = None,
    lengths: Any = None,
    reverse: bool = False,
    algorithm: str = "auto",
    backend: str | None = None,
) -> tuple[Array, tuple[Array, Array]]:
    """Attention over a fixed number of slots that are written and forgotten. Returns `(o, (hk, hv))`.

        hk = hk * exp(g[t])[None, :] + outer(k[t], s[t])
        hv = hv * exp(g[t])[:, None] + outer(s[t], v[t])
        o  = softmax(scale * q[t] @ hk) @ hv

    Args:
        q: (batch, time, query_heads, keys). Adjacent query heads share a head. `o` is (batch, time, query_heads,
            values), in its type.
        k: (batch, time, heads, keys).
        v: (batch, time, heads, values).
        s, g: (batch, time, heads, slots): how strongly each slot is written, and its log decay. With `g=None`, each
            slot holds the mean so far, weighted by `exp(s)`; the state then cannot be resumed.
        scale: None is `keys ** -0.5`.
        initial_state: `(hk, hv)`, (seqs, heads, keys, slots) and (seqs, heads, slots, values). None is zeros.
        cu_seqlens: for packed sequences, their `seqs + 1` boundaries along time; `batch` is then 1.
        lengths: for padded sequences, (batch,). Padding affects nothing, and its outputs and gradients are 0.
        reverse: runs each sequence from its last step to its first.
        algorithm: "recurrent" or "chunked" forces that form.
        backend: "cuda", "cpu", "reference" or "emulator". None follows the arrays' device.

    >>> import numpy as np
    >>> ones = np.ones((1, 3, 1, 1))
    >>> o, (hk, hv) = gated_slot_attention(ones, ones, ones, ones, np.log(ones / 2))
    >>> o.ravel().tolist(), hv.shape
    ([1.0, 1.5, 1.75], (1, 1, 1, 1))
    """
    inputs = Inputs(q, k, v, s, g, *as_parts("initial_state", initial_state, "hk", "hv"))
    if g is None and (inputs.initial_hk is not None or inputs.initial_hv is not None):
        raise ValueError(
            "initial_state was given with g=None, whose running normaliser is not in the state; expected g as well"
        )
    return attend(inputs, scale, cu_seqlens, lengths, reverse, algorithm, backend)


def attend(
    inputs: Inputs,
    scale: float | None,
    cu_seqlens: Any,
    lengths: Any,
    reverse: bool,
    algorithm: str,
    backend: str | None,
) -> tuple[Any, tuple[Any, Any]]:
    """The op, less the one check that fla does not make."""
    check_choice("algorithm", algorithm, ("auto", "recurrent", "chunked"))
    options = Options(0.0 if scale is None else as_number("scale", scale), scale is None, algorithm)
    o, hk, hv = call(Call(OP, inputs, cu_seqlens, lengths, reverse, options, backend))
    return o, (hk, hv)
