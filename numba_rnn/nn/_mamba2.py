"""The Mamba-2 block (Dao and Gu, 2024)."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from .._algorithms.chunked.problem import MOST_KEYS, MOST_VALUES
from .._core.checks import as_flag, as_number, as_parts
from .._ops.ssd.contract import options_of
from ._checks import dividing, dt_range, expanded, positive
from ._convolution import convolve, convolve_in_place, inputs_of, is_plain_convolution
from ._gated_norm import GatedNorm
from ._layer import MarkingLayer, SequenceLayout, initial_dt_bias, is_plain, mark, precise, wide_parameter
from ._mamba2_mixing import Sizes, beside_mlp, scan_inputs
from ._mixing import Operands, mix, mix_in_place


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
        self.dt_bias, self.A_log, self.D = (
            wide_parameter(self.in_proj.weight, size) for size in (heads, heads, d_ssm if D_has_hdim else heads)
        )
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

    def _sizes(self) -> Sizes:
        return Sizes(self.nheads, self.headdim, self.ngroups, self.d_state)

    def _state_shapes(self) -> dict[str, dict[str, int]]:
        conv = dict(channels=self._sizes().convolved, width=self.d_conv - 1)
        return dict(conv=conv, ssm=dict(heads=self.nheads, size=self.headdim, states=self.d_state))

    def _mix(self, x: Tensor, state: Any, layout: SequenceLayout) -> tuple[Tensor, Any]:
        conv, ssm = self._checked_parts(state, layout.seqs)
        return self._run(x, conv, ssm, layout, in_place=False)

    def _mix_in_place(self, x: Tensor, state: Any, layout: SequenceLayout, *_: Tensor) -> Tensor:
        conv, ssm = self._checked_parts(state, layout.seqs)
        return self._advance(x, conv, ssm, layout)

    def _advance(self, x: Tensor, conv: Tensor, ssm: Tensor, layout: SequenceLayout) -> Tensor:
        """Changes both states in place. The convolution's may hold one input more than it needs, as in mamba-ssm."""
        return self._run(x, conv, ssm, layout, in_place=True)[0]

    def _run(self, x: Tensor, conv: Any, ssm: Any, layout: SequenceLayout, in_place: bool) -> tuple[Tensor, Any]:
        sizes, projected, skipping = self._sizes(), self.in_proj(x), self.d_inner - self.d_ssm
        zxbcdt = projected[..., 2 * skipping :] if skipping else projected
        D = self.D.view(self.nheads, self.headdim) if self.D_has_hdim else self.D
        others = scan_inputs(-precise(self.A_log).exp(), D, self.dt_bias, ssm)
        if is_plain_convolution(self.conv1d) and (not self.rmsnorm or is_plain(self.norm, GatedNorm)):
            norm, weight = (self.norm.settings(), self.norm.weight) if self.rmsnorm else (None, None)
            mixer, given = (
                sizes.mixer(self.dt_limit, norm),
                Operands((zxbcdt,), (inputs_of(self.conv1d, conv),), others, weight),
            )
            y, conv, ssm = (mix_in_place(mixer, given, layout), conv, ssm) if in_place else mix(mixer, given, layout)
        else:
            z, xbc, dt = zxbcdt.split(sizes.cuts, 2)
            convolving = self.conv1d, xbc, conv, self.d_conv, layout
            xbc, conv = (convolve_in_place(*convolving), conv) if in_place else convolve(*convolving)
            mixer = sizes.mixer(self.dt_limit, None, is_cut=False)
            given = Operands((xbc, None if self.rmsnorm else z), (), others._replace(delta=dt))
            y, ssm = (mix_in_place(mixer, given, layout), ssm) if in_place else mix(mixer, given, layout)
            y = self.norm(y, z) if self.rmsnorm else y
        return self.out_proj(beside_mlp(projected, skipping, y)), (conv, ssm)
