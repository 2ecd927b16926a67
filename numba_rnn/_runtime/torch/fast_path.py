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
from .. import caches
from ..plan import plan_of
from . import private
from .libraries import strided

_MOST_ALIKE = 4  # fast paths whose calls differ only beyond their settings and their first shape

Tensors = Sequence[torch.Tensor | None]  # a pass's, in the order of its replay: inputs, boundaries, saved, cotangents


class FastPath(NamedTuple):
    situation: tuple[Any, ...]
    fits: Callable[..., bool]
    saves: bool  # whether a backward pass may follow
    layouts: list[Any]  # of the results, and then of the scratch arrays
    results: int
    zeroed: list[int]
    replay: Any
    library: Any
    time: int
    in_place: list[tuple[int, int]]  # the places, among the addresses, of a result and of the input that it replaces

    def run(self, addresses: list[int]) -> list[Any]:
        empty = private.empty_on_current_device
        made = [layout and empty(*layout) for layout in self.layouts]
        for index in self.zeroed:
            made[index].zero_()
        addresses += [0 if tensor is None else tensor.data_ptr() for tensor in made]
        for result, given in self.in_place:
            addresses[result] = addresses[given]
        self.replay.run(addresses, self.library.stream())
        return made[: self.results]


def _situation(tensors: Tensors) -> tuple[Any, ...]:
    """What decides a pass, beside what the guards see."""
    return [tensor is None for tensor in tensors], private.matmul_precision(), private.current_device()


def _usable(tensors: Tensors, addresses: list[int]) -> bool:
    """Whether each tensor has memory, and that is aligned."""
    absent = [tensor is None for tensor in tensors].count(True)
    return addresses.count(0) == absent and not functools.reduce(operator.or_, addresses) % VECTOR_BYTES


class OneWay:
    """The fast paths of one direction of the calls that share their settings."""

    def __init__(self) -> None:
        self._known: list[FastPath] = []

    def find(self, tensors: Tensors) -> tuple[FastPath, list[int]] | None:
        """One that `tensors` can take, and their addresses."""
        if not self._known:
            return None
        situation = _situation(tensors)
        given = [tensor for tensor in tensors if tensor is not None]
        for path in self._known:
            if path.situation == situation and path.fits(*given):
                addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
                return (path, addresses) if _usable(tensors, addresses) else None
        return None

    def add(
        self, call: Call, tensors: Tensors, library: Any, saves: bool, results: Tensors, replay: Any, states: int = 0
    ) -> None:
        """Remembers a pass that has just gone the long way. Its last outputs replaced that many of its last inputs."""
        given = [tensor for tensor in tensors if tensor is not None]
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        if private.TensorGuards is None or private.current_device() != library.device:
            return
        if not _usable(tensors, addresses) or any(tensor.device != given[0].device for tensor in given):
            return
        fits = private.TensorGuards(*given, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
        if not fits(*given):  # they refuse a tensor that is given twice
            return

        layouts = [None if each is None else (tuple(each.shape), each.stride(), each.dtype) for each in results]
        inputs, outputs = len(call.inputs), len(call.op.outputs)
        layouts[outputs - states : outputs] = [None] * states
        in_place = [(len(tensors) + outputs - 1 - n, inputs - 1 - n) for n in range(states)]
        zeroed = [index for index, layout in enumerate(layouts) if layout and call.lengths is not None]
        layouts += [strided(spec) for spec, _ in replay.scratch]
        zeroed += [index for index, (_, wanted) in enumerate(replay.scratch, len(results)) if wanted]
        time = plan_of(call, library).time
        path = FastPath(
            _situation(tensors), fits, saves, layouts, len(results), zeroed, replay, library, time, in_place
        )
        self._known = [path, *self._known[: _MOST_ALIKE - 1]]


class FastPaths(NamedTuple):
    forward: OneWay
    backward: OneWay
    in_place: OneWay


def fast_paths_of(call: Call) -> FastPaths:
    key = call.op, call.inputs[0].shape, call.reverse, call.options, call.backend, torch.is_grad_enabled()
    return caches.fast_paths.get(key) or caches.fast_paths.remember(key, FastPaths(OneWay(), OneWay(), OneWay()))
