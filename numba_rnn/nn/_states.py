"""States: tensors, in any nest of tuples, lists and dicts."""

from collections.abc import Callable
from typing import Any

from torch import Tensor


def tensors_of(state: Any) -> list[Tensor]:
    if isinstance(state, (tuple, list, dict)):
        return [
            tensor for part in (state.values() if isinstance(state, dict) else state) for tensor in tensors_of(part)
        ]
    return [state] if isinstance(state, Tensor) else []


def map_tensors(change: Callable[[Tensor], Tensor], state: Any) -> Any:
    if isinstance(state, (tuple, list)):
        return tuple(map_tensors(change, part) for part in state)
    return change(state) if isinstance(state, Tensor) else state


def copy_tensors(state: Any, new_state: Any) -> None:
    """Tensors that are the same in both are left alone. Nothing changes unless all fit."""
    old, new = tensors_of(state), tensors_of(new_state)
    shapes = [[tuple(tensor.shape) for tensor in tensors] for tensors in (old, new)]
    if shapes[0] != shapes[1]:
        raise ValueError(f"the new state has the shapes {shapes[1]}; expected those of the old one, {shapes[0]}")
    changed = [(target, source) for target, source in zip(old, new, strict=True) if target is not source]
    # A part may have moved to another's place, as in a shifted history.
    changed = [
        (target, source.clone() if any(source is each for each in old) else source) for target, source in changed
    ]
    for target, source in changed:
        target.copy_(source)
