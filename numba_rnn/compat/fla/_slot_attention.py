"""Gated slot attention as flash-linear-attention 0.6 calls it."""

from typing import Any

from ..._core.checks import as_flag, as_parts
from ..._ops.slot_attention import attend
from ..._ops.slot_attention.contract import Inputs
from ._linear_attention import up_to_the_end


def fused_recurrent_gsa(
    q: Any,
    k: Any,
    v: Any,
    s: Any,
    g: Any = None,
    scale: float | None = None,
    initial_state: Any = None,
    output_final_state: bool | None = False,
    reverse: bool | None = False,
    cu_seqlens: Any = None,
    *,
    state_v_first: bool = False,
) -> tuple[Any, list[Any]]:
    """Returns `(o, [hk, hv])`, with `[None, None]` unless `output_final_state`. Arrays are (batch, time, heads, ·).

    Despite its name it runs the fastest form. With `g=None`, the first step does not decay `initial_state`.
    With `state_v_first`, the last two axes of each state are swapped.
    """
    wants_state = as_flag("output_final_state", output_final_state or False)
    swaps = as_flag("state_v_first", state_v_first)

    def laid_out(parts: Any) -> list[Any]:
        return [part.swapaxes(2, 3) if swaps and getattr(part, "ndim", 0) == 4 else part for part in parts]

    start = laid_out(as_parts("initial_state", initial_state, "hk", "hv"))

    def op(*arrays: Any, cu_seqlens: Any) -> Any:
        return attend(Inputs._make([*arrays, *start]), scale, cu_seqlens, None, reverse or False, "auto", None)

    o, state = up_to_the_end(op, q, k, v, s, g, cu_seqlens=cu_seqlens)
    return o, laid_out(state) if wants_state else [None, None]


def chunk_gsa(
    q: Any,
    k: Any,
    v: Any,
    s: Any,
    g: Any = None,
    scale: float | None = None,
    initial_state: Any = None,
    output_final_state: bool | None = False,
    checkpoint_level: int | None = 2,
    cu_seqlens: Any = None,
    cu_seqlens_cpu: Any = None,
    *,
    state_v_first: bool = False,
    chunk_size: int | None = None,
) -> tuple[Any, list[Any]]:
    """As `fused_recurrent_gsa`. Backward always recomputes. `cu_seqlens_cpu` and `chunk_size` are not needed."""
    if isinstance(checkpoint_level, bool):  # fla now has state_v_first in this place
        raise TypeError(f"checkpoint_level is {checkpoint_level}; expected 0, 1 or 2. Give state_v_first by name")
    if checkpoint_level not in (None, 0, 1, 2):
        raise ValueError(f"checkpoint_level is {checkpoint_level!r}; expected 0, 1 or 2")
    options = dict(cu_seqlens=cu_seqlens, state_v_first=state_v_first)
    return fused_recurrent_gsa(q, k, v, s, g, scale, initial_state, output_final_state, **options)
