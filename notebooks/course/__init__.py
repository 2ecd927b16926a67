"""What the notebooks share: checking a kernel, timing it, and drawing its traces."""

from .checks import check, exercise
from .hardware import GPU, HARDWARE, PROCESSOR, milliseconds, on_device
from .pictures import heatmaps, memory_maps, plot

__all__ = [
    "GPU", "HARDWARE", "PROCESSOR", "check", "exercise", "heatmaps", "memory_maps", "milliseconds", "on_device", "plot",
]  # fmt: skip
