"""Mamba-2's scan, as plain loops in double precision.

dt = delta[t] + delta_bias, through softplus if asked, then clamped to delta_limit if given
h  = exp(dt * A) * h + dt * outer(u[t], B[t])
y  = (h @ C[t] + D * u[t]) * silu(z[t])
"""

import numpy as np

from ._activations import sigmoid
from ._heads import for_each_head, for_each_key_head, outer, vecmat
from ._sequences import filled, walks

Array = np.ndarray


def forward(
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
    delta_limit: tuple[float, float] | None = None,
    initial_state: Array | None = None,
    cu_seqlens: Array | None = None,
    lengths: Array | None = None,
    reverse: bool = False,
) -> tuple[Array, Array]:
    """Returns `(y, final_state)`. The arguments are those of `numba_rnn.ssd`."""
    batch, time, heads, size = u.shape
    sequences = walks(batch, time, cu_seqlens, lengths, reverse)
    x, rates, skip = filled(u.shape, u), filled(A.shape, A), _skip(D, heads)
    writes, reads = for_each_head(B, heads), for_each_head(C, heads)
    y = np.zeros(u.shape)
    h = filled((len(sequences), heads, size, B.shape[3]), initial_state)
    for n, (row, positions) in enumerate(sequences):
        for t in positions:
            dt, _ = _step_size(delta[row, t], delta_bias, delta_softplus, delta_limit)
            h[n] = np.exp(dt * rates)[:, None, None] * h[n] + outer(dt[:, None] * x[row, t], writes[row, t])
            y[row, t] = vecmat(reads[row, t], h[n].mT) + skip * x[row, t]
            if z is not None:
                gate = z[row, t].astype(np.float64)
                y[row, t] *= gate * sigmoid(gate)
    return y, h


def backward(
    d_y: Array | None,
    d_final_state: Array | None,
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
    delta_limit: tuple[float, float] | None = None,
    initial_state: Array | None = None,
    cu_seqlens: Array | None = None,
    lengths: Array | None = None,
    reverse: bool = False,
) -> dict[str, Array]:
    """The gradient of each array argument, by name. A cotangent of None is zeros."""
    batch, time, heads, size = u.shape
    sequences = walks(batch, time, cu_seqlens, lengths, reverse)
    x, rates, skip, d_y = filled(u.shape, u), filled(A.shape, A), _skip(D, heads), filled(u.shape, d_y)
    writes, reads = for_each_head(B, heads), for_each_head(C, heads)
    start, d_h = (filled((len(sequences), heads, size, B.shape[3]), each) for each in (initial_state, d_final_state))
    d_u, d_z, d_delta, d_A, d_B, d_C = (np.zeros(array.shape) for array in (u, u, delta, A, writes, reads))
    d_D = np.zeros((heads, size))

    for n, (row, positions) in enumerate(sequences):
        h, history = start[n], []
        for t in positions:
            dt, slope = _step_size(delta[row, t], delta_bias, delta_softplus, delta_limit)
            decay = np.exp(dt * rates)[:, None, None]
            decayed = decay * h
            h = decayed + outer(dt[:, None] * x[row, t], writes[row, t])
            history.append((dt, slope, decay, decayed, h))
        for t in reversed(positions):
            dt, slope, decay, decayed, h = history.pop()
            d_out = d_y[row, t]
            if z is not None:
                gate = z[row, t].astype(np.float64)
                out = vecmat(reads[row, t], h.mT) + skip * x[row, t]
                d_z[row, t] = d_out * out * sigmoid(gate) * (1 + gate * sigmoid(-gate))
                d_out = d_out * gate * sigmoid(gate)
            d_D += d_out * x[row, t]
            d_C[row, t] = vecmat(d_out, h)
            d_h[n] += outer(d_out, reads[row, t])
            d_written = vecmat(writes[row, t], d_h[n].mT)
            d_u[row, t] = dt[:, None] * d_written + skip * d_out
            d_B[row, t] = vecmat(dt[:, None] * x[row, t], d_h[n])
            d_log_decay = (d_h[n] * decayed).sum((1, 2))
            d_A += dt * d_log_decay
            d_delta[row, t] = slope * (rates * d_log_decay + (d_written * x[row, t]).sum(1))
            d_h[n] *= decay

    groups = B.shape[2]
    gradients = dict(u=d_u, delta=d_delta, A=d_A, B=for_each_key_head(d_B, groups), C=for_each_key_head(d_C, groups))
    if D is not None:
        gradients["D"] = d_D if D.ndim == 2 else d_D.sum(1)
    if z is not None:
        gradients["z"] = d_z
    if delta_bias is not None:
        gradients["delta_bias"] = d_delta.sum((0, 1))
    if initial_state is not None:
        gradients["initial_state"] = d_h
    return gradients


def _skip(D: Array | None, heads: int) -> Array:
    values = filled((heads,), D)
    return values if values.ndim == 2 else values[:, None]


def _step_size(
    delta: Array, bias: Array | None, softplus: bool, limit: tuple[float, float] | None
) -> tuple[Array, Array]:
    """dt, and its derivative."""
    raw = delta.astype(np.float64) + filled(delta.shape, bias)
    dt, slope = (np.logaddexp(0, raw), sigmoid(raw)) if softplus else (raw, np.ones_like(raw))
    low, high = limit or (-np.inf, np.inf)
    return dt.clip(low, high), np.where((dt < low) | (dt > high), 0, slope)
