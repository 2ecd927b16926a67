"""The small cases of `scan` in `numba-rnn check`. They need no torch."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .. import scan, steps, vjp
from .accuracy import Deviation, deviation, flat, mapped, to_gpu, to_host

_STATE = 1, 2, 6, 5  # (batch, heads, keys, values)
_TIME = 7


def _uniform(rng: np.random.Generator, low: float, high: float, *shape: int) -> np.ndarray:
    return rng.uniform(low, high, shape).astype(np.float32)


def _rwkv7(rng: np.random.Generator) -> tuple[Any, ...]:
    batch, heads, keys, values = _STATE
    r, k, a, b = _uniform(rng, -0.5, 0.5, 4, batch, _TIME, heads, keys)
    w = _uniform(rng, -1, 0, batch, _TIME, heads, keys)
    v = _uniform(rng, -1, 1, batch, _TIME, heads, values)
    return steps.rwkv7, (r, w, k, v, a, b), {}


def _m2rnn(rng: np.random.Generator) -> tuple[Any, ...]:
    batch, heads, keys, values = _STATE
    q, k = _uniform(rng, -1, 1, 2, batch, _TIME, heads, keys)
    v = _uniform(rng, -1, 1, batch, _TIME, heads, values)
    f = _uniform(rng, 0, 1, batch, _TIME, heads)
    return steps.m2rnn, (q, k, v, f), dict(weight=_uniform(rng, -0.5, 0.5, heads, values, values))


# A step for each of the algorithms that no op has. The linear scan and the persistent loop are checked as ops.
STEPS: dict[str, Callable[[np.random.Generator], tuple[Any, ...]]] = dict(chunked=_rwkv7, sequential=_m2rnn)


def compare_step(algorithm: str, backend: str) -> list[Deviation]:
    """How far each output and gradient on a back end is from the reference's."""
    rng = np.random.default_rng(0)
    step, inputs, parameters = STEPS[algorithm](rng)
    state = _uniform(rng, -1, 1, *_STATE)
    cotangents = _uniform(rng, -1, 1, _STATE[0], _TIME, _STATE[1], _STATE[3]), _uniform(rng, -1, 1, *_STATE)

    def results(backend: str, there: Callable[[np.ndarray], Any], back: Callable[[Any], np.ndarray]) -> dict[str, Any]:
        options = dict(parameters=mapped(there, parameters), backend=backend)
        (y, final), pullback = vjp(scan, step, there(state), *mapped(there, inputs), **options)
        found = pullback(*mapped(there, cotangents))
        gradients = dict(d_state=found["state"], d_inputs=found["inputs"], d_weights=(*found["parameters"].values(),))
        return mapped(back, flat(dict(output=y, state=final) | gradients))

    found = results(backend, to_gpu, to_host) if backend == "cuda" else results(backend, np.asarray, np.asarray)
    expected = results("reference", lambda array: array.astype(np.float64), np.asarray)
    return [deviation(name, found[name], value, "float32") for name, value in expected.items()]
