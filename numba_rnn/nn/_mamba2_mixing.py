"""Mamba-2's sizes, and the `Mixer` that they make."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .._ops.ssd import contract as scan
from ._gated_norm import Norm
from ._mixing import Mixer


class Sizes(NamedTuple):
    heads: int
    size: int
    groups: int
    states: int

    @property
    def channels(self) -> int:
        return self.heads * self.size

    @property
    def convolved(self) -> int:
        return self.channels + 2 * self.groups * self.states

    @property
    def cuts(self) -> tuple[int, ...]:
        return self.channels, self.convolved, self.heads

    def mixer(self, dt_limit: Any, norm: Norm | None, is_cut: bool = True) -> Mixer:
        """Unless it `is_cut`, it takes the projection as what is convolved and the gate, and dt as another input."""
        vectors = ("u", self.heads, self.size), ("B", self.groups, self.states), ("C", self.groups, self.states)
        return Mixer(scan.OP, scan.options_of(True, dt_limit, "auto"), vectors, norm, self.cuts if is_cut else ())


def scan_inputs(A: Tensor, D: Tensor | None, dt_bias: Tensor | None, state: Tensor | None) -> Any:
    return scan.Inputs(None, None, A, None, None, D, None, dt_bias, state)


def beside_mlp(projected: Tensor, width: int, y: Tensor) -> Tensor:
    """The first `2 * width` channels of `in_proj`'s output skip the scan, as a gated MLP."""
    if not width:
        return y
    return torch.cat([functional.silu(projected[..., :width]) * projected[..., width : 2 * width], y], dim=2)
