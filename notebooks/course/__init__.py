"""What the notebooks share: checking a kernel, timing it, and drawing its traces."""

from . import diagrams
from .checks import check, check_shares, exercise, run
from .hardware import GPU, HARDWARE, PROCESSOR, SCALE, milliseconds, on_device
from .pictures import bars, heatmaps, plot, sector_maps
from .stopwatch import Stopwatch

__all__ = [
    "GPU", "HARDWARE", "PROCESSOR", "SCALE", "Stopwatch", "bars", "check", "check_shares", "diagrams", "exercise",
    "heatmaps", "milliseconds", "on_device", "plot", "run", "sector_maps",
]  # fmt: skip
