"""Replaces private functions of transformers' modelling code, after checking that they are the ones expected."""

import contextlib
import importlib
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from ..._core.optional import require
from ._functions import MAKERS, declined, mixer_forward
from ._mixers import attributes_read, description_of, known_children, whole_mixer
from ._other_recurrences import METHODS
from ._packing import CAUSAL_MASK, scoped, with_positions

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
    whole = {module: _whole_layers(module) for module in families}
    replacements = {
        key: ours
        for module, names in families.items()
        for key, ours in _replacements(module, names, whole[module], version)
    }
    if not any("mamba_selective_scan" in names for names in families.values()):
        raise _not_understood(version, "none of its models defines mamba_selective_scan")
    for (owner, name), ours in replacements.items():
        _originals[owner, name] = getattr(owner, name)
        setattr(owner, name, ours)
    _families.update({_family_of(module): (*whole[module], *names) for module, names in families.items()})
    undo.callback(unpatch)
    return undo


def patched() -> dict[str, tuple[str, ...]]:
    """Each family that is patched now: the classes that run whole on our path, and then the functions replaced."""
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
        names = tuple(name.decode() for name in _DEFINITION.findall(path.read_bytes()))
        if names or path.parent.name in METHODS:
            with contextlib.suppress(ImportError):  # a family that cannot be imported cannot be used either
                yield importlib.import_module(f"transformers.models.{path.parent.name}.{path.stem}"), names


def _family_of(module: ModuleType) -> str:
    return module.__name__.split(".")[-2]


def _layers_of(module: ModuleType) -> dict[str, Any]:
    classes = {name: each for name, each in vars(module).items() if isinstance(each, type)}
    return {
        name: each for name, each in classes.items() if each.__module__ == module.__name__ and "forward" in vars(each)
    }


def _whole_layers(module: ModuleType) -> dict[str, tuple[str, Any]]:
    """For each class that is recognised: the name of a method, and what replaces it."""
    layers = _layers_of(module)
    if _family_of(module) in METHODS:
        name, method, make, reads = METHODS[_family_of(module)]
        theirs: Any = getattr(layers.get(name), method, None)
        is_known = theirs and attributes_read(theirs) <= set(reads.split())
        return {name: (method, make(theirs))} if is_known and _parameters(theirs) == _parameters(make(theirs)) else {}
    # Reading a source is slow, so only that of a class with a convolution is read.
    mixers = [name for name, each in layers.items() if "conv1d" in inspect.unwrap(each.forward).__code__.co_names]
    known = known_children(module)
    return {
        name: ("forward", whole_mixer(layers[name].forward, describe, known))
        for name in mixers
        if (describe := description_of(layers[name].forward))
    }


def _replacements(
    module: ModuleType, names: tuple[str, ...], whole: dict[str, tuple[str, Any]], version: str
) -> Iterator[tuple[tuple[Any, str], Any]]:
    """A later one takes the place of an earlier one of the same name."""
    yield from (((getattr(module, name), method), ours) for name, (method, ours) in whole.items())
    if _family_of(module) in ("recurrent_gemma", "xlstm"):  # their layers are given no boundaries of packed samples
        return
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
    for name, layer in _layers_of(module).items():
        forward = whole[name][1] if name in whole else layer.forward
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
