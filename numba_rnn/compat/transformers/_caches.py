"""A recurrent layer's place in transformers' cache."""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Slot(NamedTuple):
    """The convolution's state holds one input more than it needs."""

    cache: Any
    layer: int

    def is_filled(self) -> bool:
        return self.cache.layers[self.layer].has_previous_state[0]

    def states(self) -> tuple[Tensor, Tensor]:
        layer = self.cache.layers[self.layer]
        return layer.conv_states[0], layer.recurrent_states[0]

    def takes_token(self, x: Tensor) -> bool:
        """Whether the states can change in place."""
        return x.shape[1] == 1 and self.is_filled() and not torch.is_grad_enabled()

    def count_token(self) -> None:
        if hasattr(self.cache, "increase_count"):
            self.cache.increase_count(self.layer, 0)

    def copies(self) -> tuple[Any, Any]:
        """Of the states, as our ops take them. `update` overwrites the cache's own."""
        if not self.is_filled():
            return None, None
        conv, recurrent = self.states()
        return conv[..., 1:].clone(), recurrent.clone()

    def update(self, unconvolved: Tensor, width: int, state: Tensor) -> None:
        self.cache.update_conv_state(unconvolved.mT, self.layer, conv_kernel_size=width)
        self.cache.update_recurrent_state(state, self.layer)


def slot_of(cache: Any, index: int) -> Slot | None:
    """None for a cache of another kind, and for one that keeps its past so that it can roll back."""
    layers = getattr(cache, "layers", ())
    is_known = index is not None and index < len(layers) and hasattr(layers[index], "has_previous_state")
    return Slot(cache, index) if is_known and not layers[index].record_past else None
