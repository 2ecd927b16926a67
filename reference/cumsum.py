"""The cumulative sum along an axis, y[t] = y[t-1] + x[t], as plain loops in double precision."""

import numpy as np

from ._sequences import walks_along

Array = np.ndarray


def forward(x: Array, axis: int = 1, *, reverse: bool = False, cu_seqlens: Array | None = None) -> Array:
    """The arguments are those of `numba_rnn.cumsum`."""
    x = np.moveaxis(x.astype(np.float64), axis, 0)
    y = np.zeros(x.shape)
    for positions in walks_along(len(x), cu_seqlens, reverse):
        total = np.zeros(x.shape[1:])
        for t in positions:
            y[t] = total = total + x[t]
    return np.moveaxis(y, 0, axis)


def backward(
    d_y: Array, x: Array, axis: int = 1, *, reverse: bool = False, cu_seqlens: Array | None = None
) -> dict[str, Array]:
    """x[t] enters every y from t on, so its gradient is the sum of their cotangents."""
    return dict(x=forward(d_y, axis, reverse=not reverse, cu_seqlens=cu_seqlens))
