"""What the notebooks run on, and how long that takes."""

import importlib
import platform
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from numba_rnn.kernel import cuda

GPU = cuda.is_available()
SCALE = 16 if GPU else 1  # of a timed problem. On a small one, a GPU would be waiting for Python.
PROCESSOR = f"{platform.machine()} CPU"
_cupy: Any = importlib.import_module("cupy") if GPU else None
HARDWARE = _cupy.cuda.runtime.getDeviceProperties(0)["name"].decode() if GPU else PROCESSOR


def on_device(array: np.ndarray) -> Any:
    """A CuPy copy with the same layout if there is a GPU, and otherwise the array itself."""
    order = np.argsort(array.strides)[::-1]
    return _cupy.asarray(array.transpose(order).copy()).transpose(np.argsort(order).tolist()) if GPU else array


def milliseconds(function: Callable[[], Any], calls: int = 3) -> float:
    """The median time of a warm call, until its work is done."""

    def run() -> float:
        began = time.perf_counter()
        for _ in range(calls):
            function()
        cuda.synchronize()
        return (time.perf_counter() - began) / calls * 1000

    run()
    return statistics.median(run() for _ in range(5))
