"""The shipped cells as layers."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from .. import cells
from .._core.checks import Spec, check_shape
from .._ops.scan import scan
from ._checks import check_tensor, dividing, positive
from ._layer import Layer, SequenceLayout


class _CellLayer(Layer):
    """A projection to the gates, and a cell whose weight has one block for each head."""

    _cell: ClassVar[Any]
    _parts: ClassVar[str]  # of its state, a letter for each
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

    def _cell_parameters(self) -> Tensor | None:
        return None

    def _state_shapes(self) -> dict[str, dict[str, int]]:
        return {name: dict(hidden=self.hidden_size) for name in self._parts}

    def forward(
        self,
        x: Tensor,
        state: Any = None,
        *,
        resets: Tensor | None = None,
        cu_seqlens: Any = None,
        lengths: Any = None,
        reverse: bool = False,
        inplace: bool = False,
    ) -> tuple[Tensor, Any]:
        """As for any layer. Where `resets`, (batch, time), is not 0, that step starts from a state of zeros."""
        return self._call(x, state, cu_seqlens, lengths, reverse, inplace, *([] if resets is None else [resets]))

    def _mix(self, x: Tensor, state: Any, layout: SequenceLayout, resets: Any = None) -> tuple[Tensor, Any]:
        projected = self.in_proj(x).unflatten(2, (self._gates, self.hidden_size))
        cell, weight, parameters = self._cell, self.weight, self._cell_parameters()
        if resets is None:
            return cell(projected, weight, parameters, initial_state=state, **layout.keywords())
        check_tensor("resets", resets)
        check_shape("resets", Spec(tuple(resets.shape), ""), batch=x.shape[0], time=x.shape[1])

        def step(state: Any, x: Any, reset: Any) -> Any:
            is_reset = reset[:, None] != 0
            r = torch.einsum("bhi,ghij->bghj", state[0].unflatten(1, weight.shape[1:3]), weight).flatten(2)
            state, fed = ([torch.where(is_reset, 0, part) for part in parts] for parts in (state, r.unbind(1)))
            state = cell.step(state, x.unbind(1), fed, () if parameters is None else parameters.unbind())
            return state[0], state

        return scan(step, self._or_zeros(state, layout.seqs, x), projected, resets, **layout.keywords())


class LSTM(_CellLayer):
    """`y = cells.lstm(in_proj(x), weight)`. `hidden_size` defaults to `input_size`, and `num_heads` to 1.

    The state is `(h, c)`, each (seqs, hidden_size).

    >>> y, (h, c) = LSTM(8, 16)(torch.randn(2, 5, 8))
    >>> y.shape, c.shape
    (torch.Size([2, 5, 16]), torch.Size([2, 16]))
    """

    _cell, _parts, _gates = cells.lstm, "hc", 4


class GRU(_CellLayer):
    """`y = cells.gru(in_proj(x), weight, candidate_bias)`. Its sizes are as for `LSTM`, and its state is `(h,)`."""

    _cell, _parts, _gates = cells.gru, "h", 3

    def _add_parameters(self) -> None:
        bias = self.in_proj.bias
        self.candidate_bias = None if bias is None else nn.Parameter(bias.new_empty(1, self.hidden_size))

    def _cell_parameters(self) -> Tensor | None:
        return self.candidate_bias


class SLSTM(_CellLayer):
    """`y = cells.slstm(in_proj(x), weight)`. By default it has the most of 4, 2 and 1 heads that divide `hidden_size`.

    The state is `(h, c, n, m)`, each (seqs, hidden_size). This is the cell alone, without the convolution, the norm and
    the projections that an xLSTM block puts around it.
    """

    _cell, _parts, _gates = cells.slstm, "hcnm", 4
    _most_heads = 4
