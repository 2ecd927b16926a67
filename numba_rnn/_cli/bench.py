"""`numba-rnn bench`: checks and times each workload for the device present, beside its peers."""

import argparse
import contextlib
import importlib.util
import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from .._bench import layers, models, steps, system
from .._bench.accuracy import Deviation, operand_of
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
    if device == "cuda":
        print("Ours are device times, from a CUDA graph, unless marked eager.")

    torch.manual_seed(0)
    results: list[Record] = []
    startups: Record = {}
    for entry in (entry for name, entry in TABLE.items() if options.op in (None, name)):
        workloads = [workload for workload in entry.workloads if workload.device == device]
        for workload in workloads:
            with _noting_lack_of_memory(results), precision_of(workload):
                _run_workload(results, entry, workload, limits, options.scaling)
        if options.startup:
            seconds = startups[entry.name] = startup_seconds(entry, workloads[0])
            print("\nStart-up:", ", ".join(f"{name.replace('_', ' ')} {t:.2f} s" for name, t in seconds.items()))
    for kind, workload in layers.CELL_WORKLOADS if options.op in (None, "cells") else ():
        if workload.device == device:
            with _noting_lack_of_memory(results), precision_of(workload):
                _run_cell(results, kind, workload)
    for kind, workload in layers.WORKLOADS if options.op in (None, "layers") else ():
        if workload.device == device:
            with _noting_lack_of_memory(results), precision_of(workload):
                _run_layer(results, kind, workload)
    for make, workload in steps.WORKLOADS if options.op in (None, "scan") else ():
        if workload.device == device:
            with _noting_lack_of_memory(results), precision_of(workload):
                _run_step(results, make, workload)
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


@contextlib.contextmanager
def _noting_lack_of_memory(results: list[Record]) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        results[-1]["out_of_memory"] = True
        print("  out of memory")


def _new_record(results: list[Record], name: str, workload: Workload, time_last: bool = False) -> Record:
    print(f"\n{name} {workload}{', time last' * time_last}", flush=True)
    description = dict(shape=workload.shape, dtype=workload.dtype, options=dict(workload.options))
    results.append(dict(op=name, **description, tf32=workload.tf32, time_last=time_last))
    return results[-1]


def _run_layer(results: list[Record], kind: str, workload: Workload) -> None:
    record = _new_record(results, kind, workload)
    case, expected = layers.mamba_case(kind, workload)
    if _measure(record, case.accuracy(expected, workload.dtype, layers.ROUNDINGS), case, floor=None):
        _recall_peers(record)


def _run_cell(results: list[Record], kind: str, workload: Workload) -> None:
    record = _new_record(results, kind, workload)
    case, theirs, expected = layers.cell_cases(kind, workload)
    operand = "tf32" if workload.tf32 else workload.dtype
    if _measure(record, case.accuracy(expected, operand, layers.CELL_ROUNDINGS), case, floor=None):
        _time_rival(record, "cuDNN" if case.on_gpu else "torch", theirs)


def _run_step(results: list[Record], make: Any, workload: Workload) -> None:
    record = _new_record(results, f"scan: {make.__name__}", workload)
    case, checked, expected, rivals = steps.cases(make, workload)
    if _measure(record, checked.accuracy(expected, workload.dtype, steps.ROUNDINGS), case, floor=None):
        for name, rival in rivals.items():
            _time_rival(record, name, rival)
        _recall_peers(record)


def _time_rival(record: Record, name: str, rival: Case) -> None:
    """As ours is timed: on a GPU, from a CUDA graph."""
    times = rival.device_times() if rival.on_gpu else rival.times(compiles=False)
    peak = rival.peak_mebibytes()
    details = dict(measured_in_this_run=True, kernels_alone=rival.on_gpu, peak_mib=peak)
    _report_peer(record, name, times, f"   {peak:,.0f} MiB", **details)


def _run_workload(
    results: list[Record], entry: Entry, workload: Workload, limits: tuple[float, float], scaling: bool
) -> None:
    record = _new_record(results, entry.name, workload)
    case = Case(entry.function, tensors_for(entry, workload))
    bandwidth, exponentials = limits
    floor = max(case.forward_bytes() / bandwidth, entry.exponentials(workload) / exponentials) * 1000
    operand = operand_of(entry, case.arguments, workload.tf32)
    expected = case.oracle(entry, operand)
    if _measure(record, case.accuracy(expected, operand), case, floor):
        if entry.events:
            record["activity"] = case.outputs()[entry.events].mean().item()
            print(f"  activity    {record['activity']:.1%} of the units fire")
        if entry.bound_by_latency:
            step = Times(*(1e6 * ms / workload.shape[entry.time_axis] for ms in record["ms"].values()))
            record["ns_per_step"] = step._asdict()
            print(f"  each step   {_pair(step)} ns")
        if case.on_gpu and workload.shape[entry.time_axis] == 1:
            record["forward_in_graph_ms"] = record["device_ms"]["forward"]
        _time_peers(record, entry, workload, case)
        _recall_peers(record)
        if scaling and "cu_seqlens" not in workload.options:
            _time_other_sizes(record, entry, workload, case)
    if workload.also_time_last:
        record = _new_record(results, entry.name, workload, time_last=True)
        case = with_time_last(entry, case)
        if _measure(record, case.accuracy(expected, operand), case, floor):
            _recall_peers(record)


def _measure(record: Record, found: Deviation, case: Case, floor: float | None) -> bool:
    """Times the case if it is accurate, and says whether it was."""
    error = found.error if math.isfinite(found.error) else None
    record.update(accurate=found.passes, worst_error=dict(tensor=found.tensor, error=error, limit=found.limit))
    print(f"  accuracy    {'ok' if found.passes else 'MISMATCH, so not timed'}; worst is {found}")
    if found.passes:
        times = case.times()
        peak = case.peak_mebibytes()
        record.update(ms=times._asdict(), peak_mib=peak, forward_floor_ms=floor, peers=[])
        judged = times
        if case.on_gpu:
            alone = record["with_backward_in_one_thread_ms"] = case.time_in_one_thread()
            judged = case.device_times()
            record["device_ms"] = judged._asdict()
        share = "" if floor is None else f"   forward floor {floor:.3g}, {floor / judged.forward:.0%} reached"
        print(f"  numba_rnn   {_pair(judged)}   {peak:,.0f} MiB{share}", flush=True)
        if case.on_gpu:
            print(f"  eager       {_pair(times)}; {alone:#.3g} where torch hands nothing to its autograd thread")
    return found.passes


def _report_peer(record: Record, name: str, theirs: Times, note: str = "", **details: Any) -> None:
    record["peers"].append(dict(name=name, ms=theirs._asdict(), **details))
    ours = record["device_ms" if details.get("kernels_alone") else "ms"]  # like with like
    print(f"  {name:11} {_pair(theirs)}   {_pair(_ratio(theirs, ours))} times ours{note}", flush=True)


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
        details["kernels_alone"] = row.get("kernels_alone", False)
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
            times = (
                _ratio(other.device_times(), record["device_ms"])
                if case.on_gpu
                else _ratio(other.times(), record["ms"])
            )
            memory = other.peak_mebibytes() / record["peak_mib"]
        except torch.OutOfMemoryError:
            print(f"  {name:11} does not fit in memory")
            continue
        record.setdefault("scaling", {})[name] = dict(shape=shape, time=times._asdict(), memory=memory)
        print(f"  {name:11} {_pair(times)} times the time and {memory:.3g} times the memory, at {shape}", flush=True)


def _ratio(times: Times, ours: Record) -> Times:
    base = Times(**ours)
    return Times(times.forward / base.forward, times.with_backward and times.with_backward / base.with_backward)


def _pair(times: Times) -> str:
    return " / ".join(f"{value:,.0f}" if value >= 100 else f"{value:#.3g}" for value in times if value is not None)
