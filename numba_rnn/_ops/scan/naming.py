"""Gives `vjp` a scan's cotangents and gradients in the shapes of its own arguments."""

from typing import Any, NamedTuple

from ..._steps.traced import FLOATING
from ..._steps.tracing import Given, Trace, leaves, with_leaves


def _in_order(name: str, like: Any, cotangent: Any) -> list[Any]:
    """With None for each part that has none."""
    if like is None or cotangent is None:
        return [None] * len(leaves(like))
    if isinstance(like, dict):
        return [leaf for key in sorted(like) for leaf in _in_order(f"{name}[{key!r}]", like[key], cotangent.get(key))]
    if not isinstance(like, (tuple, list)):
        return [cotangent if like == FLOATING else None]
    if not isinstance(cotangent, (tuple, list)) or len(cotangent) != len(like):
        raise TypeError(
            f"{name} is of type {type(cotangent).__name__}; expected {len(like)} parts, as the step returns"
        )
    return [
        leaf for j, pair in enumerate(zip(like, cotangent, strict=True)) for leaf in _in_order(f"{name}[{j}]", *pair)
    ]


class Naming(NamedTuple):
    given: Given
    trace: Trace

    def cotangents(self, d_output: Any, d_state: Any) -> list[Any]:
        found = _in_order("d_output", self.trace.output, d_output) + _in_order("d_state", self.trace.new_state, d_state)
        return found + [None] * (len(self.trace.states) - len(leaves(self.given.state)))

    def gradients(self, found: Any) -> dict[str, Any]:
        """What the step closes over is left out: NumPy computes with it unseen, so its gradient may be partial."""
        given, trace = self
        first_parameter = len(trace.states) + len(trace.inputs)
        by_array = {id(array): found[first_parameter + j] for j, array in enumerate(trace.parameters)}
        return dict(
            state=with_leaves(given.state, iter(found)),
            inputs=with_leaves(given.inputs, iter(found[len(trace.states) :])),
            parameters={name: by_array[id(array)] for name, array in given.parameters.items()},
        )
