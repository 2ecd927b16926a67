"""Runs a reader's kernel on the GPU if there is one, and otherwise in the emulator."""

import functools
import importlib
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from numba_rnn._bench import system
from numba_rnn._bench.accuracy import to_gpu
from numba_rnn._cuda.emulator.device import Emulator
from numba_rnn._cuda.emulator.tracing import Trace
from numba_rnn._cuda.language import WARP, Kernel

GPU = system.why_no_gpu() is None
PROCESSOR = system.processor()
HARDWARE = system.gpus()[0] if GPU else PROCESSOR


def _factory(function: Callable[..., None]) -> Kernel:
    return Kernel(function, max_warps=32)


def on_device(array: np.ndarray) -> Any:
    """A CuPy copy with the same layout if there is a GPU, and otherwise the array itself."""
    return to_gpu(array) if GPU else array


class _Launches:
    def __init__(self, launch: Callable[..., Any]) -> None:
        self._launch = launch

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., Any]:
        blocks, threads, *stream = grid
        if threads % WARP or not 0 < threads <= 1024:
            raise ValueError(f"a block has {threads} threads; expected a multiple of {WARP}, up to 1024")
        return functools.partial(self._launch, blocks, threads // WARP, stream[0] if stream else 0)


class kernel(_Launches):
    """Stands for `numba.cuda.jit`. `k[blocks, threads](...)` runs it, and `k.trace[blocks, threads](...)` traces it.

    NumPy arrays are copied to the GPU and back. A third number in the brackets is a stream's handle.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        super().__init__(self._on_gpu if GPU else self._emulate)
        self.function, self.trace = function, _Launches(self._traced)

    def _emulate(self, blocks: int, warps: int, stream: int, *arguments: Any) -> None:
        Emulator().launch(_factory, self.function, blocks, warps, *arguments)

    def _traced(self, blocks: int, warps: int, stream: int, *arguments: Any) -> Trace:
        trace = Trace()
        Emulator(trace=trace).launch(_factory, self.function, blocks, warps, *arguments)
        return trace

    def _on_gpu(self, blocks: int, warps: int, stream: int, *arguments: Any) -> None:
        moved = [to_gpu(value) if isinstance(value, np.ndarray) else value for value in arguments]
        gpu = importlib.import_module("numba_rnn._cuda.driver.launcher").Gpu(0, stream, None)
        gpu.launch(_factory, self.function, blocks, warps, *moved)
        for value, copy in zip(arguments, moved, strict=True):
            if isinstance(value, np.ndarray):
                value[...] = copy.get()


def milliseconds(function: Callable[[], Any], calls: int = 3) -> float:
    """The median time of a warm call, until its work is done."""

    def run() -> float:
        began = time.perf_counter()
        for _ in range(calls):
            function()
        if GPU:
            importlib.import_module("cupy").cuda.Device().synchronize()
        return (time.perf_counter() - began) / calls * 1000

    run()
    return statistics.median(run() for _ in range(5))
