"""Gated slot attention and the cumulative sums, as flash-linear-attention of 2024 called them."""

from typing import Any, TypeVar

from .._core.checks import as_flag
from .._ops import scans
from .._runtime.libraries import whereabouts
from .fla import _slot_attention as _fla

Array = TypeVar("Array")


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
    offsets: Any = None,
    head_first: bool = True,
) -> tuple[Any, list[Any]]:
    """Returns `(o, [hk, hv])`, with `[None, None]` unless `output_final_state`. `offsets` is `cu_seqlens`.

    The arrays and `o` are (batch, heads, time, ·) if `head_first`, and otherwise (batch, time, heads, ·).
    """
    swaps = as_flag("head_first", head_first)
    if swaps:
        q, k, v, s = (_checked(name, x).swapaxes(1, 2) for name, x in (("q", q), ("k", k), ("v", v), ("s", s)))
        g = None if g is None else _checked("g", g).swapaxes(1, 2)
    o, state = _fla.fused_recurrent_gsa(q, k, v, s, g, scale, initial_state, output_final_state, reverse, offsets)
    return o.swapaxes(1, 2) if swaps else o, state


def cumsum(s: Array, dtype: Any = None) -> Array:
    """The cumulative sum of `s`, (batch, heads, time, ...), along time. `dtype` is the result's; None follows `s`."""
    return scans.cumsum(_checked("s", s), 2, dtype=dtype)


def reversed_cumsum(s: Array, dtype: Any = None) -> Array:
    """As `cumsum`, from the last step to the first. Upstream's function of this name ran forward by mistake."""
    return scans.cumsum(_checked("s", s), 2, reverse=True, dtype=dtype)


def _checked(name: str, array: Any) -> Any:
    if not hasattr(array, "shape"):
        raise TypeError(f"{name} is {whereabouts(array)}; expected a torch tensor, or a NumPy or CuPy array")
    if len(array.shape) < 3:
        raise ValueError(f"{name} has shape {tuple(array.shape)}; expected (batch, heads, time, ...)")
    return array
