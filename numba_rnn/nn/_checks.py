"""Checks of a layer's arguments."""

import numbers
from typing import Any

from torch import Tensor

from .._core.checks import Spec, as_number, check_shape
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


def dt_range(dt_min: Any, dt_max: Any) -> tuple[float, float]:
    if not 0 < as_number("dt_min", dt_min) <= as_number("dt_max", dt_max):
        raise ValueError(f"dt_min is {dt_min} and dt_max is {dt_max}; expected 0 < dt_min <= dt_max")
    return dt_min, dt_max


def checked_state(state: Any, **shapes: dict[str, int]) -> tuple[Any, ...]:
    """The parts of a state, each a tensor of its shape or None."""
    if state is None:
        return (None,) * len(shapes)
    if not (isinstance(state, (tuple, list)) and len(state) == len(shapes)):
        expected = f"the {'pair' if len(shapes) == 2 else 'tuple'} ({', '.join(shapes)})"
        raise TypeError(f"state is of type {type(state).__name__}; expected {expected}, or None")
    for i, sizes in enumerate(shapes.values()):
        if state[i] is not None:
            check_tensor(f"state[{i}]", state[i])
            check_shape(f"state[{i}]", Spec(tuple(state[i].shape), ""), **sizes)
    return tuple(state)
