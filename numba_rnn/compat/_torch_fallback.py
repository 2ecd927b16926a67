"""Chooses between two forms of one function: ours, and torch's for the derivatives that our kernels do not have."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._runtime.torch import private
from .._runtime.torch.tensors import is_plain_eager, is_traced, wants_gradient

Function = Callable[..., tuple[Tensor, ...]]


def call(ours: Function, theirs: Function, *inputs: Tensor) -> tuple[Tensor, ...]:
    if is_plain_eager():
        outputs = ours(*inputs)
        return _ChosenInBackward.apply(theirs, len(inputs), *inputs, *outputs) if wants_gradient(inputs) else outputs
    if not is_traced() and _may_need_more_than_a_gradient(inputs):
        with _without_libraries():
            return theirs(*inputs)
    return ours(*inputs)


def _may_need_more_than_a_gradient(inputs: Sequence[Tensor]) -> bool:
    """torch.func records every backward pass, so only its transforms tell whether a second one can follow."""
    transforms = private.transforms()
    if private.may_have_tangents():
        return True
    if "Grad" not in transforms or "Vmap" in transforms:  # torch's layers have no rule for vmap
        return False
    return transforms.count("Grad") > 1 or any(torch.func.debug_unwrap(each).requires_grad for each in inputs)


@contextlib.contextmanager
def _without_libraries() -> Iterator[None]:
    """cuDNN and oneDNN lack these derivatives too."""
    backends: Any = torch.backends
    before = backends.cudnn.enabled, backends.mkldnn.enabled
    backends.cudnn.enabled = backends.mkldnn.enabled = False
    try:
        yield
    finally:
        backends.cudnn.enabled, backends.mkldnn.enabled = before


class _ChosenInBackward(torch.autograd.Function):
    """Passes our outputs on. Only the backward pass can see that it is itself recorded, or batched."""

    @staticmethod
    def forward(context: Any, theirs: Function, count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        context.theirs = theirs
        context.save_for_backward(*tensors[:count])
        context.set_materialize_grads(False)
        return tuple(output.detach() for output in tensors[count:])

    @staticmethod
    def backward(context: Any, *cotangents: Any) -> tuple[Any, ...]:
        count = len(context.needs_input_grad) - len(cotangents)
        given = [i for i, each in enumerate(cotangents) if each is not None]
        is_batched = any(private.is_batched_by_autograd(cotangents[i]) for i in given)
        if not (given and (torch.is_grad_enabled() or is_batched)):
            return *[None] * count, *cotangents

        is_recorded = torch.is_grad_enabled()
        with torch.enable_grad(), _without_libraries():
            # One input may depend on another, as a state does on the weights. Views keep their gradients apart.
            inputs = [each.view_as(each) for each in context.saved_tensors]
            outputs = context.theirs(*inputs)
        wanted = [each for each in inputs if each.requires_grad]
        weights = [cotangents[i].to(outputs[i].dtype) for i in given]
        found = iter(
            torch.autograd.grad(
                [outputs[i] for i in given], wanted, weights, create_graph=is_recorded, allow_unused=True
            )
        )
        gradients = [next(found) if each.requires_grad else None for each in inputs]
        return None, None, *gradients, *[None] * len(cotangents)
