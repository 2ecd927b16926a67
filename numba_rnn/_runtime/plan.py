"""All that follows from the shapes, types and strides of a call's arguments."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from .._core.checks import Spec, memory_order
from .._core.dtypes import name_of, working_type
from .._core.op import Call
from .._core.sequences import describe
from . import caches
from .libraries import ArrayLibrary


class Plan(NamedTuple):
    seqs: int
    time: int
    acc_dtype: str
    outputs: tuple[Spec, ...]
    saved: tuple[Spec, ...]
    gradients: tuple[Spec | None, ...]
    replays: dict[Hashable, Any]  # of the GPU's launches, once they have been made


def signatures(library: ArrayLibrary, *arrays: Any) -> tuple[Any, ...]:
    signature = library.signature
    return tuple([None if array is None else signature(array) for array in arrays])


def _spec_of(shape: Sequence[int], dtype: Any, strides: Sequence[int]) -> Spec:
    return Spec(tuple(shape), name_of(dtype), memory_order(shape, strides))


_known_spec_of = functools.lru_cache(maxsize=1024)(_spec_of)  # most of a new call's arrays are like some seen before


def make_plan(call: Call, library: ArrayLibrary) -> Plan:
    """Checks a call. Its sizes may be a tracer's symbols, which cannot be keys."""
    return _plan(call, signatures(library, *call.inputs, call.cu_seqlens, call.lengths), _spec_of)


def _plan(call: Call, arrays: tuple[Any, ...], spec_of: Callable[..., Spec]) -> Plan:
    *specs, cu_seqlens, lengths = [None if given is None else spec_of(*given) for given in arrays]
    op = call.op
    inputs = op.inputs(*specs)
    sequences = describe(*op.extent(inputs, call.options), cu_seqlens, lengths)
    outputs, saved = op.layout(inputs, sequences, call.options)
    acc_dtype = working_type([spec.dtype for spec in (*specs, *outputs) if spec is not None])
    return Plan(sequences.seqs, sequences.time, acc_dtype, outputs, saved, op.gradients(inputs, call.options), {})


def plan_of(call: Call, library: ArrayLibrary) -> Plan:
    arrays = signatures(library, *call.inputs, call.cu_seqlens, call.lengths)
    key = call.op, call.options, arrays
    return caches.plans.get(key) or caches.plans.remember(key, _plan(call, arrays, _known_spec_of))
