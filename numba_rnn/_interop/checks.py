"""Checks of arguments. Each error names the argument, what it was and what was expected."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np


class Spec(NamedTuple):
    """What is known of an array without reading it."""

    shape: tuple[int, ...]
    dtype: str
    time_last: bool = False  # three axes, of which the middle one is the densest in memory


def is_time_last(shape: Sequence[int], strides: Sequence[int]) -> bool:
    return len(shape) == 3 and shape[1] > 1 and shape[2] > 1 and 0 < abs(strides[1]) < abs(strides[2])


def check_dtype(name: str, spec: Spec, allowed: Sequence[str], why: str = "") -> None:
    if spec.dtype not in allowed:
        raise TypeError(f"{name} has type {spec.dtype}; expected {_either(allowed)}{why}")


def check_rank(name: str, spec: Spec, *axes: str) -> None:
    if len(spec.shape) != len(axes):
        raise ValueError(f"{name} has shape {spec.shape}; expected ({', '.join(axes)})")


def check_shape(name: str, spec: Spec | None, **sizes: int) -> None:
    if spec is not None and spec.shape != tuple(sizes.values()):
        raise ValueError(f"{name} has shape {spec.shape}; expected ({', '.join(sizes)}) = {tuple(sizes.values())}")


def check_choice(name: str, value: Any, choices: Sequence[str | None]) -> None:
    if not (value is None or isinstance(value, str)) or value not in choices:
        raise ValueError(f"{name} is {value!r}; expected {_either([repr(choice) for choice in choices])}")


def as_flag(name: str, value: Any) -> bool:
    if isinstance(value, bool):
        return value
    if isinstance(value, int | np.bool_) and value in (0, 1):
        return bool(value)
    raise TypeError(f"{name} is {value!r}; expected True or False")


def _either(words: Sequence[str]) -> str:
    return words[0] if len(words) == 1 else f"{', '.join(words[:-1])} or {words[-1]}"
