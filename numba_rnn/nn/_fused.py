"""What the layers share that run their middle as one autograd function."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._runtime.torch.tensors import are_ordinary, is_plain_eager, wants_gradient


def is_worth_fusing(given: Sequence[Any]) -> bool:
    return is_plain_eager() and wants_gradient(given) and are_ordinary(given)


def is_plain_backward(given: Sequence[Any], cotangents: Sequence[Any]) -> bool:
    return not torch.is_grad_enabled() and is_plain_eager() and are_ordinary((*given, *cotangents))


def backward_op_by_op(forward: Callable[[Any], Sequence[Tensor]], given: Any, cotangents: Any) -> list[Tensor | None]:
    """For `create_graph`, dispatch modes and cotangents that only the ops' own bridge can take."""
    with torch.enable_grad():
        # Aliases, so that a path from one operand to another is not counted.
        aliases: Any = [each.view_as(each) if each is not None and each.requires_grad else each for each in given]
        pairs = zip(forward(aliases), cotangents, strict=True)
    used = [(y, d_y) for y, d_y in pairs if d_y is not None and y.requires_grad]
    leaves = [each for each in aliases if each is not None and each.requires_grad]
    outputs, weights = [y for y, _ in used], [d_y for _, d_y in used]
    found = iter(torch.autograd.grad(outputs, leaves, weights, create_graph=torch.is_grad_enabled(), allow_unused=True))
    return [next(found) if each is not None and each.requires_grad else None for each in aliases]
