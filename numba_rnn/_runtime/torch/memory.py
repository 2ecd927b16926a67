"""Says whether tensors share memory."""

import itertools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor

from .tensors import ORDINARY, is_plain_eager, is_writable


def _has_address(tensor: Tensor) -> bool:
    return is_plain_eager() and type(tensor) in ORDINARY and not tensor.is_meta


def _addresses(tensor: Tensor) -> np.ndarray:
    """An array over the same addresses, which is never read."""
    size = tensor.element_size()
    layout = dict(shape=tuple(tensor.shape), strides=tuple(size * stride for stride in tensor.stride()))
    interface = dict(version=3, data=(tensor.data_ptr(), True), typestr=f"|V{size}", **layout)
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _share(first: Tensor, second: Tensor) -> bool:
    if not (first.numel() and second.numel()):
        return False
    if first is second or not (_has_address(first) and _has_address(second)):
        return first is second
    same_storage = first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()
    # Two halves of each row lie between each other, and still share nothing.
    return same_storage and np.shares_memory(_addresses(first), _addresses(second))


def shares_memory(tensor: Tensor, others: Sequence[Tensor]) -> bool:
    return any([_share(tensor, other) for other in others])


def overlapping(tensors: Sequence[Any]) -> list[int]:
    """The places of those that have an entry whose memory another entry has too, in that tensor or in another."""
    found = [i for i, tensor in enumerate(tensors) if _has_address(tensor) and not is_writable(tensor)]
    for i, j in itertools.combinations(range(len(tensors)), 2):
        if _share(tensors[i], tensors[j]):
            found += [i, j]
    return sorted(set(found))
