"""The event-based GRU as a layer (Subramoney et al., 2023)."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .._interop.checks import as_number
from .._ops.egru import Outputs, egru
from ._checks import positive, rate

State = tuple[Tensor, Tensor, Tensor]


class EventCell(nn.Module):
    """The parameters of an EGRU, and what training does around the op: DropConnect, zoneout, and bounded thresholds."""

    def __init__(
        self, input_size: int, hidden_size: int, dropout: float, zoneout: float, thr_mean: float, gain: float,
        device: Any = None, dtype: Any = None,
    ) -> None:  # fmt: skip
        super().__init__()
        self.input_size, self.hidden_size = positive("input_size", input_size), positive("hidden_size", hidden_size)
        self.dropout, self.zoneout = rate("dropout", dropout), rate("zoneout", zoneout)
        if not 0 < as_number("thr_mean", thr_mean) < 1:
            raise ValueError(f"thr_mean is {thr_mean}; expected a number above 0 and below 1")
        self.thr_mean, self.weight_initialization_gain = thr_mean, gain

        def empty(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

        self.kernel, self.recurrent_kernel = empty(input_size, 3 * hidden_size), empty(hidden_size, 3 * hidden_size)
        self.bias, self.recurrent_bias, self.thr = empty(3 * hidden_size), empty(3 * hidden_size), empty(hidden_size)

    def _reset_weights(self) -> None:
        for weight, bias in ((self.kernel, self.bias), (self.recurrent_kernel, self.recurrent_bias)):
            nn.init.xavier_normal_(weight, self.weight_initialization_gain)
            nn.init.zeros_(bias)

    @torch.no_grad()
    def _reset_thresholds(self) -> None:
        shape = torch.tensor([3 * self.thr_mean / (1 - self.thr_mean), 3.0], device="cpu")
        self.thr.copy_(torch.distributions.Beta(shape[0], shape[1]).sample(self.thr.shape))

    def _run(self, x: Tensor, **keywords: Any) -> tuple[Outputs[Tensor], State]:
        """`x` is (batch, time, input_size)."""
        self.thr.data.clamp_(0, 1)  # with no mark on its version, so that an earlier call can still be differentiated
        weight, mask = functional.dropout(self.recurrent_kernel, self.dropout, self.training), None
        if self.training and self.zoneout:
            mask = x.new_empty(*x.shape[:2], self.hidden_size).bernoulli_(1 - self.zoneout)
        arrays = x, self.kernel, weight, self.bias, self.recurrent_bias, self.thr
        return egru(*arrays, zoneout=self.zoneout, zoneout_mask=mask, **keywords)
