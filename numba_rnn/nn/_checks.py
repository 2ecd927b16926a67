"""Checks of a layer's arguments."""

from typing import Any

from .._core.checks import as_number


def positive(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise ValueError(f"{name} is {value!r}; expected a positive integer")
    return value


def rate(name: str, value: Any) -> float:
    if not 0 <= as_number(name, value) <= 1:
        raise ValueError(f"{name} is {value}; expected a rate from 0 to 1")
    return float(value)


def dividing(name: str, value: Any, whole_name: str, whole: int) -> int:
    if whole % positive(name, value):
        raise ValueError(f"{name} is {value}; expected it to divide {whole_name} = {whole}")
    return value
