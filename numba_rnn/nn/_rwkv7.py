"""RWKV-7's time mixing (Peng et al., 2025)."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .. import steps
from .._algorithms.chunked.problem import MOST_KEYS
from .._ops.scan import scan
from ._checks import dividing, positive
from ._layer import Layer, SequenceLayout, precise

_NORM_EPS = 64e-5


class RWKV7(Layer):
    """The time mixing of RWKV-7 on `steps.rwkv7`, without the values that later layers take from a model's first.

    `x` and `y` are (batch, time, d_model). Each projection sees its own blend of a step's input and the last one's. The
    decay, the rate of erasing and the output gate have projections of that `rank`. `head_dim` defaults to 64, or to the
    largest power of two that divides `d_model`. The state is `(x, h)`: (seqs, d_model) and (seqs, heads, keys, values).

    >>> y, (_, h) = RWKV7(8)(torch.randn(2, 5, 8))
    >>> h.shape
    torch.Size([2, 1, 8, 8])
    """

    def __init__(
        self, d_model: int, head_dim: int | None = None, rank: int = 32, *, device: Any = None, dtype: Any = None
    ) -> None:
        super().__init__()
        self.d_model = d_model = positive("d_model", d_model)
        head_dim = math.gcd(d_model, 64) if head_dim is None else positive("head_dim", head_dim, MOST_KEYS)
        self.head_dim = dividing("head_dim", head_dim, "d_model", d_model)
        self.num_heads = heads = d_model // head_dim
        placed: Any = dict(device=device, dtype=dtype)

        def low_rank(activation: nn.Module, bias: bool) -> nn.Sequential:
            down = nn.Linear(d_model, positive("rank", rank), False, **placed)
            return nn.Sequential(down, activation, nn.Linear(rank, d_model, bias, **placed))

        self.r_proj, self.k_proj, self.v_proj, self.o_proj = (
            nn.Linear(d_model, d_model, False, **placed) for _ in range(4)
        )
        self.w_proj = low_rank(nn.Tanh(), bias=True)
        self.a_proj = low_rank(nn.Identity(), bias=True)
        self.g_proj = low_rank(nn.Sigmoid(), bias=False)
        self.blends = nn.Parameter(torch.empty(6, d_model, **placed))
        self.k_k, self.k_a, self.r_k, self.norm_weight, self.norm_bias = (
            nn.Parameter(torch.empty(heads, head_dim, **placed)) for _ in range(5)
        )
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Along the channels, the blends go from the last input to this one, and the decays from slow to quick."""
        for child in self.modules():
            if isinstance(child, nn.Linear):
                child.reset_parameters()
        decays: Any = self.w_proj[2].bias
        for parameter, first, last in ((self.blends, 1, 0), (decays, -6, 0)):
            share = (
                precise(torch.ones_like(parameter)).cumsum(-1) / self.d_model
            )  # of its own kind, which may be sharded
            parameter.copy_(first + (last - first) * share)
        for name, value in dict(k_k=0.85, k_a=1, r_k=0, norm_weight=1, norm_bias=0).items():
            getattr(self, name).fill_(value)

    def _state_shapes(self) -> dict[str, dict[str, int]]:
        return dict(
            x=dict(d_model=self.d_model), h=dict(heads=self.num_heads, keys=self.head_dim, values=self.head_dim)
        )

    def _step(self, h: Any, r: Any, w: Any, k: Any, v: Any, a: Any, g: Any) -> Any:
        rate, erased = a.sigmoid(), functional.normalize(k * self.k_k, dim=-1)
        k = k * (1 + (rate - 1) * self.k_a)
        y, h = steps.rwkv7(h, r, -math.exp(-0.5) * w.sigmoid(), k, v, -erased, erased * rate)
        y = functional.layer_norm(y, y.shape[-1:], eps=_NORM_EPS) * self.norm_weight + self.norm_bias
        return g * (y + (r * k * self.r_k).sum(-1, keepdim=True) * v), h

    def _mix(self, x: Tensor, state: Any, layout: SequenceLayout) -> tuple[Tensor, Any]:
        last, h = self._or_zeros(state, layout.seqs, x)

        def blending(last: Any, x: Any) -> Any:
            return tuple([x + (last - x) * self.blends[i] for i in range(6)]), x

        blended, last = scan(blending, last, x, **layout.keywords())
        projections = self.r_proj, self.w_proj, self.k_proj, self.v_proj, self.a_proj, self.g_proj
        inputs = [f(each).unflatten(2, self.k_k.shape) for f, each in zip(projections, blended, strict=True)]
        y, h = scan(self._step, h, *inputs, **layout.keywords())
        return self.o_proj(y.flatten(2)), (last, h)
