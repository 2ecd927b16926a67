"""Spreads tasks over threads.

numba's own `parallel=True` compiles several times slower, and of its thread pools one aborts when two threads call
at once and another after a fork. Kernels that release the GIL, on a pool of Python threads, have neither fault.
"""

import contextlib
import functools
import os
from collections.abc import Callable
from concurrent import futures
from typing import Any

from numba import config

_BATCHES_PER_THREAD = 4  # enough to even out tasks of unequal size
_WORK_PER_THREAD = 100_000  # in elements; waking a thread for less does not pay


@functools.cache
def _pool() -> "futures.ThreadPoolExecutor":
    """The class is looked up this late because importing it, too, fails after the main thread has ended."""
    return futures.ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="numba_rnn")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


class Threads:
    def __init__(self, count: int | None) -> None:
        self.count = count or config.NUMBA_NUM_THREADS

    def run(self, kernel: Callable[..., None], tasks: int, work: int, *arguments: Any) -> None:
        """Calls `kernel(first, end, *arguments)` on ranges that cover `tasks` independent tasks."""
        threads = min(self.count, tasks, work // _WORK_PER_THREAD)
        if threads <= 1:
            kernel(0, tasks, *arguments)
            return
        batches = min(tasks, threads * _BATCHES_PER_THREAD)
        waiting = iter(range(batches))

        def drain() -> None:
            for batch in waiting:
                kernel(tasks * batch // batches, tasks * (batch + 1) // batches, *arguments)

        helpers = []
        with contextlib.suppress(RuntimeError):  # once the main thread has ended, pools take no more work
            for _ in range(threads - 1):
                helpers.append(_pool().submit(drain))
        drain()
        for helper in helpers:
            if not helper.cancel():
                helper.result()
