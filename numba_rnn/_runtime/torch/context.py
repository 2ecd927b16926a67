"""What autograd keeps of a call for its backward pass."""

from collections.abc import Sequence
from typing import Any

import torch

from ..._core.op import Call


def remember(
    context: Any, call: Call, outputs: Sequence[torch.Tensor], saved: Sequence[torch.Tensor], runs_again: bool = False
) -> None:
    """`runs_again` says that forward saved nothing, so that backward must repeat it."""
    call = call.for_backward(outputs)
    if call.op.stand_in and not runs_again:
        # A view of the output itself would refer to this context, and neither would ever be freed.
        call = call.on(call.op.stand_in(call, outputs[0].detach()), *call.inputs[1:])
    context.settings = call.op, call.reverse, call.options, call.backend
    context.save_for_backward(*call.inputs, call.cu_seqlens, call.lengths, *saved, *outputs[: call.op.kept_outputs])
    context.set_materialize_grads(False)


def recall(context: Any, tensors: Sequence[Any]) -> tuple[Call, list[Any]]:
    """From the context's saved tensors, the call, and what its forward pass kept."""
    op, reverse, options, backend = context.settings
    arrays = len(op.inputs._fields)
    cu_seqlens, lengths, *saved = tensors[arrays:]
    return Call(op, op.inputs._make(tensors[:arrays]), cu_seqlens, lengths, reverse, options, backend), saved
