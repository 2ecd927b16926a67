"""The Mamba block (Gu and Dao, 2023)."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .._core.checks import Spec, check_choice, check_shape
from .._ops.selective_scan import selective_scan
from ._checks import positive
from ._convolution import causal_convolution
from ._layer import Layer, SequenceLayout, precise


class Mamba(Layer):
    """A Mamba block, with the constructor and the parameter names of mamba-ssm's.

        u, z = split(in_proj(x));  u = silu(causal_conv1d(u));  dt, B, C = split(x_proj(u))
        y = out_proj(selective_scan(u, dt_proj(dt), -exp(A_log), B, C, D, z=z, delta_softplus=True))

    `x` and `y` are (batch, time, d_model). The state is `(conv, ssm)`, shaped (seqs, channels, d_conv - 1) and
    (seqs, channels, d_state), where channels is `expand * d_model`. None, for either or both, is zeros.
    `use_fast_path` and `layer_idx` are accepted and not needed.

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
        if not 0 < dt_min <= dt_max:
            raise ValueError(f"dt_min is {dt_min} and dt_max is {dt_max}; expected 0 < dt_min <= dt_max")
        self.d_model = positive("d_model", d_model)
        self.d_state = positive("d_state", d_state)
        self.d_conv = positive("d_conv", d_conv)
        self.d_inner = positive("expand * d_model", int(expand * d_model))
        self.dt_rank = math.ceil(d_model / 16) if dt_rank == "auto" else positive("dt_rank", dt_rank)
        self.expand, self.use_fast_path, self.layer_idx = expand, use_fast_path, layer_idx
        self._dt_range = (dt_min, dt_max)
        self._dt_floor = dt_init_floor
        self._dt_init = dt_init
        self._dt_scale = dt_scale

        channels = self.d_inner
        self.in_proj = nn.Linear(d_model, 2 * channels, bias, device, dtype)
        self.conv1d = nn.Conv1d(channels, channels, d_conv, groups=channels, bias=conv_bias, device=device, dtype=dtype)
        self.x_proj = nn.Linear(channels, self.dt_rank + 2 * d_state, False, device, dtype)
        self.dt_proj = nn.Linear(self.dt_rank, channels, True, device, dtype)
        self.out_proj = nn.Linear(channels, d_model, bias, device, dtype)
        wide = torch.promote_types(self.in_proj.weight.dtype, torch.float32)
        self.A_log = nn.Parameter(torch.empty(channels, d_state, device=device, dtype=wide))
        self.D = nn.Parameter(torch.empty(channels, device=device, dtype=wide))
        # Training scripts written for mamba-ssm look for these marks.
        vars(self.A_log)["_no_weight_decay"] = vars(self.D)["_no_weight_decay"] = True
        vars(self.dt_proj.bias)["_no_reinit"] = True
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """The paper's initialisation: A is -1, -2, ..., and softplus(dt_proj.bias) is log-uniform in dt's range."""
        for layer in (self.in_proj, self.conv1d, self.x_proj, self.out_proj):
            layer.reset_parameters()
        bound = self._dt_scale / math.sqrt(self.dt_rank)
        self.dt_proj.weight.uniform_(-bound if self._dt_init == "random" else bound, bound)
        low, high = map(math.log, self._dt_range)
        dt = torch.empty_like(self.D).uniform_(low, high).exp().clamp(min=self._dt_floor)
        self.dt_proj.bias.copy_(dt + (-(-dt).expm1()).log())
        self.A_log.copy_(torch.arange(1, self.d_state + 1, device=self.A_log.device, dtype=self.A_log.dtype).log())
        self.D.fill_(1)

    def _mix(self, x: Tensor, state: Any, layout: SequenceLayout) -> tuple[Tensor, Any]:
        if state is not None and not (isinstance(state, (tuple, list)) and len(state) == 2):
            raise TypeError(f"state is of type {type(state).__name__}; expected the pair (conv, ssm), or None")
        conv, ssm = state or (None, None)
        for name, part, width in (("state[0]", conv, self.d_conv - 1), ("state[1]", ssm, self.d_state)):
            if part is not None:
                check_shape(name, Spec(tuple(part.shape), ""), seqs=layout.seqs, channels=self.d_inner, width=width)

        u, z = self.in_proj(x).chunk(2, dim=-1)
        u, conv = causal_convolution(self.conv1d, u, conv, layout)
        u = functional.silu(u)
        dt, B, C = self.x_proj(u).split([self.dt_rank, self.d_state, self.d_state], dim=-1)
        delta = functional.linear(dt, self.dt_proj.weight)
        A = -precise(self.A_log).exp()
        options = dict(z=z, delta_bias=self.dt_proj.bias, delta_softplus=True, initial_state=ssm) | layout.keywords
        y, ssm = selective_scan(u, delta, A, B, C, self.D, **options)
        return self.out_proj(y), (conv, ssm)
