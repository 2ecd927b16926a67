"""Recurrences with a matrix of state, as steps for `numba_rnn.scan`. None has a kernel of its own.

Each is called as `scan(step, state, *inputs)`, on any kind of array, and can be called from a step of your own. The
shapes here are those of one step. The matrix `h` is (batch, heads, keys, values), and queries are not scaled.
"""

from typing import Any as _Any

from . import math as _math

__all__ = ["delta_product", "gated_deltanet2", "m2rnn", "mamba3", "mlstm", "outer", "read", "rotate", "rwkv7"]

_Pair = tuple[_Any, _Any]


def outer(k: _Any, v: _Any) -> _Any:
    """(..., keys, values), from (..., keys) and (..., values)."""
    return k[..., :, None] * v[..., None, :]


def read(q: _Any, h: _Any) -> _Any:
    """`q @ h` for each head."""
    return (q[..., None] * h).sum(-2)


def rwkv7(h: _Any, r: _Any, w: _Any, k: _Any, v: _Any, a: _Any, b: _Any) -> _Pair:
    """RWKV-7 (Peng et al., 2025). `w` is a log decay for each key, and `a` reads the state before that decay."""
    h = _math.exp(w)[..., None] * h + outer(b, read(a, h)) + outer(k, v)
    return read(r, h), h


def gated_deltanet2(h: _Any, q: _Any, k: _Any, v: _Any, g: _Any, b: _Any, w: _Any) -> _Pair:
    """Gated DeltaNet-2 (Hatamizadeh et al., 2026).

    Each key has a log decay `g` and an erase gate `b`, and each value a write gate `w`.
    """
    h = _math.exp(g)[..., None] * h
    h = h + outer(k, w * v - read(b * k, h))
    return read(q, h), h


def delta_product(h: _Any, q: _Any, k: _Any, v: _Any, beta: _Any, g: _Any = None) -> _Pair:
    """DeltaProduct (Siems et al., 2025): a log decay `g` for each head, and several writes of the delta rule.

    `k`, `v` and `beta` have an axis of writes before that of the heads.
    """
    h = h if g is None else _math.exp(g)[..., None, None] * h
    for i in range(k.shape[1]):
        h = h + outer(k[:, i], beta[:, i, :, None] * (v[:, i] - read(k[:, i], h)))
    return read(q, h), h


def mlstm(state: _Any, q: _Any, k: _Any, v: _Any, i: _Any, f: _Any, eps: float = 0) -> _Pair:
    """xLSTM's matrix cell (Beck et al., 2024). `i` and `f` are each head's gates, before their exp and sigmoid.

    The state is `(h, n, m)`: the matrix, its normaliser (batch, heads, keys), and the logarithm (batch, heads) of a
    factor that is taken out of both.
    """
    h, n, m = state
    kept = _math.logsigmoid(f) + m
    m = _math.maximum(kept, i)
    forget, write = _math.exp(kept - m)[..., None], _math.exp(i - m)[..., None]
    h = forget[..., None] * h + outer(k, write * v)
    n = forget * n + write * k
    scale = _math.maximum(abs((q * n).sum(-1)), _math.exp(-m)) + eps
    return read(q, h) / scale[..., None], (h, n, m)


def m2rnn(h: _Any, q: _Any, k: _Any, v: _Any, f: _Any, *, weight: _Any) -> _Pair:
    """M2RNN (Mishra et al., 2026): a matrix through a tanh, so it runs step by step.

    `f` is each head's forget gate, from 0 to 1. Give `weight`, (heads, values, values), in `parameters`.
    """
    f = f[..., None, None]
    h = f * h + (1 - f) * _math.tanh(h @ weight + outer(k, v))
    return read(q, h), h


def rotate(x: _Any, angles: _Any) -> _Any:
    """With n angles, angle i turns entries i and n + i of the last axis. The entries after those stay."""
    n, cos, sin = angles.shape[-1], _math.cos(angles), _math.sin(angles)
    one, other = x[..., :n], x[..., n : 2 * n]
    return _math.concatenate([one * cos - other * sin, one * sin + other * cos, x[..., 2 * n :]], -1)


def mamba3(state: _Any, C: _Any, B: _Any, x: _Any, g: _Any, turn: _Any, now: _Any, later: _Any) -> _Pair:
    """Mamba-3 (Lahoti et al., 2026). `C`, `B`, `x` and the output are (batch, heads, rank, ...); SISO has rank 1.

    The state is `(angles, h)`. The angles grow by `turn`, and each head has a log decay `g`. The trapezoid rule counts
    a write with the weight `now` at its own step, and `later` at the next. So `h` takes both at once, and the second is
    left out of this step's output.
    """
    angles, h = state
    angles = angles + turn
    q, k = rotate(C, angles[:, :, None]), rotate(B, angles[:, :, None])
    h = _math.exp(g)[..., None, None] * h
    for r in range(x.shape[2]):
        h = h + outer(k[:, :, r], (now + later)[..., None] * x[:, :, r])
    scores = (C[:, :, :, None] * B[:, :, None]).sum(-1)  # turning both changes none
    early = read(later[..., None, None] * scores, x[:, :, None])
    return read(q, h[:, :, None]) - early, (angles, h)
