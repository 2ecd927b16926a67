"""Checks the values of `cu_seqlens` and `lengths`, and brings them to the arrays' device."""

import functools
import weakref
from typing import Any

from .._core.sequences import check_values
from . import caches
from .libraries import ArrayLibrary, GpuLibrary


def on_device(cu_seqlens: Any, lengths: Any, library: ArrayLibrary, time: int, check: bool) -> tuple[Any, Any]:
    return (
        None if cu_seqlens is None else _on_device("cu_seqlens", cu_seqlens, library, time, check),
        None if lengths is None else _on_device("lengths", lengths, library, time, check),
    )


def _on_device(name: str, array: Any, library: ArrayLibrary, time: int, check: bool) -> Any:
    if library.on_host(array):
        if check:
            check_values(name, library.to_host(array), time)
        if not isinstance(library, GpuLibrary):
            return array
        if library.capturing():
            raise ValueError(f"{name} is on the host during CUDA graph capture; expected it on the arrays' device")
        return library.upload(array)
    if check and isinstance(library, GpuLibrary):
        check_once(name, array, library, time)
    return array


def check_once(name: str, array: Any, library: GpuLibrary, time: int) -> None:
    """Reading a GPU's array makes the host wait, so it is done once for each change, and never under graph capture."""
    key = id(array)
    stamp = name, time, library.version(array)
    known = caches.checked_boundaries.get(key)
    if (known is None or known[1] != stamp) and not library.capturing():
        check_values(name, library.to_host(array), time)
        forget = functools.partial(caches.checked_boundaries.pop, key)
        caches.checked_boundaries.remember(key, (weakref.ref(array, forget), stamp))
