"""y[t] = log(exp(y[t-1]) + exp(x[t])) along an axis, as plain loops in double precision.

The gradient of y[t] is the softmax of x[: t + 1]. Entries of -inf get none of it; those of +inf share it evenly.
"""

import numpy as np

from ._sequences import walks_along

Array = np.ndarray


@np.errstate(invalid="ignore")
def forward(x: Array, axis: int = 1, *, reverse: bool = False, cu_seqlens: Array | None = None) -> Array:
    """The arguments are those of `numba_rnn.logcumsumexp`."""
    x = np.moveaxis(x.astype(np.float64), axis, 0)
    y = np.zeros(x.shape)
    for positions in walks_along(len(x), cu_seqlens, reverse):
        total = np.full(x.shape[1:], -np.inf)
        for t in positions:
            y[t] = total = np.logaddexp(total, x[t])
    return np.moveaxis(y, 0, axis)


@np.errstate(invalid="ignore")
def backward(
    d_y: Array, x: Array, axis: int = 1, *, reverse: bool = False, cu_seqlens: Array | None = None
) -> dict[str, Array]:
    """The gradient of `x`. It writes exp(y[t]) as sums[t] * exp(peaks[t]), with the peak the largest x so far."""
    x, d_y = (np.moveaxis(array.astype(np.float64), axis, 0) for array in (x, d_y))
    peaks, sums, d_x = np.zeros((3, *x.shape))
    for positions in walks_along(len(x), cu_seqlens, reverse):
        peak, total = np.full(x.shape[1:], -np.inf), np.zeros(x.shape[1:])
        for t in positions:
            peaks[t] = np.maximum(peak, x[t])
            sums[t] = total * _ratio(peak, peaks[t]) + _ratio(x[t], peaks[t])
            peak, total = peaks[t], sums[t]
        d_total = np.zeros(x.shape[1:])
        for t in reversed(positions):
            d_total = d_total * _ratio(peaks[t], peak) + d_y[t] / sums[t]
            d_x[t] = d_total * np.where(x[t] == -np.inf, 0, _ratio(x[t], peaks[t]))
            peak = peaks[t]
    return dict(x=np.moveaxis(d_x, 0, axis))


def _ratio(low: Array, high: Array) -> Array:
    """exp(low) / exp(high), and 1 for equal infinities."""
    return np.exp(np.where(low == high, 0, low - high))
