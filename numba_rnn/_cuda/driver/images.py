"""Compiled kernels, from the disk cache. A call's missing ones are compiled side by side.

numba's compiler holds a lock and is mostly Python, so that takes processes. Run as a module, this is one of them.
"""

import contextlib
import functools
import gc
import importlib.metadata
import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Hashable, Iterator
from typing import IO, Any, NamedTuple

import numpy as np

from ..._core import cache
from ..._core.digests import reach_digest, source_digest
from ..._core.notices import compiling
from ..._core.optional import require
from ..compiler import ptx as compiler
from ..language import Kernel, KernelFactory
from .arguments import flatten

_MOST_PROCESSES = 10
_POLL_SECONDS = 0.01


class Job(NamedTuple):
    factory: KernelFactory
    variant: Hashable
    arguments: tuple[Any, ...]
    capability: tuple[int, int]

    def key(self) -> str:
        """It changes with anything that the kernel reaches, and with the compiler."""
        kinds: list[Any] = []
        flatten(self.arguments, [], kinds, {})
        return repr((self.code(), kinds, self.capability, _compiler_versions()))

    def code(self) -> tuple[str, str]:
        return reach_digest(self.factory(self.variant)), source_digest(compiler.__name__)

    def compile(self) -> bytes:
        kernel = self.factory(self.variant)
        with compiling(f"{compiler.entry_name(kernel)} for the GPU"):
            return compiler.compile_image(kernel, self.arguments, self.capability)


Jobs = dict[Hashable, Job]


def images_of(jobs: Jobs, foresee: Callable[[], Jobs] = dict) -> Iterator[tuple[Hashable, Kernel, bytes]]:
    """What the driver loads for each, as soon as it is there, since the driver may take seconds over it too.

    This process compiles the first missing one, which is seldom the largest, and any that another could not. Cores
    that are then still spare take what `foresee` gives. Those that they finish are given too.
    """
    keys = {name: job.key() for name, job in jobs.items()}
    missing = [name for name in jobs if not cache.has(keys[name])]
    room = min(_spare_cores(), _MOST_PROCESSES)
    later = {name: job for name, job in foresee().items() if name not in jobs} if 0 < len(missing) <= room else {}
    keys |= {name: job.key() for name, job in later.items()}
    shared_out = [*reversed(missing[1:]), *(name for name in later if not cache.has(keys[name]))][:room]
    every = jobs | later

    def found(name: Hashable, image: bytes = b"") -> Iterator[tuple[Hashable, Kernel, bytes]]:
        job = every[name]
        if image or name in jobs or cache.has(keys[name]):
            yield name, job.factory(job.variant), cache.fetch(keys[name], lambda: image or job.compile())

    with contextlib.ExitStack() as stack:
        helpers = {name: helper for name in shared_out if (helper := _started(every[name], stack))}
        for name in [name for name in every if name not in helpers]:
            yield from found(name)
        if missing:
            gc.collect()  # numba leaves exceptions in cycles, and through their frames they hold the caller's tensors
        while helpers:
            name = _first_to_end(helpers)
            yield from found(name, helpers.pop(name).image())


class _Helper(NamedTuple):
    process: "subprocess.Popen[bytes]"
    output: IO[bytes]  # a file, since a full pipe would hold the process until this one reads

    def image(self) -> bytes:
        """Empty if it failed."""
        self.output.seek(0)
        return self.output.read() if self.process.returncode == 0 else b""


def _first_to_end(helpers: dict[Hashable, _Helper]) -> Hashable:
    with compiling("kernels for the GPU in other processes"):
        while not (ended := [name for name, helper in helpers.items() if helper.process.poll() is not None]):
            time.sleep(_POLL_SECONDS)
    return ended[0]


def _spare_cores() -> int:
    return (len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1) - 1


def _stand_in(value: Any) -> Any:
    """An array's type and rank are all that the compiler reads of it."""
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(map(_stand_in, value))
    is_array = hasattr(value, "strides") and not isinstance(value, np.generic)
    return np.empty((0,) * len(value.shape), value.dtype) if is_array else value


def _started(job: Job, stack: contextlib.ExitStack) -> _Helper | None:
    """None for a kernel that another process cannot build, such as a cell's. The process ends with the `stack`."""
    try:
        message = pickle.dumps((job._replace(arguments=_stand_in(job.arguments)), job.code()))
        environment = os.environ | dict(PYTHONPATH=os.pathsep.join(sys.path))
        command = [sys.executable, "-m", __name__, message.hex()]
        output = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115  # the stack closes it
        process = subprocess.Popen(command, stdout=output, stderr=subprocess.DEVNULL, env=environment)
        stack.enter_context(process)
        stack.callback(process.kill)
        return _Helper(process, output)
    except (pickle.PicklingError, AttributeError, TypeError, OSError):
        return None


@functools.cache
def _compiler_versions() -> tuple[Any, ...]:
    require("numba_cuda", 'backend="cuda"')
    from cuda.bindings import nvjitlink

    return importlib.metadata.version("numba-cuda"), nvjitlink.version()


def _help(message: str) -> None:
    gc.disable()
    sys.modules["scipy"] = None  # type: ignore[assignment]  # numba would import it, and no kernel needs it
    job, code = pickle.loads(bytes.fromhex(message))
    if job.code() != code:
        sys.exit("The source has changed since the calling process imported it.")
    results, sys.stdout = sys.stdout.buffer, sys.stderr
    results.write(job.compile())
    results.flush()
    os._exit(0)  # freeing the compiler's objects one by one would take seconds


if __name__ == "__main__":
    _help(sys.argv[1])
