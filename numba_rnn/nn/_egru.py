"""The event-based GRU as a layer (Subramoney et al., 2023)."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .._core.checks import as_number
from .._ops.egru import Outputs, egru
from .._runtime.torch.private import under_transform
from ._checks import positive, rate
from ._layer import Layer, SequenceLayout, precise

State = tuple[Tensor, Tensor, Tensor]


class EventCell(nn.Module):
    """The parameters of an EGRU, and what training does around the op: DropConnect, zoneout, and bounded thresholds."""

    def __init__(
        self, input_size: int, hidden_size: int, dropout: float, zoneout: float, thr_mean: float, gain: float,
        device: Any = None, dtype: Any = None,
    ) -> None:  # fmt: skip
        super().__init__()
        self.input_size = input_size = positive("input_size", input_size)
        self.hidden_size = hidden_size = positive("hidden_size", hidden_size)
        self.dropout = rate("dropout", dropout)
        self.zoneout = rate("zoneout", zoneout)
        if not 0 < as_number("thr_mean", thr_mean) < 1:
            raise ValueError(f"thr_mean is {thr_mean}; expected a number above 0 and below 1")
        self.thr_mean, self.weight_initialization_gain = float(thr_mean), as_number("weight_initialization_gain", gain)

        def empty(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

        self.kernel = empty(input_size, 3 * hidden_size)
        self.recurrent_kernel = empty(hidden_size, 3 * hidden_size)
        self.bias = empty(3 * hidden_size)
        self.recurrent_bias = empty(3 * hidden_size)
        self.thr = empty(hidden_size)

    def _reset_weights(self) -> None:
        for weight, bias in ((self.kernel, self.bias), (self.recurrent_kernel, self.recurrent_bias)):
            nn.init.xavier_normal_(weight, self.weight_initialization_gain)
            nn.init.zeros_(bias)

    @torch.no_grad()
    def _reset_thresholds(self) -> None:
        """Beta(a, 3) is a product of three powers of uniform values, which a sharded tensor can draw for itself."""
        a = 3 * self.thr_mean / (1 - self.thr_mean)
        first, second, third = (precise(torch.empty_like(self.thr)).uniform_() ** (1 / (a + i)) for i in range(3))
        self.thr.copy_(first * second * third)

    def _clamped_thresholds(self) -> Tensor:
        exported = torch.compiler.is_exporting() or torch.jit.is_tracing()
        if exported or (not torch.compiler.is_compiling() and under_transform()):  # these may not change a parameter
            fixed = self.thr.detach()
            return fixed.clamp(0, 1) + (self.thr - fixed)
        self.thr.data.clamp_(0, 1)  # with no mark on its version, so that an earlier call can still be differentiated
        return self.thr

    def _run(self, x: Tensor, **keywords: Any) -> tuple[Outputs[Tensor], State]:
        """`x` is (batch, time, input_size)."""
        if x.dtype != torch.float64 and not x.is_meta and torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))  # the op then rounds the weights as it uses them
        weight = functional.dropout(self.recurrent_kernel, self.dropout, self.training)
        mask = None
        if self.training and self.zoneout:
            mask = x.new_empty(*x.shape[:2], self.hidden_size).bernoulli_(1 - self.zoneout)
        arrays = x, self.kernel, weight, self.bias, self.recurrent_bias, self._clamped_thresholds()
        return egru(*arrays, zoneout=self.zoneout, zoneout_mask=mask, **keywords)


class EGRU(EventCell, Layer):
    """The event-based GRU. `y` is (batch, time, hidden_size), and mostly 0. The state is `(y, h, trace)`.

    `hidden_size` defaults to `input_size`. In training, `dropout` drops entries of the recurrent weight for a whole
    call, and `zoneout` holds units at random steps. Each call first clamps the thresholds to [0, 1]. The other
    arguments are those of `numba_rnn.egru`.

    >>> y, (last_y, h, trace) = EGRU(8, 16)(torch.randn(2, 5, 8))
    >>> y.shape
    torch.Size([2, 5, 16])
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int | None = None,
        *,
        dropout: float = 0.0,
        zoneout: float = 0.0,
        dampening_factor: float = 0.7,
        pseudo_derivative_support: float = 1.0,
        max_grad_norm: float | None = None,
        thr_mean: float = 0.3,
        weight_initialization_gain: float = 1.0,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        sizes = input_size, input_size if hidden_size is None else hidden_size
        super().__init__(*sizes, dropout, zoneout, thr_mean, weight_initialization_gain, device, dtype)
        self.dampening_factor = as_number("dampening_factor", dampening_factor)
        self.pseudo_derivative_support = as_number("pseudo_derivative_support", pseudo_derivative_support)
        self.max_grad_norm = None if max_grad_norm is None else as_number("max_grad_norm", max_grad_norm)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Xavier-normal weights, no biases, and thresholds from a beta distribution whose mean is `thr_mean`."""
        self._reset_weights()
        self._reset_thresholds()

    def _width(self) -> tuple[str, int]:
        return "input_size", self.input_size

    def _mix(self, x: Tensor, state: Any, layout: SequenceLayout) -> tuple[Tensor, Any]:
        surrogate = dict(
            dampening_factor=self.dampening_factor, pseudo_derivative_support=self.pseudo_derivative_support
        )
        outputs, state = self._run(
            x, max_grad_norm=self.max_grad_norm, initial_state=state, **surrogate, **layout.keywords()
        )
        return outputs.y, state
