"""The minimal GRU (Feng et al., 2024)."""

from typing import Any

from torch import Tensor, nn

from .._ops.scans import linear_scan
from ._checks import expanded, positive
from ._layer import Layer, SequenceLayout, precise


class MinGRU(Layer):
    """A GRU whose gate and candidate see the input alone, which makes it a linear scan.

        z, candidate = split(in_proj(x));  h = (1 - sigmoid(z)) * h + sigmoid(z) * candidate

    `h` has `expand * d_model` units, and is the state. `y` is `h`, through `out_proj` unless `expand` is 1.

    >>> import torch
    >>> y, state = MinGRU(8, expand=2)(torch.randn(2, 5, 8))
    >>> y.shape, state.shape
    (torch.Size([2, 5, 8]), torch.Size([2, 16]))
    """

    def __init__(
        self, d_model: int, expand: float = 1, *, bias: bool = True, device: Any = None, dtype: Any = None
    ) -> None:
        super().__init__()
        self.d_model = d_model = positive("d_model", d_model)
        self.d_inner = expanded(expand, d_model)
        self.in_proj = nn.Linear(d_model, 2 * self.d_inner, bias, device, dtype)
        self.out_proj = None if expand == 1 else nn.Linear(self.d_inner, d_model, bias, device, dtype)

    def reset_parameters(self) -> None:
        """As `torch.nn.Linear`, which is what the paper uses."""
        self.in_proj.reset_parameters()
        if self.out_proj is not None:
            self.out_proj.reset_parameters()

    def _mix(self, x: Tensor, state: Any, layout: SequenceLayout) -> tuple[Tensor, Any]:
        z, candidate = self.in_proj(x).chunk(2, dim=2)
        kept = (-precise(z)).sigmoid()  # a half type would round a slow decay to none
        h, state = linear_scan(kept, z.sigmoid() * candidate, initial_state=state, **layout.keywords())
        return h if self.out_proj is None else self.out_proj(h), state
