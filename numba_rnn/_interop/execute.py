"""Runs an op forward or backward at a place: checks, allocates, and hands plain arrays to the back end."""

import functools
import importlib
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from .checks import Spec, is_time_last
from .dtypes import name_of, working_type
from .op import Call, Op
from .places import GpuPlace, Place
from .sequences import Sequences, check_values, describe


class Plan(NamedTuple):
    """All that follows from the arguments' shapes, types and strides."""

    seqs: int
    time: int
    number: str
    outputs: tuple[Spec, ...]
    saved: tuple[Spec, ...]
    gradients: tuple[Spec | None, ...]


def make_plan(op: Op, signatures: tuple[Any, ...], options: Any) -> Plan:
    """Checks a call, given `Place.signature` of each input, of `cu_seqlens` and of `lengths`."""
    *specs, cu_seqlens, lengths = [
        None if given is None else Spec(tuple(given[0]), name_of(given[1]), is_time_last(given[0], given[2]))
        for given in signatures
    ]
    inputs = op.inputs(*specs)
    sequences = describe(*op.extent(inputs), cu_seqlens, lengths)
    outputs, saved = op.layout(inputs, sequences, options)
    number = working_type(spec.dtype for spec in specs if spec is not None)
    return Plan(sequences.seqs, sequences.time, number, outputs, saved, inputs)


_recent_plan = functools.lru_cache(maxsize=256)(make_plan)


def signatures(call: Call, place: Place) -> tuple[Any, ...]:
    signature = place.signature
    return tuple(
        [None if array is None else signature(array) for array in (*call.inputs, call.cu_seqlens, call.lengths)]
    )


def plan_of(call: Call, place: Place) -> Plan:
    return _recent_plan(call.op, signatures(call, place), call.options)


def forward(call: Call, place: Place, save: bool, state: Any = None) -> tuple[list[Any], list[Any]]:
    """The outputs, and what backward needs if `save`. With `state`, the last output goes there and is not allocated."""
    plan = plan_of(call, place)
    module, machine = _back_end(call, place)
    sequences = _sequences(call, place, plan, check=True)
    padded = call.lengths is not None
    outputs = [place.empty(spec, padded) for spec in (plan.outputs if state is None else plan.outputs[:-1])]
    outputs += [] if state is None else [state]
    saved = [place.empty(spec) if save else None for spec in plan.saved]
    inputs = call.op.inputs._make(_plain(place, call.inputs))
    module.forward(inputs, sequences, call.options, _plain(place, outputs), _plain(place, saved), plan.number, machine)
    return outputs, saved


def backward(call: Call, place: Place, saved: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
    """The gradient of each input; None for one that was None."""
    plan = plan_of(call, place)
    module, machine = _back_end(call, place)
    sequences = _sequences(call, place, plan, check=False)
    gradients = [spec and place.empty(spec, call.lengths is not None) for spec in plan.gradients]
    inputs, targets = (call.op.inputs._make(_plain(place, arrays)) for arrays in (call.inputs, gradients))
    saved, cotangents = _plain(place, saved), _plain(place, cotangents)
    module.backward(inputs, sequences, call.options, saved, cotangents, targets, plan.number, machine)
    return gradients


def _plain(place: Place, arrays: Sequence[Any]) -> list[Any]:
    plain = place.plain
    return [None if array is None else plain(array) for array in arrays]


def _back_end(call: Call, place: Place) -> tuple[Any, Any]:
    """The op's module for the back end, and the machine that it runs on."""
    backend = call.backend
    if isinstance(place, GpuPlace):
        if backend not in (None, "cuda"):
            raise ValueError(f"backend is {backend!r}, but the arrays are on a GPU; expected 'cuda' or None")

        def scratch(shape: tuple[int, ...], dtype: str, zeroed: bool) -> Any:
            return place.plain(place.empty(Spec(shape, dtype), zeroed))

        return _module(call.op.package, "cuda"), _module("numba_rnn._cuda", "launcher").Gpu(
            place.device, place.stream(), scratch
        )
    if backend == "cuda":
        raise ValueError(
            "backend is 'cuda', but the arrays are on the CPU; expected CuPy arrays or CUDA tensors, which need "
            "numba_rnn's cu12 or cu13 extra. With no GPU, backend='emulator' runs the same kernels."
        )
    if backend == "emulator":
        return _module(call.op.package, "cuda"), _module("numba_rnn._cuda", "emulator").Emulator()
    if backend == "reference":
        return _module(call.op.package, "reference"), None
    return _module(call.op.package, "cpu"), _module("numba_rnn._cpu", "threads").Threads(place.threads())


@functools.cache
def _module(package: str, name: str) -> Any:
    return importlib.import_module(f"{package}.{name}")


def _sequences(call: Call, place: Place, plan: Plan, check: bool) -> Sequences:
    cu_seqlens = (
        None if call.cu_seqlens is None else _boundaries("cu_seqlens", call.cu_seqlens, place, plan.time, check)
    )
    lengths = None if call.lengths is None else _boundaries("lengths", call.lengths, place, plan.time, check)
    return Sequences(plan.seqs, plan.time, cu_seqlens, lengths, call.reverse)


# Device arrays whose values have passed, by id: a reference whose callback removes the entry, and what was checked.
_passed: dict[int, tuple[Any, tuple[str, int, int]]] = {}


def _boundaries(name: str, array: Any, place: Place, time: int, check: bool) -> Any:
    """`cu_seqlens` or `lengths` as a plain array on the place's device."""
    if place.on_host(array):
        values = place.to_host(array)
        if check:
            check_values(name, values, time)
        if not isinstance(place, GpuPlace):
            return values
        if place.capturing():
            raise ValueError(f"{name} is on the host during CUDA graph capture; expected it on the arrays' device")
        return place.plain(place.upload(array))

    if check and isinstance(place, GpuPlace) and not place.capturing():
        key, stamp = id(array), (name, time, place.version(array))
        if key not in _passed or _passed[key][1] != stamp:
            check_values(name, place.to_host(array), time)
            _passed[key] = weakref.ref(array, functools.partial(_passed.pop, key)), stamp
    return place.plain(array)
