"""The shipped cells as layers."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from .. import cells
from ._checks import dividing, positive
from ._layer import Layer, SequenceLayout


class _CellLayer(Layer):
    """A projection to the gates, and a cell whose weight has one block for each head."""

    _gates: ClassVar[int]
    _most_heads: ClassVar[int] = 1  # by default

    def __init__(
        self,
        input_size: int,
        hidden_size: int | None = None,
        num_heads: int | None = None,
        *,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.input_size = positive("input_size", input_size)
        self.hidden_size = hidden = self.input_size if hidden_size is None else positive("hidden_size", hidden_size)
        default = math.gcd(hidden, self._most_heads)
        self.num_heads = default if num_heads is None else dividing("num_heads", num_heads, "hidden_size", hidden)
        size = hidden // self.num_heads
        self.in_proj = nn.Linear(self.input_size, self._gates * hidden, bias, device, dtype)
        self.weight = nn.Parameter(torch.empty(self._gates, self.num_heads, size, size, device=device, dtype=dtype))
        self._add_parameters()
        self.reset_parameters()

    def _add_parameters(self) -> None:
        """Those that only this cell has."""

    def reset_parameters(self) -> None:
        """The projection starts as `torch.nn.Linear` does, and each head as `torch.nn.LSTM` of its size."""
        self.in_proj.reset_parameters()
        bound = self.weight.shape[2] ** -0.5
        for parameter in self.parameters(recurse=False):
            nn.init.uniform_(parameter, -bound, bound)

    def _width(self) -> tuple[str, int]:
        return "input_size", self.input_size

    def _projected(self, x: Tensor) -> Tensor:
        return self.in_proj(x).unflatten(2, (self._gates, self.hidden_size))


class LSTM(_CellLayer):
    """`y = cells.lstm(in_proj(x), weight)`. `hidden_size` defaults to `input_size`, and `num_heads` to 1.

    The state is `(h, c)`, each (seqs, hidden_size).

    >>> y, (h, c) = LSTM(8, 16)(torch.randn(2, 5, 8))
    >>> y.shape, c.shape
    (torch.Size([2, 5, 16]), torch.Size([2, 16]))
    """

    _gates = 4

    def _mix(self, x: Tensor, state: Any, layout: SequenceLayout) -> tuple[Tensor, Any]:
        return cells.lstm(self._projected(x), self.weight, initial_state=state, **layout.keywords())


class GRU(_CellLayer):
    """`y = cells.gru(in_proj(x), weight, candidate_bias)`. Its sizes are as for `LSTM`, and its state is `(h,)`."""

    _gates = 3

    def _add_parameters(self) -> None:
        bias = self.in_proj.bias
        self.candidate_bias = None if bias is None else nn.Parameter(bias.new_empty(1, self.hidden_size))

    def _mix(self, x: Tensor, state: Any, layout: SequenceLayout) -> tuple[Tensor, Any]:
        return cells.gru(self._projected(x), self.weight, self.candidate_bias, initial_state=state, **layout.keywords())


class SLSTM(_CellLayer):
    """`y = cells.slstm(in_proj(x), weight)`. By default it has the most of 4, 2 and 1 heads that divide `hidden_size`.

    The state is `(h, c, n, m)`, each (seqs, hidden_size). This is the cell alone, without the convolution, the norm and
    the projections that an xLSTM block puts around it.
    """

    _gates = 4
    _most_heads = 4

    def _mix(self, x: Tensor, state: Any, layout: SequenceLayout) -> tuple[Tensor, Any]:
        return cells.slstm(self._projected(x), self.weight, initial_state=state, **layout.keywords())
