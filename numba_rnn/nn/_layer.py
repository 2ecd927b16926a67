"""What every layer shares: its call, and the handling of packed and padded sequences around its op."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._runtime.libraries import whereabouts
from .._runtime.torch import registered  # noqa: F401 (a flop counter looks for the ops before the first call)
from .._runtime.torch.tensors import boundaries_beside


class SequenceLayout(NamedTuple):
    """How the steps divide into sequences."""

    keywords: dict[str, Any]  # `cu_seqlens` and `lengths` as they were given, for the op
    cu_seqlens: Tensor | None  # and checked, on the input's device
    lengths: Tensor | None
    seqs: int


class Layer(nn.Module):
    def _width(self) -> tuple[str, int]:
        """The name and the size of the input's last axis."""
        return "d_model", self.d_model  # type: ignore[return-value]

    def _mix(self, x: Tensor, state: Any, layout: SequenceLayout) -> tuple[Tensor, Any]:
        raise NotImplementedError

    def forward(
        self, x: Tensor, state: Any = None, *, cu_seqlens: Any = None, lengths: Any = None
    ) -> tuple[Tensor, Any]:
        """Returns `(y, state)` for `x` of (batch, time, width). A state of None is zeros.

        With `cu_seqlens`, `batch` is 1 and holds packed sequences. With `lengths`, padding is ignored and gives 0.
        """
        name, width = self._width()
        if not isinstance(x, Tensor):
            raise TypeError(f"x is {whereabouts(x)}; expected a torch tensor")
        if x.ndim != 3 or x.shape[2] != width:
            raise ValueError(f"x has shape {tuple(x.shape)}; expected (batch, time, {name} = {width})")
        edges, ends = boundaries_beside(x, cu_seqlens, lengths)
        seqs = x.shape[0] if edges is None else edges.shape[0] - 1
        layout = SequenceLayout(dict(cu_seqlens=cu_seqlens, lengths=lengths), edges, ends, seqs)
        if ends is None:
            return self._mix(x, state, layout)
        # A projection would carry NaN from the padding into its weight's gradient, and a bias into the padding.
        within = (torch.arange(x.shape[1], device=x.device) < ends[:, None])[..., None]
        y, state = self._mix(x.where(within, 0), state, layout)
        return y.where(within, 0), state


def precise(tensor: Tensor) -> Tensor:
    """In float32 at least."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
