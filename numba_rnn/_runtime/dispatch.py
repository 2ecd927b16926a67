"""Sends a call to the library that its arrays belong to."""

from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from .._core.checks import as_flag, as_integers, check_choice
from .._core.op import Call
from . import execute
from .libraries import ArrayLibrary, CuPyLibrary, NumPyLibrary, is_from, refuse_stranger, whereabouts

BACKENDS = (None, "cuda", "cpu", "reference", "emulator")


class Recorded(NamedTuple):
    """What a pullback needs."""

    call: Call
    library: ArrayLibrary
    outputs: list[Any]
    saved: list[Any]
    naming: Any = None  # for a function whose arguments are not its op's: `cotangents` and `gradients` translate


# While `vjp` runs an op, a list that receives its call.
tape: ContextVar[list[Recorded] | None] = ContextVar("tape", default=None)


def call(request: Call) -> list[Any]:
    """The op's outputs. torch.compile traces this function, so the path of a tensor must stay plain."""
    check_choice("backend", request.backend, BACKENDS)
    if not isinstance(request.reverse, bool):
        request = request._replace(reverse=as_flag("reverse", request.reverse))
    if hasattr(request.inputs[0], "requires_grad"):
        from .torch import bridge

        return bridge.call(request)

    library = _library_of(request)
    request = request._replace(
        cu_seqlens=_boundaries("cu_seqlens", request.cu_seqlens, request),
        lengths=_boundaries("lengths", request.lengths, request),
    )
    recorded = tape.get()
    outputs, saved = execute.forward(request, library, save=recorded is not None)
    if recorded is not None:
        recorded.append(Recorded(request, library, outputs, saved))
    return outputs


def _library_of(request: Call) -> ArrayLibrary:
    names, first = request.inputs._fields, request.inputs[0]
    if not (isinstance(first, np.ndarray) or is_from("cupy", "ndarray", first)):
        raise TypeError(f"{names[0]} is {whereabouts(first)}; expected a NumPy array, a CuPy array or a torch tensor")
    if is_from("numpy.ma", "MaskedArray", first):
        raise TypeError(
            f"{names[0]} is a masked array, whose mask would be lost; expected a plain one, as from .filled()"
        )
    home = whereabouts(first)
    for name, array in zip(names, request.inputs, strict=True):
        if not (array is None and name in request.op.optional) and whereabouts(array) != home:
            refuse_stranger(name, array, names[0], first)
    return NumPyLibrary() if isinstance(first, np.ndarray) else CuPyLibrary(first.device.id)


def _boundaries(name: str, value: Any, request: Call) -> Any:
    if isinstance(value, (list, tuple)):  # torch 2.9 cannot trace `list | tuple`
        return np.array(as_integers(name, value), np.int64)
    if whereabouts(value) == "a NumPy array":
        return value.copy()  # a pullback may use it long after
    if value is not None and whereabouts(value) != whereabouts(request.inputs[0]):
        refuse_stranger(name, value, request.inputs._fields[0], request.inputs[0])
    return value
