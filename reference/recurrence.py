"""Any cell, as plain loops in double precision: state = step(state, x[t], state[0] @ weight, parameters).

The step and its derivative are arguments. Each works on all units at once, and takes and gives tuples of arrays:

    step(state, x, r, p) -> (new_state, saved)
    step_backward(d_state, saved, x, p) -> (d_old_state, d_x, d_r, d_p)
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ._sequences import filled, walks

Array = np.ndarray


def forward(
    step: Callable[..., Any],
    x: Array,
    weight: Array | None = None,
    parameters: Array | None = None,
    *,
    initial_state: Sequence[Array | None],
    cu_seqlens: Array | None = None,
    lengths: Array | None = None,
    reverse: bool = False,
    tape: dict[tuple[int, int], Any] | None = None,
) -> tuple[Array, tuple[Array, ...]]:
    """Returns `(y, final_state)`. `initial_state` has an array or None for each part. `tape` is for `backward`."""
    batch, time, _, hidden = x.shape
    x, weight, p = _in_doubles(x, weight, parameters)
    sequences = walks(batch, time, cu_seqlens, lengths, reverse)
    y = np.zeros((batch, time, hidden))
    states = np.stack([filled((len(sequences), hidden), part) for part in initial_state], axis=1)

    for state, (row, positions) in zip(states, sequences, strict=True):
        for t in positions:
            h = state[0].reshape(weight.shape[1:3]).copy()
            r = np.einsum("hi,ghij->ghj", h, weight).reshape(len(weight), hidden)
            new_state, saved = step(tuple(state.copy()), tuple(x[row, t]), tuple(r), p)
            state[:] = _stacked(new_state, hidden)
            y[row, t] = state[0]
            if tape is not None:
                tape[row, t] = h, saved
    return y, tuple(states.swapaxes(0, 1))


def backward(
    step: Callable[..., Any],
    step_backward: Callable[..., Any],
    d_y: Array | None,
    d_final_state: Sequence[Array | None] | None,
    x: Array,
    weight: Array | None = None,
    parameters: Array | None = None,
    *,
    initial_state: Sequence[Array | None],
    cu_seqlens: Array | None = None,
    lengths: Array | None = None,
    reverse: bool = False,
) -> dict[str, Any]:
    """The gradient of each array argument, by name. A cotangent of None is zeros."""
    batch, time, _, hidden = x.shape
    tape: dict[tuple[int, int], Any] = {}
    layout: dict[str, Any] = dict(cu_seqlens=cu_seqlens, lengths=lengths, reverse=reverse)
    forward(step, x, weight, parameters, initial_state=initial_state, tape=tape, **layout)
    x, weight, p = _in_doubles(x, weight, parameters)
    sequences = walks(batch, time, **layout)
    d_y = filled((batch, time, hidden), d_y)
    d_parts = d_final_state or [None] * len(initial_state)
    d_states = np.stack([filled((len(sequences), hidden), part) for part in d_parts], axis=1)
    d_x, d_weight, d_parameters = np.zeros_like(x), np.zeros_like(weight), np.zeros((len(p), hidden))

    for d_state, (row, positions) in zip(d_states, sequences, strict=True):
        for t in reversed(positions):
            h, saved = tape[row, t]
            d_state[0] += d_y[row, t]
            found = step_backward(tuple(d_state), saved, tuple(x[row, t]), p)
            d_state[:], d_x[row, t], d_r, d_p = [_stacked(part, hidden) for part in found]
            d_r = d_r.reshape(weight.shape[:3])
            d_state[0] += np.einsum("ghj,ghij->hi", d_r, weight).ravel()
            d_weight += np.einsum("hi,ghj->ghij", h, d_r)
            d_parameters += d_p
    return dict(x=d_x, weight=d_weight, parameters=d_parameters, initial_state=tuple(d_states.swapaxes(0, 1)))


def _in_doubles(x: Array, weight: Array | None, parameters: Array | None) -> tuple[Array, Array, tuple[Array, ...]]:
    hidden = x.shape[3]
    weight = np.zeros((0, 1, hidden, hidden)) if weight is None else weight.astype(np.float64)
    return x.astype(np.float64), weight, () if parameters is None else tuple(parameters.astype(np.float64))


def _stacked(parts: Sequence[Any], hidden: int) -> Array:
    """A part may be a number."""
    return np.array([np.broadcast_to(part, hidden) for part in parts], np.float64).reshape(len(parts), hidden)
