"""Replaces private functions of transformers' modelling code, after checking that they are the ones expected."""

import contextlib
import importlib
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from .._core.optional import require
from ._transformers_functions import MAKERS, declined, mixer_forward
from ._transformers_packing import CAUSAL_MASK, scoped, with_positions

_OLDEST, _FIRST_UNKNOWN = (5, 17), (6, 0)
_DEFINITION = re.compile(rb"^def (%s)\(" % "|".join(MAKERS).encode(), re.MULTILINE)
_originals: dict[tuple[Any, str], Any] = {}
_families: dict[str, tuple[str, ...]] = {}


def patch() -> contextlib.AbstractContextManager[Any]:
    """Makes every model with a Mamba scan, a delta rule or a causal convolution use ours, be it made yet or not.

    `patched()` lists them. `unpatch()` reverses it, as does leaving `with patch():`. On a release of transformers that
    is not understood, it raises `RuntimeError` and changes nothing.
    """
    undo = contextlib.ExitStack()
    if _originals:
        return undo
    transformers = require("transformers", "numba_rnn.compat.transformers")
    version = transformers.__version__
    if not _OLDEST <= tuple(map(int, re.findall(r"\d+", version)[:2])) < _FIRST_UNKNOWN:
        raise _not_understood(version, "it is not a release of version 5 from 5.17 on")

    families = dict(_defining(transformers))
    replacements = {
        key: ours for module, names in families.items() for key, ours in _replacements(module, names, version)
    }
    if not any("mamba_selective_scan" in names for names in families.values()):
        raise _not_understood(version, "none of its models defines mamba_selective_scan")
    for (owner, name), ours in replacements.items():
        _originals[owner, name] = getattr(owner, name)
        setattr(owner, name, ours)
    _families.update({module.__name__.split(".")[-2]: names for module, names in families.items()})
    undo.callback(unpatch)
    return undo


def patched() -> dict[str, tuple[str, ...]]:
    """Each family of models that is patched now, and the functions of its own that were replaced."""
    return dict(_families)


def unpatch() -> None:
    """Gives transformers its own functions back, if it was patched."""
    _families.clear()
    while _originals:
        (owner, name), original = _originals.popitem()
        setattr(owner, name, original)


def _defining(transformers: Any) -> Iterator[tuple[ModuleType, tuple[str, ...]]]:
    """Reads the sources, since importing every model would take minutes."""
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        if names := tuple(name.decode() for name in _DEFINITION.findall(path.read_bytes())):
            with contextlib.suppress(ImportError):  # a family that cannot be imported cannot be used either
                yield importlib.import_module(f"transformers.models.{path.parent.name}.{path.stem}"), names


def _replacements(module: ModuleType, names: tuple[str, ...], version: str) -> Iterator[tuple[tuple[Any, str], Any]]:
    for name in names:
        theirs = getattr(module, name, None)
        if not callable(theirs):
            raise _not_understood(version, f"it has no {module.__name__}.{name}")
        ours = MAKERS[name](theirs)
        if MAKERS[name] is not declined and _parameters(theirs) != _parameters(ours):
            raise _not_understood(version, f"{module.__name__}.{name} has other parameters than expected")
        yield (module, name), ours

    if hasattr(module, CAUSAL_MASK):
        yield (module, CAUSAL_MASK), with_positions(getattr(module, CAUSAL_MASK))
    for name, layer in vars(module).items():
        if isinstance(layer, type) and layer.__module__ == module.__name__ and "forward" in vars(layer):
            forward = layer.forward  # type: ignore[attr-defined]
            if "mamba_selective_scan" in names and name.endswith("Mixer"):
                forward = mixer_forward(forward, "mamba_scan_forward" not in names)
            if any(each.kind is each.VAR_KEYWORD for each in inspect.signature(forward).parameters.values()):
                yield (layer, "forward"), scoped(forward, is_model=hasattr(layer, "from_pretrained"))


def _parameters(function: Any) -> list[str]:
    """Where the package `kernels` is installed, transformers turns its functions into modules. 5.17 has no dilation."""
    return [
        name
        for name in inspect.signature(getattr(type(function), "forward", function)).parameters
        if name not in ("self", "dilation")
    ]


def _not_understood(version: str, reason: str) -> RuntimeError:
    return RuntimeError(
        f"numba_rnn does not understand transformers {version}: {reason}. Nothing was changed. "
        "Releases 5.17 and 5.27 are known to work."
    )
