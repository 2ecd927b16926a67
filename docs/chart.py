"""Draws the README's chart from a benchmark's JSON: `python docs/chart.py docs/h100.json docs/speed.svg`."""

import json
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib import pyplot
from matplotlib.lines import Line2D

BASELINES = ("copy", "torch.mul")  # floors rather than rivals
WAYS = {"forward": "forward, or a generated token", "with_backward": "with backward, or a training step"}
Record = dict[str, Any]


class Row(NamedTuple):
    peers: set[str]
    ratios: dict[str, list[float]]  # for each way, the best peer's time over ours in each workload


def speed_ups(report: Record) -> dict[str, Row]:
    """The model, then the layers, then the ops."""
    rows: dict[str, Row] = defaultdict(lambda: Row(set(), {way: [] for way in WAYS}))
    if peer := report.get("models", {}).get("mamba", {}).get("peer"):
        ours = report["models"]["mamba"]
        row = rows["130M Mamba model"]
        row.peers.add(f"{peer['peer']}*")
        row.ratios["forward"] += [peer["token_ms"][batch] / ms for batch, ms in ours["token_ms"].items()]
        row.ratios["with_backward"].append(peer["step_ms"] / ours["step_ms"])
    for result in sorted(report["results"], key=lambda result: result["op"].islower()):
        for way in WAYS:
            if rivals := _rivals(result, way):
                best = min(rivals, key=rivals.__getitem__)
                row = rows[result["op"] if result["op"].islower() else f"{result['op']} layer"]
                row.peers.add(best)
                row.ratios[way].append(rivals[best])
    return dict(rows)


def _rivals(result: Record, way: str) -> dict[str, float]:
    """Each one's time over ours. Where a peer was recorded, those timed in the run are only fallbacks."""
    peers = [peer for peer in result.get("peers", []) if peer["name"] not in BASELINES]
    ratios = {}
    for peer in [peer for peer in peers if not peer["measured_in_this_run"]] or peers:
        name = peer["name"].removesuffix(" kernels") + ("" if peer["measured_in_this_run"] else "*")
        if peer["ms"][way]:
            ratios[name] = peer["ms"][way] / result["device_ms" if peer.get("kernels_alone") else "ms"][way]
    return ratios


def draw(source: Path, target: Path) -> None:
    report = json.loads(source.read_text())
    rows = speed_ups(report)
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "axes.spines.top": False})
    figure, axes = pyplot.subplots(figsize=(8.5, 1.6 + 0.5 * len(rows)), layout="constrained")
    for i, row in enumerate(rows.values()):
        for j, ratios in enumerate(row.ratios.values()):
            if ratios:
                height = i + 0.36 * j - 0.18
                axes.plot(sorted(ratios), [height] * len(ratios), "o-", color=f"C{j}", markersize=4)
                ends = dict.fromkeys(f"{ratio:#.3g}" for ratio in (min(ratios), max(ratios)))
                axes.text(1.06 * max(ratios), height, " to ".join(ends), va="center", fontsize=8)

    axes.axvline(1, color="black", linewidth=0.8, zorder=0)
    axes.set(title=report["hardware"], xscale="log", xlim=(0.25, 64))
    axes.set_xticks([0.25, 0.5, 1, 2, 4, 8, 16, 32], ["0.25", "0.5", "1", "2", "4", "8", "16", "32"])
    axes.set_xlabel("times as fast as the peer; a dot is a workload (* recorded in another run)")
    axes.set_yticks(range(len(rows)), [f"{name}\nagainst {', '.join(sorted(row.peers))}" for name, row in rows.items()])
    axes.minorticks_off()
    axes.spines["right"].set_visible(False)
    axes.invert_yaxis()
    keys = [Line2D([], [], color=f"C{j}", marker="o", markersize=4) for j in range(len(WAYS))]
    axes.legend(keys, WAYS.values(), frameon=False, loc="upper right")
    figure.savefig(target, metadata=dict(Date=None) if target.suffix == ".svg" else None)


if __name__ == "__main__":
    draw(*map(Path, sys.argv[1:]))
