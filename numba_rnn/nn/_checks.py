"""Checks of a layer's arguments."""

import numbers
from typing import Any

from torch import Tensor

from .._core.checks import as_number
from .._runtime.libraries import whereabouts


def positive(name: str, value: Any, most: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
        raise ValueError(f"{name} is {value!r}; expected a positive integer")
    if most is not None and int(value) > most:
        raise ValueError(f"{name} is {value}; expected at most {most}")
    return int(value)


def expanded(expand: Any, d_model: int) -> int:
    if not 0 < as_number("expand", expand) < float("inf"):
        raise ValueError(f"expand is {expand}; expected a positive number")
    return positive("expand * d_model", int(float(expand) * d_model))


def rate(name: str, value: Any) -> float:
    if not 0 <= as_number(name, value) <= 1:
        raise ValueError(f"{name} is {value}; expected a rate from 0 to 1")
    return float(value)


def dividing(name: str, value: Any, whole_name: str, whole: int) -> int:
    if whole % positive(name, value):
        raise ValueError(f"{name} is {value}; expected it to divide {whole_name} = {whole}")
    return int(value)


def check_tensor(name: str, value: Any) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is {whereabouts(value)}; expected a torch tensor")
