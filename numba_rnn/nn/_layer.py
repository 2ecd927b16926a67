"""What every layer shares: its call, and the handling of packed and padded sequences around its op."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._core.checks import as_flag
from .._runtime.torch.private import may_have_hooks
from .._runtime.torch.tensors import ORDINARY, boundaries_beside
from ._checks import check_tensor, checked_state, positive
from ._states import copy_tensors, map_tensors, refuse_shared_memory, without_view


class SequenceLayout(NamedTuple):
    """How the steps divide into sequences. The boundaries are checked, and on the input's device."""

    seqs: int
    cu_seqlens: Tensor | None = None
    lengths: Tensor | None = None
    reverse: bool = False

    def keywords(self) -> dict[str, Any]:
        return dict(cu_seqlens=self.cu_seqlens, lengths=self.lengths, reverse=self.reverse)


class Layer(nn.Module):
    def _width(self) -> tuple[str, int]:
        """The name and the size of the input's last axis."""
        return "d_model", self.d_model  # type: ignore[return-value]

    def _state_shapes(self) -> dict[str, dict[str, int]]:
        """For each part of a state that is a tuple, its axes after the first."""
        raise NotImplementedError

    def _checked_parts(self, state: Any, seqs: int) -> tuple[Any, ...]:
        return checked_state(state, **{name: dict(seqs=seqs) | own for name, own in self._state_shapes().items()})

    def _or_zeros(self, state: Any, seqs: int, like: Tensor) -> tuple[Tensor, ...]:
        """As `scan` takes a state."""
        zero = precise(like.new_zeros(()))
        pairs = zip(self._checked_parts(state, seqs), self._state_shapes().values(), strict=True)
        return tuple([zero.expand(1, *own.values()) if part is None else part for part, own in pairs])

    @torch.no_grad()
    def empty_state(self, seqs: int) -> Any:
        """The state of that many sequences before their first step, for `inplace=True` and `GraphedStep`."""
        weights = [*(each for child in self.children() for each in child.parameters()), *self.parameters()]
        like = next(each for each in weights if each.is_floating_point())
        nothing = torch.zeros(positive("seqs", seqs), 0, self._width()[1], device=like.device, dtype=like.dtype)
        return map_tensors(Tensor.clone, self(nothing)[1])

    def _mix(self, x: Tensor, state: Any, layout: SequenceLayout) -> tuple[Tensor, Any]:
        raise NotImplementedError

    def _mix_in_place(self, x: Tensor, state: Any, layout: SequenceLayout, *per_step: Tensor) -> Tensor:
        start = map_tensors(Tensor.clone, state) if torch.is_grad_enabled() else state
        y, new_state = self._mix(x, start, layout, *per_step)
        copy_tensors(state, new_state)
        return y

    def forward(
        self,
        x: Tensor,
        state: Any = None,
        *,
        cu_seqlens: Any = None,
        lengths: Any = None,
        reverse: bool = False,
        inplace: bool = False,
    ) -> tuple[Tensor, Any]:
        """Returns `(y, state)` for `x` of (batch, time, width). A state of None is zeros.

        With `cu_seqlens`, `batch` is 1 and holds packed sequences. With `lengths`, padding is ignored and gives 0.
        `reverse` runs each sequence from its last step. With `inplace`, the tensors of `state` take the new state.
        """
        return self._call(x, state, cu_seqlens, lengths, reverse, inplace)

    def _call(
        self, x: Tensor, state: Any, cu_seqlens: Any, lengths: Any, reverse: bool, inplace: bool, *per_step: Tensor
    ) -> tuple[Tensor, Any]:
        name, width = self._width()
        check_tensor("x", x)
        if x.ndim != 3 or x.shape[2] != width:
            raise ValueError(f"x has shape {tuple(x.shape)}; expected (batch, time, {name} = {width})")
        edges, ends = boundaries_beside(x, cu_seqlens, lengths)
        seqs = x.shape[0] if edges is None else edges.shape[0] - 1
        layout = SequenceLayout(seqs, edges, ends, as_flag("reverse", reverse))

        # A projection would carry NaN from the padding into its weight's gradient, and a bias into the padding.
        within = None if ends is None else (torch.arange(x.shape[1], device=x.device) < ends[:, None])[..., None]
        x = x if within is None else x.where(within, 0)
        if as_flag("inplace", inplace) and state is not None:
            for part in state if isinstance(state, (tuple, list)) else (state,):
                check_tensor("with inplace=True, a part of state", part)
            refuse_shared_memory(state)
            y = self._mix_in_place(x, state, layout, *per_step)
        else:
            y, state = self._mix(x, state, layout, *per_step)
            state = map_tensors(without_view, state)
        return without_view(y) if within is None else y.where(within, 0), state


def is_plain(module: nn.Module, kind: type) -> bool:
    """Whether calling it does just what its class does with its weights, so that a fused path may read those."""
    if type(module) is not kind or "forward" in module.__dict__ or may_have_hooks(module):
        return False
    return torch.compiler.is_compiling() or type(module.weight) in ORDINARY


def precise(tensor: Tensor) -> Tensor:
    """In float32 at least."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def wide_parameter(like: Tensor, *shape: int) -> nn.Parameter:
    """In float32 at least, for the few numbers that set a decay."""
    return nn.Parameter(precise(like.new_empty(shape)))


class MarkingLayer(Layer):
    """Training scripts written for mamba-ssm and fla look for marks on parameters. Whatever replaces one loses them."""

    _sharded: frozenset[str] = frozenset()

    def __init__(self) -> None:
        super().__init__()
        self.register_load_state_dict_post_hook(mark)

    def _marks(self) -> dict[str, tuple[Any, ...]]:
        """The parameters that have each mark."""
        raise NotImplementedError

    def __setattr__(self, name: str, value: Any) -> None:
        """FSDP2 takes parameters of one type only. So as it first shards a wide one, that gets the others' type."""
        if hasattr(value, "placements") and isinstance(value, nn.Parameter) and name not in self._sharded:
            self._sharded |= {name}
            narrow = next((each.dtype for child in self.children() for each in child.parameters()), value.dtype)
            if narrow.is_floating_point and narrow.itemsize < value.dtype.itemsize:
                torch.utils.swap_tensors(value, nn.Parameter(value.detach().to(narrow), value.requires_grad))
        super().__setattr__(name, value)

    def _apply(self, *arguments: Any, **keywords: Any) -> Any:
        super()._apply(*arguments, **keywords)
        mark(self)
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        mark(self)


def mark(layer: Any, _: Any = None) -> None:
    for name, tensors in layer._marks().items():
        for tensor in tensors:
            if isinstance(tensor, Tensor):
                vars(tensor)[name] = True


def initial_dt_bias(like: Tensor, low: float, high: float, floor: float) -> Tensor:
    """Its softplus is log-uniform from `low` to `high`."""
    dt = torch.empty_like(like).uniform_(math.log(low), math.log(high)).exp().clamp(min=floor)
    return dt + (-(-dt).expm1()).log()
