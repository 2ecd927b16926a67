"""The ops under torch.func's transforms, which cannot differentiate a registered op, but can an autograd function."""

from collections.abc import Sequence
from typing import Any

import torch

from ..._core.op import Call, Op
from . import registered
from .context import recall, remember
from .tensors import no_forward_mode


def call(request: Call) -> list[torch.Tensor]:
    return list(_Forward.apply(request.op, *registered.flat(request))[: len(request.op.outputs)])


class _Looped(torch.autograd.Function):
    @classmethod
    def vmap(cls, info: Any, axes: Sequence[Any], *arguments: Any) -> tuple[Any, int]:
        return tuple(registered.looped(cls.apply, info.batch_size, axes, arguments)), 0

    @staticmethod
    def jvp(context: Any, *tangents: Any) -> Any:
        raise no_forward_mode(context.op)


class _Forward(_Looped):
    @staticmethod
    def forward(op: Op, *arguments: Any) -> tuple[torch.Tensor, ...]:
        return tuple(registered.forward(registered.unflat(op, arguments)[0], save=True))

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[torch.Tensor]) -> None:
        ctx.op = inputs[0]
        count = len(ctx.op.outputs)
        remember(ctx, registered.unflat(ctx.op, inputs[1:])[0], output[:count], output[count:])
        ctx.mark_non_differentiable(*output[count:])

    @staticmethod
    def backward(context: Any, *cotangents: Any) -> tuple[Any, ...]:
        request, saved = recall(context, context.saved_tensors)
        gradients = backward(request, saved, cotangents[: len(context.op.outputs)])
        return None, *gradients, *[None] * (len(context.needs_input_grad) - len(gradients) - 1)


def backward(request: Call, saved: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
    if request.op.transposed:
        return [None] if cotangents[0] is None else [*call(request.on(cotangents[0]))]
    return registered.spread(request, _Backward.apply(request.op, *registered.flat(request), *saved, *cotangents))


class _Backward(_Looped):
    @staticmethod
    def forward(op: Op, *arguments: Any) -> tuple[torch.Tensor, ...]:
        return tuple(registered.operator_of(op, "_backward")(*arguments))

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.op = inputs[0]

    @staticmethod
    def backward(context: Any, *cotangents: Any) -> None:
        raise registered.no_second_derivative(context.op)
