"""The notebooks' pictures, kept small enough to commit."""

from typing import Any

import numpy as np
from matplotlib import pyplot

SECTOR_BYTES = 32  # the least that global memory moves

pyplot.rcParams.update({"figure.dpi": 72, "figure.constrained_layout.use": True, "font.size": 11})
pyplot.rcParams.update({"axes.spines.top": False, "axes.spines.right": False, "axes.titlesize": 12})


def _panels(count: int) -> Any:
    return pyplot.subplots(1, count, figsize=(max(6.5, min(4.5 * count, 11)), 3), squeeze=False)[1][0]


def plot(x: Any, lines: dict[str, Any], xlabel: str, ylabel: str, title: str = "", **settings: Any) -> None:
    [axes] = _panels(1)
    for label, y in lines.items():
        axes.plot(x, y, marker="o" if len(x) < 16 else None, label=label)
    axes.set(xlabel=xlabel, ylabel=ylabel, title=title, **settings)
    if len(lines) > 1:
        axes.legend(frameon=False)
    pyplot.show()


def heatmaps(panels: dict[str, Any], xlabel: str, ylabel: str, colours: Any = "Blues") -> None:
    for axes, (title, values) in zip(_panels(len(panels)), panels.items(), strict=True):
        image = axes.imshow(values, aspect="auto", cmap=colours, interpolation="nearest")
        axes.set(title=title, xlabel=xlabel, ylabel=ylabel)
        axes.locator_params(integer=True)
        pyplot.colorbar(image)
    pyplot.show()


def memory_maps(traces: dict[str, Any], array: str, requests: int = 4) -> None:
    """Which thread touches which byte of an array in the first few requests, each in a colour of its own."""
    for axes, (title, trace) in zip(_panels(len(traces)), traces.items(), strict=True):
        for number, request in enumerate(trace.requests(array)[:requests]):
            offsets, threads = np.array([(access.offset, access.thread) for access in request]).T
            sectors = len(set(offsets // SECTOR_BYTES))
            axes.scatter(offsets, threads, s=14, label=f"request {number}: {sectors} sectors")
        axes.set(title=title, xlabel=f"byte of {array}", ylabel="thread")
        axes.legend(fontsize=9, loc="upper center", bbox_to_anchor=(0.5, -0.22), ncols=2, frameon=False)
    pyplot.show()
