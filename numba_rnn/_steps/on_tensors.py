"""The functions of a step on torch tensors. Each takes numbers too, if one operand is a tensor."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from .formulas import dropout
from .spellings import DRAWS, RANDOM
from .traced import WITH_IN_PLACE_FORMS, StepError, Tracer, name_of


def _on_tensors(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*operands: Any) -> Any:
        like = next(each for each in operands if isinstance(each, torch.Tensor))
        return function(*(each if isinstance(each, torch.Tensor) else like.new_full((), each) for each in operands))

    return call


def _with_gradient_of(value: torch.Tensor, proxy: torch.Tensor) -> torch.Tensor:
    return value.detach() + torch.where(proxy.isfinite(), proxy - proxy.detach(), 0)


_TORCH_S_OWN = "exp log log1p expm1 sqrt rsqrt sin cos tanh atan erf floor sign sigmoid relu clamp detach"
FUNCTIONS: dict[str, Any] = {name: getattr(torch, name) for name in _TORCH_S_OWN.split()} | dict(
    concatenate=lambda axis, *parts: torch.cat(parts, axis),
    logsigmoid=functional.logsigmoid,
    softplus=lambda x: -functional.logsigmoid(-x),  # torch's own turns into x at 20, which float64 can tell
    silu=functional.silu,
    maximum=_on_tensors(torch.maximum),
    minimum=_on_tensors(torch.minimum),
    logaddexp=_on_tensors(torch.logaddexp),
    where=lambda condition, a, b: torch.where(torch.as_tensor(condition), a, b),
    with_gradient_of=_on_tensors(_with_gradient_of),
)


_NEVER_NEGATIVE = "exp", "sigmoid", "softplus", "abs", "relu", "softmax"
_KEEPING_SIGNS = "__getitem__", "view", "reshape", "unsqueeze", "expand", "expand_as", "to", "float", "pow", "sqrt"
_COPYING = "to", "type_as", "float", "double", "view", "reshape", "unsqueeze", "expand", "expand_as", "repeat"


def _copies_matrices(name: str, arguments: Any, result: torch.Tensor) -> bool:
    if name == "__getitem__":
        keys = arguments[1] if isinstance(arguments[1], tuple) else (arguments[1],)
        is_copy = all(
            [key is None or key is Ellipsis or (isinstance(key, slice) and key == slice(None)) for key in keys]
        )
    else:
        is_copy = name in _COPYING
    return is_copy and result.shape[-2:] == arguments[0].shape[-2:]


_ASSIGNING = "__setitem__", "__set__", *[f"__i{name}__" for name in WITH_IN_PLACE_FORMS]


def _changed_by(name: str, arguments: Any, keywords: Any) -> Any:
    """The tensor that this call changes in place, or hands to NumPy, which may. Otherwise None."""
    is_in_place = name in _ASSIGNING or keywords.get("inplace") or (name[-1:] == "_" and name[-2:] != "__")
    target = arguments[0] if (is_in_place or name in ("numpy", "__array__")) and arguments else keywords.get("out")
    return target if isinstance(target, torch.Tensor) else None


class Watching(TorchFunctionMode):
    """Sees what a step does with no traced operand, which torch computes at once.

    Random numbers would be the same at every step, so they are refused. A tensor that cannot be negative is noted in
    `never_negative`, since it may be a decay. An identity matrix is noted in `identities`, since it may be part of a
    transition. Before a tensor changes in place, those that the step has used are copied, as it may be among them.
    """

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self.tracer = tracer
        self.never_negative, self.identities = tracer.never_negative, tracer.identities
        self.named = len(tracer.closed_over)  # these come first, and the step sees them only as traced arrays

    def _before_changing(self, tensor: torch.Tensor) -> None:
        self.never_negative.clear()
        self.identities.clear()
        tracer = self.tracer
        tracer.changed.append(tensor)
        with torch.set_grad_enabled(tracer.differentiates):
            copies = [each.clone() for each in tracer.closed_over[self.named :]]
            tracer.closed_over = tracer.closed_over[: self.named] + copies
            tracer.for_each_sequence = [each.clone() for each in tracer.for_each_sequence]

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        name = name_of(function)
        if name.removesuffix("_") in RANDOM:
            raise StepError(f"`{name}` cannot be traced. {DRAWS}")
        if "dropout" in name:
            dropout(*arguments, **(keywords or {}))
        changed = _changed_by(name, arguments, keywords or {})
        if changed is not None:
            self._before_changing(changed)
        result = function(*arguments, **(keywords or {}))
        if isinstance(result, torch.Tensor):
            is_kept = name in _KEEPING_SIGNS and any([arguments[0] is each for each in self.never_negative])
            if name in _NEVER_NEGATIVE or is_kept:
                self.never_negative.append(result)
            is_copy = any([arguments[0] is each for each in self.identities if arguments])
            is_identity = name == "eye" or (is_copy and _copies_matrices(name, arguments, result))
            if is_identity and result.is_floating_point() and not result.requires_grad:
                self.identities.append(result)
        return result
