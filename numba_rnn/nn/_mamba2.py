"""The Mamba-2 block (Dao and Gu, 2024)."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from .._algorithms.chunked.problem import MOST_KEYS, MOST_VALUES
from .._core.checks import as_flag, as_number, as_parts
from .._ops.ssd.contract import options_of
from .._runtime.dispatch import call
from .._runtime.torch.bridge import call_in_place
from ._checks import checked_state, dividing, dt_range, expanded, positive
from ._convolution import convolve, convolve_in_place, is_plain_convolution
from ._gated_norm import GatedNorm
from ._layer import MarkingLayer, SequenceLayout, initial_dt_bias, is_plain, mark, precise
from ._mamba2_mixing import Operands, Settings, beside_mlp, mix, scan_call


class Mamba2(MarkingLayer):
    """A Mamba-2 block, with the constructor and the parameter names of mamba-ssm's.

        z, xBC, dt = split(in_proj(x));  u, B, C = split(silu(causal_conv1d(xBC)))
        y = out_proj(rms_norm(ssd(u, dt, -exp(A_log), B, C, D, delta_bias=dt_bias, delta_softplus=True) * silu(z)))

    `x` and `y` are (batch, time, d_model). The state is `(conv, ssm)`, shaped (seqs, channels of xBC, d_conv - 1) and
    (seqs, heads, headdim, d_state). None, for either or both, is zeros. `headdim` defaults to 64, or to the largest
    power of two that divides the channels. Those beyond `d_ssm` form a gated MLP. `chunk_size`, `use_mem_eff_path`,
    `layer_idx` and `sequence_parallel` are accepted and not needed. A child that is wrapped, or has a hook, is called.

    >>> layer, x = Mamba2(8, d_state=16), torch.randn(2, 5, 8)
    >>> head, state = layer(x[:, :3])
    >>> tail, state = layer(x[:, 3:], state)
    >>> torch.allclose(torch.cat([head, tail], 1), layer(x)[0], atol=1e-5)
    True
    """

    def __init__(
        self,
        d_model: int,
        d_state: int = 128,
        d_conv: int = 4,
        conv_init: float | None = None,
        expand: float = 2,
        headdim: int | None = None,
        d_ssm: int | None = None,
        ngroups: int = 1,
        A_init_range: tuple[float, float] = (1, 16),
        D_has_hdim: bool = False,
        rmsnorm: bool = True,
        norm_before_gate: bool = False,
        dt_min: float = 0.001,
        dt_max: float = 0.1,
        dt_init_floor: float = 1e-4,
        dt_limit: tuple[float, float] = (0.0, math.inf),
        bias: bool = False,
        conv_bias: bool = True,
        chunk_size: int = 256,
        use_mem_eff_path: bool = True,
        layer_idx: int | None = None,
        process_group: None = None,
        sequence_parallel: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if process_group is not None:
            raise NotImplementedError("process_group is not supported: numba_rnn's Mamba2 has no tensor parallelism")
        self.d_model = d_model = positive("d_model", d_model)
        self.d_state = positive("d_state", d_state, MOST_KEYS)
        self.d_conv = d_conv = positive("d_conv", d_conv)
        self.d_inner = expanded(expand, d_model)
        self.d_ssm = d_ssm = self.d_inner if d_ssm is None else positive("d_ssm", d_ssm, self.d_inner)
        headdim = math.gcd(d_ssm, 64) if headdim is None else positive("headdim", headdim, MOST_VALUES)
        self.headdim = dividing("headdim", headdim, "the scan's channels", d_ssm)
        self.nheads = heads = d_ssm // headdim
        self.ngroups = dividing("ngroups", ngroups, "heads", heads)
        low, high = (as_number("A_init_range", end) for end in as_parts("A_init_range", A_init_range, "low", "high"))
        if not 0 < low <= high:
            raise ValueError(f"A_init_range is {A_init_range}; expected 0 < low <= high")
        self.dt_limit = options_of(True, dt_limit, "auto")[1:3]
        self.D_has_hdim = as_flag("D_has_hdim", D_has_hdim)
        self.rmsnorm = as_flag("rmsnorm", rmsnorm)
        self.norm_before_gate = as_flag("norm_before_gate", norm_before_gate)
        self.conv_init = None if conv_init is None else as_number("conv_init", conv_init)
        self.expand, self.layer_idx = expand, layer_idx
        self.chunk_size, self.use_mem_eff_path = chunk_size, use_mem_eff_path
        self._A_range = low, high
        self._dt_range = dt_range(dt_min, dt_max)
        self._dt_floor = as_number("dt_init_floor", dt_init_floor)

        placed: Any = dict(device=device, dtype=dtype)
        convolved = d_ssm + 2 * ngroups * d_state
        self.in_proj = nn.Linear(d_model, 2 * self.d_inner - d_ssm + convolved + heads, bias, **placed)
        self.conv1d = nn.Conv1d(convolved, convolved, d_conv, groups=convolved, bias=conv_bias, **placed)
        wide: Any = dict(device=device, dtype=torch.promote_types(self.in_proj.weight.dtype, torch.float32))
        self.dt_bias = nn.Parameter(torch.empty(heads, **wide))
        self.A_log = nn.Parameter(torch.empty(heads, **wide))
        self.D = nn.Parameter(torch.empty(d_ssm if D_has_hdim else heads, **wide))
        if rmsnorm:
            self.norm = GatedNorm(d_ssm, 1e-5, d_ssm // ngroups, norm_before_gate, **placed)
        self.out_proj = nn.Linear(self.d_inner, d_model, bias, **placed)
        self.reset_parameters()

    def _marks(self) -> dict[str, tuple[Any, ...]]:
        return dict(_no_weight_decay=(self.dt_bias, self.A_log, self.D))

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """The paper's initialisation: -A is uniform in its range, and softplus(dt_bias) log-uniform in dt's."""
        for child in (self.in_proj, self.conv1d, self.out_proj):
            child.reset_parameters()
        if self.rmsnorm:
            self.norm.reset_parameters()
        if self.conv_init is not None:
            self.conv1d.weight.uniform_(-self.conv_init, self.conv_init)
        self.dt_bias.copy_(initial_dt_bias(precise(self.dt_bias), *self._dt_range, self._dt_floor))
        self.A_log.copy_(torch.empty_like(precise(self.A_log)).uniform_(*self._A_range).log())
        self.D.fill_(1)
        mark(self)

    def _checked(self, state: Any, seqs: int, conv_width: int) -> tuple[Any, ...]:
        conv = dict(seqs=seqs, channels=self._settings().convolved, width=conv_width)
        return checked_state(
            state, conv=conv, ssm=dict(seqs=seqs, heads=self.nheads, size=self.headdim, states=self.d_state)
        )

    def _settings(self) -> Settings:
        return Settings(self.nheads, self.headdim, self.ngroups, self.d_state, self.dt_limit, 0.0, False)

    def _projected(self, x: Tensor, conv: Any, ssm: Any) -> tuple[Tensor, Operands]:
        """The inputs of the MLP, and those of the rest but for the weights of children."""
        projected = self.in_proj(x)
        skipping = 2 * (self.d_inner - self.d_ssm)
        D = self.D.view(self.nheads, self.headdim) if self.D_has_hdim else self.D
        rest = projected[..., skipping:] if skipping else projected
        return projected, Operands(rest, None, None, self.dt_bias, -precise(self.A_log).exp(), D, None, conv, ssm)

    def _output(self, projected: Tensor, y: Tensor) -> Tensor:
        return self.out_proj(beside_mlp(projected, self.d_inner - self.d_ssm, y))

    def _normed(self, y: Tensor, given: Operands) -> Tensor:
        return self.norm(y.flatten(2), given.zxbcdt[..., : self.d_ssm]) if self.rmsnorm else y.flatten(2)

    def _mix(self, x: Tensor, state: Any, layout: SequenceLayout) -> tuple[Tensor, Any]:
        conv, ssm = self._checked(state, layout.seqs, self.d_conv - 1)
        projected, given = self._projected(x, conv, ssm)
        settings = self._settings()
        if is_plain_convolution(self.conv1d) and self.rmsnorm and is_plain(self.norm, GatedNorm):
            given = given._replace(
                conv_weight=self.conv1d.weight.squeeze(1), conv_bias=self.conv1d.bias, norm_weight=self.norm.weight
            )
            y, conv, ssm = mix(
                given, settings._replace(eps=self.norm.eps, norm_before_gate=self.norm.norm_before_gate), layout
            )
        else:
            xbc, conv = convolve(self.conv1d, settings.split(given.zxbcdt)[1], conv, self.d_conv, layout)
            y, ssm = call(scan_call(given, settings, layout, xbc, gated=not self.rmsnorm))
            y = self._normed(y, given)
        return self._output(projected, y), (conv, ssm)

    def _mix_in_place(self, x: Tensor, state: Any, layout: SequenceLayout) -> Tensor:
        conv, ssm = self._checked(state, layout.seqs, self.d_conv - 1)
        return self._advance(x, conv, ssm, layout)

    def _advance(self, x: Tensor, conv: Tensor, ssm: Tensor, layout: SequenceLayout) -> Tensor:
        """Changes both states in place. The convolution's may hold one input more than it needs, as in mamba-ssm."""
        projected, given = self._projected(x, conv, ssm)
        settings = self._settings()
        xbc = convolve_in_place(self.conv1d, settings.split(given.zxbcdt)[1], conv, self.d_conv, layout)
        [y] = call_in_place(scan_call(given, settings, layout, xbc, gated=not self.rmsnorm))
        return self._output(projected, self._normed(y, given))
