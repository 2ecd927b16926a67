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


def sector_maps(traces: dict[str, Any], array: str) -> None:
    """The sectors that a warp's first request to an array touches, with the lane that wants each word."""
    requests = {title: trace.requests(array)[0] for title, trace in traces.items()}
    panels = pyplot.subplots(len(traces), figsize=(10, 2.4 * len(traces)), squeeze=False)[1][:, 0]
    for axes, (title, request) in zip(panels, requests.items(), strict=True):
        sectors = sorted({access.offset // SECTOR_BYTES for access in request})
        lanes = np.full((SECTOR_BYTES // 4, len(sectors)), np.nan)
        for access in request:
            lanes[access.offset % SECTOR_BYTES // 4, sectors.index(access.offset // SECTOR_BYTES)] = access.thread
        numbered_cells(axes, lanes, np.where(np.isnan(lanes), 0, 0.4), "Blues")
        used = f"{len(sectors)} sectors are fetched, and {np.isfinite(lanes).mean():.0%} of their bytes are used"
        axes.set(title=f"{title}: {used}", xlabel="sector", ylabel="word", xlim=(-0.5, 31.5), yticks=[])
        axes.set_xticks(range(len(sectors)), sectors, fontsize=8)
    pyplot.show()


def numbered_cells(axes: Any, numbers: np.ndarray, shades: np.ndarray, colours: Any) -> None:
    """A table with a number in each cell, or none for NaN. `shades` run from 0 to 1."""
    rows, columns = (np.arange(size + 1) - 0.5 for size in numbers.shape)
    axes.pcolormesh(columns, rows, shades, cmap=colours, vmin=0, vmax=1, edgecolors="0.75", linewidth=0.5)
    for (row, column), number in np.ndenumerate(numbers):
        if not np.isnan(number):
            axes.text(column, row, f"{number:.3g}", ha="center", va="center", fontsize=8)
    axes.invert_yaxis()


def trace_map(trace: Any, requests: int = 3) -> None:
    """Which thread reads and writes which byte, in the first few requests to each array."""
    names = list(dict.fromkeys(access.array for access in trace.accesses))
    figure, panels = pyplot.subplots(1, len(names), figsize=(min(3.2 * len(names), 11), 3.1), squeeze=False)
    per_block = max(access.thread for access in trace.accesses) + 1
    for axes, name in zip(panels[0], names, strict=True):
        for writes in (False, True):
            made = [request for request in trace.requests(name) if request[0].writes == writes]
            own = [each for request in made[:requests] for each in request]
            dots = np.array([(each.offset, each.block * per_block + each.thread) for each in own]).reshape(-1, 2)
            axes.scatter(*dots.T, s=3 if writes else 12, label="writes" if writes else "reads")
        axes.set(xlabel=f"byte of {name}", ylabel="thread")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False, markerscale=2)
    figure.suptitle(f"What your threads touched, in the first {requests} reads and writes", fontsize=12)
    pyplot.show()


def bars(values: dict[str, float], xlabel: str, title: str) -> None:
    axes = pyplot.figure(figsize=(8, 1.2 + 0.4 * len(values))).gca()
    axes.bar_label(axes.barh(list(values), list(values.values())), fmt="%.2f", padding=3)
    axes.set(xlabel=xlabel, title=title)
    axes.invert_yaxis()
    pyplot.show()
