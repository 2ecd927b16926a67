"""xma's `rnn`, over `numba_rnn.rnn`."""

from typing import Any

from .._ops import rnn as native


def rnn(
    input: Any,
    weight: Any,
    input_state: Any = None,
    gradient_clipping: float | None = None,
    cu_seqlens: Any = None,
    max_seqlen: int | None = None,
    *,
    kernel_backend: Any = None,
) -> tuple[Any, Any]:
    """Returns `(output, state)`, both in the type of `input`. `max_seqlen` and `kernel_backend` are not needed.

    `input` is (batch, time, input_heads, size), or with `cu_seqlens` (tokens, input_heads, size).
    """
    packed = cu_seqlens is not None and hasattr(input, "shape")
    if packed and len(input.shape) != 3:
        raise ValueError(f"input has shape {tuple(input.shape)}; expected (tokens, input_heads, size) with cu_seqlens")
    options = dict(gradient_clipping=gradient_clipping, initial_state=input_state, cu_seqlens=cu_seqlens)
    y, state = native.rnn(input[None] if packed else input, weight, **options)
    return y.squeeze(0) if packed else y, state.to(y.dtype) if hasattr(state, "to") else state.astype(y.dtype)
