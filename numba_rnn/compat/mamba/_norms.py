"""mamba-ssm's norms, which add the residual first, over torch's own."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..._core.dtypes import name_of
from ..._core.op import Call
from ..._ops.add_norm import contract as add_norm
from ..._runtime import execute
from ..._runtime.torch.libraries import library_of
from ..._runtime.torch.tensors import are_ordinary, checked, is_plain_eager, wants_gradient
from ...nn._layer import precise


def layer_norm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None = None,
    x1: Tensor | None = None,
    weight1: Tensor | None = None,
    bias1: Tensor | None = None,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    rowscale: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    is_rms_norm: bool = False,
    return_dropout_mask: bool = False,
) -> Any:
    """The norm of `dropout(rowscale * x) + residual` along the last axis, and with `prenorm`, that sum too."""
    refused = dict(x1=x1, weight1=weight1, bias1=bias1, return_dropout_mask=return_dropout_mask or None)
    for name, value in refused.items():
        if value is not None:
            raise NotImplementedError(f"{name} is not supported by numba_rnn's norms")
    x = x if rowscale is None else x * rowscale[..., None].to(x.dtype)
    x = functional.dropout(x, dropout_p) if dropout_p else x
    if is_rms_norm and bias is None and _is_token_on_gpu(x, residual, weight):
        alone = torch.promote_types(x.dtype, torch.float32) if residual_in_fp32 else x.dtype
        options = add_norm.Options(eps, name_of(alone if residual is None else residual.dtype))
        call = Call(add_norm.OP, add_norm.Inputs(x, residual, weight), None, None, False, options, None)
        (y, total), _ = execute.forward(checked(call), library_of(x.device), save=False)
        return (y, total) if prenorm else y

    total = x if residual is None else (x + residual).to(residual.dtype)
    dtype = torch.promote_types(x.dtype, weight.dtype)
    if is_rms_norm:
        y = functional.rms_norm(total.to(dtype), weight.shape, weight.to(dtype), eps)
        y = y if bias is None else y + bias
    else:
        y = functional.layer_norm(
            total.to(dtype), weight.shape, weight.to(dtype), bias if bias is None else bias.to(dtype), eps
        )
    if not prenorm:
        return y.to(x.dtype)
    return y.to(x.dtype), precise(total) if residual_in_fp32 and residual is None else total


def _is_token_on_gpu(x: Tensor, residual: Tensor | None, weight: Tensor) -> bool:
    tensors = x, residual, weight
    fits = is_plain_eager() and x.is_cuda and x.ndim == 3 and x.shape[1] == 1 and 0 < x.shape[2] <= add_norm.MOST_WIDTH
    return fits and not wants_gradient(tensors) and are_ordinary(tensors)


def rms_norm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None = None,
    x1: Tensor | None = None,
    weight1: Tensor | None = None,
    bias1: Tensor | None = None,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    rowscale: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    return_dropout_mask: bool = False,
) -> Any:
    """`layer_norm_fn`, with the RMS norm."""
    settings = eps, dropout_p, rowscale, prenorm, residual_in_fp32
    return layer_norm_fn(x, weight, bias, residual, x1, weight1, bias1, *settings, True, return_dropout_mask)


class RMSNorm(nn.Module):
    """`rms_norm_fn`, with a weight."""

    bias: None

    def __init__(
        self, hidden_size: int, eps: float = 1e-5, dropout_p: float = 0.0, device: Any = None, dtype: Any = None
    ) -> None:
        super().__init__()
        self.eps = eps
        self.drop = nn.Dropout(dropout_p) if dropout_p else None
        self.weight = nn.Parameter(torch.ones(hidden_size, device=device, dtype=dtype))
        self.register_parameter("bias", None)

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)

    def forward(
        self, x: Tensor, residual: Tensor | None = None, prenorm: bool = False, residual_in_fp32: bool = False
    ) -> Any:
        x = x if self.drop is None else self.drop(x)
        return rms_norm_fn(
            x, self.weight, self.bias, residual, eps=self.eps, prenorm=prenorm, residual_in_fp32=residual_in_fp32
        )
