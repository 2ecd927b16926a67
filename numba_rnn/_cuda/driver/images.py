"""Compiled kernels, from the disk cache. A call's missing ones are compiled side by side.

numba's compiler holds a lock and is mostly Python, so that takes processes. Run as a module, this is one of them.
"""

import functools
import importlib.metadata
import os
import pickle
import subprocess
import sys
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._core import cache
from ..._core.digests import reach_digest, source_digest
from ..._core.notices import compiling
from ..._core.optional import require
from ..compiler import ptx as compiler
from ..language import KernelFactory
from .arguments import flatten

_MOST_PROCESSES = 6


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


def images_of(jobs: Sequence[Job]) -> list[bytes]:
    """What the driver loads for each. This process compiles the last missing one, and any that another could not."""
    keys = [job.key() for job in jobs]
    missing = [i for i, key in enumerate(keys) if not cache.has(key)]
    helpers = {i: _started(jobs[i]) for i in missing[:-1][: min(_spare_cores(), _MOST_PROCESSES)]}

    def build(i: int) -> bytes:
        helper = helpers.get(i)
        image = helper.communicate()[0] if helper else b""
        return image if helper and helper.returncode == 0 else jobs[i].compile()

    try:
        order = sorted(range(len(jobs)), key=helpers.__contains__)
        images = {i: cache.fetch(keys[i], functools.partial(build, i)) for i in order}
    finally:
        for helper in filter(None, helpers.values()):
            with helper:
                helper.kill()
    return [images[i] for i in range(len(jobs))]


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
