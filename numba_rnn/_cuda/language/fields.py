"""Primitives that move the *fields* of several arrays, which may differ in type. `field_lowering` has the instructions.

The first axis of each array holds its fields, and the constant `counts` says how many. `index` is that of the other
axes. From there, `size` positions lie along `axis`, `apart * direction` from each to the next. Position i takes part
only if `i * apart < limit`. As with `load`, an array that is None reads as zeros and ignores writes.
"""

from collections.abc import Iterator

from . import Array, Constant, Index, primitive
from .primitives import Run, load, store


@primitive
def load_fields(
    arrays: tuple[Array, ...], counts: Index, index: Index, axis: Constant, limit: int,
    size: Constant = 1, apart: Constant = 1, direction: int = 1,
) -> Run:  # fmt: skip
    """Starts reading (size, all fields) values, for `unpack`."""
    return [load(*access) for access in _accesses(arrays, counts, index, axis, limit, size, apart, direction)]


@primitive
def prefetch_fields(
    arrays: tuple[Array, ...], counts: Index, index: Index, axis: Constant, limit: int,
    size: Constant = 1, apart: Constant = 1, direction: int = 1,
) -> None:  # fmt: skip
    """Asks for the same values to be brought into the L2 cache."""
    load_fields(arrays, counts, index, axis, limit, size, apart, direction)


@primitive
def store_fields(
    arrays: tuple[Array, ...], counts: Index, index: Index, values: Array, axis: Constant, limit: int,
    size: Constant = 1, apart: Constant = 1, direction: int = 1,
) -> None:  # fmt: skip
    """Writes the first columns of the local array `values`, which has a row for each position."""
    accesses = _accesses(arrays, counts, index, axis, limit, size, apart, direction)
    for (array, site, valid), value in zip(accesses, values[:, : sum(counts)].flat, strict=True):
        store(array, site, value, valid)


def _accesses(
    arrays: tuple[Array, ...], counts: Index, index: Index, axis: int, limit: int, size: int, apart: int, direction: int
) -> Iterator[tuple[Array, Index, bool]]:
    for distance in range(0, size * apart, apart):
        position = *index[:axis], index[axis] + direction * distance, *index[axis + 1 :]
        for array, count in zip(arrays, counts, strict=True):
            for field in range(count):
                yield array, (field, *position), distance < limit
