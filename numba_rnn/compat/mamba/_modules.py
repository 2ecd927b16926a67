"""mamba-ssm's layers and their residual block, over `numba_rnn.nn`."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from ... import nn as layers
from ..._core.checks import check_choice
from ..._runtime.torch.tensors import boundaries_beside
from ...nn._checks import check_tensor, checked_state, positive
from ...nn._layer import SequenceLayout, mark, precise
from ...nn._states import without_view
from .._tensors import Rows, as_one_row, boundaries_of, check_rank, end_of, padded_to
from ._norms import RMSNorm


class Caching:
    """How mamba-ssm's two layers decode, for a layer of `numba_rnn.nn`."""

    def _cache_shapes(self: Any) -> dict[str, dict[str, int]]:
        """mamba-ssm keeps one more input of the convolution than it needs."""
        shapes = self._state_shapes()
        return shapes | dict(conv=shapes["conv"] | dict(width=self.d_conv))

    def _pad_convolution(self: Any) -> None:
        """For subclasses that run the convolution themselves."""
        self.conv1d.padding = (self.d_conv - 1,)
        self.activation = "silu"
        self.act = nn.SiLU()

    def step(self: Any, hidden_states: Tensor, conv_state: Tensor, ssm_state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Continues from the two states, and updates them in place."""
        check_rank("hidden_states", hidden_states, "batch, time, d_model")
        return self._continued(hidden_states, conv_state, ssm_state, SequenceLayout(len(hidden_states)))

    def _continued(self: Any, x: Tensor, conv: Tensor, ssm: Tensor, layout: SequenceLayout) -> Any:
        check_rank("conv_state", conv, "batch, channels, d_conv")
        check_tensor("ssm_state", ssm)
        if x.shape[2] != self.d_model:
            raise ValueError(f"hidden_states has shape {tuple(x.shape)}; expected d_model = {self.d_model}")
        checked_state((conv, ssm), **{name: dict(seqs=layout.seqs) | own for name, own in self._cache_shapes().items()})
        return self._advance(x, conv, ssm, layout), conv, ssm

    def allocate_inference_cache(
        self: Any, batch_size: int, max_seqlen: int, dtype: Any = None, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        """Zeros for the two states. Unless `dtype` says otherwise, the scan's is in float32 at least."""
        like = next(self.conv1d.parameters(), self.D)
        conv, ssm = (like.new_zeros(batch_size, *own.values(), dtype=dtype) for own in self._cache_shapes().values())
        return conv, ssm if dtype else precise(ssm)

    def _get_states_from_cache(
        self: Any, inference_params: Any, batch_size: int, initialize_states: bool = False
    ) -> Any:
        if self.layer_idx is None:
            raise ValueError("inference_params was given to a layer whose layer_idx is None; expected an index")
        cache = inference_params.key_value_memory_dict
        if self.layer_idx not in cache:
            cache[self.layer_idx] = self.allocate_inference_cache(batch_size, inference_params.max_seqlen)
        elif initialize_states:
            for state in cache[self.layer_idx]:
                state.detach_().zero_()
        return cache[self.layer_idx]


class Mamba(Caching, layers.Mamba):
    """mamba-ssm's `Mamba`: it returns a tensor, and keeps its states in `inference_params`."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._pad_convolution()

    def forward(self, hidden_states: Tensor, inference_params: Any = None) -> Tensor:  # type: ignore[override]
        """`hidden_states` is (batch, time, d_model). Any number of tokens may follow those that the cache has seen."""
        if inference_params is None:
            return super().forward(hidden_states)[0]
        check_rank("hidden_states", hidden_states, "batch, time, d_model")
        fresh = inference_params.seqlen_offset == 0
        return self.step(hidden_states, *self._get_states_from_cache(inference_params, len(hidden_states), fresh))[0]


class Mamba2(Caching, layers.Mamba2):
    """mamba-ssm's `Mamba2`: it returns a tensor, and keeps its states in `inference_params`."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._pad_convolution()

    def forward(  # type: ignore[override]
        self,
        u: Tensor,
        seqlen: int | None = None,
        seq_idx: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        inference_params: Any = None,
    ) -> Tensor:
        """`u` is (batch, time, d_model), or with `seqlen` (batch * seqlen, d_model), and the result has its shape.

        `seq_idx`, (batch, time), numbers the sequences within each row. `cu_seqlens` gives their boundaries in a batch
        of 1. The cache of `inference_params` has a row for each sequence.
        """
        check_rank("u", u, "batch, time, d_model" if seqlen is None else "batch * seqlen, d_model")
        if seqlen is not None and len(u) % positive("seqlen", seqlen):
            raise ValueError(f"u has shape {tuple(u.shape)}; expected a multiple of seqlen = {seqlen} rows")
        x = u if seqlen is None else u.unflatten(0, (-1, seqlen))
        if cu_seqlens is None and seq_idx is not None:
            x, cu_seqlens = as_one_row(x), boundaries_of(seq_idx, *x.shape[:2])
        time = x.shape[1]
        if cu_seqlens is not None and (end := end_of(cu_seqlens, time)) < time:
            x = x[:, :end]
        if inference_params is None:
            y = super().forward(x, cu_seqlens=cu_seqlens)[0]
        else:
            edges, _ = boundaries_beside(x, cu_seqlens, None)
            layout = SequenceLayout(len(x) if edges is None else len(edges) - 1, edges)
            states = self._get_states_from_cache(inference_params, layout.seqs, inference_params.seqlen_offset == 0)
            y = self._continued(x, states[0], states[1], layout)[0]
        y = y if y.shape[1] == time else padded_to(y, time)
        return without_view(y.view(*u.shape[:-1], y.shape[2])) if y.shape != u.shape else y


class Mamba2Simple(layers.Mamba2):
    """mamba-ssm's `Mamba2Simple`: it has no cache, and may learn its initial state. Other keywords are `Mamba2`'s."""

    def __init__(
        self, d_model: int, d_state: int = 64, d_conv: int = 4, conv_init: float | None = None, expand: float = 2,
        headdim: int = 128, ngroups: int = 1, *, learnable_init_states: bool = False, activation: str = "swish",
        deterministic: bool | None = None, **keywords: Any,
    ) -> None:  # fmt: skip
        check_choice("activation", activation, ("silu", "swish"))
        super().__init__(d_model, d_state, d_conv, conv_init, expand, headdim, ngroups=ngroups, **keywords)
        zeros = self.in_proj.weight.new_zeros(self.nheads, headdim, d_state)
        self.init_states = nn.Parameter(zeros) if learnable_init_states else None
        mark(self)

    def _marks(self) -> dict[str, tuple[Any, ...]]:
        return dict(_no_weight_decay=(self.dt_bias, self.A_log, self.D, getattr(self, "init_states", None)))

    def forward(self, u: Tensor, seq_idx: Tensor | None = None) -> Tensor:  # type: ignore[override]
        """With `seq_idx`, the first sequence of each row has the learnt state."""
        check_rank("u", u, "batch, time, d_model")
        start = None if self.init_states is None else self.init_states.expand(len(u), -1, -1, -1)
        if seq_idx is None:
            return super().forward(u, (None, start))[0]
        rows = Rows(boundaries_of(seq_idx, *u.shape[:2]), len(u), u.shape[1])
        y, _ = super().forward(as_one_row(u), (None, rows.initial_states(start)), cu_seqlens=rows.edges)
        return without_view(y.view(u.shape))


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
    dtype = getattr(getattr(norm, "weight", None), "dtype", x.dtype)
    return norm(total.to(dtype)), precise(total) if in_fp32 else total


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
