"""`numba-rnn check`: compares each op, on each back end that is present, with its reference."""

import argparse
import itertools
from collections.abc import Iterator

from .._bench import system
from .._bench.accuracy import Deviation, compare, worst
from .._bench.step_checks import STEPS, compare_step
from .._bench.table import TABLE
from .._core.optional import MissingDependencyError, require
from . import diagnosis

Line = tuple[str, str, str, list[Deviation]]  # an op, a back end, an algorithm, and what was found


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

    print("\nOutputs and gradients against the float64 reference (the first run compiles the kernels):", flush=True)
    backends = [name for name in ("cpu", "emulator", "cuda") if not obstacles[name]]
    failures = 0
    for name, backend, algorithm, deviations in itertools.chain(_of_ops(backends), _of_steps(backends)):
        found = worst(deviations)
        failures += not found.passes
        verdict = "ok" if found.passes else "MISMATCH"
        print(f"  {name:22} {backend:9} {algorithm:11} {verdict:9} worst is {found}", flush=True)
    print(f"{failures} mismatched." if failures else "All agree.")
    return 1 if failures else 0


def _of_ops(backends: list[str]) -> Iterator[Line]:
    for entry, backend in itertools.product(TABLE.values(), backends):
        checks = entry.checks + (entry.gpu_checks if backend == "cuda" else ())
        for algorithm in entry.algorithms if backend != "cpu" and entry.algorithms else ("auto",):
            forced = {} if algorithm == "auto" else dict(algorithm=algorithm)
            cases = (entry.arguments(*shape, **settings) for shape, settings in checks)
            deviations = [each for case in cases for each in compare(entry, case, backend, **forced)]
            yield entry.name, backend, algorithm, deviations


def _of_steps(backends: list[str]) -> Iterator[Line]:
    for backend, algorithm in itertools.product(backends, STEPS):
        yield "scan", backend, algorithm, compare_step(algorithm, backend)
