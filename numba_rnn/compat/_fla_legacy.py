"""The cumulative sums of flash-linear-attention of 2024, over `numba_rnn.cumsum`."""

from typing import Any, TypeVar

from .._interop.places import whereabouts
from .._ops import scans

Array = TypeVar("Array")


def cumsum(s: Array, dtype: Any = None) -> Array:
    """The cumulative sum of `s`, (batch, heads, time, ...), along time. `dtype` is the result's; None follows `s`."""
    return scans.cumsum(_checked(s), 2, dtype=dtype)


def reversed_cumsum(s: Array, dtype: Any = None) -> Array:
    """As `cumsum`, from the last step to the first. Upstream's function of this name ran forward by mistake."""
    return scans.cumsum(_checked(s), 2, reverse=True, dtype=dtype)


def _checked(s: Any) -> Any:
    if not hasattr(s, "shape"):
        raise TypeError(f"s is {whereabouts(s)}; expected a torch tensor, or a NumPy or CuPy array")
    if len(s.shape) < 3:
        raise ValueError(f"s has shape {tuple(s.shape)}; expected (batch, heads, time, ...)")
    return s
