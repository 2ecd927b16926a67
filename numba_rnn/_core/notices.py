"""Tells the user why a first call is slow."""

import contextlib
import logging
import sys
import threading
from collections.abc import Iterator

PATIENCE_SECONDS = 2.0


@contextlib.contextmanager
def compiling(what: str) -> Iterator[None]:
    """Logs once if the body lasts long. Where someone is waiting it is a warning, which `logging` shows by default."""
    is_watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    level = logging.WARNING if is_watched else logging.INFO
    message = f"numba_rnn is compiling {what}. The result is cached on disk for later runs."
    timer = threading.Timer(PATIENCE_SECONDS, logging.getLogger("numba_rnn").log, (level, message))
    with contextlib.suppress(RuntimeError):  # no thread can start once the interpreter is shutting down
        timer.start()
    try:
        yield
    finally:
        timer.cancel()
