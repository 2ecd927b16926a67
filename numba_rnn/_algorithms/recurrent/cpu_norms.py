"""The normalisation of queries and keys on the CPU, and its gradient."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types

from ..._cpu.jit import array, compile_kernel
from ..._cpu.primitives import copy_row, dot
from ..._cpu.threads import Threads
from ..chunked.problem import NORM_EPSILON


def normalized(threads: Threads, x: np.ndarray, scale: float) -> np.ndarray:
    """Each vector of `x`, which is (batch, time, heads, keys), with a length of `scale`."""
    found = np.empty(x.shape, x.dtype)
    _run(threads, False, x, scale, found)
    return found


def normalize_backward(threads: Threads, x: np.ndarray, scale: float, gradient: np.ndarray) -> None:
    """Turns the gradient of `normalized` into that of `x`."""
    _run(threads, True, x, scale, gradient)


def _run(threads: Threads, backward: bool, x: np.ndarray, scale: float, found: np.ndarray) -> None:
    threads.run(_norm_kernel(x.dtype.name), len(x) * x.shape[1], x.size, backward, x.dtype.type(scale), x, found)


@functools.cache
def _norm_kernel(acc_dtype: str) -> Callable[..., None]:
    real = np.dtype(acc_dtype).type

    def unit_vectors(first: int, end: int, backward: bool, scale: Any, x: Any, found: Any) -> None:
        """A task is one step of one row of the batch."""
        _, time, heads, keys = x.shape
        vector = np.empty(keys, real)
        for task in range(first, end):
            row, step = divmod(task, time)
            for head in range(heads):
                copy_row(vector, x[row, step, head])
                result = found[row, step, head]
                square = dot(vector, vector) + real(NORM_EPSILON)
                factor = scale / np.sqrt(square)
                if backward:
                    along = dot(vector, result) / square
                    for j in range(keys):
                        result[j] = factor * (result[j] - along * vector[j])
                else:
                    for j in range(keys):
                        result[j] = factor * vector[j]

    scalar = getattr(types, acc_dtype)
    parameters = types.boolean, scalar, array(acc_dtype, 4), types.Array(scalar, 4, "C")
    return compile_kernel(unit_vectors, acc_dtype, *parameters, allocates=True)
