"""Carries the boundaries of packed samples from a call of a transformers model to each recurrence and convolution.

Many families drop some of those keywords on the way down, so the outermost call works them out for all within it.
"""

import functools
import inspect
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..._runtime.torch import private
from .._tensors import Rows, as_one_row, boundaries_at, check_rank

Function = Callable[..., Any]
CAUSAL_MASK = "create_causal_mask"


class Packing(NamedTuple):
    opens: Tensor  # (batch, time): whether a sample starts at that step
    edges: Tensor  # `cu_seqlens`, for the rows laid end to end

    @classmethod
    def of(cls, opens: Tensor) -> "Packing":
        return cls(opens, boundaries_at(opens))

    def seq_idx(self) -> Tensor:
        return self.opens.cumsum(1, dtype=torch.int32) - 1

    def position_ids(self) -> Tensor:
        steps = torch.arange(self.opens.shape[1], device=self.opens.device)
        return steps - (steps * self.opens).cummax(1).values

    def after(self, steps: int) -> "Packing":
        """With that many steps from a cache before each row, which belong to its first sample."""
        if steps <= 0:  # a shorter input is refused where it is run
            return self
        return Packing.of(torch.cat([self.opens[:, :1], functional.pad(self.opens[:, 1:], (steps, 0))], 1))

    def rows(self, x: Tensor) -> Rows:
        if x.shape[:2] != self.opens.shape:
            found, expected = tuple(x.shape[:2]), tuple(self.opens.shape)
            raise ValueError(f"a layer has (batch, time) = {found}; expected that of the packed samples, {expected}")
        return Rows(self.edges.to(x.device), *self.opens.shape)

    def run(self, op: Function, timed: Sequence[Any], state: Tensor | None) -> tuple[Tensor, Tensor]:
        """Calls `op(*timed, initial_state=, cu_seqlens=)`. The state has a row for each of the batch."""
        rows = self.rows(timed[0])
        y, state = op(*map(as_one_row, timed), initial_state=rows.initial_states(state), cu_seqlens=rows.edges)
        return y[0].unflatten(0, self.opens.shape), rows.final_states(state)


class _Scope(threading.local):
    def __init__(self) -> None:
        self.is_open = False
        self.packing: Packing | None = None


_scope = _Scope()
# Activation checkpointing runs a layer again after the model's call has ended. Its input tells which call that was.
_by_input: weakref.WeakKeyDictionary[Any, Packing] = weakref.WeakKeyDictionary()
_last_packed: weakref.WeakSet[Any] = weakref.WeakSet()


def packing_of(keywords: dict[str, Any], steps: Tensor, time_axis: int = 1) -> Packing | None:
    """That of the running call, or else what the keywords give for `steps`."""
    return _scope.packing or _from_keywords(keywords, len(steps), steps.shape[time_axis], steps.device)


def _from_keywords(keywords: dict[str, Any], batch: int, time: int, device: Any, positions: Any = None) -> Any:
    """A sample starts wherever any of the forms says so."""
    seq_idx = keywords.get("seq_idx")
    edges = {name: keywords[name] for name in ("cu_seq_lens_q", "cu_seqlens") if keywords.get(name) is not None}
    if (seq_idx is None and positions is None and not edges) or time < 2:
        return None
    opens = torch.zeros(batch, time, dtype=torch.bool, device=device)
    if seq_idx is not None:
        check_rank("seq_idx", seq_idx, "batch, time")
        if seq_idx.shape not in ((batch, time), (1, time)):
            raise ValueError(f"seq_idx has shape {tuple(seq_idx.shape)}; expected (batch, time) = {(batch, time)}")
        opens[:, 1:] |= seq_idx.diff().to(device) != 0
    if positions is not None:
        opens[:, 1:] |= positions.diff().to(device) != 1
    for name, given in edges.items():
        places = torch.as_tensor(given).tolist()
        reaches_last_row = bool(places) and (batch - 1) * time < places[-1] <= batch * time
        if not reaches_last_row or places[0] != 0 or places != sorted(places):
            raise ValueError(f"{name} is {places}; expected it to rise from 0 to batch * time = {batch * time}")
        opens.view(-1)[[place for place in places if place < batch * time]] = True
    opens[:, 0] = True
    packing = Packing.of(opens)
    return packing if torch.compiler.is_compiling() or len(packing.edges) > batch + 1 else None


def _has_cache(given: dict[str, Any]) -> bool:
    return any([given.get(name) is not None for name in ("cache", "cache_params", "past_key_values")])


def _positions(given: dict[str, Any], time: int) -> Tensor | None:
    """With no padding mask and no cache, transformers takes a jump in the text's positions for a new sample."""
    positions, mask = given.get("position_ids"), given.get("attention_mask")
    if positions is None or getattr(mask, "ndim", 4) != 4 or _has_cache(given) or positions.shape[-1] != time:
        return None
    if positions.ndim == 3 and len(positions) == 4:  # the text's, and three of an image's
        return positions[0]
    return positions if positions.ndim == 2 else None


def _recalled(module: Any, x: Tensor) -> Packing | None:
    if not private.is_in_backward():
        return None
    if (packing := _by_input.get(x.untyped_storage())) is None and module in _last_packed:
        raise NotImplementedError(
            f"{type(module).__name__} is run again on a copy of its input, as when activations are offloaded, and its "
            "model does not pass it the boundaries of packed samples; expected checkpointing without offloading"
        )
    return packing


def _remember(module: Any, x: Tensor, packing: Packing | None) -> None:
    if packing is None:
        _last_packed.discard(module)
        if _by_input:  # the same input may have been packed before
            _by_input.pop(x.untyped_storage(), None)
    else:
        _by_input[x.untyped_storage()] = packing
        _last_packed.add(module)


def scoped(original: Function, is_model: bool) -> Function:
    """Wraps the `forward` of a model, or of a layer in it."""
    _, *names = inspect.signature(original).parameters

    @functools.wraps(original)
    def forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
        given = dict(zip(names, arguments, strict=False)) | keywords
        inputs = [given.get(name) for name in ("hidden_states", "input_ids", "inputs_embeds", names[0])]
        x = next(iter([each for each in inputs if isinstance(each, Tensor) and each.ndim > 1]), None)
        if x is None:
            return original(self, *arguments, **keywords)

        was_open, outer = _scope.is_open, _scope.packing
        packing = outer
        if not was_open:
            positions = _positions(given, x.shape[1]) if is_model else None
            packing = _from_keywords(given, len(x), x.shape[1], x.device, positions)
        if not is_model and not torch.compiler.is_compiling():
            packing = packing if was_open or packing else _recalled(self, x)
            _remember(self, x, packing)
        if is_model and packing and not was_open:
            given |= _completed(self, original.__module__, packing, given, names)
            arguments, keywords = (), given
        _scope.is_open, _scope.packing = True, packing
        try:
            return original(self, *arguments, **keywords)
        finally:
            _scope.is_open, _scope.packing = was_open, outer

    return forward


def _completed(
    model: Any, family: str, packing: Packing, given: dict[str, Any], names: Sequence[str]
) -> dict[str, Any]:
    """A layer that is run again finds the samples by its keywords, and attention finds them by their positions."""
    keywords: dict[str, Any] = dict(seq_idx=packing.seq_idx())
    if "position_ids" not in names or getattr(given.get("attention_mask"), "ndim", 2) == 4:
        return keywords
    if not any(hasattr(sys.modules[family], name) for name in (CAUSAL_MASK, "create_compression_mask")):
        raise NotImplementedError(
            f"{type(model).__name__}'s attention cannot keep packed samples apart in this release"
        )
    if given.get("cu_seq_lens_q") is None:  # sparse attention reads no other form
        keywords["cu_seq_lens_q"] = packing.edges.int()
    if "flash" not in str(model.config._attn_implementation):
        if given.get("use_cache") or _has_cache(given) or given.get("attention_mask") is not None:
            raise ValueError(
                "with a cache or a padding mask, transformers' attention lets packed samples see each other; expected "
                "use_cache=False and no attention_mask"
            )
        keywords["use_cache"] = False
    if given.get("position_ids") is None:
        keywords["position_ids"] = packing.position_ids()
    return keywords


def with_positions(original: Function) -> Function:
    """For `CAUSAL_MASK`, to which some families do not pass the positions."""

    @functools.wraps(original)
    def create_mask(*arguments: Any, **keywords: Any) -> Any:
        if _scope.packing and not arguments and keywords.get("position_ids") is None:
            keywords["position_ids"] = _scope.packing.position_ids()
        return original(*arguments, **keywords)

    return create_mask
