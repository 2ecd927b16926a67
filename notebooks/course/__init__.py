"""What the notebooks share: running a kernel anywhere, checking it, timing it, and drawing its traces."""

from numba_rnn._cuda.language import cuda, device_function

from .checks import check, exercise
from .kernels import GPU, HARDWARE, PROCESSOR, kernel, milliseconds, on_device
from .pictures import heatmaps, memory_maps, plot

__all__ = [
    "GPU", "HARDWARE", "PROCESSOR", "check", "cuda", "device_function", "exercise", "heatmaps", "kernel", "memory_maps",
    "milliseconds", "on_device", "plot",
]  # fmt: skip
