"""All that follows from the shapes, types and strides of a call's arguments."""

from collections.abc import Hashable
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


def make_plan(call: Call, library: ArrayLibrary) -> Plan:
    """Checks a call. Its sizes may be a tracer's symbols."""
    *specs, cu_seqlens, lengths = [
        None if given is None else Spec(tuple(given[0]), name_of(given[1]), memory_order(given[0], given[2]))
        for given in signatures(library, *call.inputs, call.cu_seqlens, call.lengths)
    ]
    op = call.op
    inputs = op.inputs(*specs)
    sequences = describe(*op.extent(inputs, call.options), cu_seqlens, lengths)
    outputs, saved = op.layout(inputs, sequences, call.options)
    acc_dtype = working_type(spec.dtype for spec in (*specs, *outputs) if spec is not None)
    return Plan(sequences.seqs, sequences.time, acc_dtype, outputs, saved, op.gradients(inputs, call.options), {})


def plan_of(call: Call, library: ArrayLibrary) -> Plan:
    key = call.op, call.options, signatures(library, *call.inputs, call.cu_seqlens, call.lengths)
    return caches.plans.get(key) or caches.plans.remember(key, make_plan(call, library))
