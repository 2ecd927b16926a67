"""Repeats a GPU pass on tensors like those it last had, with no checks or planning in Python.

A short call's time is the host's. And torch runs backward on a thread of its own, so each thread sleeps through the
other's pass and wakes with cold caches: Python then runs two or three times slower, and every line skipped counts.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ..._core.op import Call
from ..._cuda.language import VECTOR_BYTES
from .libraries import current_device, empty_on_current_device, matmul_precision, strided

# torch.compile's check, in one call, of classes, dispatch keys, types, devices, shapes, strides and `requires_grad`.
_TensorGuards: Any = torch._C._dynamo.guards.TensorGuards
_MOST_ALIKE = 4  # shortcuts whose calls differ only beyond their settings and their first shape

Tensors = Sequence[torch.Tensor | None]  # a pass's, in the order of its replay: inputs, boundaries, saved, cotangents


class Shortcut(NamedTuple):
    situation: tuple[Any, ...]
    fits: Callable[..., bool]
    saves: bool  # whether a backward pass may follow
    layouts: list[Any]  # of the results, and then of the scratch arrays
    results: int
    zeroed: list[int]
    replay: Any
    stream: Callable[[], int]

    def run(self, addresses: list[int]) -> list[Any]:
        made = [layout and empty_on_current_device(*layout) for layout in self.layouts]
        for index in self.zeroed:
            made[index].zero_()
        self.replay.run(addresses + [0 if tensor is None else tensor.data_ptr() for tensor in made], self.stream())
        return made[: self.results]


def _situation(tensors: Tensors) -> tuple[Any, ...]:
    """What decides a pass, beside what the guards see."""
    return [tensor is None for tensor in tensors], matmul_precision(), current_device()


class Shortcuts:
    """Those of one direction of the calls that share their settings."""

    def __init__(self) -> None:
        self._known: list[Shortcut] = []

    def find(self, tensors: Tensors) -> tuple[Shortcut, list[int]] | None:
        """One that `tensors` can take, and their addresses."""
        if not self._known:
            return None
        situation = _situation(tensors)
        given = [tensor for tensor in tensors if tensor is not None]
        for shortcut in self._known:
            if shortcut.situation == situation and shortcut.fits(*given):
                addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
                return None if functools.reduce(operator.or_, addresses) % VECTOR_BYTES else (shortcut, addresses)
        return None

    def add(self, tensors: Tensors, library: Any, saves: bool, results: Tensors, replay: Any) -> None:
        """Remembers a pass that has just gone the long way."""
        given = [tensor for tensor in tensors if tensor is not None]
        if current_device() != library.device or any(tensor.data_ptr() % VECTOR_BYTES for tensor in given):
            return
        fits = _TensorGuards(*given, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
        if not fits(*given):  # they refuse a tensor that is given twice
            return
        layouts = [None if each is None else (tuple(each.shape), each.stride(), each.dtype) for each in results]
        layouts += [strided(spec) for spec, _ in replay.scratch]
        zeroed = [index for index, (_, wanted) in enumerate(replay.scratch, len(results)) if wanted]
        shortcut = Shortcut(_situation(tensors), fits, saves, layouts, len(results), zeroed, replay, library.stream)
        self._known = [shortcut, *self._known[: _MOST_ALIKE - 1]]


class BothWays(NamedTuple):
    forward: Shortcuts
    backward: Shortcuts


@functools.lru_cache(maxsize=1024)
def _both_ways(*settings: Any) -> BothWays:
    return BothWays(Shortcuts(), Shortcuts())


def shortcuts_of(request: Call) -> BothWays:
    op, inputs, _, _, reverse, options, backend = request
    return _both_ways(op, inputs[0].shape, reverse, options, backend, torch.is_grad_enabled())
