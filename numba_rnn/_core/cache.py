"""The disk cache of compiled code."""

import hashlib
import os
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

_CHECKSUM_BYTES = 32


def directory() -> Path:
    chosen = os.environ.get("NUMBA_RNN_CACHE_DIR")
    return Path(chosen or Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "numba_rnn")


def _path(key: str) -> Path:
    return directory() / f"{hashlib.sha256(key.encode()).hexdigest()}.bin"


def has(key: str) -> bool:
    return os.path.exists(_path(key))


def fetch(key: str, build: Callable[[], bytes]) -> bytes:
    """What `build` gave for `key`, in this process or another.

    An entry appears by an atomic rename, so processes need no lock; at worst two of them build the same thing.
    One that fails its checksum is built again.
    """
    path = _path(key)
    try:
        stored = path.read_bytes()
    except OSError:
        stored = b""
    content = stored[_CHECKSUM_BYTES:]
    if hashlib.sha256(content).digest() == stored[:_CHECKSUM_BYTES]:
        return content

    content = build()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.write_bytes(hashlib.sha256(content).digest() + content)
            draft.replace(path)
    except OSError as error:
        warnings.warn(
            f"numba_rnn cannot write to {path.parent} ({error.strerror}), so every process will compile its kernels "
            "again. Set NUMBA_RNN_CACHE_DIR to a folder that it can write to.",
            stacklevel=1,
        )
    return content
