"""The Mamba-3 block (Lahoti et al., 2026)."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .._algorithms.chunked.problem import MOST_KEYS, MOST_VALUES
from .._core.checks import as_flag, as_number
from ._checks import dividing, dt_range, expanded, positive
from ._gated_norm import GatedNorm
from ._layer import MarkingLayer, SequenceLayout, initial_dt_bias, is_plain, mark, precise, wide_parameter
from ._mamba3_mixing import Operands, Weights, mix


class Mamba3(MarkingLayer):
    """A Mamba-3 block, with the constructor and the parameter names of mamba-ssm's. It runs `steps.mamba3`.

    `x` and `y` are (batch, time, d_model). The state is `(angles, h, k, v)`, shaped (seqs, heads, angles),
    (seqs, heads, headdim, d_state), (seqs, rank, heads, d_state) and (seqs, heads, headdim). The last two are the last
    step's write. With `is_mimo`, each step writes and reads `mimo_rank` times. `headdim` has the default of `Mamba2`.
    `chunk_size`, `layer_idx` and `n_layer` are not needed, and `dropout` is ignored, as it is in mamba-ssm.

    >>> layer, x = Mamba3(8, d_state=16), torch.randn(2, 5, 8)
    >>> head, state = layer(x[:, :3])
    >>> torch.allclose(layer(x[:, 3:], state)[0], layer(x)[0][:, 3:], atol=1e-5)
    True
    """

    def __init__(
        self,
        d_model: int,
        d_state: int = 128,
        expand: float = 2,
        headdim: int | None = None,
        ngroups: int = 1,
        rope_fraction: float = 0.5,
        dt_min: float = 0.001,
        dt_max: float = 0.1,
        dt_init_floor: float = 1e-4,
        A_floor: float = 1e-4,
        is_outproj_norm: bool = False,
        is_mimo: bool = False,
        mimo_rank: int = 4,
        chunk_size: int = 64,
        dropout: float = 0.0,
        layer_idx: int | None = None,
        n_layer: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if rope_fraction not in (0.5, 1):
            raise ValueError(f"rope_fraction is {rope_fraction!r}; expected 0.5 or 1.0")
        self.d_model = d_model = positive("d_model", d_model)
        self.d_state = d_state = positive("d_state", d_state, MOST_KEYS)
        self.num_rope_angles = positive("rope_fraction * d_state / 2", int(d_state * rope_fraction) // 2)
        self.d_inner = inner = expanded(expand, d_model)
        headdim = math.gcd(inner, 64) if headdim is None else positive("headdim", headdim, MOST_VALUES)
        self.headdim = dividing("headdim", headdim, "expand * d_model", inner)
        self.nheads = heads = inner // headdim
        self.num_bc_heads = dividing("ngroups", ngroups, "heads", heads)
        self.is_outproj_norm = as_flag("is_outproj_norm", is_outproj_norm)
        self.is_mimo = as_flag("is_mimo", is_mimo)
        self.mimo_rank = rank = positive("mimo_rank", mimo_rank) if is_mimo else 1
        self.A_floor = as_number("A_floor", A_floor)
        self.expand, self.chunk_size, self.layer_idx = expand, chunk_size, layer_idx
        self._dt_range = *dt_range(dt_min, dt_max), as_number("dt_init_floor", dt_init_floor)

        placed: Any = dict(device=device, dtype=dtype)
        vectors = rank * ngroups * d_state
        self._widths = [inner, inner, vectors, vectors, heads, heads, heads, self.num_rope_angles]
        self.in_proj = nn.Linear(d_model, sum(self._widths), False, **placed)
        self.dt_bias, self.D = (wide_parameter(self.in_proj.weight, heads) for _ in range(2))
        self.B_bias, self.C_bias = (wide_parameter(self.in_proj.weight, heads, rank, d_state) for _ in range(2))
        self.B_norm, self.C_norm = (GatedNorm(d_state, **placed) for _ in range(2))
        if is_mimo:
            self.mimo_x, self.mimo_z, self.mimo_o = (
                wide_parameter(self.in_proj.weight, heads, rank, headdim) for _ in range(3)
            )
        if is_outproj_norm:
            self.norm = GatedNorm(inner, group_size=headdim, **placed)
        self.out_proj = nn.Linear(inner, d_model, False, **placed)
        self.reset_parameters()

    def _marks(self) -> dict[str, tuple[Any, ...]]:
        return dict(_no_weight_decay=(self.dt_bias, self.D))

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """The biases of B and C start at 1, and softplus(dt_bias) is log-uniform in dt's range."""
        for child in self.children():
            child.reset_parameters()  # type: ignore[operator]
        for name, parameter in self.named_parameters(recurse=False):
            parameter.fill_(1 / self.mimo_rank if name in ("mimo_x", "mimo_o") else 1)
        self.dt_bias.copy_(initial_dt_bias(precise(self.dt_bias), *self._dt_range))
        mark(self)

    def _state_shapes(self) -> dict[str, dict[str, int]]:
        heads, size, states = dict(heads=self.nheads), dict(size=self.headdim), dict(states=self.d_state)
        k = dict(rank=self.mimo_rank) | heads | states
        return dict(angles=heads | dict(angles=self.num_rope_angles), h=heads | size | states, k=k, v=heads | size)

    def _gated(self, y: Any, z: Any) -> Any:
        """`y` is (..., heads, rank, size)."""
        z = z[..., None, :] * self.mimo_z if self.is_mimo else z[..., None, :]
        if not self.is_outproj_norm:
            y = y * functional.silu(z)
        elif is_plain(self.norm, GatedNorm):
            y = functional.rms_norm(y, y.shape[-1:], eps=self.norm.eps) * functional.silu(z)
            y = y * self.norm.weight.view(self.nheads, 1, -1)
        else:
            y, z = (each.transpose(-3, -2).flatten(-2) for each in (y, z))
            y = self.norm(y, z).unflatten(-1, (self.nheads, -1)).transpose(-3, -2)
        return (y * self.mimo_o if self.is_mimo else y).sum(-2)

    def _mix(self, x: Tensor, state: Any, layout: SequenceLayout) -> tuple[Tensor, Any]:
        state = self._checked_parts(state, layout.seqs)
        z, x, B, C, dt, A, trap, angles = self.in_proj(x).split(self._widths, 2)
        z, x = (each.unflatten(2, (self.nheads, self.headdim)) for each in (z, x))
        by_group = self.mimo_rank, self.num_bc_heads, self.d_state
        B, C = self.B_norm(B.unflatten(2, by_group)), self.C_norm(C.unflatten(2, by_group))
        dt = functional.softplus(precise(dt) + self.dt_bias)
        g = -functional.softplus(precise(A)).clamp(min=self.A_floor) * dt
        given = Operands(x, z, C, B, g, dt, trap, angles[:, :, None])
        weights = Weights(self.C_bias, self.B_bias, self.D, self.mimo_x if self.is_mimo else None, not self.is_mimo)
        is_fused = not self.is_outproj_norm or is_plain(self.norm, GatedNorm)
        y, state = mix(given, weights, state, layout, self._gated if is_fused else lambda y, z: y)
        return self.out_proj((y if is_fused else self._gated(y, z)).flatten(2)), state
