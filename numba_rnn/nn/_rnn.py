"""The multi-head tanh RNN as a layer."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from .._core.checks import as_number
from .._ops.rnn import rnn
from ._checks import dividing, positive
from ._layer import Layer, SequenceLayout


class MultiHeadRNN(Layer):
    """`y = out_proj(rnn(in_proj(x), weight))`, with `num_heads` heads that divide `d_model` among them.

    By default a head has the most of 16, 8, 4, 2 and 1 units that divide `d_model`. The state is (seqs, num_heads,
    head size).

    >>> y, state = MultiHeadRNN(32)(torch.randn(2, 5, 32))
    >>> state.shape
    torch.Size([2, 2, 16])
    """

    def __init__(
        self,
        d_model: int,
        num_heads: int | None = None,
        *,
        bias: bool = True,
        gradient_clipping: float | None = None,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.d_model = d_model = positive("d_model", d_model)
        default = d_model // math.gcd(d_model, 16)
        self.num_heads = default if num_heads is None else dividing("num_heads", num_heads, "d_model", d_model)
        self.gradient_clipping = (
            None if gradient_clipping is None else as_number("gradient_clipping", gradient_clipping)
        )
        self.in_proj, self.out_proj = (nn.Linear(d_model, d_model, bias, device, dtype) for _ in range(2))
        size = d_model // self.num_heads
        self.weight = nn.Parameter(torch.empty(self.num_heads, size, size, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Each head starts as `torch.nn.RNN` of its size does."""
        self.in_proj.reset_parameters()
        self.out_proj.reset_parameters()
        bound = self.weight.shape[1] ** -0.5
        nn.init.uniform_(self.weight, -bound, bound)

    def _mix(self, x: Tensor, state: Any, layout: SequenceLayout) -> tuple[Tensor, Any]:
        heads = self.in_proj(x).unflatten(2, self.weight.shape[:2])
        limit = self.gradient_clipping
        y, state = rnn(heads, self.weight, gradient_clipping=limit, initial_state=state, **layout.keywords())
        return self.out_proj(y.flatten(2)), state
