"""The gated slot attention layer (Zhang et al., 2024)."""

import math
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from .._core.checks import as_number
from .._ops.slot_attention import gated_slot_attention
from .._ops.slot_attention.contract import MOST_CHANNELS, MOST_SLOTS
from ._checks import dividing, positive
from ._layer import Layer, SequenceLayout, precise


class GatedSlotAttention(Layer):
    """Attention over `num_slots` slots for each head.

        q, k, v = silu(projections of x);  g = logsigmoid(f_proj(x)) / gate_normalizer
        y = o_proj(rms_norm(silu(gated_slot_attention(q, k, v, 1 - exp(g), g, scale=1))))

    `num_heads` divides `d_model`, and defaults to the most of 4, 2 and 1 that do. `num_kv_heads` divides `num_heads`.
    The state is `(hk, hv)`, as the op's.

    >>> import torch
    >>> y, (hk, hv) = GatedSlotAttention(32, num_slots=16)(torch.randn(2, 5, 32))
    >>> hk.shape
    torch.Size([2, 4, 8, 16])
    """

    def __init__(
        self,
        d_model: int,
        num_heads: int | None = None,
        num_slots: int = 64,
        *,
        num_kv_heads: int | None = None,
        gate_normalizer: float = 8.0,
        norm_eps: float = 1e-5,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.d_model = d_model = positive("d_model", d_model)
        self.num_slots = num_slots = positive("num_slots", num_slots, MOST_SLOTS)
        heads = math.gcd(d_model, 4) if num_heads is None else dividing("num_heads", num_heads, "d_model", d_model)
        positive("d_model / num_heads", d_model // heads, MOST_CHANNELS)
        shared = heads if num_kv_heads is None else dividing("num_kv_heads", num_kv_heads, "num_heads", heads)
        if as_number("gate_normalizer", gate_normalizer) <= 0:
            raise ValueError(f"gate_normalizer is {gate_normalizer}; expected a positive number")
        self.num_heads, self.num_kv_heads, self.gate_normalizer = heads, shared, gate_normalizer

        def projection(width: int) -> nn.Linear:
            return nn.Linear(d_model, width, False, device, dtype)

        self.q_proj = projection(d_model)
        self.f_proj = projection(shared * num_slots)
        self.k_proj = projection(d_model // heads * shared)
        self.v_proj = projection(d_model // heads * shared)
        self.g_norm = nn.RMSNorm(
            d_model, None if norm_eps is None else as_number("norm_eps", norm_eps), device=device, dtype=dtype
        )
        self.o_proj = projection(d_model)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Xavier-uniform with a gain of 2 ** -2.5, as in the authors' layer."""
        for projection in (self.q_proj, self.k_proj, self.v_proj, self.f_proj, self.o_proj):
            nn.init.xavier_uniform_(projection.weight, 2**-2.5)
        self.g_norm.reset_parameters()

    def _mix(self, x: Tensor, state: Any, layout: SequenceLayout) -> tuple[Tensor, Any]:
        size = self.d_model // self.num_heads
        q = functional.silu(self.q_proj(x)).unflatten(2, (self.num_heads, size))
        k, v = (functional.silu(each(x)).unflatten(2, (self.num_kv_heads, size)) for each in (self.k_proj, self.v_proj))
        gates = precise(self.f_proj(x)).unflatten(2, (self.num_kv_heads, self.num_slots))
        g = functional.logsigmoid(gates) / self.gate_normalizer
        o, state = gated_slot_attention(q, k, v, -g.expm1(), g, scale=1.0, initial_state=state, **layout.keywords())
        dtype = getattr(self.g_norm, "weight", x).dtype  # under autocast, torch's fused norm wants its weight's
        return self.o_proj(self.g_norm(functional.silu(o.flatten(2)).to(dtype))), state
