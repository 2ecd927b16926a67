"""Compiled kernels, from the disk cache. A call's missing ones are compiled side by side.

numba's compiler holds a lock and is mostly Python, so that takes processes. Run as a module, this is one of them.
"""

import functools
import gc
import importlib.metadata
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from ..._core import cache
from ..._core.digests import reach_digest, source_digest
from ..._core.notices import compiling
from ..._core.optional import require
from ..compiler import ptx as compiler
from ..language import Kernel, KernelFactory
from .arguments import flatten

_MOST_PROCESSES = 10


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


def images_of(jobs: Jobs, foresee: Callable[[], Jobs] = dict) -> dict[Hashable, tuple[Kernel, bytes]]:
    """What the driver loads for each. This process compiles the last missing one, and any that another could not.

    Cores that are then still spare take what `foresee` gives. Those that they finish are returned too.
    """
    keys = {name: job.key() for name, job in jobs.items()}
    missing = [name for name in jobs if not cache.has(keys[name])]
    room = min(_spare_cores(), _MOST_PROCESSES)
    helpers = {name: _started(jobs[name]) for name in missing[:-1][:room]}
    later = {name: job for name, job in foresee().items() if name not in jobs} if 0 < len(missing) <= room else {}
    keys |= {name: job.key() for name, job in later.items()}
    for name in [name for name in later if not cache.has(keys[name])][: room - len(helpers)]:
        helpers[name] = _started(later[name])

    def image_of(name: Hashable) -> bytes:
        helper = helpers.get(name)
        image = helper.communicate()[0] if helper else b""
        is_made = helper and helper.returncode == 0
        if name in later and not is_made:
            return b""
        return cache.fetch(keys[name], (lambda: image) if is_made else jobs[name].compile)

    try:
        images = {name: image_of(name) for name in sorted(keys, key=helpers.__contains__)}
    finally:
        for helper in filter(None, helpers.values()):
            with helper:
                helper.kill()
    if missing:
        gc.collect()  # numba leaves exceptions in cycles, and through their frames they hold the caller's tensors
    return {name: (job.factory(job.variant), images[name]) for name, job in (jobs | later).items() if images[name]}


def _spare_cores() -> int:
    return (len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1) - 1


def _stand_in(value: Any) -> Any:
    """An array's type and rank are all that the compiler reads of it."""
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(map(_stand_in, value))
    is_array = hasattr(value, "strides") and not isinstance(value, np.generic)
    return np.empty((0,) * len(value.shape), value.dtype) if is_array else value


def _started(job: Job) -> "subprocess.Popen[bytes] | None":
    """None for a kernel that another process cannot build, such as a cell's."""
    try:
        message = pickle.dumps((job._replace(arguments=_stand_in(job.arguments)), job.code()))
        environment = os.environ | dict(PYTHONPATH=os.pathsep.join(sys.path))
        command = [sys.executable, "-m", __name__, message.hex()]
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=environment)
    except (pickle.PicklingError, AttributeError, TypeError, OSError):
        return None


@functools.cache
def _compiler_versions() -> tuple[Any, ...]:
    require("numba_cuda", 'backend="cuda"')
    from cuda.bindings import nvjitlink

    return importlib.metadata.version("numba-cuda"), nvjitlink.version()


def _help(message: str) -> None:
    job, code = pickle.loads(bytes.fromhex(message))
    if job.code() != code:
        sys.exit("The source has changed since the calling process imported it.")
    results, sys.stdout = sys.stdout.buffer, sys.stderr
    results.write(job.compile())
    results.flush()


if __name__ == "__main__":
    _help(sys.argv[1])
