"""Routes a call on tensors.

An ordinary eager call goes round torch's dispatcher, whose cost would be much of a small call's: to `execute`, or when
it repeats on a GPU, to a fast path. Anything else goes to the registered op, under torch.func by way of `transforms`.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from ..._core.op import Call
from .. import boundaries, execute
from ..plan import plan_of
from . import private, registered, transforms
from .context import recall, remember
from .fast_path import FastPaths, fast_paths_of
from .libraries import library_of
from .tensors import (
    ORDINARY,
    are_ordinary,
    checked,
    is_plain_eager,
    is_traced,
    is_writable,
    refuse_tangents,
    wants_gradient,
)


def call(request: Call) -> list[torch.Tensor]:
    eager = is_plain_eager() and type(request.inputs[0]) in ORDINARY
    paths = fast_paths_of(request) if eager else None
    if paths and (found := paths.forward.find((*request.inputs, request.cu_seqlens, request.lengths))):
        path, addresses = found
        saves, time = path.note
        if request.cu_seqlens is not None:
            boundaries.check_once("cu_seqlens", request.cu_seqlens, path.tape.library, time)
        elif request.lengths is not None:
            boundaries.check_once("lengths", request.lengths, path.tape.library, time)
        if saves:
            return list(_apply((request, paths, path, addresses), *request.inputs))
        return path.tape.run(addresses)[: len(request.op.outputs)]

    request = checked(request)
    if not (paths and are_ordinary((*request.inputs, request.cu_seqlens, request.lengths))):
        return _dispatched(request)
    if wants_gradient(request.inputs):
        return list(_apply((request, paths, None, None), *request.inputs))
    return _forward(request, paths, save=False)[: len(request.op.outputs)]


def _dispatched(request: Call) -> list[torch.Tensor]:
    if not is_traced():
        registered.update_flop_counters()
        if private.under_transform() and not any(private.is_functional(x) for x in request.inputs if x is not None):
            return transforms.call(request)
        if private.may_have_tangents():
            refuse_tangents(request)
    # The JIT tracer repeats its trace with gradients off, and expects the same.
    save = wants_gradient(request.inputs) and not torch.jit.is_tracing()
    return registered.forward(request, save)[: len(request.op.outputs)]


def _forward(request: Call, paths: FastPaths, save: bool) -> list[Any]:
    """The outputs, and then what is saved."""

    def run(library: Any) -> list[Any]:
        outputs, saved = execute.forward(request, library, save)
        return [*outputs, *saved]

    library, tensors = library_of(request.inputs[0].device), (*request.inputs, request.cu_seqlens, request.lengths)
    is_ragged = request.cu_seqlens is not None or request.lengths is not None
    return paths.forward.learn(run, tensors, library, (save, is_ragged and plan_of(request, library).time))


def forward_in_place(request: Call, library: Any, states: int = 1) -> list[torch.Tensor]:
    """For a call that `runs_in_place`. Returns the outputs but for the states."""
    into = dict(zip(request.op.outputs[-states:], request.inputs[-states:], strict=True))
    return execute.forward(request, library, False, into)[0][:-states]


def runs_in_place(request: Call) -> bool:
    """Whether the back end may write the final state over the initial one, the last input."""
    is_token = request.inputs[0].shape[1] == 1 and request.cu_seqlens is None and request.lengths is None
    direct = is_token and is_plain_eager() and are_ordinary(request.inputs) and not wants_gradient(request.inputs)
    return direct and is_writable(request.inputs[-1])


def call_in_place(request: Call, states: int = 1) -> list[torch.Tensor]:
    """As `call`, but the final states replace the initial ones, the last inputs. Returns the other outputs."""
    initial, tensors = request.inputs[-states:], (*request.inputs, request.cu_seqlens, request.lengths)
    paths = fast_paths_of(request).in_place if is_plain_eager() and type(request.inputs[0]) in ORDINARY else None
    if paths and (found := paths.find(tensors)):
        outputs = found[0].tape.run(found[1])
    elif runs_in_place(request := checked(request)) and paths:
        run = functools.partial(forward_in_place, request, states=states)
        outputs = paths.learn(run, tensors, library_of(request.inputs[0].device))
    else:
        outputs = call(request.on(*request.inputs[:-states], *[each.clone() for each in initial]))
        for state, final in zip(initial, outputs[-states:], strict=True):
            state.copy_(final)
        return outputs[:-states]
    torch.autograd.graph.increment_version(initial)
    return outputs


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, way: tuple[Any, ...], *inputs: torch.Tensor) -> tuple[Any, ...]:
        request, context.paths, path, addresses = way
        results = path.tape.run(addresses) if path else _forward(request, context.paths, save=True)
        outputs, saved = results[: len(request.op.outputs)], results[len(request.op.outputs) :]
        remember(context, request, outputs, saved)
        return tuple(outputs)

    @staticmethod
    def backward(context: Any, *cotangents: Any) -> tuple[Any, ...]:
        if all([each is None for each in cotangents]):
            return (None,) * len(context.needs_input_grad)
        eager = not torch.is_grad_enabled() and is_plain_eager()
        tensors = *context.saved_tensors, *cotangents
        if eager and (found := context.paths.backward.find(tensors)):
            path, addresses = found
            return None, *path.tape.run(addresses)

        request, saved = recall(context, tensors[: -len(cotangents)])
        if request.op.transposed or not (eager and are_ordinary(tensors)):
            return None, *dispatched_backward(request, saved, cotangents)
        run = functools.partial(execute.backward, request, saved=saved, cotangents=cotangents)
        return None, *context.paths.backward.learn(run, tensors, library_of(tensors[0].device))


def dispatched_backward(request: Call, saved: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
    """The general way. Under `create_graph` it is recorded, so that a second derivative meets its error."""
    if request.op.transposed:
        return [None] if cotangents[0] is None else [*call(request.on(*cotangents))]
    if not is_traced() and private.under_transform():
        return transforms.backward(request, saved, cotangents)
    return registered.backward(request, saved, cotangents)


_apply = private.bare_apply(_Differentiable)
