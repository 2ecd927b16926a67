"""Element types, by the names that NumPy, CuPy and torch share."""

import functools
from collections.abc import Iterable

import numpy as np

from .optional import require

REAL = ("float16", "bfloat16", "float32", "float64")
COMPLEX = ("complex64", "complex128")
INDEX = ("int32", "int64")


@functools.cache
def numpy_dtype(name: str) -> np.dtype:
    return np.dtype(require("ml_dtypes", "bfloat16").bfloat16 if name == "bfloat16" else name)


@functools.cache
def name_of(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def working_type(dtypes: Iterable[str]) -> str:
    """The type of sums and states: float32, made double if any input is, and complex if any input is."""
    given = set(dtypes)
    double = int("float64" in given or "complex128" in given)  # torch 2.9 cannot compile an index that is a bool
    return ("float32", "float64")[double] if given.isdisjoint(COMPLEX) else COMPLEX[double]


def real_type(dtype: str) -> str:
    return {"complex64": "float32", "complex128": "float64"}.get(dtype, dtype)


def requested_name(dtype: object) -> str:
    """The name of a `dtype=` argument: a torch or NumPy type, or a name already. torch.compile traces this."""
    name = dtype.__name__ if isinstance(dtype, type) else str(dtype).removeprefix("torch.")
    if name not in REAL:
        raise TypeError(f"dtype is {dtype!r}; expected float16, bfloat16, float32, float64 or None")
    return name
