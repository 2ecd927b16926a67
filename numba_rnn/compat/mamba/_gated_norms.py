"""mamba-ssm's norms of groups of values, with a gate of `silu(z)` before or after."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from ...nn._checks import check_tensor
from ...nn._gated_norm import Norm
from ...nn._layer import precise
from ._norms import RMSNorm


def _group_of(group_size: int | None, hidden_size: int) -> int:
    if group_size is not None and (group_size < 1 or hidden_size % group_size):
        raise ValueError(f"group_size is {group_size}; expected it to divide hidden_size = {hidden_size}")
    return group_size or hidden_size


def layernorm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    z: Tensor | None = None,
    eps: float = 1e-6,
    group_size: int | None = None,
    norm_before_gate: bool = True,
    is_rms_norm: bool = False,
) -> Tensor:
    """`norm(x) * silu(z)` if `norm_before_gate`, and otherwise `norm(x * silu(z))`, for each group of the last axis."""
    check_tensor("x", x)
    for name, tensor, shape in (("weight", weight, x.shape[-1:]), ("bias", bias, x.shape[-1:]), ("z", z, x.shape)):
        if tensor is not None and tensor.shape != shape:
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}; expected {tuple(shape)}")
    group = _group_of(group_size, x.shape[-1])
    if is_rms_norm and bias is None:
        return Norm(eps, group, norm_before_gate).apply(x, z, weight)

    gate = 1 if z is None else functional.silu(precise(z))
    groups = (precise(x) if norm_before_gate else precise(x) * gate).unflatten(-1, (-1, group))
    normed = (functional.rms_norm if is_rms_norm else functional.layer_norm)(groups, (group,), eps=eps).flatten(-2)
    y = normed * weight if bias is None else normed * weight + bias
    return (y * gate if norm_before_gate else y).to(x.dtype)


def rmsnorm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    z: Tensor | None = None,
    eps: float = 1e-6,
    group_size: int | None = None,
    norm_before_gate: bool = True,
) -> Tensor:
    """As `layernorm_fn`, with the RMS norm."""
    return layernorm_fn(x, weight, bias, z, eps, group_size, norm_before_gate, is_rms_norm=True)


class GatedRMSNorm(RMSNorm):
    """`rmsnorm_fn` as a layer, with no bias."""

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        group_size: int | None = None,
        norm_before_gate: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(hidden_size, eps, device=device, dtype=dtype)
        _group_of(group_size, hidden_size)
        self.group_size, self.norm_before_gate = group_size, norm_before_gate

    def forward(self, x: Tensor, z: Tensor | None = None) -> Tensor:  # type: ignore[override]
        return rmsnorm_fn(x, self.weight, None, z, self.eps, self.group_size, self.norm_before_gate)


class GatedLayerNorm(nn.LayerNorm):
    """`layernorm_fn` as a layer."""

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        group_size: int | None = None,
        norm_before_gate: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(hidden_size, eps, device=device, dtype=dtype)
        _group_of(group_size, hidden_size)
        self.group_size, self.norm_before_gate = group_size, norm_before_gate

    def forward(self, x: Tensor, z: Tensor | None = None) -> Tensor:
        return layernorm_fn(x, self.weight, self.bias, z, self.eps, self.group_size, self.norm_before_gate)
