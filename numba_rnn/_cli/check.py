"""`numba-rnn check`: compares each op, on each back end that is present, with its reference."""

import argparse

from .._bench import system
from .._bench.accuracy import compare, worst
from .._bench.table import TABLE
from .._core.optional import MissingDependencyError, require
from . import diagnosis


def _why_no_emulator() -> str | None:
    try:
        require("greenlet", "It")
    except MissingDependencyError as error:
        return str(error)
    return None


def run(options: argparse.Namespace) -> int:
    installation = diagnosis.survey()
    obstacles = {"reference": None, "cpu": None, "emulator": _why_no_emulator(), "cuda": system.why_no_gpu()}
    print("Versions: ", ", ".join(f"{name} {version}" for name, version in system.versions().items()))
    print("Devices:  ", ", ".join([system.processor(), *([] if obstacles["cuda"] else system.gpus())]))
    print("Back ends:", ", ".join(backend for backend, obstacle in obstacles.items() if not obstacle))
    for backend, obstacle in obstacles.items():
        if obstacle:
            print(f"  {backend} is not available. {obstacle}")
    for mismatch in diagnosis.mismatches(installation):
        print("Mismatch: ", mismatch)

    failures = 0
    print("\nOutputs and gradients against the float64 reference (the first run compiles the kernels):", flush=True)
    for entry in TABLE.values():
        for backend in (name for name in ("cpu", "emulator", "cuda") if not obstacles[name]):
            for algorithm in entry.algorithms if backend != "cpu" and entry.algorithms else ("auto",):
                forced = {} if algorithm == "auto" else dict(algorithm=algorithm)
                cases = (entry.arguments(*shape, **settings) for shape, settings in entry.checks)
                found = worst([each for case in cases for each in compare(entry, case, backend, **forced)])
                failures += not found.passes
                verdict = "ok" if found.passes else "MISMATCH"
                print(f"  {entry.name:22} {backend:9} {algorithm:11} {verdict:9} worst is {found}", flush=True)
    print(f"{failures} mismatched." if failures else "All agree.")
    return 1 if failures else 0
