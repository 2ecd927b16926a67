"""The RMS norm with a gate, which follows the recurrence in Mamba-2 and in Gated DeltaNet."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .._core.op import Call
from .._ops.gated_norm.contract import MOST_WIDTH, OP, Inputs, Options
from .._runtime.dispatch import call
from ._layer import precise


def has_kernel(x: Tensor, group_size: int) -> bool:
    return x.is_cuda and group_size <= MOST_WIDTH and x.numel() > 0


def norm_call(x: Tensor, z: Tensor, weight: Tensor, eps: float, group_size: int, norm_before_gate: bool) -> Call:
    """For `x` and `z` of (batch, time, channels)."""
    inputs = Inputs(*(each.unflatten(-1, (-1, group_size)) for each in (x, z, weight)))
    return Call(OP, inputs, None, None, False, Options(eps, norm_before_gate), None)


def gated_rms_norm(
    x: Tensor, z: Tensor | None, weight: Tensor, eps: float, group_size: int, norm_before_gate: bool
) -> Tensor:
    if z is not None and z.shape == x.shape and weight.ndim == 1 and has_kernel(x, group_size):
        rows, gates = (x, z) if x.ndim == 3 else (x.reshape(1, -1, x.shape[-1]), z.reshape(1, -1, x.shape[-1]))
        return call(norm_call(rows, gates, weight, eps, group_size, norm_before_gate))[0].view(x.shape)
    gate = 1 if z is None else functional.silu(precise(z))
    groups = (precise(x) if norm_before_gate else precise(x) * gate).unflatten(
        -1, (x.shape[-1] // group_size, group_size)
    )
    y = functional.rms_norm(groups, (group_size,), eps=eps).flatten(-2) * weight
    return (y * gate if norm_before_gate else y).to(x.dtype)


class GatedNorm(nn.Module):
    """The RMS norm of each group of `group_size` values, with a gate of `silu(z)` before or after it."""

    bias: None

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        group_size: int | None = None,
        norm_before_gate: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        if group_size is not None and (group_size < 1 or hidden_size % group_size):
            raise ValueError(f"group_size is {group_size}; expected it to divide hidden_size = {hidden_size}")
        self.eps, self.group_size, self.norm_before_gate = eps, group_size, norm_before_gate
        self.weight = nn.Parameter(torch.ones(hidden_size, device=device, dtype=dtype))
        self.register_parameter("bias", None)

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)

    def forward(self, x: Tensor, z: Tensor | None = None) -> Tensor:
        return gated_rms_norm(x, z, self.weight, self.eps, self.group_size or x.shape[-1], self.norm_before_gate)
