"""The event-based GRU, as plain loops in double precision.

pz, pr, pg = split(x[t] @ kernel + bias);  qz, qr, qg = split(y @ recurrent_kernel + recurrent_bias)
z = sigmoid(pz + qz);  r = sigmoid(pr + qr);  g = tanh(pg + r * qg)
c = h + m * (1 - z) * (g - h);  o = c > thr
y = o * c;  h = c - o * thr;  trace = 0.9 * trace + 0.1 * y
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ._activations import sigmoid
from ._sequences import filled, walks

Array = np.ndarray
Parts = Sequence[Array | None] | None
# Another computation's `output_gate`, and a margin. That gate decides for each unit within the margin of its threshold.
Ties = tuple[Array, float] | None


class _Step(NamedTuple):
    before: tuple[Array, Array, Array]
    z: Array
    r: Array
    g: Array
    qg: Array
    c: Array
    o: Array
    after: tuple[Array, Array, Array]


def forward(
    x: Array,
    kernel: Array,
    recurrent_kernel: Array,
    bias: Array,
    recurrent_bias: Array,
    thr: Array,
    *,
    dampening_factor: float = 0.7,
    pseudo_derivative_support: float = 1.0,
    max_grad_norm: float | None = None,
    zoneout: float = 0.0,
    zoneout_mask: Array | None = None,
    initial_state: Parts = None,
    cu_seqlens: Array | None = None,
    lengths: Array | None = None,
    reverse: bool = False,
    ties: Ties = None,
) -> tuple[tuple[Array, ...], tuple[Array, ...]]:
    """Returns `((y, h, output_gate, trace), (y, h, trace))`. It takes `ties`, and what `numba_rnn.egru` does."""
    sequences, shape = walks(len(x), x.shape[1], cu_seqlens, lengths, reverse), (*x.shape[:2], len(thr))
    weights = [array.astype(np.float64) for array in (kernel, recurrent_kernel, bias, recurrent_bias, thr)]
    outputs, state = np.zeros((4, *shape)), _filled(3, (len(sequences), len(thr)), initial_state)
    m = _updating(shape, zoneout, zoneout_mask)

    for sequence, (row, positions) in enumerate(sequences):
        for t, step in zip(positions, _steps(x, weights, m, ties, row, positions, state[:, sequence]), strict=True):
            y, h, trace = state[:, sequence] = step.after
            outputs[:, row, t] = y, h, step.o, trace
    return tuple(outputs), tuple(state)


def backward(
    d_outputs: Parts,
    d_final_state: Parts,
    x: Array,
    kernel: Array,
    recurrent_kernel: Array,
    bias: Array,
    recurrent_bias: Array,
    thr: Array,
    *,
    dampening_factor: float = 0.7,
    pseudo_derivative_support: float = 1.0,
    max_grad_norm: float | None = None,
    zoneout: float = 0.0,
    zoneout_mask: Array | None = None,
    initial_state: Parts = None,
    cu_seqlens: Array | None = None,
    lengths: Array | None = None,
    reverse: bool = False,
    ties: Ties = None,
) -> dict[str, Any]:
    """The gradient of each array argument but the mask, by name. A cotangent of None is zeros.

    The step function's derivative is replaced by a triangle. The result also holds `P` and `Q`, the gradients of the
    input's and the state's projections, (batch, time, 3 * hidden); and `clipping_factor`.
    """
    sequences, shape = walks(len(x), x.shape[1], cu_seqlens, lengths, reverse), (*x.shape[:2], len(thr))
    weights = [array.astype(np.float64) for array in (kernel, recurrent_kernel, bias, recurrent_bias, thr)]
    start, d_state = (_filled(3, (len(sequences), len(thr)), parts) for parts in (initial_state, d_final_state))
    (d_y, d_h, d_o, d_trace), m = _filled(4, shape, d_outputs), _updating(shape, zoneout, zoneout_mask)
    (W, R, _, _, thr), (P, Q) = weights, np.zeros((2, *shape[:2], 3 * len(thr)))
    inputs, y_before, d_thr = np.zeros(x.shape), np.zeros(shape), np.zeros(len(thr))

    for sequence, (row, positions) in enumerate(sequences):
        steps = list(_steps(x, weights, m, ties, row, positions, start[:, sequence]))
        next_y, next_h, next_trace = d_state[:, sequence]
        for t, ((y, h, _), z, r, g, qg, c, o, _) in zip(reversed(positions), reversed(steps), strict=True):
            E = d_trace[row, t] + next_trace
            Y, S = d_y[row, t] + next_y + 0.1 * E, d_h[row, t] + next_h
            triangle = dampening_factor * np.maximum(0, 1 - pseudo_derivative_support * abs(c - thr))
            V = triangle * (d_o[row, t] + c * Y - thr * S)
            C = o * Y + S + V
            U = m[row, t] * C
            Az, Ag = U * (h - g) * z * (1 - z), U * (1 - z) * (1 - g * g)
            Ar = Ag * qg * r * (1 - r)
            P[row, t], Q[row, t] = np.concatenate([Az, Ar, Ag]), np.concatenate([Az, Ar, r * Ag])
            next_y, next_h, next_trace = Q[row, t] @ R.T, C - (1 - z) * U, 0.9 * E
            inputs[row, t], y_before[row, t] = x[row, t], y
            d_thr -= V + o * S
        d_state[:, sequence] = next_y, next_h, next_trace

    every_step = (0, 1), (0, 1)
    counted = dict(kernel=np.tensordot(inputs, P, every_step), recurrent_kernel=np.tensordot(y_before, Q, every_step))
    counted |= dict(bias=P.sum((0, 1)), recurrent_bias=Q.sum((0, 1)), thr=d_thr)
    norm = np.sqrt(sum((gradient**2).sum() for gradient in (*counted.values(), d_state[0])))
    factor = np.minimum(max_grad_norm / (norm + 1e-6), 1) if max_grad_norm and max_grad_norm > 0 else 1.0

    found: dict[str, Any] = dict(x=P @ W.T) | {name: factor * gradient for name, gradient in counted.items()}
    if initial_state is not None:
        parts = zip(initial_state, d_state, strict=True)
        found["initial_state"] = tuple(None if given is None else factor * gradient for given, gradient in parts)
    return found | dict(P=P, Q=Q, clipping_factor=float(factor))


def _steps(
    x: Array, weights: list[Array], m: Array, ties: Ties, row: int, positions: range, start: Array
) -> Iterator[_Step]:
    (W, R, bias, recurrent_bias, thr), (y, h, trace) = weights, start.copy()
    for t in positions:
        pz, pr, pg = np.split(x[row, t].astype(np.float64) @ W + bias, 3)
        qz, qr, qg = np.split(y @ R + recurrent_bias, 3)
        z, r = sigmoid(pz + qz), sigmoid(pr + qr)
        g = np.tanh(pg + r * qg)
        c = h + m[row, t] * (1 - z) * (g - h)
        o = c > thr
        if ties is not None:
            o = np.where(abs(c - thr) < ties[1], ties[0][row, t] != 0, o)
        after = o * c, c - o * thr, 0.9 * trace + 0.1 * o * c
        yield _Step((y, h, trace), z, r, g, qg, c, o, after)
        y, h, trace = after


def _updating(shape: tuple[int, ...], zoneout: float, mask: Array | None) -> Array:
    return np.broadcast_to(1 - zoneout, shape) if mask is None else mask.astype(np.float64)


def _filled(count: int, shape: tuple[int, ...], parts: Parts) -> Array:
    return np.stack([filled(shape, part) for part in parts or [None] * count])
