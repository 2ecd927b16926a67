"""Writes every row of the benchmark's JSON files as a page: `python docs/tables.py > docs/results.md`."""

import itertools
import json
from pathlib import Path
from typing import Any

from numba_rnn._core.cases import Workload

SOURCES = "h200.json", "h100.json", "cpu.json"
OPENING = """# All results

`docs/tables.py` writes this page from the benchmark's JSON. [Performance](performance.md) gives the method, and the
[meaning of each shape](performance.md#shapes). Times are milliseconds, forward / forward and backward together. A star
marks a peer that was recorded in another run, and its card follows where that was another one. The H200 has every
workload. The H100 repeats those whose peers or other sizes were measured on it."""
Record = dict[str, Any]


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def _pair(times: Record) -> str:
    return " / ".join(_number(value) for value in times.values() if value is not None)


def _peer(peer: Record, hardware: str) -> str:
    card = f" on an {peer['hardware'].split()[1]}" if peer.get("hardware", hardware) != hardware else ""
    memory = f" in {peer['peak_mib']:,.0f} MiB" if peer.get("peak_mib") else ""
    return f"{peer['name']}{'' if peer['measured_in_this_run'] else '*'} {_pair(peer['ms'])}{memory}{card}"


def _cells(result: Record, hardware: str) -> dict[str, str]:
    workload = Workload("", tuple(result["shape"]), result["dtype"], result["options"], tf32=result["tf32"])
    step = result["op"].partition(": ")[2]
    return {
        "Workload": f"`{step}` " * bool(step) + str(workload) + ", time contiguous" * result["time_last"],
        "numba_rnn": _pair(result.get("device_ms") or result["ms"]),
        "Eager": _pair(result["ms"]) if "device_ms" in result else "",
        "MiB": f"{result['peak_mib']:,.0f}",
        "Forward floor": _number(result["forward_floor_ms"]),
        "Peers": "; ".join(_peer(peer, hardware) for peer in result["peers"]),
    }


def _table(rows: list[dict[str, str]]) -> str:
    columns = [name for name in rows[0] if any(row[name] for row in rows)]
    lines = [columns, ["---"] * len(columns), *([row[name] for name in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _section(source: str) -> list[str]:
    report = json.loads(Path(__file__).with_name(source).read_text("utf-8"))
    parts = [f"## {report['hardware']}", f"From [{source}]({source}), with torch {report['versions']['torch']}."]

    def family(result: Record) -> str:
        return result["op"].partition(":")[0]

    for name, results in itertools.groupby(sorted(report["results"], key=family), family):
        parts += [f"### `{name}`", _table([_cells(result, report["hardware"]) for result in results])]
    return parts


def page() -> str:
    return "\n\n".join([OPENING, *(part for source in SOURCES for part in _section(source))]) + "\n"


if __name__ == "__main__":
    print(page(), end="")
