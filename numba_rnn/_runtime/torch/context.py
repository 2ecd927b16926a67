"""What autograd keeps of a call for its backward pass."""

from collections.abc import Sequence
from typing import Any

import torch

from ..._core.op import Call


def remember(context: Any, call: Call, outputs: Sequence[torch.Tensor], saved: Sequence[torch.Tensor]) -> None:
    call = call.for_backward(outputs)
    context.settings = call.op, call.reverse, call.options, call.backend
    context.save_for_backward(*call.inputs, call.cu_seqlens, call.lengths, *saved, *outputs[: call.op.kept_outputs])
    context.set_materialize_grads(False)


def recall(context: Any, tensors: Sequence[Any]) -> tuple[Call, list[Any]]:
    """From the context's saved tensors, the call, and what its forward pass kept."""
    op, reverse, options, backend = context.settings
    arrays = len(op.inputs._fields)
    cu_seqlens, lengths, *saved = tensors[arrays:]
    return Call(op, op.inputs._make(tensors[:arrays]), cu_seqlens, lengths, reverse, options, backend), saved
