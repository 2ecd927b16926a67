"""Peers' figures from an earlier run. Most peers must be compiled or autotuned first, so few machines have them."""

import functools
import importlib.resources
import json
from typing import Any


@functools.cache
def _recordings() -> dict[str, Any]:
    return json.loads((importlib.resources.files(__package__) / "recorded_peers.json").read_text("utf-8"))


def recorded_peers(record: dict[str, Any]) -> list[dict[str, Any]]:
    """The rows whose workload is that of a benchmark's record, each with its `hardware`."""
    wanted = {key: record[key] for key in ("op", "dtype", "options", "time_last")} | dict(shape=list(record["shape"]))
    rows = (row for row in _recordings()["rows"] if all(row[key] == value for key, value in wanted.items()))
    return [dict(hardware=_recordings()["hardware"]) | row for row in rows]


def recorded_language_model() -> dict[str, Any]:
    return _recordings()["language_model"] | dict(hardware=_recordings()["hardware"])
