"""mamba-ssm's Mamba-3: its layer, and the function of the SISO form."""

from typing import Any

from torch import Tensor
from torch.nn import functional

from ... import nn as layers
from ..._runtime.torch.tensors import boundaries_beside
from ...nn._layer import SequenceLayout, precise
from ...nn._mamba3_mixing import Operands, Weights, mix
from .._tensors import as_one_row, boundaries_of, check_rank
from ._modules import Caching


def mamba3_siso_combined(
    Q: Tensor, K: Tensor, V: Tensor, ADT: Tensor, DT: Tensor, Trap: Tensor, Q_bias: Tensor, K_bias: Tensor,
    Angles: Tensor, D: Tensor | None = None, Z: Tensor | None = None, Input_States: Any = None, chunk_size: int = 64,
    return_final_states: bool = False, cu_seqlens: Tensor | None = None,
) -> Any:  # fmt: skip
    """Returns the output, and with `return_final_states` the four parts of the state after it.

    `Q` and `K` are (batch, time, groups, states). `ADT`, `DT` and `Trap` are (batch, heads, time). The state is that of
    `nn.Mamba3`, with no axis of ranks.
    """
    for name, x in dict(Q=Q, K=K, V=V, Angles=Angles).items():
        check_rank(name, x, "batch, time, heads, size")
    for name, x in dict(ADT=ADT, DT=DT, Trap=Trap).items():
        check_rank(name, x, "batch, heads, time")
    edges, _ = boundaries_beside(V, cu_seqlens, None)
    layout = SequenceLayout(len(V) if edges is None else len(edges) - 1, edges)
    given = Operands(V, Z, Q[:, :, None], K[:, :, None], ADT.mT, DT.mT, Trap.mT, Angles)
    state = Input_States and (*Input_States[:2], Input_States[2][:, None], Input_States[3])

    def output(y: Any, z: Any) -> Any:
        return y[:, :, 0] if z is None else y[:, :, 0] * functional.silu(z)

    y, (angles, h, k, v) = mix(given, Weights(Q_bias[:, None], K_bias[:, None], D), state, layout, output)
    return (y, angles, h, k[:, 0].to(K.dtype), v.to(V.dtype)) if return_final_states else y


class Mamba3(Caching, layers.Mamba3):
    """mamba-ssm's `Mamba3`: it returns a tensor, and keeps its states in `inference_params`."""

    def allocate_inference_cache(  # type: ignore[override]
        self, batch_size: int, max_seqlen: int, device: Any = None, dtype: Any = None, **kwargs: Any
    ) -> tuple[Tensor, ...]:
        """Zeros for the four states, in float32 at least."""
        like = precise(self.D).to(device)
        return tuple(like.new_zeros(batch_size, *sizes.values()) for sizes in self._state_shapes().values())

    def step(self, u: Tensor, *state: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        """Continues from the four states, and updates them in place. `u` may lack its time axis."""
        y, _ = super().forward(u[:, None] if u.ndim == 2 else u, state, inplace=True)
        return y.view(u.shape), *state

    def forward(  # type: ignore[override]
        self, u: Tensor, seq_idx: Tensor | None = None, cu_seqlens: Tensor | None = None, inference_params: Any = None
    ) -> Tensor:
        """As that of `Mamba2`."""
        check_rank("u", u, "batch, time, d_model")
        x, state = u, None
        if cu_seqlens is None and seq_idx is not None:
            x, cu_seqlens = as_one_row(u), boundaries_of(seq_idx, *u.shape[:2])
        if inference_params is not None:
            seqs = len(x) if cu_seqlens is None else len(cu_seqlens) - 1
            state = self._get_states_from_cache(inference_params, seqs, inference_params.seqlen_offset == 0)
        y, _ = super().forward(x, state, cu_seqlens=cu_seqlens, inplace=True)
        return y if y.shape == u.shape else y.view(u.shape).clone()
