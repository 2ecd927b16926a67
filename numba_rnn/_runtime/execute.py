"""Runs an op forward or backward: allocates its results, and hands plain arrays to the back end."""

import contextlib
import functools
import importlib
import operator
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from .._core.checks import Spec
from .._core.op import Call
from .._core.sequences import Sequences
from .._cuda.language import VECTOR_BYTES
from . import boundaries
from .libraries import ArrayLibrary, GpuLibrary
from .plan import Plan, plan_of, signatures

# The back ends are imported on first use. They and SciPy need this, which cannot be imported once the main thread ends.
with contextlib.suppress(RuntimeError):
    importlib.import_module("concurrent.futures.thread")

Into = Mapping[str, Any]  # arrays of the right shapes that take the results of these names, which are not allocated


def forward(
    call: Call,
    library: ArrayLibrary,
    save: bool,
    into: Into | None = None,
    zero_saved: bool = False,
) -> tuple[list[Any], list[Any]]:
    """The outputs, and what backward needs if `save`."""
    plan = plan_of(call, library)
    _check_backend(call.backend, library)
    edges = boundaries.on_device(call.cu_seqlens, call.lengths, library, plan.time, check=True)
    outputs = _results(call, library, call.op.outputs, plan.outputs, into)
    saved = [library.empty(spec, zero_saved or call.lengths is not None) if save else None for spec in plan.saved]
    detail = save, signatures(library, *outputs) if into else None
    _run("forward", call, library, plan, edges, (outputs, saved), detail)
    return outputs, saved


def backward(
    call: Call,
    library: ArrayLibrary,
    saved: Sequence[Any],
    cotangents: Sequence[Any],
    into: Into | None = None,
) -> Any:
    """The gradient of each input, by name; None for one that was None."""
    plan = plan_of(call, library)
    edges = boundaries.on_device(call.cu_seqlens, call.lengths, library, plan.time, check=False)
    gradients = call.op.inputs._make(_results(call, library, call.op.inputs._fields, plan.gradients, into))
    detail = signatures(library, *saved, *cotangents), signatures(library, *gradients) if into else None
    _run("backward", call, library, plan, edges, (saved, cotangents, gradients), detail)
    return gradients


def _results(
    call: Call, library: ArrayLibrary, names: Sequence[str], specs: Sequence[Spec | None], into: Into | None
) -> list[Any]:
    padded = call.lengths is not None
    if not into:
        return [spec and library.empty(spec, padded) for spec in specs]
    named = zip(names, specs, strict=True)
    return [into[name] if name in into else spec and library.empty(spec, padded) for name, spec in named]


def _run(
    direction: str,
    call: Call,
    library: ArrayLibrary,
    plan: Plan,
    edges: Sequence[Any],
    rest: Sequence[Any],
    detail: tuple[Hashable, ...],
) -> None:
    """Calls a back end on the inputs and the `rest`. `detail` is what the plan leaves open of their layout."""
    groups = (call.inputs, edges, *rest)
    if not isinstance(library, GpuLibrary):
        name, device = _host_back_end(call.backend, library)
        _call_back_end(name, direction, call, plan, _plain(library, groups), device)
        return

    arrays, address = [array for group in groups for array in group], library.address
    addresses = [0 if array is None else address(array) for array in arrays]
    misaligned = functools.reduce(operator.or_, addresses) % VECTOR_BYTES and tuple(a % VECTOR_BYTES for a in addresses)
    tf32 = library.tf32()
    key = direction, library.device, tf32, call.reverse, detail, misaligned
    replay = plan.replays.get(key)
    if replay is not None:
        library.replay(replay, [*arrays, *[library.empty(spec, zeroed) for spec, zeroed in replay.scratch]])
        return

    def allocate(spec: Spec, zeroed: bool) -> Any:
        return library.plain(library.empty(spec, zeroed))

    gpu = _module("numba_rnn._cuda.driver", "launcher").Gpu(library.device, library.stream(), allocate, tf32)
    views = _plain(library, groups)
    _call_back_end("cuda", direction, call, plan, views, gpu)
    is_own = isinstance(call.op.package, str)
    is_training = is_own and direction == "forward" and detail[0] and not call.op.transposed
    gpu.run(functools.partial(_kernels_of_backward, call, plan, views, gpu) if is_training else dict)
    if is_own:
        plan.replays[key] = gpu.replay([view for group in views for view in group])


def _kernels_of_backward(call: Call, plan: Plan, views: Sequence[Any], forward_gpu: Any) -> dict[Hashable, Any]:
    """Plans the usual backward pass, in which the first output alone has a cotangent. It allocates nothing."""
    launcher, op = _module("numba_rnn._cuda.driver", "launcher"), call.op
    inputs, edges, outputs, saved = views

    def stand_in(spec: Spec, zeroed: bool) -> Any:
        return launcher.View.standing_in(spec, outputs[0].data)

    gpu = launcher.Gpu(forward_gpu.index, forward_gpu.stream, stand_in, forward_gpu.tf32)
    cotangents = [outputs[0], *[None] * len(outputs[1:])]
    gradients = op.inputs._make([spec and x for spec, x in zip(plan.gradients, inputs, strict=True)])
    rest = [*saved, *outputs[: op.kept_outputs]], cotangents, gradients
    with contextlib.suppress(Exception):  # what only backward refuses is no fault of this call
        _call_back_end("cuda", "backward", call, plan, (inputs, edges, *rest), gpu)
    return gpu.missing()


def _plain(library: ArrayLibrary, groups: Sequence[Any]) -> list[Any]:
    """NumPy or CuPy views of each group of arrays. A named tuple stays one."""
    plain = library.plain
    return [getattr(group, "_make", list)([None if a is None else plain(a) for a in group]) for group in groups]


def _call_back_end(name: str, direction: str, call: Call, plan: Plan, views: Sequence[Any], device: Any) -> None:
    inputs, (cu_seqlens, lengths), *rest = views
    sequences = Sequences(plan.seqs, plan.time, cu_seqlens, lengths, call.reverse)
    package = call.op.package
    back_end = _module(package, name) if isinstance(package, str) else package
    getattr(back_end, direction)(inputs, sequences, call.options, *rest, plan.acc_dtype, device)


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
