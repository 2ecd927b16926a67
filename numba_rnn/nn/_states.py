"""States: tensors, in any nest of tuples, lists and dicts."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._runtime.torch.memory import overlapping, shares_memory
from .._runtime.torch.tensors import is_plain_eager

_CONSTANTS = (type(None), bool, int, float, complex, str)


def parts_of(state: Any, path: str = "state") -> dict[str, Any]:
    """What the containers hold, by the expression that reaches each."""
    if not isinstance(state, (tuple, list, dict)):
        return {path: state}
    parts = {}
    for key, part in state.items() if isinstance(state, dict) else enumerate(state):
        parts.update(parts_of(part, f"{path}[{key!r}]"))
    return parts


def tensors_of(state: Any) -> list[Tensor]:
    return [part for part in parts_of(state).values() if isinstance(part, Tensor)]


def map_tensors(change: Callable[[Tensor], Tensor], state: Any) -> Any:
    """The containers are new ones, of the same types."""
    if isinstance(state, dict):
        changed = copy.copy(state)
        changed.update({key: map_tensors(change, part) for key, part in state.items()})
        return changed
    if isinstance(state, (tuple, list)):
        parts = [map_tensors(change, part) for part in state]
        return type(state)(*parts) if hasattr(state, "_fields") else type(state)(parts)
    return change(state) if isinstance(state, Tensor) else state


def without_view(tensor: Tensor, is_saved: bool = False) -> Tensor:
    """A result that its caller may change or detach in place. `is_saved` says that a backward pass would read it."""
    if torch.compiler.is_compiling():
        return tensor
    if is_plain_eager() and not (torch.is_grad_enabled() and tensor.requires_grad):
        return tensor if tensor._base is None else tensor.detach()
    return tensor.clone() if is_saved or tensor._base is not None else tensor


def refuse_shared_memory(state: Any) -> None:
    parts = parts_of(state)
    if shared := overlapping(list(parts.values())):
        names = " and ".join(list(parts)[i] for i in shared)
        raise ValueError(f"with inplace=True, entries of {names} share memory; expected each to have its own: clone it")


def with_own_memory(state: Any) -> Any:
    """The state itself, or where entries share memory, a state with copies of those parts."""
    tensors = tensors_of(state)
    shared = {id(tensors[i]) for i in overlapping(tensors)}
    return map_tensors(lambda part: part.clone() if id(part) in shared else part, state) if shared else state


def copy_tensors(state: Any, new_state: Any) -> None:
    """Tensors that are the same in both are left alone. Nothing changes unless all fit."""
    old, new = parts_of(state), parts_of(new_state)
    if old.keys() != new.keys():
        raise ValueError(f"the new state has the parts {list(new)}; expected those of the old one, {list(old)}")
    for path, part in old.items():
        _check_fit(path, part, new[path])
    changed = [path for path, part in old.items() if isinstance(part, Tensor) and part is not new[path]]
    # A part may have moved to another's place, as in a shifted history.
    targets = [old[path] for path in changed]
    sources = [new[path].clone() if shares_memory(new[path], targets) else new[path] for path in changed]
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


def _check_fit(path: str, old: Any, new: Any) -> None:
    if isinstance(old, Tensor) and isinstance(new, Tensor):
        if old.shape != new.shape:
            raise ValueError(f"the new {path} has shape {tuple(new.shape)}; expected the old one's, {tuple(old.shape)}")
        if not torch.can_cast(new.dtype, old.dtype):
            raise ValueError(f"the new {path} has type {new.dtype}, which the old one's, {old.dtype}, cannot hold")
    elif not isinstance(old, (Tensor, *_CONSTANTS)):
        raise TypeError(f"{path} is {type(old).__name__}; expected tensors, in tuples, lists and dicts")
    elif type(old) is not type(new) or old != new:
        before, after = ("a tensor" if isinstance(each, Tensor) else repr(each) for each in (old, new))
        raise ValueError(f"{path} changes from {before} to {after}; expected a tensor, which can change in place")
