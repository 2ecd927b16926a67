"""The causal convolution of each channel, as plain loops in double precision.

y[t] = activation(bias + sum over j of weight[:, j] * x[t - (width - 1) + j])
"""

import numpy as np

from ._activations import sigmoid
from ._sequences import filled, walks

Array = np.ndarray


def forward(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    activation: str | None = None,
    initial_state: Array | None = None,
    cu_seqlens: Array | None = None,
    lengths: Array | None = None,
    reverse: bool = False,
) -> tuple[Array, Array]:
    """Returns `(y, final_state)`. The arguments are those of `numba_rnn.causal_conv1d`."""
    sequences = walks(len(x), x.shape[1], cu_seqlens, lengths, reverse)
    channels, width = weight.shape
    weight = filled(weight.shape, weight)
    bias = filled((channels,), bias)
    state = filled((len(sequences), channels, width - 1), initial_state)
    y = np.zeros(x.shape)

    for sequence, (row, positions) in enumerate(sequences):
        for t in positions:
            window = np.column_stack([state[sequence], x[row, t].astype(np.float64)])
            total = bias + (weight * window).sum(1)
            y[row, t] = total * sigmoid(total) if activation else total
            state[sequence] = window[:, 1:]
    return y, state


def backward(
    d_y: Array | None,
    d_final_state: Array | None,
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    activation: str | None = None,
    initial_state: Array | None = None,
    cu_seqlens: Array | None = None,
    lengths: Array | None = None,
    reverse: bool = False,
) -> dict[str, Array]:
    """The gradient of each array argument, by name. A cotangent of None is zeros."""
    sequences = walks(len(x), x.shape[1], cu_seqlens, lengths, reverse)
    channels, width = weight.shape
    weight = filled(weight.shape, weight)
    start = filled((len(sequences), channels, width - 1), initial_state)
    d_state = filled(start.shape, d_final_state)
    d_y = filled(x.shape, d_y)
    d_x = np.zeros(x.shape)
    d_weight = np.zeros(weight.shape)
    d_bias = np.zeros(channels)

    for sequence, (row, positions) in enumerate(sequences):
        inputs = np.column_stack([start[sequence], x[row, positions].astype(np.float64).T])
        for step, t in reversed(list(enumerate(positions))):
            window = inputs[:, step : step + width]
            total = filled((channels,), bias) + (weight * window).sum(1)
            slope = sigmoid(total) * (1 + total * sigmoid(-total)) if activation else 1
            d_total = d_y[row, t] * slope
            d_bias += d_total
            d_weight += d_total[:, None] * window
            d_window = d_total[:, None] * weight
            d_window[:, 1:] += d_state[sequence]
            d_x[row, t] = d_window[:, -1]
            d_state[sequence] = d_window[:, :-1]

    gradients = dict(x=d_x, weight=d_weight) | ({} if bias is None else dict(bias=d_bias))
    return gradients if initial_state is None else gradients | dict(initial_state=d_state)
