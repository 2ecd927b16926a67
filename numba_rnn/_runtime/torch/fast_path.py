"""Repeats GPU passes on tensors like those they last had, with no checks, views or planning in Python.

A short call's time is the host's. And torch runs backward on a thread of its own, so each thread sleeps through the
other's pass and wakes with cold caches: Python then runs two or three times slower, and every line skipped counts.
"""

import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from ..._core.op import Call
from ..._cuda.language import VECTOR_BYTES
from .. import caches
from ..libraries import ArrayLibrary, GpuLibrary
from . import private
from .tapes import Recorder, Tape, Tensors

_MOST_ALIKE = 4  # fast paths whose calls differ only beyond their settings and their first shape


class FastPath(NamedTuple):
    situation: tuple[Any, ...]
    fits: Callable[..., bool]
    empties: int  # of the tensors, which have no address
    tape: Tape
    note: Any  # of the caller's


def _situation(tensors: Tensors) -> tuple[Any, ...]:
    """What decides a pass, beside what the guards see."""
    return [tensor is None for tensor in tensors], private.matmul_precision(), private.current_device()


def _addresses(tensors: Tensors, empties: int) -> list[int] | None:
    """None unless each tensor with entries has memory, and that is aligned."""
    addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
    is_aligned = not functools.reduce(operator.or_, addresses) % VECTOR_BYTES
    return addresses if is_aligned and addresses.count(0) == empties else None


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
                addresses = _addresses(tensors, path.empties)
                return (path, addresses) if addresses else None
        return None

    def learn(self, passes: Callable[[Any], Tensors], tensors: Tensors, library: ArrayLibrary, note: Any = None) -> Any:
        """Returns `passes(library)`, which has gone the long way. See `Recorder` for what it may do."""
        if not isinstance(library, GpuLibrary) or private.TensorGuards is None:
            return passes(library)
        recorder = Recorder(library, tensors)
        results = passes(recorder)
        given = [tensor for tensor in tensors if tensor is not None]
        is_here = private.current_device() == library.device and all(each.device == given[0].device for each in given)
        empties = sum([tensor is None or not tensor.numel() for tensor in tensors])
        if is_here and not recorder.is_spoilt and _addresses(tensors, empties):
            fits = private.TensorGuards(*given, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
            if fits(*given) and (tape := recorder.tape(results)):  # the guards refuse a tensor that is given twice
                path = FastPath(_situation(tensors), fits, empties, tape, note)
                self._known = [path, *self._known[: _MOST_ALIKE - 1]]
        return results

    def run(self, passes: Callable[[Any], Tensors], tensors: Tensors, library: ArrayLibrary) -> Sequence[Any]:
        found = self.find(tensors)
        return found[0].tape.run(found[1]) if found else self.learn(passes, tensors, library)


class FastPaths(NamedTuple):
    forward: OneWay
    backward: OneWay
    in_place: OneWay


def fast_paths_for(key: Hashable) -> FastPaths:
    return caches.fast_paths.get(key) or caches.fast_paths.remember(key, FastPaths(OneWay(), OneWay(), OneWay()))


def fast_paths_of(call: Call) -> FastPaths:
    shape = call.inputs[0].shape
    return fast_paths_for((call.op, shape, call.reverse, call.options, call.backend, torch.is_grad_enabled()))
