"""h[t] = a[t] * h[t-1] + x[t], real or complex, as plain loops in double precision.

The gradient of a complex number is, as in torch, that of its real part plus i times that of its imaginary part.
"""

from typing import Any

import numpy as np

from ._sequences import walks

Array = np.ndarray


def forward(
    a: Array,
    x: Array,
    *,
    initial_state: Array | None = None,
    cu_seqlens: Array | None = None,
    lengths: Array | None = None,
    reverse: bool = False,
) -> tuple[Array, Array]:
    """Returns `(h, final_state)`. The arguments are those of `numba_rnn.linear_scan`."""
    number = (
        np.complex128
        if any(np.iscomplexobj(given) for given in (a, x, initial_state) if given is not None)
        else np.float64
    )
    a, x = np.broadcast_to(a.astype(number), x.shape), x.astype(number)
    sequences = walks(len(x), x.shape[1], cu_seqlens, lengths, reverse)
    h, state = np.zeros_like(x), _filled((len(sequences), *x.shape[2:]), number, initial_state)

    for sequence, (row, positions) in enumerate(sequences):
        for t in positions:
            h[row, t] = state[sequence] = a[row, t] * state[sequence] + x[row, t]
    return h, state


def backward(
    d_h: Array | None,
    d_final_state: Array | None,
    a: Array,
    x: Array,
    *,
    initial_state: Array | None = None,
    cu_seqlens: Array | None = None,
    lengths: Array | None = None,
    reverse: bool = False,
) -> dict[str, Array]:
    """The gradient of each array argument, by name. A cotangent of None is zeros."""
    h, state = forward(a, x, initial_state=initial_state, cu_seqlens=cu_seqlens, lengths=lengths, reverse=reverse)
    gates, d_h = _filled(h.shape, h.dtype, a), _filled(h.shape, h.dtype, d_h)
    start, d_state = _filled(state.shape, h.dtype, initial_state), _filled(state.shape, h.dtype, d_final_state)
    d_a, d_x = np.zeros_like(h), np.zeros_like(h)

    for sequence, (row, positions) in enumerate(walks(len(x), x.shape[1], cu_seqlens, lengths, reverse)):
        for step, t in reversed(list(enumerate(positions))):
            before = h[row, positions[step - 1]] if step else start[sequence]
            d_x[row, t] = d_state[sequence] + d_h[row, t]
            d_a[row, t] = d_x[row, t] * np.conj(before)
            d_state[sequence] = d_x[row, t] * np.conj(gates[row, t])

    shared = tuple(axis for axis, size in enumerate((1,) * (x.ndim - a.ndim) + a.shape) if size == 1)
    pairs = dict(a=(a, d_a.sum(shared).reshape(a.shape)), x=(x, d_x), initial_state=(initial_state, d_state))
    return {name: d if np.iscomplexobj(given) else d.real for name, (given, d) in pairs.items() if given is not None}


def _filled(shape: tuple[int, ...], number: Any, values: Array | None) -> Array:
    return np.zeros(shape, number) if values is None else np.broadcast_to(values.astype(number), shape).copy()
