"""What is installed, and which devices are there."""

import contextlib
import importlib.metadata
import platform
import sys
from pathlib import Path

from .. import __version__
from .._core.optional import require
from .._cuda.driver import why_no_gpu as why_no_gpu

_PACKAGES = ("numpy", "numba", "numba-cuda", "cupy", "cupy-cuda12x", "cupy-cuda13x", "ml_dtypes", "greenlet", "torch")


class UsageError(Exception):
    """Something that the user can put right."""


def versions() -> dict[str, str]:
    found = {"numba-rnn": __version__, "python": platform.python_version()}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def processor() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def gpus() -> list[str]:
    runtime = require("cupy", "Listing GPUs").cuda.runtime
    cards = [runtime.getDeviceProperties(index) for index in range(runtime.getDeviceCount())]
    return [f"{card['name'].decode()} (sm_{card['major']}{card['minor']})" for card in cards]


def torch_device(wanted: str | None) -> str:
    """The device asked for, or the best one that works."""
    if wanted == "cpu":
        return "cpu"
    seen = require("torch", "Choosing a device").cuda.is_available()
    obstacle = why_no_gpu() if seen else "torch finds no GPU."
    if obstacle is None:
        return "cuda"
    if wanted == "cuda":
        raise UsageError(f"cannot use --device cuda. {obstacle}")
    if seen:
        print(f"Running on the CPU, since the GPU cannot be used. {obstacle}", file=sys.stderr)
    return "cpu"
