"""What the time loops are given: one step of one unit, and the arrays that it reads and writes."""

from collections.abc import Callable
from typing import NamedTuple

from ..._cuda.language import Array, Device, Index
from ..._cuda.language.views import permuted, unflattened
from ..sums import add_groups


class Cell(NamedTuple):
    """`step(state, given, gates, constants, settings, results)` is a device function on one unit's local arrays.

    It updates `state`, and fills `results`: the fields to be written, and then the terms of the sums.

    Forward, `gates` holds the unit's columns of `state[0] @ weight`. Backward, the state is the gradient of the forward
    state, and the step fills `gates` with their gradients. The loop adds `gates @ weight.T` to `state[0]`.
    """

    step: Callable[..., None]
    backward: bool
    acc_dtype: str
    states: int
    gates: int
    reads: Index  # how many fields each of those arrays has
    writes: Index
    constants: Index = (1,)
    sums: int = 0  # over all steps of all sequences

    @property
    def results(self) -> int:
        return sum(self.writes) + self.sums


class Arrays(NamedTuple):
    """Any array may be None, but for the first of `writes`."""

    reads: tuple[Array, ...]  # each (fields, batch, time, heads, size)
    writes: tuple[Array, ...]  # likewise. If the first is wider than `size`, all are, and padding gets written too.
    start: tuple[Array, ...]  # each part of the state, (1, seqs, heads, size)
    finish: tuple[Array, ...]
    constants: tuple[Array, ...] = (None,)  # each (fields, heads, size)
    settings: tuple[float, ...] = (0.0,)


class Heads(NamedTuple):
    total: int
    size: int
    sharing: int = 1  # how many adjacent heads read the same inputs
    bidirectional: int = 0  # if 1, the second half of them runs the other way


def as_fields(device: Device, array: Array, axis: int | None = None, heads: int | None = 1) -> Array:
    """A view whose first axis is `axis`, or a new one. Its last axis is divided into `heads`, unless that is None."""
    if array is None:
        return None
    if axis is None:
        array = device.view(array, (1, *array.shape), (0, *array.strides))
    else:
        array = permuted(device, array, axis, *(each for each in range(len(array.shape)) if each != axis))
    return array if heads is None else unflattened(device, array, len(array.shape) - 1, heads, array.shape[-1] // heads)


def summed(device: Device, shares: Array, acc_dtype: str, groups: int = 1) -> Array:
    """Over the first axis, of which one entry is left. A first round over `groups` gives more threads work."""
    if shares is None:
        return None
    for count in dict.fromkeys([groups, 1]):
        terms, shares = shares, device.scratch((count, *shares.shape[1:]), acc_dtype)
        add_groups(device, shares, terms, 0, acc_dtype)
    return shares
