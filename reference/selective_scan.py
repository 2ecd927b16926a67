"""The selective scan of Mamba (Gu and Dao, 2023), as plain loops in double precision.

    dt = delta[t] + delta_bias, through softplus if asked
    h  = exp(dt * A) * h + dt * u[t] * B[t]
    y  = (sum over states of C[t] * h  +  D * u[t]) * silu(z[t])

With complex A the sum is replaced by twice its real part. The gradient of a complex number is, as in torch,
that of its real part plus i times that of its imaginary part.
"""

from typing import Any

import numpy as np

from ._sequences import walks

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
    initial_state: Array | None = None,
    cu_seqlens: Array | None = None,
    lengths: Array | None = None,
    reverse: bool = False,
) -> tuple[Array, Array]:
    """Returns `(y, final_state)`. The arguments are those of `numba_rnn.selective_scan`."""
    u, delta, A, B, C, D, z, delta_bias = map(_double, (u, delta, A, B, C, D, z, delta_bias))
    batch, time, channels = u.shape
    sequences = walks(batch, time, cu_seqlens, lengths, reverse)
    twice = 2 if np.iscomplexobj(A) else 1
    y, state = np.zeros(u.shape), _states(initial_state, len(sequences), A)

    for sequence, (row, positions) in enumerate(sequences):
        h = state[sequence]
        for t in positions:
            dt = _step_size(delta[row, t], delta_bias, delta_softplus)
            h = np.exp(dt[:, None] * A) * h + (dt * u[row, t])[:, None] * _at(B, row, t, channels)
            y[row, t] = twice * (_at(C, row, t, channels) * h).sum(1).real
            if D is not None:
                y[row, t] += D * u[row, t]
            if z is not None:
                y[row, t] *= z[row, t] * _sigmoid(z[row, t])
        state[sequence] = h
    return y, state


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
    initial_state: Array | None = None,
    cu_seqlens: Array | None = None,
    lengths: Array | None = None,
    reverse: bool = False,
) -> dict[str, Array]:
    """Returns the gradient of each array that was given, by name. A cotangent that is None counts as zeros."""
    u, delta, A, B, C, D, z, delta_bias = map(_double, (u, delta, A, B, C, D, z, delta_bias))
    batch, time, channels = u.shape
    sequences = walks(batch, time, cu_seqlens, lengths, reverse)
    twice = 2 if np.iscomplexobj(A) else 1
    given = dict(u=u, delta=delta, A=A, B=B, C=C, D=D, z=z, delta_bias=delta_bias, initial_state=_double(initial_state))
    d = {name: np.zeros(array.shape, array.dtype) for name, array in given.items() if array is not None}
    start, d_end = _states(initial_state, len(sequences), A), _states(d_final_state, len(sequences), A)

    for sequence, (row, positions) in enumerate(sequences):
        history = [start[sequence]]
        for t in positions:
            dt = _step_size(delta[row, t], delta_bias, delta_softplus)
            history.append(np.exp(dt[:, None] * A) * history[-1] + (dt * u[row, t])[:, None] * _at(B, row, t, channels))

        d_h = d_end[sequence]
        for t in reversed(positions):
            h, h_before = history.pop(), history[-1]
            B_t, C_t = _at(B, row, t, channels), _at(C, row, t, channels)
            dt = _step_size(delta[row, t], delta_bias, delta_softplus)

            d_out = np.zeros(channels) if d_y is None else _double(d_y[row, t])
            if z is not None:
                out = twice * (C_t * h).sum(1).real + (0 if D is None else D * u[row, t])
                sigmoid = _sigmoid(z[row, t])
                d["z"][row, t] = d_out * out * sigmoid * (1 + z[row, t] * (1 - sigmoid))
                d_out = d_out * z[row, t] * sigmoid
            if D is not None:
                d["D"] += d_out * u[row, t]
                d["u"][row, t] = d_out * D

            d_h = d_h + twice * d_out[:, None] * C_t.conj()
            _add_at(d["C"], row, t, twice * d_out[:, None] * h.conj())
            _add_at(d["B"], row, t, d_h * (dt * u[row, t])[:, None])
            d_drive = (d_h * B_t.conj()).sum(1).real
            d["u"][row, t] += d_drive * dt

            d_h = d_h * np.exp(dt[:, None] * A).conj()
            d_exponent = d_h * h_before.conj()
            d["A"] += d_exponent * dt[:, None]
            d_dt = d_drive * u[row, t] + (d_exponent * A.conj()).sum(1).real
            d["delta"][row, t] = d_dt * -np.expm1(-dt) if delta_softplus else d_dt  # softplus' = 1 - exp(-softplus)
            if delta_bias is not None:
                d["delta_bias"] += d["delta"][row, t]
        if initial_state is not None:
            d["initial_state"][sequence] = d_h if np.iscomplexobj(initial_state) else d_h.real
    return d


def _double(array: Any) -> Any:
    return None if array is None else array.astype(np.complex128 if np.iscomplexobj(array) else np.float64)


def _states(given: Array | None, count: int, A: Array) -> Array:
    return np.zeros((count, *A.shape), A.dtype) if given is None else given.astype(A.dtype)


def _softplus(x: Array) -> Array:
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


def _sigmoid(x: Array) -> Array:
    return np.exp(-_softplus(-x))


def _step_size(delta: Array, bias: Array | None, softplus: bool) -> Array:
    dt = delta if bias is None else delta + bias
    return _softplus(dt) if softplus else dt


def _at(matrix: Array, row: int, t: int, channels: int) -> Array:
    """B or C at one step, whichever its form, as (channels, states)."""
    if matrix.ndim == 2:
        return matrix
    groups = np.atleast_2d(matrix[row, t])
    return np.repeat(groups, channels // len(groups), axis=0)


def _add_at(gradient: Array, row: int, t: int, amount: Array) -> None:
    """The transpose of `_at`: adds a (channels, states) gradient to that of B or C."""
    amount = amount if np.iscomplexobj(gradient) else amount.real
    if gradient.ndim == 2:
        gradient += amount
    else:
        groups = np.atleast_2d(gradient[row, t])
        groups += amount.reshape(len(groups), len(amount) // len(groups), groups.shape[1]).sum(1)
