"""Registers each op with `torch.library`, as `numba_rnn::NAME` and `numba_rnn::NAME_backward`.

These are what torch.compile, export, the JIT tracer, dispatch modes, and fake and meta tensors see.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.flop_counter import flop_registry, register_flop_formula

from ..._core.op import ON_DECLARED, OPS, Call, Op
from .. import execute
from ..plan import make_plan
from . import private
from .context import recall, remember
from .libraries import TorchLibrary, library_of
from .tensors import has_memory

_SCHEMA_TYPES = {bool: "bool", int: "int", float: "float", str: "str"}
_MOST_ARGUMENTS = 64  # of an op, in torch's dispatcher


def flat(call: Call) -> tuple[Any, ...]:
    return (*call.inputs, call.cu_seqlens, call.lengths, call.reverse, *call.options, call.backend)


def unflat(op: Op, arguments: Sequence[Any]) -> tuple[Call, Sequence[Any]]:
    """The call that `arguments` open with, and the arguments after it."""
    arrays = len(op.inputs._fields)
    options = len(op.options._fields)
    cu_seqlens, lengths, reverse, *rest = arguments[arrays:]
    backend, *after = rest[options:]
    inputs = op.inputs(*arguments[:arrays])
    return Call(op, inputs, cu_seqlens, lengths, reverse, op.options(*rest[:options]), backend), after


def _fits(op: Op) -> bool:
    layout_and_backend = 4
    counts = map(len, (op.inputs._fields, op.options._fields, op.saved, op.outputs))
    return sum(counts) + op.kept_outputs + layout_and_backend <= _MOST_ARGUMENTS


def operator_of(op: Op, suffix: str = "") -> Any:
    if not _fits(op):
        raise NotImplementedError(
            f"a state of {len(op.outputs) - op.timed_outputs} parts runs only in an ordinary eager call: "
            f"torch's tracers and transforms need a registered op, which has at most {_MOST_ARGUMENTS} arguments"
        )
    return getattr(torch.ops.numba_rnn, op.name + suffix)


def update_flop_counters() -> None:
    """A counter copies the formulas when it is made, and an op may be registered later, at its first call."""
    for counter in private.flop_counters():
        counter.flop_registry = flop_registry | counter.flop_registry


def forward(call: Call, save: bool) -> list[torch.Tensor]:
    """The outputs, and then what backward needs."""
    return operator_of(call.op)(*flat(call), save)


def backward(call: Call, saved: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
    return spread(call, operator_of(call.op, "_backward")(*flat(call), *saved, *cotangents))


def spread(call: Call, gradients: Sequence[torch.Tensor]) -> list[Any]:
    """With None for each input that has no gradient."""
    given = iter(gradients)

    def has_gradient(name: str, tensor: torch.Tensor | None) -> bool:
        return (
            tensor is not None and name not in call.op.constants and (tensor.is_floating_point() or tensor.is_complex())
        )

    return [next(given) if has_gradient(*each) else None for each in zip(call.inputs._fields, call.inputs, strict=True)]


def no_second_derivative(op: Op) -> NotImplementedError:
    return NotImplementedError(f"numba_rnn.{op.public_name or op.name} has no second derivative")


def looped(
    function: Callable[..., Any], size: int, axes: Sequence[Any], arguments: Sequence[Any]
) -> list[torch.Tensor]:
    """The rule for vmap: a call for each member, since each may have its own weights and their gradients."""

    def member(i: int) -> list[Any]:
        return [
            each.select(axis, i) if isinstance(axis, int) else each for each, axis in zip(arguments, axes, strict=True)
        ]

    return [torch.stack(results) for results in zip(*[function(*member(i)) for i in range(size)], strict=True)]


def _with_memory(op: Op, arguments: Sequence[Any]) -> tuple[Call, Sequence[Any]]:
    for i, tensor in enumerate(arguments):
        if isinstance(tensor, torch.Tensor) and not has_memory(tensor):
            name = op.inputs._fields[i] if i < len(op.inputs._fields) else f"an argument of {op.name}"
            raise ValueError(
                f"{name} has shape {tuple(tensor.shape)} but no memory; expected storage that was not freed"
            )
    return unflat(op, arguments)


def _define(op: Op, name: str, extra: list[str], run: Callable[..., Any], fake: Callable[..., Any], passes: int) -> Any:
    """`passes` is its work, as a multiple of the forward pass's."""
    parameters = [f"Tensor{'?' if each in op.optional else ''} {each}" for each in op.inputs._fields]
    parameters += ["Tensor? cu_seqlens", "Tensor? lengths", "bool reverse"]
    parameters += [f"{_SCHEMA_TYPES[kind]} {each}" for each, kind in op.options.__annotations__.items()]
    schema = f"({', '.join([*parameters, 'str? backend', *extra])}) -> Tensor[]"
    defined = torch.library.custom_op(f"numba_rnn::{name}", run, mutates_args=(), schema=schema)
    defined.register_fake(fake)

    def batched(info: Any, axes: Sequence[Any], *arguments: Any) -> tuple[list[torch.Tensor], list[int]]:
        results = looped(defined, info.batch_size, axes, arguments)
        return results, [0] * len(results)

    def flops(*shapes: Any, out_shape: Any = None) -> int:
        call = unflat(op, shapes)[0]
        return passes * op.flops(call.inputs, call.options)

    defined.register_vmap(batched)
    register_flop_formula(getattr(torch.ops.numba_rnn, name))(flops)
    return defined


def _register_forward(op: Op) -> None:
    count = len(op.outputs)

    def run(*arguments: Any) -> list[torch.Tensor]:
        call, (save,) = _with_memory(op, arguments)
        outputs, saved = execute.forward(call, library_of(arguments[0].device), save, zero_saved=op.saved_has_gaps)
        return [*outputs, *(tensor if save else arguments[0].new_empty(0) for tensor in saved)]

    def fake(*arguments: Any) -> list[torch.Tensor]:
        call, (save,) = unflat(op, arguments)
        library = TorchLibrary(arguments[0].device)
        plan = make_plan(call, library)
        saved = [library.empty(spec) if save else arguments[0].new_empty(0) for spec in plan.saved]
        return [*map(library.empty, plan.outputs), *saved]

    def set_up(ctx: Any, inputs: Sequence[Any], output: Sequence[torch.Tensor]) -> None:
        call, (ctx.has_saved,) = unflat(op, inputs)
        remember(ctx, call, output[:count], output[count:], runs_again=not ctx.has_saved)
        ctx.mark_non_differentiable(*output[count:])

    def differentiate(context: Any, cotangents: Sequence[Any]) -> tuple[Any, ...]:
        call, saved = recall(context, context.saved_tensors)
        if op.transposed:
            gradients = [None] if cotangents[0] is None else forward(call.on(cotangents[0]), save=False)
        else:
            if op.saved and not context.has_saved:  # it was traced with gradients off
                saved[: len(op.saved)] = forward(call, save=True)[count:]
            gradients = backward(call, saved, cotangents[:count])
        return (*gradients, *[None] * (len(context.needs_input_grad) - len(gradients)))

    _define(op, op.name, ["bool save"], run, fake, passes=1).register_autograd(differentiate, setup_context=set_up)


def _register_backward(op: Op) -> None:
    kept = *op.saved, *op.outputs[: op.kept_outputs]

    def run(*arguments: Any) -> list[torch.Tensor]:
        call, rest = _with_memory(op, arguments)
        gradients = execute.backward(call, library_of(arguments[0].device), rest[: len(kept)], rest[len(kept) :])
        return [gradient for gradient in gradients if gradient is not None]

    def fake(*arguments: Any) -> list[torch.Tensor]:
        library = TorchLibrary(arguments[0].device)
        return [library.empty(spec) for spec in make_plan(unflat(op, arguments)[0], library).gradients if spec]

    def refuse(context: Any, *cotangents: Any) -> None:
        raise no_second_derivative(op)

    extra = [f"Tensor {name}" for name in kept] + [f"Tensor? d_{name}" for name in op.outputs]
    _define(op, f"{op.name}_backward", extra, run, fake, passes=2).register_autograd(refuse)


def _register(op: Op) -> None:
    if not _fits(op):
        return
    _register_forward(op)
    if not op.transposed:
        _register_backward(op)


ON_DECLARED.append(_register)
for _op in list(OPS.values()):
    _register(_op)
