"""`numba-rnn bench`: checks and times each workload for the device present, beside its peers."""

import argparse
import importlib.util
import json
import math
import os
from pathlib import Path
from typing import Any

import torch

from .._bench import models, system
from .._bench.accuracy import operand_of
from .._bench.measure import Case, ceilings, precision_of, resized, tensors_for, with_time_last
from .._bench.recorded import recorded_peers
from .._bench.startup import startup_seconds
from .._bench.system import UsageError
from .._bench.table import TABLE
from .._core.cases import Entry, Times, Workload

FORMAT_VERSION = 1
Record = dict[str, Any]


def run(options: argparse.Namespace) -> int:
    if options.json:
        _check_destination(options.json)
    device = system.torch_device(options.device)
    processor = f"{system.processor()}, {torch.get_num_threads()} threads"
    hardware = torch.cuda.get_device_name() if device == "cuda" else processor
    limits = ceilings(device)
    print(f"{hardware}; a copy moves {limits[0] / 1e9:,.0f} GB/s. Times are ms, forward / forward + backward.")

    torch.manual_seed(0)
    results: list[Record] = []
    startups: Record = {}
    for entry in (entry for name, entry in TABLE.items() if options.op in (None, name)):
        workloads = [workload for workload in entry.workloads if workload.device == device]
        for workload in workloads:
            try:
                with precision_of(workload):
                    _run_workload(results, entry, workload, limits, options.scaling)
            except torch.OutOfMemoryError:
                results[-1]["out_of_memory"] = True
                print("  out of memory")
        if options.startup:
            seconds = startups[entry.name] = startup_seconds(entry, workloads[0])
            print("\nStart-up:", ", ".join(f"{name.replace('_', ' ')} {t:.2f} s" for name, t in seconds.items()))
    whole = models.run(device) if options.op in (None, "models") else {}

    if options.json:
        report = dict(format_version=FORMAT_VERSION, device=device, hardware=hardware, versions=system.versions())
        with options.json.open("x") as file:
            json.dump(report | dict(results=results, startup_seconds=startups, models=whole), file, indent=1)
        print(f"\nSaved to {options.json}")
    return 0 if all(record.get("accurate", True) for record in (*results, *whole.values())) else 1


def _check_destination(path: Path) -> None:
    if os.path.lexists(path):
        raise UsageError(f"{path} already exists; give --json the name of a new file")
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise UsageError(f"cannot write {path}: {path.parent} is not a folder that can be written to")


def _run_workload(
    results: list[Record], entry: Entry, workload: Workload, limits: tuple[float, float], scaling: bool
) -> None:
    def new_record(time_last: bool) -> Record:
        print(f"\n{entry.name} {workload}{', time last' * time_last}", flush=True)
        description = dict(shape=workload.shape, dtype=workload.dtype, options=dict(workload.options))
        results.append(dict(op=entry.name, **description, tf32=workload.tf32, time_last=time_last))
        return results[-1]

    record = new_record(time_last=False)
    case = Case(entry.function, tensors_for(entry, workload))
    bandwidth, exponentials = limits
    floor = max(case.forward_bytes() / bandwidth, entry.exponentials(workload) / exponentials) * 1000
    operand = operand_of(entry, case.arguments, workload.tf32)
    expected = case.oracle(entry, operand)
    if _measure(record, operand, case, expected, floor):
        if entry.events:
            record["activity"] = case.outputs()[entry.events].mean().item()
            print(f"  activity    {record['activity']:.1%} of the units fire")
        if entry.bound_by_latency:
            step = Times(*(1e6 * ms / workload.shape[entry.time_axis] for ms in record["ms"].values()))
            record["ns_per_step"] = step._asdict()
            print(f"  each step   {_pair(step)} ns")
        if case.on_gpu and workload.shape[entry.time_axis] == 1:
            replayed = record["forward_in_graph_ms"] = case.time_in_graph()
            print(f"  in a graph  {replayed:#.3g} forward")
        _time_peers(record, entry, workload, case)
        _recall_peers(record)
        if scaling:
            _time_other_sizes(record, entry, workload, case)
    if workload.also_time_last:
        record = new_record(time_last=True)
        if _measure(record, operand, with_time_last(entry, case), expected, floor):
            _recall_peers(record)


def _measure(record: Record, operand: str, case: Case, expected: Record, floor: float) -> bool:
    """Times the case if it is accurate, and says whether it was."""
    found = case.accuracy(expected, operand)
    error = found.error if math.isfinite(found.error) else None
    record.update(accurate=found.passes, worst_error=dict(tensor=found.tensor, error=error, limit=found.limit))
    print(f"  accuracy    {'ok' if found.passes else 'MISMATCH, so not timed'}; worst is {found}")
    if found.passes:
        times = case.times()
        peak = case.peak_mebibytes()
        record.update(ms=times._asdict(), peak_mib=peak, forward_floor_ms=floor, peers=[])
        share = f"forward floor {floor:.3g}, {floor / times.forward:.0%} reached"
        print(f"  numba_rnn   {_pair(times)}   {peak:,.0f} MiB   {share}", flush=True)
        if case.on_gpu:
            alone = record["with_backward_in_one_thread_ms"] = case.time_in_one_thread()
            print(f"  one thread  {alone:#.3g} with backward, where torch hands nothing to its autograd thread")
    return found.passes


def _report_peer(record: Record, name: str, theirs: Times, note: str = "", **details: Any) -> None:
    record["peers"].append(dict(name=name, ms=theirs._asdict(), **details))
    print(f"  {name:11} {_pair(theirs)}   {_pair(_ratio(theirs, record))} times ours{note}", flush=True)


def _time_peers(record: Record, entry: Entry, workload: Workload, case: Case) -> None:
    for peer in entry.peers:
        if workload.device in peer.devices and peer.serves(workload) and importlib.util.find_spec(peer.module):
            try:
                times = Case(*peer.prepare(case.arguments)).times(peer.module != "torch", peer.differentiable)
                _report_peer(record, peer.name, times, measured_in_this_run=True)
            except (ImportError, torch.OutOfMemoryError) as error:
                print(f"  {peer.name:11} did not run: {str(error).splitlines()[0]}")


def _recall_peers(record: Record) -> None:
    measured = [peer["name"] for peer in record["peers"]]
    for row in (row for row in recorded_peers(record) if row["peer"] not in measured):
        memory = f"   {row['peak_mib']} MiB" if row["peak_mib"] else ""
        note = f"{memory}   (not measured in this run: recorded on an {row['hardware']})"
        details = dict(measured_in_this_run=False, hardware=row["hardware"], peak_mib=row["peak_mib"])
        _report_peer(record, row["peer"], Times(*row["ms"]), note, **details)


def _time_other_sizes(record: Record, entry: Entry, workload: Workload, case: Case) -> None:
    time = workload.shape[entry.time_axis]
    channels = workload.shape[entry.channel_axis]
    changes = {
        "just off": {entry.time_axis: time + 1, entry.channel_axis: channels + 8},
        "ten times": {entry.time_axis: 10 * time},
    }
    for name, change in changes.items():
        shape = tuple(change.get(axis, size) for axis, size in enumerate(workload.shape))
        try:
            other = resized(entry, workload, case, shape)
            times = _ratio(other.times(), record)
            memory = other.peak_mebibytes() / record["peak_mib"]
        except torch.OutOfMemoryError:
            print(f"  {name:11} does not fit in memory")
            continue
        record.setdefault("scaling", {})[name] = dict(shape=shape, time=times._asdict(), memory=memory)
        print(f"  {name:11} {_pair(times)} times the time and {memory:.3g} times the memory, at {shape}", flush=True)


def _ratio(times: Times, record: Record) -> Times:
    base = Times(**record["ms"])
    return Times(times.forward / base.forward, times.with_backward and times.with_backward / base.with_backward)


def _pair(times: Times) -> str:
    return " / ".join(f"{value:,.0f}" if value >= 100 else f"{value:#.3g}" for value in times if value is not None)
