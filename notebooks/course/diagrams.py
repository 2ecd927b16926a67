"""Drawings of the hardware and of the algorithms, which need no measurement."""

from typing import Any

import numpy as np
from matplotlib import pyplot
from matplotlib.colors import ListedColormap
from matplotlib.patches import Patch, Rectangle

from .pictures import numbered_cells

WARP = BANKS = 32


def task(given: dict[str, Any], wanted: dict[str, Any], across: str = "", down: str = "") -> None:
    """An exercise on a small example: what it is given in blue, and what it must find in orange. NaN is left blank."""
    tables = [(name, np.atleast_2d(np.asarray(values, float))) for name, values in (*given.items(), *wanted.items())]
    widths, rows = [table.shape[1] for _, table in tables], max(len(table) for _, table in tables)
    size = min(0.45 * sum(widths) + 0.5 * len(tables), 11), 0.3 * rows + 0.75
    panels = pyplot.subplots(1, len(tables), figsize=size, width_ratios=widths, squeeze=False)[1][0]
    for i, (axes, (name, table)) in enumerate(zip(panels, tables, strict=True)):
        numbered_cells(axes, table, 0.25 * np.isfinite(table), "Blues" if i < len(given) else "Oranges")
        axes.set(xticks=[], yticks=[], ylim=(rows - 0.5, -0.5), frame_on=False)
        axes.set_title(name, fontsize=10)
    panels[-1].set(xlabel=across, ylabel=down)
    pyplot.show()


def memories(blocks: int = 2, threads: int = 4) -> None:
    """Who can reach each kind of memory."""
    axes = pyplot.figure(figsize=(10, 3.2)).gca()

    def box(left: float, bottom: float, width: float, height: float, text: str, colour: str) -> None:
        axes.add_patch(Rectangle((left, bottom), width, height, facecolor=colour, edgecolor="0.4"))
        axes.text(left + width / 2, bottom + height / 2, text, ha="center", va="center", fontsize=10)

    for block in range(blocks):
        left = block * (threads + 0.5)
        box(left, 1.2, threads + 0.2, 2.3, "", "0.96")
        axes.text(left + 0.1, 3.2, f"block {block}, on a multiprocessor", fontsize=10)
        for thread in range(threads):
            box(left + 0.15 + thread, 2.2, 0.9, 0.8, f"thread {thread}'s\nregisters", "#fdd9b4")
        box(left + 0.15, 1.35, threads - 0.1, 0.65, "shared memory: one block's; tens of cycles", "#c7e9c0")
    width = blocks * (threads + 0.5) - 0.3
    box(0, 0, width, 0.9, "global memory: every thread's; gigabytes; hundreds of cycles", "#c6dbef")
    axes.set(xlim=(-0.05, width + 0.05), ylim=(-0.05, 3.55))
    axes.axis("off")
    pyplot.show()


def pipeline(tiles: int = 4) -> None:
    """Reading each tile when it is needed, and reading it while the one before is computed."""
    axes = pyplot.figure(figsize=(10, 2.6)).gca()
    rows = {
        "when needed: memory": ("read", 2 * np.arange(tiles), "#c6dbef"),
        "when needed: arithmetic": ("compute", 2 * np.arange(tiles) + 1, "#fdd9b4"),
        "a tile ahead: memory": ("read", np.arange(tiles), "#c6dbef"),
        "a tile ahead: arithmetic": ("compute", np.arange(tiles) + 1, "#fdd9b4"),
    }
    for name, (work, starts, colour) in rows.items():
        bars = axes.barh([name] * tiles, 1, left=starts, color=colour, edgecolor="0.4")
        axes.bar_label(bars, [f"{work} {tile}" for tile in range(tiles)], label_type="center", fontsize=9)
    axes.set(xlabel="time", xticks=[])
    axes.invert_yaxis()
    pyplot.show()


def blocks_and_warps(blocks: int, threads: int) -> None:
    """A launch's threads, each under the number that `cuda.grid(1)` gives it."""
    warps = threads // WARP
    numbers = np.arange(blocks * threads, dtype=float).reshape(-1, WARP)
    axes = pyplot.figure(figsize=(10, 1.1 + 0.35 * len(numbers))).gca()
    numbered_cells(axes, numbers, numbers // threads % 2 * 0.5, "Pastel1")
    axes.set_yticks(range(len(numbers)), [f"block {i // warps}, warp {i % warps}" for i in range(len(numbers))])
    axes.set(xlabel="lane", xticks=[0, 8, 16, 24, 31], title=f"The threads of kernel[{blocks}, {threads}]")
    pyplot.show()


def doubling(lanes: int = 8) -> None:
    """The running sum of ones, a row for each round."""
    axes = pyplot.figure(figsize=(7, 3)).gca()
    rounds = lanes.bit_length() - 1
    for level in range(rounds + 1):
        for lane in range(lanes):
            circle = dict(boxstyle="circle", fc="white")
            axes.text(lane, level, str(min(lane + 1, 2**level)), ha="center", va="center", bbox=circle)
            if lane + 2**level < lanes:
                axes.plot([lane, lane + 2**level], [level, level + 1], "C1")
    axes.vlines(range(lanes), 0, rounds, "C0")
    axes.set(xlabel="lane", ylabel="round", yticks=range(rounds + 1), ylim=(rounds + 0.4, -0.4))
    axes.set_title(f"{lanes} ones, summed in {rounds} rounds")
    pyplot.show()


def banks(pitches: tuple[int, ...], rows: int = 6) -> None:
    """Where the first column of a tile falls among the banks, for rows of each length."""
    panels = pyplot.subplots(len(pitches), figsize=(10, 2.1 * len(pitches)), squeeze=False)[1][:, 0]
    for axes, pitch in zip(panels, pitches, strict=True):
        lanes = np.full((rows, BANKS), np.nan)
        for lane in range(rows):
            lanes[divmod(lane * pitch, BANKS)] = lane
        numbered_cells(axes, lanes, np.where(np.isnan(lanes), 0, 0.5), "Oranges")
        axes.set(
            xlabel="bank", yticks=[], title=f"The first {rows} lanes read tile[lane, 0], with rows of {pitch} words"
        )
    pyplot.show()


def checkpoints(steps: int, every: int) -> None:
    """The states that are in memory at each stage of a backward pass."""
    starts = range(0, steps, every)[::-1]
    held = np.zeros((len(starts) + 1, steps))
    held[:, ::every] = 1
    for row, start in enumerate(starts, 1):
        held[row, start + 1 : start + every] = 2
    axes = _legended(held, {"not in memory": "white", "checkpoint": "C0", "computed again": "C1"}, (9, 2.6))
    axes.set_yticks(range(len(held)), ["after forward", *(f"backward, chunk {start // every}" for start in starts)])
    axes.set_xlabel("the state before step")
    pyplot.show()


def chunks(steps: int, length: int) -> None:
    """How each earlier token reaches each output."""
    later, earlier = np.indices((steps, steps))
    ways = (earlier <= later) * np.where(earlier // length == later // length, 2, 1)
    kinds = {"it does not": "white", "through the state": "C0", "directly, within the chunk": "C1"}
    axes = _legended(ways, kinds, (7, 4))
    axes.set(xlabel="token j", ylabel="step t", aspect="equal", title="How token j reaches the output of step t")
    pyplot.show()


def fragments(owners: dict[str, np.ndarray], lane: int) -> None:
    """The lane that holds each value of an `mma`'s matrices, with those of one lane marked."""
    widths = [lanes.shape[1] for lanes in owners.values()]
    panels = pyplot.subplots(1, len(owners), figsize=(10, 4.6), width_ratios=widths)[1]
    for axes, (name, lanes) in zip(panels, owners.items(), strict=True):
        numbered_cells(axes, lanes, 0.5 * (lanes == lane), "Oranges")
        axes.set(title=name, xlabel="column", xticks=[0, lanes.shape[1] - 1], yticks=[0, 8, 15])
    panels[0].set_ylabel("row")
    pyplot.show()


def _legended(kinds: np.ndarray, colours: dict[str, str], size: tuple[float, float]) -> Any:
    figure = pyplot.figure(figsize=size)
    axes = figure.gca()
    numbered_cells(axes, np.full(kinds.shape, np.nan), kinds / (len(colours) - 1), ListedColormap([*colours.values()]))
    keys = [Patch(facecolor=colour, edgecolor="0.75", label=name) for name, colour in colours.items()]
    figure.legend(handles=keys, loc="outside right center", frameon=False)
    return axes
