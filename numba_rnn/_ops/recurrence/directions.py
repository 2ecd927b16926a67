"""A bidirectional call as two calls, for the back ends that run one direction at a time."""

from collections.abc import Iterator
from typing import Any

from ..._core.sequences import Sequences
from .contract import Options


def each_direction(options: Options, sequences: Sequences, *groups: Any) -> Iterator[tuple[Any, ...]]:
    """The sequences, and each group of NumPy arrays cut down to the units that run in that direction."""
    if not options.bidirectional:
        yield sequences, *groups
        return

    def half(array: Any, which: int, axis: int) -> Any:
        if array is None:
            return None
        size = array.shape[axis] // 2
        return array.swapaxes(0, axis)[which * size : (which + 1) * size].swapaxes(0, axis)

    def halves(group: Any, which: int) -> Any:
        names = getattr(group, "_fields", [None] * len(group))
        found = [half(array, which, 1 if name == "weight" else -1) for name, array in zip(names, group, strict=True)]
        return getattr(group, "_make", list)(found)

    for which in range(2):
        yield sequences._replace(reverse=sequences.reverse != bool(which)), *(halves(each, which) for each in groups)
