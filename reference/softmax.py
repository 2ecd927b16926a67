"""y = exp(x) / sum(exp(x)) along an axis, in double precision."""

import numpy as np

Array = np.ndarray


@np.errstate(invalid="ignore")
def forward(x: Array, axis: int = -1) -> Array:
    """The arguments are those of `numba_rnn.softmax`."""
    x = x.astype(np.float64)
    weights = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
    return weights / weights.sum(axis, keepdims=True)


def backward(d_y: Array, x: Array, axis: int = -1) -> dict[str, Array]:
    """The gradient of `x`."""
    y, d_y = forward(x, axis), d_y.astype(np.float64)
    return dict(x=y * (d_y - (y * d_y).sum(axis, keepdims=True)))
