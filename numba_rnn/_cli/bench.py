"""`numba-rnn bench`: checks and times each workload for the device present, beside its peers."""

import argparse
import dataclasses
import importlib.util
import json
import math
import os
from pathlib import Path
from typing import Any

import torch

from .._trials.entry import RECORDED_ON, Entry, Times, Workload
from .._trials.table import TABLE
from . import system
from .main import UsageError
from .measure import Trial, ceilings, tensors_for
from .startup import startup_seconds

FORMAT_VERSION = 1
Record = dict[str, Any]


def run(options: argparse.Namespace) -> int:
    if options.json:
        _check_destination(options.json)
    device = system.torch_device(options.device)
    hardware = (
        torch.cuda.get_device_name() if device == "cuda" else f"{system.processor()}, {torch.get_num_threads()} threads"
    )
    bandwidth, exponentials = ceilings(device)
    print(f"{hardware}; a copy moves {bandwidth / 1e9:,.0f} GB/s. Times are ms, forward / forward + backward.")

    torch.manual_seed(0)
    results: list[Record] = []
    startups: Record = {}
    for entry in [TABLE[options.op]] if options.op else TABLE.values():
        workloads = [workload for workload in entry.workloads if workload.device == device]
        for workload in workloads:
            print(f"\n{entry.name} {workload}", flush=True)
            record: Record = dict(
                op=entry.name, shape=workload.shape, dtype=workload.dtype, options=dict(workload.options)
            )
            try:
                _measure(record, entry, workload, bandwidth, exponentials)
                if options.scaling and "ms" in record:
                    record["scaling"] = _scaling(entry, workload, record)
            except torch.OutOfMemoryError:
                record["out_of_memory"] = True
                print("  out of memory")
            results.append(record)
        if options.startup:
            seconds = startups[entry.name] = startup_seconds(entry, workloads[0])
            print(
                "\nStart-up:", ", ".join(f"{name.replace('_', ' ')} {value:.2f} s" for name, value in seconds.items())
            )

    if options.json:
        report = dict(format_version=FORMAT_VERSION, device=device, hardware=hardware, versions=system.versions())
        with options.json.open("x") as file:
            json.dump(report | dict(results=results, startup_seconds=startups), file, indent=1)
        print(f"\nSaved to {options.json}")
    return 0 if all(record.get("accurate", True) for record in results) else 1


def _check_destination(path: Path) -> None:
    if os.path.lexists(path):
        raise UsageError(f"{path} already exists; give --json the name of a new file")
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise UsageError(f"cannot write {path}: {path.parent} is not a folder that can be written to")


def _measure(record: Record, entry: Entry, workload: Workload, bandwidth: float, exponentials: float) -> None:
    trial = Trial(entry.function, tensors_for(entry, workload))
    found = trial.accuracy()
    error = found.error if math.isfinite(found.error) else None
    record.update(accurate=found.passes, worst_error=dict(tensor=found.tensor, error=error, limit=found.limit))
    print(f"  accuracy    {'ok' if found.passes else 'MISMATCH, so not timed'}; worst is {found}")
    if not found.passes:
        return

    times, peak = trial.times(), trial.peak_mebibytes()
    floor = max(trial.forward_bytes() / bandwidth, entry.exponentials(workload) / exponentials) * 1000
    record.update(ms=times._asdict(), peak_mib=peak, forward_floor_ms=floor, peers=[])
    share = f"forward floor {floor:.3g}, {floor / times.forward:.0%} reached"
    print(f"  numba_rnn   {_pair(times)}   {peak:,.0f} MiB   {share}")

    def report(name: str, theirs: Times, note: str = "", **details: Any) -> None:
        record["peers"].append(dict(name=name, ms=theirs._asdict(), **details))
        print(f"  {name:11} {_pair(theirs)}   {_pair(_ratio(theirs, times))} times ours{note}", flush=True)

    # Peers take their own layout, so a time-last workload would only repeat them.
    for peer in () if workload.options.get("time_last") else entry.peers:
        if workload.device in peer.devices and importlib.util.find_spec(peer.module):
            try:
                report(peer.name, Trial(*peer.prepare(trial.arguments)).times(), measured_in_this_run=True)
            except (ImportError, torch.OutOfMemoryError) as error:
                print(f"  {peer.name:11} did not run: {str(error).splitlines()[0]}")
    recorded = workload.recorded
    if recorded and recorded.name not in [peer["name"] for peer in record["peers"]]:
        note = f"   {recorded.mebibytes} MiB   (not measured in this run: recorded on an {RECORDED_ON})"
        details = dict(measured_in_this_run=False, hardware=RECORDED_ON, peak_mib=recorded.mebibytes)
        report(recorded.name, recorded.times, note, **details)


def _scaling(entry: Entry, workload: Workload, record: Record) -> Record:
    """Time and memory at other sizes, as multiples of the workload's own."""
    batch, time, channels, *rest = workload.shape
    sizes = {"just off": (batch, time + 1, channels + 8, *rest), "ten times": (batch, 10 * time, channels, *rest)}
    ratios = {}
    for name, shape in sizes.items():
        trial = Trial(entry.function, tensors_for(entry, dataclasses.replace(workload, shape=shape)))
        times, memory = _ratio(trial.times(), Times(**record["ms"])), trial.peak_mebibytes() / record["peak_mib"]
        ratios[name] = dict(shape=shape, time=times._asdict(), memory=memory)
        print(f"  {name:11} {_pair(times)} times the time and {memory:.3g} times the memory, at {shape}", flush=True)
    return ratios


def _ratio(times: Times, base: Times) -> Times:
    return Times(times.forward / base.forward, times.with_backward / base.with_backward)


def _pair(times: Times) -> str:
    return " / ".join(f"{value:,.0f}" if value >= 100 else f"{value:#.3g}" for value in times)
