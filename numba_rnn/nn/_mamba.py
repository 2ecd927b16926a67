"""The Mamba block (Gu and Dao, 2023)."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .._core.checks import as_number, check_choice
from .._core.op import Call
from .._ops.mamba_step import contract as step
from .._ops.selective_scan import selective_scan
from .._runtime.torch.bridge import call_in_place, runs_in_place
from .._runtime.torch.tensors import is_writable
from ._checks import dt_range, expanded, positive
from ._convolution import convolve, is_plain_convolution, last_inputs
from ._layer import MarkingLayer, SequenceLayout, initial_dt_bias, is_plain, mark, precise, wide_parameter
from ._mamba_mixing import Operands, mix


class Mamba(MarkingLayer):
    """A Mamba block, with the constructor and the parameter names of mamba-ssm's.

        u, z = split(in_proj(x));  u = silu(causal_conv1d(u));  dt, B, C = split(x_proj(u))
        y = out_proj(selective_scan(u, dt_proj(dt), -exp(A_log), B, C, D, z=z, delta_softplus=True))

    `x` and `y` are (batch, time, d_model). The state is `(conv, ssm)`, shaped (seqs, channels, d_conv - 1) and
    (seqs, channels, d_state), where channels is `expand * d_model`. None, for either or both, is zeros.
    `use_fast_path` and `layer_idx` are accepted and not needed. A child that is wrapped, or has a hook, is called.

    >>> layer, x = Mamba(8), torch.randn(2, 5, 8)
    >>> head, state = layer(x[:, :3])
    >>> tail, state = layer(x[:, 3:], state)
    >>> torch.allclose(torch.cat([head, tail], 1), layer(x)[0], atol=1e-6)
    True
    """

    def __init__(
        self,
        d_model: int,
        d_state: int = 16,
        d_conv: int = 4,
        expand: float = 2,
        dt_rank: int | str = "auto",
        dt_min: float = 0.001,
        dt_max: float = 0.1,
        dt_init: str = "random",
        dt_scale: float = 1.0,
        dt_init_floor: float = 1e-4,
        conv_bias: bool = True,
        bias: bool = False,
        use_fast_path: bool = True,
        layer_idx: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_choice("dt_init", dt_init, ("random", "constant"))
        self.d_model = d_model = positive("d_model", d_model)
        self.d_state = d_state = positive("d_state", d_state)
        self.d_conv = d_conv = positive("d_conv", d_conv)
        self.d_inner = expanded(expand, d_model)
        self.dt_rank = math.ceil(d_model / 16) if dt_rank == "auto" else positive("dt_rank", dt_rank)
        self.expand, self.use_fast_path, self.layer_idx = expand, use_fast_path, layer_idx
        self._dt_range = dt_range(dt_min, dt_max)
        self._dt_floor = as_number("dt_init_floor", dt_init_floor)
        self._dt_init = dt_init
        self._dt_scale = as_number("dt_scale", dt_scale)

        channels = self.d_inner
        self.in_proj = nn.Linear(d_model, 2 * channels, bias, device, dtype)
        self.conv1d = nn.Conv1d(channels, channels, d_conv, groups=channels, bias=conv_bias, device=device, dtype=dtype)
        self.x_proj = nn.Linear(channels, self.dt_rank + 2 * d_state, False, device, dtype)
        self.dt_proj = nn.Linear(self.dt_rank, channels, True, device, dtype)
        self.out_proj = nn.Linear(channels, d_model, bias, device, dtype)
        self.A_log = wide_parameter(self.in_proj.weight, channels, d_state)
        self.D = wide_parameter(self.in_proj.weight, channels)
        self.reset_parameters()

    def _marks(self) -> dict[str, tuple[Any, ...]]:
        return dict(_no_weight_decay=(self.A_log, self.D), _no_reinit=(getattr(self.dt_proj, "bias", None),))

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """The paper's initialisation: A is -1, -2, ..., and softplus(dt_proj.bias) is log-uniform in dt's range."""
        for layer in (self.in_proj, self.conv1d, self.x_proj, self.out_proj):
            layer.reset_parameters()
        bound = self._dt_scale / math.sqrt(self.dt_rank)
        self.dt_proj.weight.uniform_(-bound if self._dt_init == "random" else bound, bound)
        self.dt_proj.bias.copy_(initial_dt_bias(self.D, *self._dt_range, self._dt_floor))
        self.A_log.copy_(
            precise(torch.ones_like(self.A_log)).cumsum(1).log()
        )  # from its own kind, which may be sharded
        self.D.fill_(1)
        mark(self)

    def _state_shapes(self) -> dict[str, dict[str, int]]:
        channels = dict(channels=self.d_inner)
        return dict(conv=channels | dict(width=self.d_conv - 1), ssm=channels | dict(width=self.d_state))

    def _mix(self, x: Tensor, state: Any, layout: SequenceLayout) -> tuple[Tensor, Any]:
        conv, ssm = self._checked_parts(state, layout.seqs)
        y, conv, ssm = self._between_projections(self.in_proj(x), conv, ssm, layout)
        return self.out_proj(y), (conv, ssm)

    def _between_projections(self, xz: Tensor, conv: Any, ssm: Any, layout: SequenceLayout) -> tuple[Tensor, ...]:
        A = -precise(self.A_log).exp()
        if has_plain_children(self):
            return mix(Operands(xz, *weights_of(self), A, self.D, conv, ssm), layout)
        u, z = xz.chunk(2, dim=2)
        u, conv = convolve(self.conv1d, u, conv, self.d_conv, layout)
        dt, B, C = self.x_proj(u).split([self.dt_rank, self.d_state, self.d_state], dim=2)
        if is_plain(self.dt_proj, nn.Linear):  # the scan then adds the bias, in full precision
            delta, bias = functional.linear(dt, self.dt_proj.weight), self.dt_proj.bias
        else:
            delta, bias = self.dt_proj(dt), None
        options: Any = dict(z=z, delta_bias=bias, delta_softplus=True, initial_state=ssm)
        y, ssm = selective_scan(u, delta, A, B, C, self.D, **options, **layout.keywords())
        return y, conv, ssm

    def _mix_in_place(self, x: Tensor, state: Any, layout: SequenceLayout, *_: Tensor) -> Tensor:
        conv, ssm = self._checked_parts(state, layout.seqs)
        return self._advance(x, conv, ssm, layout)

    def _advance(self, x: Tensor, conv: Tensor, ssm: Tensor, layout: SequenceLayout) -> Tensor:
        """Changes both states in place. The convolution's may hold one input more than it needs, as in mamba-ssm."""
        xz = self.in_proj(x)
        if (y := fused_step(self, xz, conv, ssm, layout)) is not None:
            return self.out_proj(y)
        spare = conv.shape[2] - (self.d_conv - 1)
        y, new_conv, new_ssm = self._between_projections(xz, conv[..., spare:].clone(), ssm.clone(), layout)
        if spare:
            new_conv = last_inputs(conv, xz[..., : self.d_inner], layout.cu_seqlens)
        conv.copy_(new_conv)
        ssm.copy_(new_ssm)
        return self.out_proj(y)


def fused_step(layer: Any, xz: Tensor, conv: Tensor, ssm: Tensor, layout: SequenceLayout) -> Tensor | None:
    """One token of a layer with Mamba's names on a GPU, in two launches. None for any other call."""
    if not (xz.is_cuda and xz.shape[1] == 1 and has_plain_children(layer)):
        return None
    inputs = step.Inputs(xz, *weights_of(layer), layer.A_log, layer.D, conv, ssm)
    request = Call(step.OP, inputs, layout.cu_seqlens, layout.lengths, False, step.Options(), None)
    fits = ssm.shape[2] <= step.MOST_STATES and inputs.dt_proj.shape[1] <= step.MOST_RANK
    return call_in_place(request, states=2)[0] if fits and runs_in_place(request) and is_writable(conv) else None


def has_plain_children(layer: Any) -> bool:
    """Of a layer with Mamba's names for them: those whose weights the fused paths read."""
    linear = is_plain(layer.x_proj, nn.Linear) and is_plain(layer.dt_proj, nn.Linear)
    return linear and layer.x_proj.bias is None and is_plain_convolution(layer.conv1d)


def weights_of(layer: Any) -> tuple[Tensor, Tensor | None, Tensor, Tensor, Tensor | None]:
    conv, dt_proj = layer.conv1d, layer.dt_proj
    return conv.weight.squeeze(1), conv.bias, layer.x_proj.weight, dt_proj.weight, dt_proj.bias


_mark = mark  # layers that were pickled whole name it as their hook
