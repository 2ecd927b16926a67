"""Draws the README's chart from a benchmark's JSON: `python docs/chart.py docs/h100.json docs/speed.svg`."""

import json
import sys
from pathlib import Path
from typing import Any

from matplotlib import pyplot

BASELINES = ("copy", "torch.mul")  # floors rather than rivals


def speed_ups(report: dict[str, Any]) -> dict[str, list[float]]:
    """For each op's first workload that has a rival: the best rival's time over ours, forward and with backward."""
    rows: dict[str, list[float]] = {}
    for op in dict.fromkeys(result["op"] for result in report["results"]):
        for result in (each for each in report["results"] if each["op"] == op):
            rivals = [peer for peer in result.get("peers", []) if peer["name"] not in BASELINES]
            if rivals:
                recorded = [peer for peer in rivals if not peer["measured_in_this_run"]]
                rival = min(recorded or rivals, key=lambda peer: peer["ms"]["forward"])
                mark = "" if rival["measured_in_this_run"] else "*"
                label = f"{op} {tuple(result['shape'])}\nagainst {rival['name']}{mark}"
                times = result["ms"] if rival["measured_in_this_run"] else result.get("device_ms", result["ms"])
                rows[label] = [(rival["ms"][way] or 0) / ours for way, ours in times.items()]
                break
    return rows


def draw(source: Path, target: Path) -> None:
    report = json.loads(source.read_text())
    rows = speed_ups(report)
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "axes.spines.top": False})
    figure, axes = pyplot.subplots(figsize=(8.5, 1.2 + 0.55 * len(rows)), layout="constrained")
    for way, name in enumerate(("forward", "forward + backward")):
        ratios = [row[way] for row in rows.values()]
        bars = axes.barh([i + 0.4 * way - 0.2 for i in range(len(rows))], ratios, 0.38, label=name)
        axes.bar_label(bars, [f"{ratio:.1f}" if ratio else "" for ratio in ratios], padding=3)
    axes.axvline(1, color="black", linewidth=0.8, zorder=0)
    axes.set_yticks(range(len(rows)), list(rows))
    axes.set(title=report["hardware"], xlabel="times as fast (* recorded earlier, not in the same run)")
    axes.spines["right"].set_visible(False)
    axes.invert_yaxis()
    axes.legend(frameon=False)
    figure.savefig(target, metadata=dict(Date=None) if target.suffix == ".svg" else None)


if __name__ == "__main__":
    draw(*map(Path, sys.argv[1:]))
