"""The RMS norm with a gate, which follows the recurrence in Mamba-2 and in Gated DeltaNet."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from .._core.op import Call
from .._ops.gated_norm.contract import MOST_WIDTH, OP, Inputs, Options
from .._runtime.dispatch import call
from ._layer import precise


def has_kernel(x: Tensor, group_size: int) -> bool:
    return x.is_cuda and group_size <= MOST_WIDTH and x.numel() > 0


class Norm(NamedTuple):
    """The RMS norm of each group of the last axis, and a gate. The weight is that of one group, or of them all."""

    eps: float
    group_size: int
    norm_before_gate: bool
    sigmoid: bool = False  # whether the gate is that, or else SiLU

    def call(self, x: Tensor, z: Tensor, weight: Any) -> Call:
        """For `x` and `z` of (batch, time, channels)."""
        x, z, weight = (each.unflatten(-1, (-1, self.group_size)) for each in (x, z, weight))
        options = Options(self.eps, self.norm_before_gate, self.sigmoid)
        return Call(OP, Inputs(x, z, weight.expand(x.shape[2:])), None, None, False, options, None)

    def apply(self, x: Tensor, z: Tensor | None, weight: Any) -> Tensor:
        if z is not None and z.shape == x.shape and weight.ndim == 1 and has_kernel(x, self.group_size):
            rows, gates = (x, z) if x.ndim == 3 else (x.reshape(1, -1, x.shape[-1]), z.reshape(1, -1, x.shape[-1]))
            return call(self.call(rows, gates, weight))[0].view(x.shape)
        gate = 1 if z is None else precise(z).sigmoid() if self.sigmoid else functional.silu(precise(z))
        groups = (precise(x) if self.norm_before_gate else precise(x) * gate).unflatten(-1, (-1, self.group_size))
        y = functional.rms_norm(groups, (self.group_size,), eps=self.eps) * weight.unflatten(-1, (-1, self.group_size))
        return (y.flatten(-2) * gate if self.norm_before_gate else y.flatten(-2)).to(x.dtype)


class GatedNorm(nn.Module):
    """The RMS norm of each group of `group_size` values, with a gate of `silu(z)` or `sigmoid(z)` before or after."""

    bias: None
    sigmoid = False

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

    def settings(self) -> Norm:
        return Norm(self.eps, self.group_size or len(self.weight), self.norm_before_gate, self.sigmoid)

    def forward(self, x: Tensor, z: Tensor | None = None) -> Tensor:
        return self.settings().apply(x, z, self.weight)
