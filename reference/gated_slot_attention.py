"""Gated slot attention, as plain loops in double precision.

hk = hk * exp(g[t])[None, :] + outer(k[t], s[t])
hv = hv * exp(g[t])[:, None] + outer(s[t], v[t])
o  = softmax(scale * q[t] @ hk) @ hv
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from . import logcumsumexp, softmax
from ._heads import scale_of
from ._sequences import filled, walks

Array = np.ndarray
State = Sequence[Array | None] | None


def forward(
    q: Array,
    k: Array,
    v: Array,
    s: Array,
    g: Array | None = None,
    *,
    scale: float | None = None,
    initial_state: State = None,
    cu_seqlens: Array | None = None,
    lengths: Array | None = None,
    reverse: bool = False,
) -> tuple[Array, tuple[Array, Array]]:
    """Returns `(o, (hk, hv))`. The arguments are those of `numba_rnn.gated_slot_attention`."""
    sequences = walks(len(q), q.shape[1], cu_seqlens, lengths, reverse)
    o, (hk, hv) = np.zeros((*q.shape[:3], v.shape[3])), _states(len(sequences), k, v, s, initial_state)
    queries = _by_head(q, k) * scale_of(scale, q)

    for sequence, (row, positions) in enumerate(sequences):
        written = _along(row, positions, k, v, s, g)
        for t, (new_hk, new_hv) in zip(positions, _history(hk[sequence], hv[sequence], *written), strict=True):
            hk[sequence], hv[sequence] = new_hk, new_hv
            o[row, t] = (softmax.forward(queries[row, t] @ new_hk) @ new_hv).reshape(o.shape[2:])
    return o, (hk, hv)


def backward(
    d_o: Array | None,
    d_final_state: State,
    q: Array,
    k: Array,
    v: Array,
    s: Array,
    g: Array | None = None,
    *,
    scale: float | None = None,
    initial_state: State = None,
    cu_seqlens: Array | None = None,
    lengths: Array | None = None,
    reverse: bool = False,
) -> dict[str, Any]:
    """The gradient of each array argument, by name; that of `initial_state` is a pair. A cotangent of None is zeros."""
    sequences, scale = walks(len(q), q.shape[1], cu_seqlens, lengths, reverse), scale_of(scale, q)
    start, (d_hk, d_hv) = (_states(len(sequences), k, v, s, state) for state in (initial_state, d_final_state))
    queries, d_o = _by_head(q, k) * scale, _by_head(filled((*q.shape[:3], v.shape[3]), d_o), k)
    d_q, d_k, d_v, d_s, d_g = (np.zeros(array.shape) for array in (q, k, v, s, s))

    for sequence, (row, positions) in enumerate(sequences):
        first, (keys, values, weights, gates) = (
            (start[0][sequence], start[1][sequence]),
            _along(row, positions, k, v, s, g),
        )
        history = [first, *_history(*first, keys, values, weights, gates)]
        for step, t in reversed(list(enumerate(positions))):
            (old_hk, old_hv), (hk, hv), decay = history[step], history[step + 1], np.exp(gates[step])
            scores = queries[row, t] @ hk
            d_scores = softmax.backward(d_o[row, t] @ hv.mT, scores)["x"]
            d_q[row, t] = (scale * d_scores @ hk.mT).reshape(q.shape[2:])
            d_hk[sequence] += queries[row, t].mT @ d_scores
            d_hv[sequence] += softmax.forward(scores).mT @ d_o[row, t]
            d_k[row, t] = (d_hk[sequence] * weights[step][:, None, :]).sum(2)
            d_v[row, t] = (d_hv[sequence] * weights[step][:, :, None]).sum(1)
            d_s[row, t] = (d_hk[sequence] * keys[step][:, :, None]).sum(1) + (
                d_hv[sequence] * values[step][:, None, :]
            ).sum(2)
            d_g[row, t] = decay * ((d_hk[sequence] * old_hk).sum(1) + (d_hv[sequence] * old_hv).sum(2))
            d_hk[sequence] *= decay[:, None, :]
            d_hv[sequence] *= decay[:, :, None]
        if g is None:
            direct = d_s[row, positions] * weights
            d_gates = np.where(_begun(s[row, positions]), d_g[row, positions], 0)
            d_totals = -direct - d_gates
            d_totals[:-1] += d_gates[1:]
            d_s[row, positions] = direct + logcumsumexp.backward(d_totals, _finite(s[row, positions]), 0)["x"]

    gradients: dict[str, Any] = dict(q=d_q, k=d_k, v=d_v, s=d_s) | ({} if g is None else dict(g=d_g))
    if initial_state is not None:
        gradients["initial_state"] = tuple(
            None if given is None else d for given, d in zip(initial_state, (d_hk, d_hv), strict=True)
        )
    return gradients


def _history(hk: Array, hv: Array, *steps: Array) -> Iterator[tuple[Array, Array]]:
    """The states of all heads after each step."""
    for k, v, s, g in zip(*steps, strict=True):
        hk = hk * np.exp(g)[:, None, :] + k[:, :, None] * s[:, None, :]
        hv = hv * np.exp(g)[:, :, None] + s[:, :, None] * v[:, None, :]
        yield hk, hv


def _along(row: int, positions: range, k: Array, v: Array, s: Array, g: Array | None) -> tuple[Array, ...]:
    """One sequence's k, v, s and g, in the order of its steps."""
    k, v, s = (array[row, positions].astype(np.float64) for array in (k, v, s))
    if g is not None:
        return k, v, s, g[row, positions].astype(np.float64)
    totals = logcumsumexp.forward(_finite(s), 0)
    gates = np.where(_begun(s), np.roll(totals, 1, 0) - totals, 0)
    return k, v, np.exp(s - totals), gates


def _finite(s: Array) -> Array:
    return np.maximum(s.astype(np.float64), -1e300)


def _begun(s: Array) -> Array:
    """Whether an earlier step has written to the slot: one whose s is -inf writes nothing."""
    writes = s != -np.inf
    return writes.cumsum(0) > writes


def _by_head(array: Array, k: Array) -> Array:
    """Splits the query heads into (heads, group)."""
    batch, time, query_heads, size = array.shape
    return array.astype(np.float64).reshape(batch, time, k.shape[2], query_heads // max(k.shape[2], 1), size)


def _states(seqs: int, k: Array, v: Array, s: Array, given: State) -> tuple[Array, Array]:
    (hk, hv), (heads, keys), slots = given or (None, None), k.shape[2:], s.shape[3]
    return filled((seqs, heads, keys, slots), hk), filled((seqs, heads, slots, v.shape[3]), hv)
