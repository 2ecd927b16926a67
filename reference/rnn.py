"""h[t] = tanh(h[t-1] @ weight + x[t]) for each head, as plain loops in double precision."""

import numpy as np

from ._sequences import filled, walks

Array = np.ndarray


def forward(
    x: Array,
    weight: Array,
    *,
    gradient_clipping: float | None = None,
    initial_state: Array | None = None,
    cu_seqlens: Array | None = None,
    lengths: Array | None = None,
    reverse: bool = False,
) -> tuple[Array, Array]:
    """Returns `(y, final_state)`. The arguments are those of `numba_rnn.rnn`."""
    heads = max(x.shape[2], len(weight))
    x, weight = _for_each_head(x, 2, heads), _for_each_head(weight, 0, heads)
    sequences = walks(len(x), x.shape[1], cu_seqlens, lengths, reverse)
    y, h = np.zeros_like(x), filled((len(sequences), *x.shape[2:]), initial_state)

    for sequence, (row, positions) in enumerate(sequences):
        for t in positions:
            y[row, t] = h[sequence] = np.tanh(np.einsum("hi,hij->hj", h[sequence], weight) + x[row, t])
    return y, h


def backward(
    d_y: Array | None,
    d_final_state: Array | None,
    x: Array,
    weight: Array,
    *,
    gradient_clipping: float | None = None,
    initial_state: Array | None = None,
    cu_seqlens: Array | None = None,
    lengths: Array | None = None,
    reverse: bool = False,
    y: Array | None = None,
) -> dict[str, Array]:
    """The gradient of each array argument, by name. A cotangent of None is zeros. Given `y`, only x's shape is read."""
    if y is None:
        y, _ = forward(x, weight, initial_state=initial_state, cu_seqlens=cu_seqlens, lengths=lengths, reverse=reverse)
    y, sequences = y.astype(np.float64), walks(len(x), x.shape[1], cu_seqlens, lengths, reverse)
    matrices, state_shape = _for_each_head(weight, 0, y.shape[2]), (len(sequences), *y.shape[2:])
    d_y, start, d_h = filled(y.shape, d_y), filled(state_shape, initial_state), filled(state_shape, d_final_state)
    d_x, d_weight = np.zeros_like(y), np.zeros_like(matrices)
    limit = np.inf if gradient_clipping is None else abs(gradient_clipping)

    for sequence, (row, positions) in enumerate(sequences):
        for step, t in reversed(list(enumerate(positions))):
            before = y[row, positions[step - 1]] if step else start[sequence]
            d_x[row, t] = np.clip(d_h[sequence] + d_y[row, t], -limit, limit) * (1 - y[row, t] ** 2)
            d_weight += np.einsum("hi,hj->hij", before, d_x[row, t])
            d_h[sequence] = np.einsum("hj,hij->hi", d_x[row, t], matrices)

    gradients = dict(x=_over_shared_heads(d_x, 2, x.shape[2]), weight=_over_shared_heads(d_weight, 0, len(weight)))
    return gradients if initial_state is None else gradients | dict(initial_state=d_h)


def _for_each_head(array: Array, axis: int, heads: int) -> Array:
    return np.repeat(array.astype(np.float64), heads // max(array.shape[axis], 1), axis)


def _over_shared_heads(gradient: Array, axis: int, count: int) -> Array:
    shape = gradient.shape
    return gradient.reshape(*shape[:axis], count, shape[axis] // max(count, 1), *shape[axis + 1 :]).sum(axis + 1)
