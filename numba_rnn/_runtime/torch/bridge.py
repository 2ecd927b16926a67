"""Makes every op differentiable in torch, and registers it with `torch.library` as `numba_rnn::NAME`.

Tracers (torch.compile, export, fake and meta tensors) see the registered op. Ordinary eager calls go round the
dispatcher, whose cost would be much of a small call's, to the same two functions of `execute`; and when one
repeats on a GPU, round those too, by a shortcut.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from ..._core.checks import Spec
from ..._core.op import OPS, Call, Op
from ..._core.sequences import describe
from .. import execute
from ..libraries import refuse_stranger, whereabouts
from .fast_path import BothWays, shortcuts_of
from .libraries import TorchLibrary, library_of

_ORDINARY = (torch.Tensor, torch.nn.Parameter)
_SCHEMA_TYPES = {bool: "bool", int: "int", float: "float", str: "str"}


def call(request: Call) -> list[torch.Tensor]:
    shortcuts = shortcuts_of(request) if _is_repeatable(request) else None
    if shortcuts and (found := shortcuts.forward.find((*request.inputs, None, None))):
        shortcut, addresses = found
        if shortcut.saves:
            return list(_apply_directly((request, shortcuts, shortcut, addresses), *request.inputs))
        return shortcut.run(addresses)[: len(request.op.outputs)]

    request, ordinary, wants_gradient = _checked(request)
    if not ordinary:
        results = getattr(torch.ops.numba_rnn, request.op.name)(*_flat(request), wants_gradient)
        return results[: len(request.op.outputs)]
    if wants_gradient or forward_ad._current_level >= 0:  # the Function refuses tangents rather than dropping them
        return list(_Differentiable.apply((request, shortcuts, None, None), *request.inputs))
    return _forward(request, shortcuts, save=False)[0]


def _is_repeatable(request: Call) -> bool:
    """Whether only the kinds of its tensors decide what it does. The values of boundaries must be checked each time."""
    return (
        not torch.compiler.is_compiling()
        and request.cu_seqlens is None
        and request.lengths is None
        and type(request.inputs[0]) in _ORDINARY
        and forward_ad._current_level < 0
        and not _watched()
    )


def _forward(request: Call, shortcuts: BothWays | None, save: bool) -> tuple[list[Any], list[Any]]:
    library = library_of(request.inputs[0].device)
    tensors = *request.inputs, None, None
    witness = functools.partial(shortcuts.forward.add, tensors, library, save) if shortcuts else None
    return execute.forward(request, library, save, witness=witness)


def call_in_place(request: Call) -> list[torch.Tensor]:
    """As `call`, but the final state replaces the initial one, the last input. Returns the other outputs."""
    request, ordinary, wants_gradient = _checked(request)
    state = request.inputs[-1]
    if ordinary and not wants_gradient and state.is_contiguous():
        outputs, _ = execute.forward(request, library_of(state.device), save=False, state=state)
        torch.autograd.graph.increment_version(state)
        return outputs[:-1]
    *outputs, final_state = call(request.on(*request.inputs[:-1], state.clone()))
    state.copy_(final_state)
    return outputs


def boundaries_beside(x: torch.Tensor, cu_seqlens: Any, lengths: Any) -> tuple[Any, Any]:
    """The two arguments as int64 tensors on the device of `x`, (batch, time, ...), after the checks that an op makes.

    A tracer sees no values, and leaves those to the op.
    """
    if cu_seqlens is None and lengths is None:
        return None, None
    given = _boundaries("cu_seqlens", cu_seqlens, "x", x), _boundaries("lengths", lengths, "x", x)
    specs = [
        None if each is None else Spec(tuple(each.shape), str(each.dtype).removeprefix("torch.")) for each in given
    ]
    describe(x.shape[0], x.shape[1], *specs)
    if not (torch.compiler.is_compiling() or x.is_meta or _watched()):
        given = execute.all_boundaries(*given, library_of(x.device), x.shape[1], check=True)
    edges, ends = (None if each is None else each.to(x.device, torch.int64) for each in given)
    return edges, ends


def _checked(request: Call) -> tuple[Call, bool, bool]:
    """The call with tensors alone in it; whether it can skip the dispatcher; whether it needs a gradient."""
    inputs, first = request.inputs, request.inputs[0]
    if not isinstance(first, torch.Tensor):
        raise TypeError(f"{inputs._fields[0]} is {whereabouts(first)}; expected a torch tensor")
    device, wants_gradient = first.device, False
    if device.type not in ("cpu", "cuda", "meta"):
        raise ValueError(f"{inputs._fields[0]} is on {device}; expected a tensor on the CPU or on a CUDA device")
    ordinary = not (torch.compiler.is_compiling() or first.is_meta or _watched())

    for name, tensor in zip(inputs._fields, inputs, strict=True):
        if tensor is None and name in request.op.optional:
            continue
        if not isinstance(tensor, torch.Tensor) or tensor.device != device:
            refuse_stranger(name, tensor, inputs._fields[0], first)
        if tensor.layout != torch.strided:
            raise TypeError(f"{name} has layout {tensor.layout}; expected a dense tensor")
        wants_gradient = wants_gradient or tensor.requires_grad
        ordinary = ordinary and _is_ordinary(tensor)

    if request.cu_seqlens is not None or request.lengths is not None:
        cu_seqlens = _boundaries("cu_seqlens", request.cu_seqlens, inputs._fields[0], first)
        lengths = _boundaries("lengths", request.lengths, inputs._fields[0], first)
        request = Call(request.op, inputs, cu_seqlens, lengths, request.reverse, request.options, request.backend)
    return request, ordinary, wants_gradient and torch.is_grad_enabled()


def _is_ordinary(tensor: torch.Tensor) -> bool:
    """Whether its memory holds its values. The dispatcher unwraps subclasses, and resolves lazy signs."""
    return type(tensor) in _ORDINARY and not (tensor.is_conj() or tensor.is_neg())


def _watched() -> bool:
    """Whether a dispatch mode or the JIT tracer wants to see each op."""
    return torch._C._len_torch_dispatch_stack() > 0 or torch._C._is_tracing()


def _boundaries(name: str, value: Any, first_name: str, first: torch.Tensor) -> torch.Tensor | None:
    if isinstance(value, list | tuple):
        return torch.tensor(value, dtype=None if value else torch.int64, device="cpu")
    if isinstance(value, np.ndarray):
        return torch.from_numpy(value.copy())
    if value is not None and not (isinstance(value, torch.Tensor) and (value.is_cpu or value.device == first.device)):
        refuse_stranger(name, value, first_name, first)
    return value


def _flat(request: Call) -> tuple[Any, ...]:
    return (*request.inputs, request.cu_seqlens, request.lengths, request.reverse, *request.options, request.backend)


def _unflat(op: Op, arguments: Sequence[Any]) -> tuple[Call, Sequence[Any]]:
    """The call that `arguments` open with, and the arguments after it."""
    arrays = len(op.inputs._fields)
    options = len(op.options._fields)
    cu_seqlens, lengths, reverse, *rest = arguments[arrays:]
    inputs = op.inputs(*arguments[:arrays])
    backend, *after = rest[options:]
    return Call(op, inputs, cu_seqlens, lengths, reverse, op.options(*rest[:options]), backend), after


def _remember(context: Any, request: Call, outputs: Sequence[torch.Tensor], saved: Sequence[torch.Tensor]) -> None:
    request = request.for_backward(outputs)
    context.settings = request.op, request.reverse, request.options, request.backend
    context.save_for_backward(
        *request.inputs, request.cu_seqlens, request.lengths, *saved, *outputs[: request.op.kept_outputs]
    )
    context.set_materialize_grads(False)


def _gradients(
    context: Any, tensors: Sequence[Any], cotangents: Sequence[Any], ordinary: bool, shortcuts: BothWays | None = None
) -> list[Any]:
    op, reverse, options, backend = context.settings
    arrays = len(op.inputs._fields)
    cu_seqlens, lengths, *saved = tensors[arrays:]
    request = Call(op, op.inputs._make(tensors[:arrays]), cu_seqlens, lengths, reverse, options, backend)
    if op.transposed:
        return [None] if cotangents[0] is None else call(request.on(*cotangents))
    if ordinary:
        library = library_of(tensors[0].device)
        tensors = (*tensors, *cotangents)
        witness = functools.partial(shortcuts.backward.add, tensors, library, False) if shortcuts else None
        return execute.backward(request, library, saved, cotangents, witness)
    given = iter(getattr(torch.ops.numba_rnn, f"{op.name}_backward")(*_flat(request), *saved, *cotangents))
    named = zip(op.inputs._fields, request.inputs, strict=True)
    return [None if tensor is None or name in op.constants else next(given) for name, tensor in named]


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, way: tuple[Any, ...], *inputs: torch.Tensor) -> tuple[Any, ...]:
        request, context.shortcuts, shortcut, addresses = way
        if shortcut:
            results = shortcut.run(addresses)
            count = len(request.op.outputs)
            outputs, saved = results[:count], results[count:]
        else:
            outputs, saved = _forward(request, context.shortcuts, save=True)
        _remember(context, request, outputs, saved)
        return tuple(outputs)

    @staticmethod
    def backward(context: Any, *cotangents: Any) -> tuple[Any, ...]:
        # Under create_graph the registered op runs, so that a second derivative meets its error.
        ordinary = not (torch.is_grad_enabled() or torch.compiler.is_compiling() or _watched())
        tensors = context.saved_tensors
        shortcuts = context.shortcuts
        if ordinary and shortcuts and (found := shortcuts.backward.find((*tensors, *cotangents))):
            shortcut, addresses = found
            return None, *shortcut.run(addresses)
        ordinary = ordinary and all(_is_ordinary(tensor) for tensor in cotangents if tensor is not None)
        return None, *_gradients(context, tensors, cotangents, ordinary, shortcuts)


# Past the Python wrapper, which only serves torch.func. No shortcut is found under that.
_apply_directly: Any = super(torch.autograd.Function, _Differentiable).apply


def _register(op: Op) -> None:
    kept = *op.saved, *op.outputs[: op.kept_outputs]

    def fake_plan(request: Call) -> tuple[TorchLibrary, execute.Plan]:
        library = TorchLibrary(request.inputs[0].device)
        return library, execute.make_plan(op, execute.signatures(request, library), request.options)

    def forward(*arguments: Any) -> list[torch.Tensor]:
        request, (save,) = _unflat(op, arguments)
        outputs, saved = execute.forward(request, library_of(arguments[0].device), save)
        return [*outputs, *(tensor if save else arguments[0].new_empty(0) for tensor in saved)]

    def fake_forward(*arguments: Any) -> list[torch.Tensor]:
        request, (save,) = _unflat(op, arguments)
        library, plan = fake_plan(request)
        saved = [library.empty(spec) if save else arguments[0].new_empty(0) for spec in plan.saved]
        return [*map(library.empty, plan.outputs), *saved]

    def backward(*arguments: Any) -> list[torch.Tensor]:
        request, rest = _unflat(op, arguments)
        gradients = execute.backward(request, library_of(arguments[0].device), rest[: len(kept)], rest[len(kept) :])
        return [gradient for gradient in gradients if gradient is not None]

    def fake_backward(*arguments: Any) -> list[torch.Tensor]:
        library, plan = fake_plan(_unflat(op, arguments)[0])
        return [library.empty(spec) for spec in plan.gradients if spec is not None]

    def remember(ctx: Any, inputs: Sequence[Any], output: Sequence[torch.Tensor]) -> None:
        request, (save,) = _unflat(op, inputs)
        saved = output[len(op.outputs) :]
        if not save:
            raise RuntimeError(f"numba_rnn.{op.name} was traced without gradients, and is now asked for them")
        _remember(ctx, request, output[: len(op.outputs)], saved)
        ctx.mark_non_differentiable(*saved)

    def differentiate(context: Any, cotangents: Sequence[Any]) -> tuple[Any, ...]:
        gradients = _gradients(context, context.saved_tensors, cotangents[: len(op.outputs)], ordinary=False)
        return (*gradients, *[None] * (len(context.needs_input_grad) - len(gradients)))

    def refuse(context: Any, *cotangents: Any) -> None:
        raise NotImplementedError(f"numba_rnn.{op.name} has no second derivative")

    common = [f"Tensor{'?' if name in op.optional else ''} {name}" for name in op.inputs._fields]
    common += ["Tensor? cu_seqlens", "Tensor? lengths", "bool reverse"]
    common += [f"{_SCHEMA_TYPES[kind]} {name}" for name, kind in op.options.__annotations__.items()] + ["str? backend"]
    extra = [f"Tensor {name}" for name in kept] + [f"Tensor? d_{name}" for name in op.outputs]

    schema = f"({', '.join(common)}, bool save) -> Tensor[]"
    registered = torch.library.custom_op(f"numba_rnn::{op.name}", forward, mutates_args=(), schema=schema)
    registered.register_fake(fake_forward)
    registered.register_autograd(differentiate, setup_context=remember)
    if op.transposed:
        return

    schema = f"({', '.join(common + extra)}) -> Tensor[]"
    registered = torch.library.custom_op(f"numba_rnn::{op.name}_backward", backward, mutates_args=(), schema=schema)
    registered.register_fake(fake_backward)
    registered.register_autograd(refuse)


for _op in OPS.values():
    _register(_op)
