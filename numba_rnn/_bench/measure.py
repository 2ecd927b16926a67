"""The benchmark's method: accuracy, time and memory of one call on torch tensors."""

import contextlib
import functools
import gc
import math
import statistics
import time
import tracemalloc
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from .._core.cases import Arguments, Entry, Times, Workload
from .._core.dtypes import name_of
from .._runtime.torch.graphs import capture
from .accuracy import (
    Deviation,
    acc_dtype_of,
    by_name,
    deviation,
    flat,
    gradients_by_name,
    mapped,
    replaced,
    ties,
    worst,
)

RUNS = 15
RUN_SECONDS = 0.02  # a run is as many calls as fill this
BUDGET_SECONDS = 1.0  # a slow baseline stops here, with fewer runs
_LONG = 64  # steps, from which an op that has a chunked form takes it


def tensors_for(entry: Entry, workload: Workload) -> Arguments:
    def tensor(array: np.ndarray) -> torch.Tensor:
        half = name_of(array.dtype) == "bfloat16"
        shared = torch.from_numpy(array.view(np.int16)).view(torch.bfloat16) if half else torch.from_numpy(array)
        return shared.to(workload.device).requires_grad_(array.dtype.kind != "i")

    return mapped(tensor, entry.arguments(*workload.shape, dtype=workload.dtype, **workload.options))


@contextlib.contextmanager
def precision_of(workload: Workload) -> Iterator[None]:
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high" if workload.tf32 else "highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


class Case:
    """A function on its arguments, with a fixed random cotangent on its first output."""

    def __init__(self, function: Callable[..., Any], arguments: Arguments, cotangent: Any = None) -> None:
        self.function, self.arguments, self._cotangent = function, arguments, cotangent
        tensors = {name: value for name, value in flat(arguments).items() if isinstance(value, torch.Tensor)}
        self.inputs = {name: value for name, value in tensors.items() if name != "cu_seqlens"}
        self._leaves = list(self.inputs.values())
        self.on_gpu = self._leaves[0].is_cuda

    @property
    def cotangent(self) -> torch.Tensor:
        if self._cotangent is None:
            self.with_backward()
        return self._cotangent

    def forward(self) -> torch.Tensor:
        return _first(self.function(**self.arguments))

    def outputs(self) -> Arguments:
        with torch.no_grad():
            return by_name(self.function(**self.arguments))

    def with_backward(self) -> tuple[torch.Tensor, ...]:
        result = self.function(**self.arguments)  # all of it is held, so that all of it counts as memory
        output = _first(result)
        if self._cotangent is None:
            self._cotangent = torch.randn_like(output)
        return output, *torch.autograd.grad(output, self._leaves, self._cotangent)

    def times(self, compiles: bool = True, backward: bool = True) -> Times:
        with torch.no_grad():
            forward = milliseconds(self.forward, self.on_gpu, compiles)
        return Times(forward, milliseconds(self.with_backward, self.on_gpu, compiles) if backward else None)

    def time_in_one_thread(self) -> float:
        """Of forward and backward, without the hand-over to torch's autograd thread, which some hosts make slow."""
        with torch.autograd.set_multithreading_enabled(False):
            return milliseconds(self.with_backward, self.on_gpu, compiles=True)

    def device_times(self) -> Times:
        """Replayed from a CUDA graph, which leaves out the host."""
        with torch.no_grad():
            forward = milliseconds_in_graph(self.forward)
        return Times(forward, milliseconds_in_graph(self.with_backward))

    def peak_mebibytes(self) -> float:
        """Of forward and backward, beyond the inputs and the cotangent."""
        if self.on_gpu:
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            self.with_backward()
            return (torch.cuda.max_memory_allocated() - before) / 2**20
        kept: list[torch.Tensor] = []

        def keep(tensor: torch.Tensor) -> torch.Tensor:
            kept.append(tensor.detach())
            return tensor

        # torch keeps no count on the CPU: add what it returns and saves to the peak of NumPy's scratch memory.
        tracemalloc.start()
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            kept += self.with_backward()
        _, scratch = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        given = {tensor.data_ptr() for tensor in self._leaves}
        return (scratch + sum(tensor.nbytes for tensor in kept if tensor.data_ptr() not in given)) / 2**20

    def forward_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in (*self._leaves, *self.outputs().values()))

    def results(self) -> Arguments:
        """By name: the outputs and the final state, and the gradients."""
        result = self.function(**self.arguments)
        gradients = torch.autograd.grad(_first(result), self._leaves, self.cotangent)
        named = by_name(result) | gradients_by_name(dict(zip(self.inputs, gradients, strict=True)))
        return mapped(torch.Tensor.detach, named)

    def oracle(self, entry: Entry, operand: str) -> Arguments:
        """The `results` in float64.

        They come from the reference, or from the entry's own oracle. At a GPU's sizes, they come from the recurrent
        form where the call runs in chunks, and otherwise from the CPU back end. The tests tie them to the reference.
        """
        if entry.oracle:
            keywords = ties(entry, self.outputs(), acc_dtype_of(self.arguments), operand)
            plain = Case(functools.partial(entry.oracle, **keywords), self.arguments)
            return plain.changed(lambda _, t: t.double(), self.cotangent.double()).results()
        is_long = self._leaves[0].shape[entry.time_axis] >= _LONG
        if self.on_gpu and is_long and "chunked" in entry.algorithms and "algorithm" not in self.arguments:
            stepwise = Case(functools.partial(self.function, algorithm="recurrent"), self.arguments)
            return stepwise.changed(lambda _, t: t.double(), self.cotangent.double()).results()
        doubles = {name: tensor.detach().double().cpu().requires_grad_() for name, tensor in self.inputs.items()}
        arguments = replaced(self.arguments, doubles) | dict(backend="cpu" if self.on_gpu else "reference")
        return Case(self.function, arguments, self.cotangent.double().cpu()).results()

    def accuracy(self, expected: Arguments, operand: str, allowance: float = 1) -> Deviation:
        """The worst of the outputs and the final state, with and without gradients, and of the gradients."""
        for _ in range(2):  # the second call takes the same way as the timed ones
            ways = {"": self.results(), " under no_grad": self.outputs()}
        acc_dtype = acc_dtype_of(self.arguments)
        found = worst(
            [
                deviation(name + way, ours, expected[name].to(ours.device), acc_dtype, operand)
                for way, results in ways.items()
                for name, ours in results.items()
            ]
        )
        return found._replace(limit=allowance * found.limit)

    def changed(self, change: Callable[[str, torch.Tensor], torch.Tensor], cotangent: Any = None) -> "Case":
        """A case on `change(name, tensor)` of each input."""
        inputs = {name: change(name, tensor.detach()).requires_grad_() for name, tensor in self.inputs.items()}
        return Case(self.function, replaced(self.arguments, inputs), cotangent)


def _first(result: Any) -> torch.Tensor:
    return _first(result[0]) if isinstance(result, tuple) else result


def with_time_last(entry: Entry, case: Case) -> Case:
    """The same values, with time contiguous in memory."""

    def moved(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.movedim(1, -1).contiguous().movedim(-1, 1)

    return case.changed(lambda name, t: moved(t) if name in entry.activations else t, moved(case.cotangent))


def resized(entry: Entry, workload: Workload, case: Case, shape: tuple[int, ...]) -> Case:
    """The same values, repeated to fill another shape. Drawing billions of new ones would take minutes."""
    # A small call on primes shows which size each axis of an argument is a multiple of, if of any.
    sizes = dict(zip((5, 7, 11, 13, 17, 19), shape, strict=False))
    probe = flat(entry.arguments(*sizes, **workload.options))

    def repeated(name: str, tensor: torch.Tensor) -> torch.Tensor:
        for axis, key in enumerate(probe[name].shape):
            size = next((key // prime * sizes[prime] for prime in sizes if key % prime == 0), key)
            if size != tensor.shape[axis]:
                tensor = tensor.index_select(axis, torch.arange(size, device=tensor.device) % tensor.shape[axis])
        return tensor

    return case.changed(repeated)


def milliseconds(function: Callable[[], Any], on_gpu: bool, compiles: bool = False) -> float:
    """The median time of a warm call, host work included."""

    def run(calls: int) -> float:
        if not on_gpu:
            began = time.perf_counter()
            for _ in range(calls):
                function()
            return (time.perf_counter() - began) / calls
        start = torch.cuda.Event(enable_timing=True)
        end = torch.cuda.Event(enable_timing=True)
        if calls > 1:
            function()  # so that the GPU does not start the run waiting for the host
        start.record()
        for _ in range(calls):
            function()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000 / calls

    first = run(1)
    if first > BUDGET_SECONDS and not compiles:  # warming up would not show in a baseline this slow
        return first * 1000
    calls = math.ceil(RUN_SECONDS / run(1))
    deadline = time.perf_counter() + BUDGET_SECONDS
    seconds = [run(calls)]
    while len(seconds) < RUNS and time.perf_counter() < deadline:
        seconds.append(run(calls))
    return statistics.median(seconds) * 1000


def milliseconds_in_graph(function: Callable[[], Any]) -> float:
    function()
    gc.collect()  # a cycle may hold an autograd graph of another stream, which would spoil the capture
    with capture() as graph:
        function()
    return milliseconds(graph.replay, on_gpu=True)


def ceilings(device: str) -> tuple[float, float]:
    """Bytes a second, from a copy timed now, and exponentials a second: 16 a clock on each multiprocessor."""
    source = torch.rand(2**28 if device == "cuda" else 2**25, device=device)
    target = torch.empty_like(source)
    bandwidth = 2 * source.nbytes / milliseconds(lambda: target.copy_(source), device == "cuda") * 1000
    if device == "cpu":
        return bandwidth, math.inf
    import cupy

    card = cupy.cuda.Device(torch.cuda.current_device()).attributes
    return bandwidth, 16 * card["MultiProcessorCount"] * card["ClockRate"] * 1000
