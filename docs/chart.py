"""Draws the README's chart from the benchmark: `python docs/chart.py docs/h100.json docs/h200.json docs/speed.svg`."""

import json
import statistics
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib import pyplot
from matplotlib.lines import Line2D

import numba_rnn

NO_RIVALS = "copy", "torch.mul", "our LSTM", *numba_rnn.__all__  # floors, and our own ops
WAYS = {"forward": "forward, or a generated token", "with_backward": "with backward, or a training step"}
GROUPS = "Models and layers", "Steps given to scan", "Ops"
SAME_CARD, OTHER_CARD = "*", "†"  # the marks of a peer that was recorded in another run
Record = dict[str, Any]


class Row(NamedTuple):
    peers: set[str]
    ratios: dict[str, list[float]]  # for each way, the best peer's time over ours in each workload


def speed_ups(*reports: Record) -> dict[str, Row]:
    rows: dict[str, Row] = defaultdict(lambda: Row(set(), {way: [] for way in WAYS}))
    every = [(result, report) for report in reports for result in report["results"]]
    on_one_card = {result["op"] for result, report in every if SAME_CARD in _marks(result, report)}
    for report in reports:
        peer = report.get("models", {}).get("mamba", {}).get("peer")
        if peer and peer["hardware"] == report["hardware"]:
            ours = report["models"]["mamba"]
            row = rows["130M Mamba model"]
            row.peers.add(f"{peer['peer']}*")
            row.ratios["forward"] += [peer["token_ms"][batch] / ms for batch, ms in ours["token_ms"].items()]
            row.ratios["with_backward"].append(peer["step_ms"] / ours["step_ms"])
        for result in report["results"]:
            if result["op"] in on_one_card and OTHER_CARD in _marks(result, report):
                continue  # a faster card would flatter ours
            for way in WAYS:
                if rivals := _rivals(result, way, report.get("hardware")):
                    best = min(rivals, key=rivals.__getitem__)
                    row = rows[result["op"] if result["op"].islower() else f"{result['op']} layer"]
                    row.peers.add(best)
                    row.ratios[way].append(rivals[best])
    return dict(rows)


def _mark(peer: Record, hardware: str | None) -> str:
    if peer["measured_in_this_run"]:
        return ""
    return SAME_CARD if peer.get("hardware", hardware) == hardware else OTHER_CARD


def _marks(result: Record, report: Record) -> set[str]:
    return {_mark(peer, report.get("hardware")) for peer in result.get("peers", [])}


def _rivals(result: Record, way: str, hardware: str | None) -> dict[str, float]:
    """Each one's time over ours. Where a peer was recorded, torch's plain code in the same run is no rival."""
    peers = [peer for peer in result.get("peers", []) if peer["name"] not in NO_RIVALS]
    ratios = {}
    for peer in [peer for peer in peers if not peer["measured_in_this_run"]] or peers:
        if peer["ms"][way]:
            ours = result["device_ms" if peer.get("kernels_alone") else "ms"][way]
            ratios[peer["name"].removesuffix(" kernels") + _mark(peer, hardware)] = peer["ms"][way] / ours
    return ratios


def _group_of(name: str) -> str:
    return GROUPS[1] if name.startswith("scan: ") else GROUPS[2] if name.islower() else GROUPS[0]


def _draw_group(axes: Any, title: str, rows: dict[str, Row]) -> None:
    names = sorted(rows, key=lambda name: statistics.median(rows[name].ratios["with_backward"] or [0]))
    for i, name in enumerate(names):
        for j, ratios in enumerate(rows[name].ratios.values()):
            if ratios:
                height = i + 0.2 - 0.4 * j
                axes.plot(sorted(ratios), [height] * len(ratios), "o-", color=f"C{j}", markersize=4)
                ends = dict.fromkeys(f"{ratio:#.2g}".rstrip(".") for ratio in (min(ratios), max(ratios)))
                axes.text(1.06 * max(ratios), height, " to ".join(ends), va="center", fontsize=8)
    labels = [f"{name.removeprefix('scan: ')}\nagainst {', '.join(sorted(rows[name].peers))}" for name in names]
    axes.axvspan(0.25, 1, color="C3", alpha=0.08, linewidth=0)
    axes.set(xscale="log", xlim=(0.25, 128), ylim=(-0.6, len(names) - 0.4))
    axes.set_title(title, loc="left", fontweight="bold")
    axes.set_yticks(range(len(names)), labels, fontsize=8)
    axes.set_xticks([2.0**power for power in range(-2, 7)], [f"{2.0**power:g}" for power in range(-2, 7)])
    axes.minorticks_off()


def draw(*paths: Path) -> None:
    *sources, target = paths
    rows = speed_ups(*(json.loads(source.read_text()) for source in sources))
    grouped = {group: {name: row for name, row in rows.items() if _group_of(name) == group} for group in GROUPS}
    grouped = {group: own for group, own in grouped.items() if own}
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "axes.spines.top": False})
    pyplot.rcParams.update({"axes.spines.right": False})
    figure = pyplot.figure(figsize=(9, 2 + 0.42 * len(rows)), layout="constrained")
    panels = figure.subplots(len(grouped), height_ratios=list(map(len, grouped.values())), squeeze=False)[:, 0]
    for axes, (group, own) in zip(panels, grouped.items(), strict=True):
        _draw_group(axes, group, own)
    panels[-1].set_xlabel(
        "Times as fast as the best peer. A dot is a workload, and in the red part we lose.\n"
        "* Recorded in another run.   † Recorded on an H100, where ours ran on an H200."
    )
    keys = [Line2D([], [], color=f"C{j}", marker="o", markersize=4) for j in range(len(WAYS))]
    figure.legend(keys, WAYS.values(), frameon=False, loc="outside upper center", ncols=2)
    figure.savefig(target, metadata=dict(Date=None) if target.suffix == ".svg" else None)


if __name__ == "__main__":
    draw(*map(Path, sys.argv[1:]))
