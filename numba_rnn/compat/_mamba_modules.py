"""mamba-ssm's layer and its residual block, over `numba_rnn.nn.Mamba`."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from .. import nn as layers
from ..nn._layer import SequenceLayout, precise
from ._mamba_norms import RMSNorm
from ._tensors import check_rank


class Mamba(layers.Mamba):
    """mamba-ssm's `Mamba`: it returns a tensor, and keeps its states in `inference_params`."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        # For subclasses that run the convolution themselves.
        self.conv1d.padding = (self.d_conv - 1,)
        self.activation = "silu"
        self.act = nn.SiLU()

    def forward(self, hidden_states: Tensor, inference_params: Any = None) -> Tensor:  # type: ignore[override]
        """`hidden_states` is (batch, time, d_model). Any number of tokens may follow those that the cache has seen."""
        if inference_params is None:
            return super().forward(hidden_states)[0]
        check_rank("hidden_states", hidden_states, "batch, time, d_model")
        fresh = inference_params.seqlen_offset == 0
        return self.step(hidden_states, *self._get_states_from_cache(inference_params, len(hidden_states), fresh))[0]

    def step(self, hidden_states: Tensor, conv_state: Tensor, ssm_state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Continues from the two states, and updates them in place."""
        check_rank("hidden_states", hidden_states, "batch, time, d_model")
        check_rank("conv_state", conv_state, "batch, channels, d_conv")
        check_rank("ssm_state", ssm_state, "batch, channels, d_state")
        if hidden_states.shape[2] != self.d_model:
            raise ValueError(f"hidden_states has shape {tuple(hidden_states.shape)}; expected d_model = {self.d_model}")
        batch = len(hidden_states)
        self._checked((conv_state, ssm_state), batch, self.d_conv)
        return self._advance(hidden_states, conv_state, ssm_state, SequenceLayout(batch)), conv_state, ssm_state

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: int, dtype: Any = None, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        """Zeros for the two states. Unless `dtype` says otherwise, the scan's is in float32 at least."""
        like = next(self.conv1d.parameters(), self.D)
        conv = like.new_zeros(batch_size, self.d_inner, self.d_conv, dtype=dtype)
        ssm = like.new_zeros(batch_size, self.d_inner, self.d_state, dtype=dtype)
        return conv, ssm if dtype else precise(ssm)

    def _get_states_from_cache(self, inference_params: Any, batch_size: int, initialize_states: bool = False) -> Any:
        if self.layer_idx is None:
            raise ValueError("inference_params was given to a layer whose layer_idx is None; expected an index")
        cache = inference_params.key_value_memory_dict
        if self.layer_idx not in cache:
            cache[self.layer_idx] = self.allocate_inference_cache(batch_size, inference_params.max_seqlen)
        elif initialize_states:
            for state in cache[self.layer_idx]:
                state.detach_().zero_()
        return cache[self.layer_idx]


class GatedMLP(nn.Module):
    """`fc2(y * activation(gate))`, where `fc1` gives y and the gate."""

    def __init__(
        self,
        in_features: int,
        hidden_features: int | None = None,
        out_features: int | None = None,
        activation: Callable[[Tensor], Tensor] = functional.silu,
        bias: bool = False,
        multiple_of: int = 128,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        hidden = -(-(hidden_features or 8 * in_features // 3) // multiple_of) * multiple_of
        self.fc1 = nn.Linear(in_features, 2 * hidden, bias, device, dtype)
        self.activation = activation
        self.fc2 = nn.Linear(hidden, out_features or in_features, bias, device, dtype)

    def forward(self, x: Tensor) -> Tensor:
        y, gate = self.fc1(x).chunk(2, dim=-1)
        return self.fc2(y * self.activation(gate))


def add_and_norm(norm: Any, x: Tensor, residual: Tensor | None, in_fp32: bool) -> tuple[Tensor, Tensor]:
    """The norm of the sum, and the sum."""
    if type(norm) is RMSNorm:
        return norm(x, residual, prenorm=True, residual_in_fp32=in_fp32)
    total = x if residual is None else x + residual
    return norm(total.to(getattr(getattr(norm, "weight", None), "dtype", x.dtype))), precise(
        total
    ) if in_fp32 else total


class Block(nn.Module):
    """Adds its input to the residual, and applies a norm and a mixer; then the same with an MLP, if it has one.

    It returns the last output and the residual, for the next block to add. `fused_add_norm` is not needed.
    """

    def __init__(
        self,
        dim: int,
        mixer_cls: Callable[[int], nn.Module],
        mlp_cls: Callable[[int], nn.Module] = nn.Identity,
        norm_cls: Callable[[int], nn.Module] = nn.LayerNorm,
        fused_add_norm: bool = False,
        residual_in_fp32: bool = False,
    ) -> None:
        super().__init__()
        self.residual_in_fp32, self.fused_add_norm = residual_in_fp32, fused_add_norm
        self.norm = norm_cls(dim)
        self.mixer: Any = mixer_cls(dim)
        if mlp_cls is not nn.Identity:
            self.norm2 = norm_cls(dim)
        self.mlp = None if mlp_cls is nn.Identity else mlp_cls(dim)

    def forward(
        self, hidden_states: Tensor, residual: Tensor | None = None, inference_params: Any = None, **mixer_kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        x, residual = add_and_norm(self.norm, hidden_states, residual, self.residual_in_fp32)
        x = self.mixer(x, inference_params=inference_params, **mixer_kwargs)
        if self.mlp is None:
            return x, residual
        x, residual = add_and_norm(self.norm2, x, residual, self.residual_in_fp32)
        return self.mlp(x), residual

    def allocate_inference_cache(self, batch_size: int, max_seqlen: int, dtype: Any = None, **kwargs: Any) -> Any:
        return self.mixer.allocate_inference_cache(batch_size, max_seqlen, dtype=dtype, **kwargs)
