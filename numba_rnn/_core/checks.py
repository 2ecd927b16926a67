"""Checks of arguments. Each error names the argument, what it was and what was expected."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .dtypes import REAL, working_type

# Added to a size that grows with time. A tracer pins any size that may be 0 or 1, and with it the length.
SPARE = 2


class Spec(NamedTuple):
    """What is known of an array without reading it."""

    shape: tuple[int, ...]
    dtype: str
    order: tuple[int, ...] = ()  # the axes as they lie in memory, outermost first; none for C order

    @property
    def strides(self) -> tuple[int, ...]:
        """Of a new array, in entries."""
        strides, stride = [0] * len(self.shape), 1
        for axis in reversed(self.order or range(len(self.shape))):
            strides[axis] = stride
            stride *= max(self.shape[axis], 1)
        return tuple(strides)


def memory_order(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """The axes by falling stride. One that has a single entry, or is broadcast, keeps its place."""
    telling = [axis for axis in range(len(shape)) if shape[axis] > 1 and strides[axis] != 0]
    order = list(range(len(shape)))
    for place, axis in zip(telling, sorted(telling, key=lambda axis: -abs(strides[axis])), strict=True):
        order[place] = axis
    return tuple(order)


def is_time_last(shape: Sequence[int], strides: Sequence[int]) -> bool:
    return len(shape) == 3 and shape[1] > 1 and shape[2] > 1 and 0 < abs(strides[1]) < abs(strides[2])


def check_dtype(name: str, spec: Spec, allowed: Sequence[str], why: str = "") -> None:
    if spec.dtype not in allowed:
        raise TypeError(f"{name} has type {spec.dtype}; expected {_either(allowed)}{why}")


def checked_working_type(inputs: Any, allowed: Sequence[str] = REAL) -> str:
    """That of a named tuple of specs, each of which must have an allowed type or be None."""
    given = {name: spec for name, spec in zip(inputs._fields, inputs, strict=True) if spec is not None}
    for name, spec in given.items():
        check_dtype(name, spec, allowed)
    return working_type(spec.dtype for spec in given.values())


def check_rank(name: str, spec: Spec, *axes: str) -> None:
    if len(spec.shape) != len(axes):
        raise ValueError(f"{name} has shape {spec.shape}; expected ({', '.join(axes)})")


def check_shape(name: str, spec: Spec | None, **sizes: int) -> None:
    if spec is not None and spec.shape != tuple(sizes.values()):
        raise ValueError(f"{name} has shape {spec.shape}; expected ({', '.join(sizes)}) = {tuple(sizes.values())}")


def check_at_most(name: str, size: int, axis: str, most: int) -> None:
    if size > most:
        raise ValueError(f"{name} has {size} {axis}; expected at most {most}")


def check_served(name: str, heads: int, other: str, count: int, axis: str) -> None:
    """That each of the other array's `count` heads or groups can serve as many of `heads`."""
    if heads != count and (heads == 0 or count == 0 or heads % count):
        raise ValueError(
            f"{name} has {heads} heads and {other} has {count} {axis}; expected a number that divides {heads}"
        )


def check_choice(name: str, value: Any, choices: Sequence[str | None]) -> None:
    if not (value is None or isinstance(value, str)) or value not in choices:
        raise ValueError(f"{name} is {value!r}; expected {_either([repr(choice) for choice in choices])}")


def as_flag(name: str, value: Any) -> bool:
    if isinstance(value, bool):
        return value
    if isinstance(value, (int, np.bool_)) and value in (0, 1):
        return bool(value)
    raise TypeError(f"{name} is {value!r}; expected True or False")


def as_axis(value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, np.integer)):
        raise TypeError(f"axis is {value!r}; expected an integer")
    return int(value)


def as_integers(name: str, values: Sequence[Any]) -> list[int]:
    """The entries of a list of offsets or lengths. An array or a tensor with one integer counts as that integer."""
    return [_as_integer(f"{name}[{i}]", value) for i, value in enumerate(values)]


def _as_integer(name: str, value: Any) -> int:
    if not isinstance(value, int) and getattr(value, "ndim", None) == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} is {value!r}; expected an integer")
    if not -(2**63) <= value < 2**63:
        raise ValueError(f"{name} is {value}; expected an integer of 64 bits")
    return value


def as_number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, (int, float, np.integer, np.floating)):
        raise TypeError(f"{name} is {value!r}; expected a number")
    if value != value:
        raise ValueError(f"{name} is NaN; expected a number")
    return float(value)


def as_parts(name: str, value: Any, *parts: str) -> tuple[Any, ...]:
    """A state of several arrays, or its cotangent. None stands for None in each place."""
    if value is None:
        return (None,) * len(parts)
    expected = f"expected ({', '.join(parts)})"
    if not isinstance(value, (tuple, list)):
        raise TypeError(f"{name} is of type {type(value).__name__}; {expected}")
    if len(value) != len(parts):
        raise ValueError(f"{name} has length {len(value)}; {expected}")
    return tuple(value)


def check_axis(axis: int, name: str, spec: Spec) -> None:
    rank = len(spec.shape)
    if not -rank <= axis < rank:
        expected = f"{-rank} to {rank - 1}" if rank else f"{name} to have at least one axis"
        raise ValueError(f"axis is {axis}, but {name} has shape {spec.shape}; expected {expected}")


def _either(words: Sequence[str]) -> str:
    return words[0] if len(words) == 1 else f"{', '.join(words[:-1])} or {words[-1]}"
