"""What the ops' rows share: random arrays, and torch's baselines."""

import math
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from .cases import Arguments, Peer
from .dtypes import numpy_dtype

_MANY = 2**24
_PARTS = 16  # not the number of cores, so that every machine draws the same values


def _drawn_in_threads(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """One thread would take minutes over the benchmark's billions of values."""

    def fill(own: np.random.Generator, part: np.ndarray) -> None:
        own.standard_normal(dtype=np.float32, out=part)

    values = np.empty(shape, np.float32)
    with ThreadPoolExecutor() as pool:
        list(pool.map(fill, rng.spawn(_PARTS), np.array_split(values.ravel(), _PARTS)))
    return values


def normal(rng: np.random.Generator, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    values = _drawn_in_threads(rng, shape) if math.prod(shape) >= _MANY else rng.standard_normal(shape, np.float32)
    return np.asarray(values + 1j * rng.normal(size=shape) if "complex" in dtype else values, numpy_dtype(dtype))


def with_axis_last(array: np.ndarray, axis: int) -> np.ndarray:
    """The same values, with `axis` contiguous in memory."""
    return np.moveaxis(np.moveaxis(array, axis, -1).copy(), -1, axis)


def sequence_layout(options: Mapping[str, Any]) -> Arguments:
    """`cu_seqlens`, `lengths` and `reverse` as arguments."""
    return {name: value if name == "reverse" else np.asarray(value) for name, value in options.items()}


def seqs_of(batch: int, layout: Mapping[str, Any]) -> int:
    return len(layout["cu_seqlens"]) - 1 if "cu_seqlens" in layout else batch


def torch_peer(name: str) -> Peer:
    """The tensor method of that name, along `axis`."""
    return Peer("torch", "torch", ("cpu", "cuda"), lambda given: (lambda x, axis: getattr(x, name)(axis), given))


def _copy(given: Arguments) -> tuple[Callable[..., Any], Arguments]:
    return lambda x, axis: x.clone(), given


COPY = Peer("copy", "torch", ("cpu", "cuda"), _copy, differentiable=False)
