"""Runs an op forward or backward at a place: checks, allocates, and hands plain arrays to the back end."""

import functools
import importlib
import operator
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from .._core.checks import Spec, memory_order
from .._core.dtypes import name_of, working_type
from .._core.op import Call, Op
from .._core.sequences import Sequences, check_values, describe
from .._cuda.language import VECTOR_BYTES
from .libraries import ArrayLibrary, GpuLibrary

# Is shown a GPU pass's results, and the `Replay` of its launches.
Witness = Callable[[Sequence[Any], Any], None]


class Plan(NamedTuple):
    """All that follows from the arguments' shapes, types and strides."""

    seqs: int
    time: int
    acc_dtype: str
    outputs: tuple[Spec, ...]
    saved: tuple[Spec, ...]
    gradients: tuple[Spec | None, ...]
    replays: dict[Hashable, Any]  # of the GPU's launches, once they have been made


def make_plan(op: Op, signatures: tuple[Any, ...], options: Any) -> Plan:
    """Checks a call, given `Place.signature` of each input, of `cu_seqlens` and of `lengths`."""
    *specs, cu_seqlens, lengths = [
        None if given is None else Spec(tuple(given[0]), name_of(given[1]), memory_order(given[0], given[2]))
        for given in signatures
    ]
    inputs = op.inputs(*specs)
    sequences = describe(*op.extent(inputs, options), cu_seqlens, lengths)
    outputs, saved = op.layout(inputs, sequences, options)
    acc_dtype = working_type(spec.dtype for spec in (*specs, *outputs) if spec is not None)
    return Plan(sequences.seqs, sequences.time, acc_dtype, outputs, saved, op.gradients(inputs, options), {})


_recent_plan = functools.lru_cache(maxsize=1024)(make_plan)


def _signatures(library: ArrayLibrary, *arrays: Any) -> tuple[Any, ...]:
    signature = library.signature
    return tuple([None if array is None else signature(array) for array in arrays])


def signatures(call: Call, library: ArrayLibrary) -> tuple[Any, ...]:
    return _signatures(library, *call.inputs, call.cu_seqlens, call.lengths)


def plan_of(call: Call, library: ArrayLibrary) -> Plan:
    return _recent_plan(call.op, signatures(call, library), call.options)


def forward(
    call: Call, library: ArrayLibrary, save: bool, state: Any = None, witness: Witness | None = None
) -> tuple[list[Any], list[Any]]:
    """The outputs, and what backward needs if `save`. With `state`, the last output goes there and is not allocated."""
    plan = plan_of(call, library)
    padded = call.lengths is not None
    _check_backend(call.backend, library)
    boundaries = all_boundaries(call.cu_seqlens, call.lengths, library, plan.time, check=True)
    outputs = [library.empty(spec, padded) for spec in (plan.outputs if state is None else plan.outputs[:-1])]
    if state is not None:
        outputs.append(state)
    saved = [library.empty(spec, padded) if save else None for spec in plan.saved]
    replay = _run("forward", call, library, plan, boundaries, (outputs, saved), (save, state is None))
    if witness and replay:
        witness([*outputs, *saved], replay)
    return outputs, saved


def backward(
    call: Call, library: ArrayLibrary, saved: Sequence[Any], cotangents: Sequence[Any], witness: Witness | None = None
) -> list[Any]:
    """The gradient of each input; None for one that was None."""
    plan = plan_of(call, library)
    padded = call.lengths is not None
    boundaries = all_boundaries(call.cu_seqlens, call.lengths, library, plan.time, check=False)
    gradients = call.op.inputs._make([spec and library.empty(spec, padded) for spec in plan.gradients])
    detail = _signatures(library, *saved, *cotangents)
    replay = _run("backward", call, library, plan, boundaries, (saved, cotangents, gradients), detail)
    if witness and replay:
        witness(gradients, replay)
    return list(gradients)


def _run(
    direction: str,
    call: Call,
    library: ArrayLibrary,
    plan: Plan,
    boundaries: Sequence[Any],
    groups: Sequence[Any],
    detail: Hashable,
) -> Any:
    """Calls a back end on the inputs and `groups` of arrays. `detail` is what the plan leaves open of their layout.

    Returns the `Replay` of its launches, if there is one.
    """
    groups = (call.inputs, boundaries, *groups)
    if not isinstance(library, GpuLibrary):
        name, device = _host_back_end(call.backend, library)
        _call_module(name, direction, call, plan, _plain(library, groups), device)
        return None

    address = library.address
    addresses = [0 if array is None else address(array) for group in groups for array in group]
    misaligned = functools.reduce(operator.or_, addresses) % VECTOR_BYTES and tuple(a % VECTOR_BYTES for a in addresses)
    key = direction, library.device, library.tf32(), call.reverse, detail, misaligned, _signatures(library, *boundaries)
    replay = plan.replays.get(key)
    if replay is not None:
        scratch = [library.empty(spec, zeroed) for spec, zeroed in replay.scratch]
        replay.run([*addresses, *map(address, scratch)], library.stream())
        return replay

    def allocate(spec: Spec, zeroed: bool) -> Any:
        return library.plain(library.empty(spec, zeroed))

    gpu = _module("numba_rnn._cuda.driver", "launcher").Gpu(library.device, library.stream(), allocate, library.tf32())
    views = _plain(library, groups)
    _call_module("cuda", direction, call, plan, views, gpu)
    replay = plan.replays[key] = gpu.replay([view for group in views for view in group])
    return replay


def _plain(library: ArrayLibrary, groups: Sequence[Any]) -> list[Any]:
    """NumPy or CuPy views of each group of arrays. A named tuple stays one."""
    return [getattr(group, "_make", list)([None if a is None else library.plain(a) for a in group]) for group in groups]


def _call_module(name: str, direction: str, call: Call, plan: Plan, views: Sequence[Any], device: Any) -> None:
    inputs, (cu_seqlens, lengths), *rest = views
    sequences = Sequences(plan.seqs, plan.time, cu_seqlens, lengths, call.reverse)
    getattr(_module(call.op.package, name), direction)(inputs, sequences, call.options, *rest, plan.acc_dtype, device)


def _check_backend(backend: str | None, library: ArrayLibrary) -> None:
    if isinstance(library, GpuLibrary):
        if backend not in (None, "cuda"):
            raise ValueError(f"backend is {backend!r}, but the arrays are on a GPU; expected 'cuda' or None")
    elif backend == "cuda":
        raise ValueError(
            "backend is 'cuda', but the arrays are on the CPU; expected CuPy arrays or CUDA tensors, which need "
            "numba_rnn's cu12 or cu13 extra. With no GPU, backend='emulator' runs the same kernels."
        )


def _host_back_end(backend: str | None, library: ArrayLibrary) -> tuple[str, Any]:
    """The name of the op's module for the back end, and the machine that it runs on."""
    if backend == "emulator":
        return "cuda", _module("numba_rnn._cuda.emulator", "device").Emulator(tf32=library.tf32())
    if backend == "reference":
        return "reference", None
    return "cpu", _module("numba_rnn._cpu", "threads").Threads(library.threads())


@functools.cache
def _module(package: str, name: str) -> Any:
    return importlib.import_module(f"{package}.{name}")


def all_boundaries(cu_seqlens: Any, lengths: Any, library: ArrayLibrary, time: int, check: bool) -> tuple[Any, Any]:
    return (
        None if cu_seqlens is None else _boundaries("cu_seqlens", cu_seqlens, library, time, check),
        None if lengths is None else _boundaries("lengths", lengths, library, time, check),
    )


# Device arrays whose values have passed, by id: a reference whose callback removes the entry, and what was checked.
_passed: dict[int, tuple[Any, tuple[str, int, int]]] = {}


def _boundaries(name: str, array: Any, library: ArrayLibrary, time: int, check: bool) -> Any:
    """`cu_seqlens` or `lengths`, on the place's device."""
    if library.on_host(array):
        if check:
            check_values(name, library.to_host(array), time)
        if not isinstance(library, GpuLibrary):
            return array
        if library.capturing():
            raise ValueError(f"{name} is on the host during CUDA graph capture; expected it on the arrays' device")
        return library.upload(array)

    if check and isinstance(library, GpuLibrary):
        key = id(array)
        stamp = (name, time, library.version(array))
        if (key not in _passed or _passed[key][1] != stamp) and not library.capturing():
            check_values(name, library.to_host(array), time)
            _passed[key] = weakref.ref(array, functools.partial(_passed.pop, key)), stamp
    return array
