"""Heads that share a key head, and what the attentions have in common."""

import numpy as np


def for_each_head(array: np.ndarray, heads: int) -> np.ndarray:
    """(batch, time, key heads, ·) in double precision, repeated for the adjacent heads that each serves."""
    return array.astype(np.float64).repeat(heads // max(array.shape[2], 1), axis=2)


def for_each_key_head(gradient: np.ndarray, key_heads: int) -> np.ndarray:
    """The gradient of `for_each_head`."""
    batch, time, heads, size = gradient.shape
    return gradient.reshape(batch, time, key_heads, heads // max(key_heads, 1), size).sum(3)


def decays_of(g: np.ndarray | None, v: np.ndarray) -> np.ndarray:
    """(batch, time, heads, keys or 1, 1), from a log decay in any of its three forms."""
    logs = np.zeros(v.shape[:3]) if g is None else g.astype(np.float64)
    return np.exp(logs[..., None, None] if logs.ndim == 3 else logs[..., None])


def scale_of(scale: float | None, q: np.ndarray) -> float:
    return max(q.shape[3], 1) ** -0.5 if scale is None else scale


def outer(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """For each head."""
    return left[:, :, None] * right[:, None, :]


def vecmat(vectors: np.ndarray, matrices: np.ndarray) -> np.ndarray:
    return (vectors[:, None, :] @ matrices)[:, 0]
