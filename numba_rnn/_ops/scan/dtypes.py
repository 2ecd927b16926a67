"""The op's arrays are all of floating types. This takes integers and booleans to those, and back again."""

from typing import Any

from ..._core.dtypes import REAL, working_type
from ..._steps.traced import BOOLEAN, INTEGER
from ..._steps.tracing import Given, Trace, leaves, with_leaves
from .program import Options

_BINARY_DIGITS = dict(float32=24, float64=53)


def dtype_name(array: Any) -> str:
    return str(array.dtype).removeprefix("torch.")


def _converted(array: Any, dtype: str) -> Any:
    if not hasattr(array, "requires_grad"):
        return array.astype(dtype)
    import torch

    return array.to(getattr(torch, dtype))


def _check_integers(array: Any, name: str, acc_dtype: str) -> None:
    digits = _BINARY_DIGITS[acc_dtype]
    all_fit = ~(abs(array) >= 2.0**digits).any()
    message = f"{name} has an integer of 2**{digits} or more, which {acc_dtype} would round. Subtract an origin from it"
    if acc_dtype == "float32":
        message += ", or convert it to float64"
    if hasattr(array, "requires_grad"):
        from ..._runtime.torch.tensors import require

        require(all_fit, message)
    elif not all_fit:
        raise ValueError(message)


def _as_real(array: Any, name: str, acc_dtype: str) -> Any:
    if dtype_name(array) in REAL:
        return array
    real = _converted(array, acc_dtype)
    if dtype_name(array).endswith(("32", "64")):
        _check_integers(real, name, acc_dtype)
    return real


def real_arrays(trace: Trace) -> tuple[list[Any], str]:
    """The op's arrays, and their working type."""
    named = [(x, f"part {j} of the state") for j, x in enumerate(trace.states)]
    named += [(x, f"input {j}") for j, x in enumerate(trace.inputs)]
    named += [(x, "an array that the step closes over") for x in trace.parameters]
    acc_dtype = working_type([dtype_name(x) for x, _ in named if dtype_name(x) in REAL])
    return [_as_real(x, name, acc_dtype) for x, name in named], acc_dtype


def output_dtype(given: Given, acc_dtype: str) -> str:
    return dtype_name(given.like) if dtype_name(given.like) in REAL and acc_dtype == "float32" else acc_dtype


def returned(results: Any, trace: Trace, given: Given, options: Options) -> tuple[Any, Any]:
    """The op's results, in the types and the nests that the step returns."""
    outputs = len(leaves(trace.output))
    dtype = output_dtype(given, options.acc_dtype)
    typed = []
    for j, kind in enumerate(leaves(trace.output) + leaves(trace.new_state)):
        y = results[j]
        if kind == BOOLEAN:
            y = y != 0
        elif kind == INTEGER:
            _check_integers(y, "a result", options.acc_dtype)
            y = _converted(y, "int64")
        elif j < outputs and dtype != options.dtype:
            y = _converted(y, dtype)
        typed.append(y)
    return with_leaves(trace.output, iter(typed)), with_leaves(trace.new_state, iter(typed[outputs:]))
