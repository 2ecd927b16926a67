"""Gated linear attention, as plain loops in double precision.

h = exp(g[t])[:, None] * h + outer(k[t], v[t])
o = scale * q[t] @ h
"""

import numpy as np

from ._heads import decays_of, for_each_head, for_each_key_head, outer, scale_of, vecmat
from ._sequences import filled, walks

Array = np.ndarray


def forward(
    q: Array,
    k: Array,
    v: Array,
    g: Array | None = None,
    *,
    scale: float | None = None,
    initial_state: Array | None = None,
    cu_seqlens: Array | None = None,
    lengths: Array | None = None,
    reverse: bool = False,
) -> tuple[Array, Array]:
    """Returns `(o, final_state)`. The arguments are those of `numba_rnn.gated_linear_attention`."""
    batch, time, heads, size = v.shape
    sequences = walks(batch, time, cu_seqlens, lengths, reverse)
    queries, keys, values = for_each_head(q, heads), for_each_head(k, heads), filled(v.shape, v)
    decays = decays_of(g, v)
    o = np.zeros(v.shape)
    h = filled((len(sequences), heads, k.shape[3], size), initial_state)
    for n, (row, positions) in enumerate(sequences):
        for t in positions:
            h[n] = decays[row, t] * h[n] + outer(keys[row, t], values[row, t])
            o[row, t] = scale_of(scale, q) * vecmat(queries[row, t], h[n])
    return o, h


def backward(
    d_o: Array | None,
    d_final_state: Array | None,
    q: Array,
    k: Array,
    v: Array,
    g: Array | None = None,
    *,
    scale: float | None = None,
    initial_state: Array | None = None,
    cu_seqlens: Array | None = None,
    lengths: Array | None = None,
    reverse: bool = False,
) -> dict[str, Array]:
    """The gradient of each array argument, by name. A cotangent of None is zeros."""
    batch, time, heads, size = v.shape
    sequences = walks(batch, time, cu_seqlens, lengths, reverse)
    queries, keys, values = for_each_head(q, heads), for_each_head(k, heads), filled(v.shape, v)
    decays = decays_of(g, v)
    d_reads = scale_of(scale, q) * filled(v.shape, d_o)
    start, d_h = (filled((len(sequences), heads, k.shape[3], size), each) for each in (initial_state, d_final_state))
    d_q, d_k, d_g, d_v = (np.zeros(array.shape) for array in (keys, keys, keys, v))

    for n, (row, positions) in enumerate(sequences):
        history = [start[n]]
        for t in positions:
            history.append(decays[row, t] * history[-1] + outer(keys[row, t], values[row, t]))
        for t in reversed(positions):
            d_q[row, t] = vecmat(d_reads[row, t], history.pop().mT)
            d_h[n] += outer(queries[row, t], d_reads[row, t])
            d_k[row, t] = vecmat(values[row, t], d_h[n].mT)
            d_v[row, t] = vecmat(keys[row, t], d_h[n])
            d_h[n] *= decays[row, t]
            d_g[row, t] = (d_h[n] * history[-1]).sum(2)

    gradients = dict(q=for_each_key_head(d_q, q.shape[2]), k=for_each_key_head(d_k, k.shape[2]), v=d_v)
    if g is not None:
        gradients["g"] = d_g if g.ndim == 4 else d_g.sum(3)
    if initial_state is not None:
        gradients["initial_state"] = d_h
    return gradients
