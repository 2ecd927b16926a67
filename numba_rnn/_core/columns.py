"""Views arrays of any rank and strides as columns: the lines along one axis that an op treats independently."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.stride_tricks import as_strided

from .checks import memory_order

Viewer: TypeAlias = Callable[[Any, tuple[int, ...], tuple[int, ...]], Any]  # (array, shape, strides) -> view


def host_view(array: np.ndarray, shape: tuple[int, ...], strides: tuple[int, ...]) -> np.ndarray:
    return as_strided(array.view(f"V{array.itemsize}"), shape, strides).view(array.dtype)  # it knows no bfloat16


def broadcast(array: Any, shape: tuple[int, ...], view: Viewer) -> Any:
    strides = [0 if size == 1 else stride for size, stride in zip(array.shape, array.strides, strict=True)]
    return view(array, shape, (*[0] * (len(shape) - len(strides)), *strides))


def as_columns(arrays: Sequence[Any], axis: int, by_rows: bool, least_rank: int, view: Viewer) -> list[Any]:
    """Views each array as (row, *columns, axis). The arrays may differ in the length of `axis` alone, or be None.

    The row is axis 0 if `by_rows`, and otherwise has one entry. The other axes take the first array's memory order, and
    neighbours merge where every array's strides allow, down to `least_rank` of them.
    """
    model = arrays[0]
    given = [array for array in arrays if array is not None]
    groups: list[list[int]] = []
    for each in memory_order(model.shape, model.strides):
        size = model.shape[each]
        if each == axis or (by_rows and each == 0) or size == 1:
            continue
        if groups and all(array.strides[groups[-1][-1]] == size * array.strides[each] for array in given):
            groups[-1].append(each)
        else:
            groups.append([each])
    groups = [[0] if by_rows else [], *[[]] * (least_rank - len(groups)), *groups, [axis]]

    def folded(array: Any) -> Any:
        shape = tuple(math.prod(array.shape[each] for each in group) for group in groups)
        return view(array, shape, tuple(array.strides[group[-1]] if group else 0 for group in groups))

    return [None if array is None else folded(array) for array in arrays]


def is_densest(array: Any, axis: int) -> bool:
    """Whether a step along `axis` is the shortest in memory."""
    telling = [each for each in memory_order(array.shape, array.strides) if array.shape[each] > 1]
    return telling[-1:] == [axis]
