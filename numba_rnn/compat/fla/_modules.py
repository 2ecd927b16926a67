"""What takes the place of fla's short convolution and gated norm, and on a CPU of its other Triton functions."""

from typing import Any

from torch import Tensor
from torch.nn import functional

from ..._ops.causal_conv1d import causal_conv1d as convolve
from ...nn._convolution import last_inputs
from ...nn._gated_norm import Norm
from ...nn._layer import precise
from .._causal_conv1d import causal_conv1d_update
from .._tensors import end_of, padded_to
from ..mamba._norms import layer_norm_fn


def causal_conv1d(
    x: Tensor, weight: Tensor, bias: Any = None, residual: Any = None, initial_state: Any = None,
    output_final_state: bool = False, activation: str | None = None, backend: Any = None, cu_seqlens: Any = None,
    cu_seqlens_cpu: Any = None, chunk_indices: Any = None, cp_context: Any = None, **_: Any,
) -> tuple[Tensor, Any]:  # fmt: skip
    """fla's state holds one input more than it needs."""
    if cp_context is not None:
        raise NotImplementedError("cp_context was given, but numba_rnn does not support it")
    steps = x if cu_seqlens is None else x[:, : end_of(cu_seqlens, x.shape[1])]
    start = None if initial_state is None else initial_state[..., 1:]
    y, state = convolve(steps, weight, bias, activation=activation, initial_state=start, cu_seqlens=cu_seqlens)
    y = y if y.shape == x.shape else padded_to(y, x.shape[1])
    if output_final_state and initial_state is None:
        initial_state = x.new_zeros(len(state), *weight.shape)
    return y if residual is None else y + residual, last_inputs(
        initial_state, steps, cu_seqlens
    ) if output_final_state else None


def convolution_step(
    self: Any, x: Tensor, residual: Any, cache: Any, output_final_state: bool = False, cu_seqlens: Any = None
) -> tuple[Tensor, Any]:
    """Each sequence has one token."""
    tokens = x.flatten(0, 1)
    cache = x.new_zeros(len(tokens), *self.weight.shape[::2]) if cache is None else cache
    y = causal_conv1d_update(tokens, cache, self.weight[:, 0], self.bias, self.activation).view(x.shape)
    return y if residual is None else y + residual, cache if output_final_state else None


def _norm(
    is_rms: bool, x: Tensor, weight: Any, bias: Any, residual: Any = None, eps: float = 1e-5, prenorm: bool = False,
    residual_in_fp32: bool = False,
) -> Any:  # fmt: skip
    weight = x.new_ones(x.shape[-1]) if weight is None else weight
    options: Any = dict(eps=eps, prenorm=prenorm, residual_in_fp32=residual_in_fp32, is_rms_norm=is_rms)
    return layer_norm_fn(x, weight, bias, residual, **options)


def rms_norm_gated(
    x: Tensor, g: Tensor, weight: Any, bias: Any, activation: str = "swish", residual: Any = None,
    prenorm: bool = False, residual_in_fp32: bool = False, eps: float = 1e-6,
) -> Any:  # fmt: skip
    if bias is None and residual is None and weight is not None and not prenorm:
        return Norm(eps, x.shape[-1], True, activation == "sigmoid").apply(x, g.reshape(x.shape), weight)
    y, total = _norm(True, precise(x), weight, bias, residual, eps, True, residual_in_fp32)
    y = (y * (precise(g).sigmoid() if activation == "sigmoid" else functional.silu(precise(g)))).to(x.dtype)
    return (y, total if residual is not None or residual_in_fp32 else x) if prenorm else y


def _rms_norm_linear(
    x: Tensor, norm_weight: Any, norm_bias: Any, linear_weight: Tensor, linear_bias: Any, residual: Any = None,
    eps: float = 1e-5, prenorm: bool = False, residual_in_fp32: bool = False,
) -> Any:  # fmt: skip
    y, total = _norm(True, x, norm_weight, norm_bias, residual, eps, True, residual_in_fp32)
    y = functional.linear(y, linear_weight, linear_bias)
    return (y, total) if prenorm else y


def _cross_entropy(self: Any, input: Tensor, target: Tensor) -> Any:
    """As `FusedCrossEntropyLoss`."""
    if self.process_group is not None:
        raise NotImplementedError("process_group was given to a loss on the CPU, but numba_rnn does not support it")
    logits, is_counted = self.logit_scale * precise(input), target != self.ignore_index
    logits = (
        logits if self.logit_softcapping is None else self.logit_softcapping * (logits / self.logit_softcapping).tanh()
    )
    options = dict(ignore_index=self.ignore_index, reduction="none", label_smoothing=self.label_smoothing)
    z_loss = getattr(self, "lse_square_scale", 0) * logits.logsumexp(-1).square() * is_counted
    losses = functional.cross_entropy(logits, target, **options) + z_loss, z_loss
    if self.reduction != "none":
        losses = tuple(each.sum() / (is_counted.sum() if self.reduction == "mean" else 1) for each in losses)
    return losses if getattr(self, "return_z_loss", False) else losses[0]


def _linear_cross_entropy(self: Any, x: Tensor, target: Tensor, weight: Tensor, bias: Any = None) -> Tensor:
    """As `FusedLinearCrossEntropyLoss`."""
    if self.use_l2warp:
        raise NotImplementedError("use_l2warp was given to a loss on the CPU, but numba_rnn does not support it")
    return _cross_entropy(self, functional.linear(x, weight, bias).flatten(0, -2), target.flatten())


# By their names in `fla.modules`. On a GPU, fla's own serve.
ON_THE_CPU: dict[str, Any] = {
    "norm.layernorm:rms_norm": lambda *arguments, **keywords: _norm(True, *arguments, **keywords),
    "norm.layernorm:layer_norm": lambda *arguments, is_rms_norm=False, **keywords: _norm(
        is_rms_norm, *arguments, **keywords
    ),
    "norm.layernorm:rms_norm_linear": _rms_norm_linear,
    "activations:sigmoid": Tensor.sigmoid,
    "activations:swish": functional.silu,
    "activations:logsigmoid": lambda x, temperature=1.0: functional.logsigmoid(x) / temperature,
    "activations:elu_p1": lambda x: functional.elu(x) + 1,
    "activations:swiglu": lambda x, y: functional.silu(x) * y,
    "activations:swiglu_linear": lambda x, y, weight, bias: functional.linear(functional.silu(x) * y, weight, bias),
    "fused_cross_entropy:FusedCrossEntropyLoss.forward": _cross_entropy,
    "fused_linear_cross_entropy:FusedLinearCrossEntropyLoss.forward": _linear_cross_entropy,
}
