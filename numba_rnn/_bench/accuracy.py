"""The one tolerance rule, and the comparison of an op with its reference.

A tensor passes if `|actual - expected| / |expected|`, in the 2-norm, is at most the epsilon of its own type plus 256
epsilons of the working type. `expected` is computed in float64 from the same, already rounded, inputs. An op with
matrix products may round their operands to its first argument's type, so the rule takes that type if it is coarser.

A norm hides a few wrong values among millions. So each value must also be within 16 times that limit, relative to the
largest of its own size, the root mean square of its row (the last axis), and that of the tensor.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .. import vjp
from .._core.cases import Arguments, Entry
from .._core.checks import memory_order
from .._core.dtypes import name_of, real_type, working_type
from .._core.optional import require

_EPSILON = {"bfloat16": 2.0**-7, "float16": 2.0**-10, "tf32": 2.0**-10, "float32": 2.0**-23, "float64": 2.0**-52}
_LOCAL_ALLOWANCE = 16


class Deviation(NamedTuple):
    tensor: str
    error: float
    limit: float
    local_error: float = 0.0  # of the worst value

    @property
    def share(self) -> float:
        """Of the nearer of the two limits."""
        return max(self.error, self.local_error / _LOCAL_ALLOWANCE) / self.limit

    @property
    def passes(self) -> bool:
        return self.share <= 1

    def __str__(self) -> str:
        if self.local_error / _LOCAL_ALLOWANCE > self.error:
            return f"{self.tensor}: one value's error {self.local_error:.1e}, limit {_LOCAL_ALLOWANCE * self.limit:.1e}"
        return f"{self.tensor}: error {self.error:.1e}, limit {self.limit:.1e}"


def deviation(name: str, actual: Any, expected: Any, acc_dtype: str, operand: str = "float64") -> Deviation:
    """Takes NumPy arrays or torch tensors. NaN, or a wrong shape, is an infinite error."""
    limit = max(_EPSILON[real_type(name_of(actual.dtype))], _EPSILON[operand]) + 256 * _EPSILON[real_type(acc_dtype)]
    if actual.shape != expected.shape:
        return Deviation(name, math.inf, limit)
    errors = abs(actual - expected)
    sizes = abs(expected)
    distance, size = (math.sqrt((values**2).sum()) for values in (errors, sizes))
    if not distance:
        return Deviation(name, 0.0, limit)
    if not size or math.isnan(distance / size):
        return Deviation(name, math.inf, limit)
    return Deviation(name, distance / size, limit, _local_error(errors, sizes))


def _local_error(errors: Any, sizes: Any) -> float:
    squares = (sizes**2).reshape(-1, sizes.shape[-1] if sizes.ndim else 1)
    scales = squares.clip(min=squares.mean(1)[:, None]).clip(min=squares.mean()) ** 0.5
    return float((errors.reshape(scales.shape) / scales).max())


def worst(deviations: list[Deviation]) -> Deviation:
    return max(deviations, key=lambda found: found.share)


def acc_dtype_of(arguments: Arguments) -> str:
    return working_type(name_of(value.dtype) for value in flat(arguments).values() if hasattr(value, "dtype"))


def operand_of(entry: Entry, arguments: Arguments, tf32: bool = False) -> str:
    first = name_of(next(iter(arguments.values())).dtype) if entry.rounds_operands else "float64"
    return "tf32" if tf32 and first == "float32" else first


def ties(entry: Entry, found: Arguments, acc_dtype: str, operand: str) -> Arguments:
    """Keywords that make a reference follow `found` at each unit within rounding of its threshold, and nowhere else."""
    return dict(ties=(found[entry.events], 4 * (_EPSILON[operand] + 256 * _EPSILON[acc_dtype]))) if entry.events else {}


def random_like(array: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Normal values in the shape, type and memory order of `array`."""
    values = np.empty_like(array)
    values[...] = rng.normal(size=array.shape) + (1j * rng.normal(size=array.shape) if array.dtype.kind == "c" else 0)
    return values


def to_gpu(array: np.ndarray) -> Any:
    """A CuPy copy whose axes lie in memory in the same order."""
    order = memory_order(array.shape, array.strides)
    return require("cupy", "Running on a GPU").asarray(array.transpose(order).copy(order="C")).transpose(_undo(order))


def to_host(array: Any) -> np.ndarray:
    order = memory_order(array.shape, array.strides)
    return array.transpose(order).get().transpose(_undo(order))


def _undo(order: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(np.argsort(order).tolist())


def mapped(change: Callable[[Any], Any], value: Any) -> Any:
    """`value` with `change` applied to each array in it, through dicts and tuples."""
    if isinstance(value, dict):
        return {name: mapped(change, part) for name, part in value.items()}
    if isinstance(value, tuple):
        return tuple(mapped(change, part) for part in value)
    return change(value) if hasattr(value, "shape") and not isinstance(value, np.generic | type) else value


def flat(named: Arguments) -> Arguments:
    """With the parts of a tuple under names of their own: `state.0`, `state.1`. What is None is left out."""
    parts: Arguments = {}
    for name, value in named.items():
        parts |= {f"{name}.{i}": part for i, part in enumerate(value)} if isinstance(value, tuple) else {name: value}
    return {name: part for name, part in parts.items() if part is not None}


def replaced(named: Arguments, parts: Arguments) -> Arguments:
    """`named` with new values for some parts, which are named as by `flat`."""
    return {
        name: tuple(parts.get(f"{name}.{i}", part) for i, part in enumerate(value))
        if isinstance(value, tuple)
        else parts.get(name, value)
        for name, value in named.items()
    }


def by_name(result: Any) -> Arguments:
    """What an op returned: an array, or an output and a state."""
    if not isinstance(result, tuple):
        return dict(output=result)
    return flat(dict(zip(("output", "state"), result, strict=True)))


def gradients_by_name(gradients: Arguments) -> Arguments:
    return {f"d_{name}": gradient for name, gradient in flat(gradients).items()}


def results(entry: Entry, arguments: Arguments, backend: str, **options: Any) -> tuple[Arguments, Any]:
    """An op's outputs and gradients on a back end, by name and on the host, and the random cotangents behind them."""
    there, back = (to_gpu, to_host) if backend == "cuda" else (np.asarray, np.asarray)
    result, pullback = vjp(entry.function, **mapped(there, arguments), backend=backend, **options)
    result = mapped(back, result)
    rng = np.random.default_rng(1)
    cotangents = mapped(lambda output: random_like(output, rng), result if isinstance(result, tuple) else (result,))
    return by_name(result) | gradients_by_name(mapped(back, pullback(*mapped(there, cotangents)))), cotangents


def compare(entry: Entry, arguments: Arguments, backend: str, **options: Any) -> list[Deviation]:
    """How far each output and gradient on a back end is from the reference's."""
    found, cotangents = results(entry, arguments, backend, **options)
    types = acc_dtype_of(arguments), operand_of(entry, arguments)
    arguments = arguments | ties(entry, found, *types)
    gradients = entry.reference.backward(*cotangents, **arguments)
    expected = by_name(entry.reference.forward(**arguments))
    expected |= gradients_by_name({name: value for name, value in gradients.items() if name in arguments})
    return [deviation(name, found[name], value, *types) for name, value in expected.items()]
