"""The gated delta rule, as plain loops in double precision.

h = exp(g[t])[:, None] * h
h = h + outer(k[t], beta[t] * (v[t] - k[t] @ h))
o = scale * q[t] @ h
"""

import numpy as np

from ._heads import decays_of, for_each_head, for_each_key_head, outer, scale_of, vecmat
from ._sequences import filled, walks

Array = np.ndarray
EPSILON = 1e-6


def forward(
    q: Array,
    k: Array,
    v: Array,
    g: Array | None,
    beta: Array,
    *,
    scale: float | None = None,
    normalize_qk: bool = False,
    initial_state: Array | None = None,
    cu_seqlens: Array | None = None,
    lengths: Array | None = None,
    reverse: bool = False,
) -> tuple[Array, Array]:
    """Returns `(o, final_state)`. The arguments are those of `numba_rnn.gated_delta_rule`."""
    batch, time, heads, size = v.shape
    sequences = walks(batch, time, cu_seqlens, lengths, reverse)
    queries, keys = (_normalized(for_each_head(x, heads), normalize_qk)[0] for x in (q, k))
    values, strengths, decays = filled(v.shape, v), filled(beta.shape, beta)[..., None], decays_of(g, v)
    o = np.zeros(v.shape)
    h = filled((len(sequences), heads, k.shape[3], size), initial_state)
    for n, (row, positions) in enumerate(sequences):
        for t in positions:
            h[n] *= decays[row, t]
            error = values[row, t] - vecmat(keys[row, t], h[n])
            h[n] += outer(keys[row, t], strengths[row, t] * error)
            o[row, t] = scale_of(scale, q) * vecmat(queries[row, t], h[n])
    return o, h


def backward(
    d_o: Array | None,
    d_final_state: Array | None,
    q: Array,
    k: Array,
    v: Array,
    g: Array | None,
    beta: Array,
    *,
    scale: float | None = None,
    normalize_qk: bool = False,
    initial_state: Array | None = None,
    cu_seqlens: Array | None = None,
    lengths: Array | None = None,
    reverse: bool = False,
) -> dict[str, Array]:
    """The gradient of each array argument, by name. A cotangent of None is zeros."""
    batch, time, heads, size = v.shape
    sequences = walks(batch, time, cu_seqlens, lengths, reverse)
    (queries, query_norms), (keys, key_norms) = (_normalized(for_each_head(x, heads), normalize_qk) for x in (q, k))
    values, strengths, decays = filled(v.shape, v), filled(beta.shape, beta)[..., None], decays_of(g, v)
    d_reads = scale_of(scale, q) * filled(v.shape, d_o)
    start, d_h = (filled((len(sequences), heads, k.shape[3], size), each) for each in (initial_state, d_final_state))
    d_q, d_k, d_g, d_v, d_beta = (np.zeros(array.shape) for array in (keys, keys, keys, v, beta))

    for n, (row, positions) in enumerate(sequences):
        h, history = start[n], []
        for t in positions:
            decayed = decays[row, t] * h
            error = values[row, t] - vecmat(keys[row, t], decayed)
            h = decayed + outer(keys[row, t], strengths[row, t] * error)
            history.append((decayed, error, h))
        for t in reversed(positions):
            decayed, error, h = history.pop()
            d_query = vecmat(d_reads[row, t], h.mT)
            d_h[n] += outer(queries[row, t], d_reads[row, t])
            d_written = vecmat(keys[row, t], d_h[n])
            d_beta[row, t] = (d_written * error).sum(1)
            d_v[row, t] = d_error = strengths[row, t] * d_written
            d_key = vecmat(strengths[row, t] * error, d_h[n].mT) - vecmat(d_error, decayed.mT)
            d_h[n] -= outer(keys[row, t], d_error)
            d_g[row, t] = (d_h[n] * decayed).sum(2)
            d_h[n] *= decays[row, t]
            d_q[row, t] = _through_norm(d_query, queries[row, t], query_norms[row, t]) if normalize_qk else d_query
            d_k[row, t] = _through_norm(d_key, keys[row, t], key_norms[row, t]) if normalize_qk else d_key

    gradients = dict(q=for_each_key_head(d_q, q.shape[2]), k=for_each_key_head(d_k, k.shape[2]), v=d_v, beta=d_beta)
    if g is not None:
        gradients["g"] = d_g if g.ndim == 4 else d_g.sum(3)
    if initial_state is not None:
        gradients["initial_state"] = d_h
    return gradients


def _normalized(x: Array, wanted: bool) -> tuple[Array, Array]:
    norms = np.sqrt((x**2).sum(3, keepdims=True) + EPSILON)
    return x / norms if wanted else x, norms


def _through_norm(gradient: Array, normalized: Array, norms: Array) -> Array:
    return (gradient - normalized * (normalized * gradient).sum(1, keepdims=True)) / norms
