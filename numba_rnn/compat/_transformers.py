"""Replaces private functions of transformers' modelling code, after checking that they are the ones expected."""

import contextlib
import importlib
import inspect
import re
from types import ModuleType
from typing import Any

from torch import Tensor

from .._core.optional import require
from ._mamba import selective_scan_fn, selective_state_update

_MODULES = "transformers.models.mamba.modeling_mamba", "transformers.models.falcon_mamba.modeling_falcon_mamba"
_OLDEST, _FIRST_UNKNOWN = (5, 17), (6, 0)
_originals: dict[tuple[ModuleType, str], Any] = {}


def mamba_selective_scan(
    hidden_states: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None = None,
    z: Tensor | None = None, delta_bias: Tensor | None = None, delta_softplus: bool = False,
    return_last_state: bool = False, use_mambapy: bool = False, use_associative_scan: bool = False, **kwargs: Any,
) -> Any:  # fmt: skip
    _refuse_packing(kwargs)
    return selective_scan_fn(hidden_states, dt, A, B, C, D, z, delta_bias, delta_softplus, return_last_state)


def mamba_selective_state_update(
    state: Tensor, hidden_states: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None = None,
    dt_bias: Tensor | None = None, dt_softplus: bool = False, z: Tensor | None = None, **kwargs: Any,
) -> Tensor:  # fmt: skip
    _refuse_packing(kwargs)
    return selective_state_update(state, hidden_states, dt, A, B, C, D, z, dt_bias, dt_softplus)


def mamba_inner_fn(*args: Any, **kwargs: Any) -> None:
    """None sends the model on to the two functions above, even where mamba-ssm is installed."""


def _refuse_packing(keywords: dict[str, Any]) -> None:
    for name in ("cu_seqlens", "seq_idx"):
        if keywords.get(name) is not None:
            raise ValueError(
                f"{name} was given, but the patched scan cannot keep packed sequences apart; expected None"
            )


def patch() -> contextlib.AbstractContextManager[Any]:
    """Makes every Mamba and FalconMamba model, whether it exists yet or not, use numba_rnn's selective scan.

    `unpatch()` reverses it, as does leaving `with patch():`. On a release of transformers that is not understood, it
    raises `RuntimeError` and changes nothing.
    """
    undo = contextlib.ExitStack()
    if _originals:
        return undo
    version = require("transformers", "numba_rnn.compat.transformers").__version__
    if not _OLDEST <= tuple(map(int, re.findall(r"\d+", version)[:2])) < _FIRST_UNKNOWN:
        raise _not_understood(version, "it is not a release of version 5 from 5.17 on")
    modules = [importlib.import_module(name) for name in _MODULES]
    scans = (mamba_selective_scan, mamba_selective_state_update)
    for module in modules:
        for ours in scans:
            theirs = getattr(module, ours.__name__, None)
            name = f"{module.__name__}.{ours.__name__}"
            if not callable(theirs):
                raise _not_understood(version, f"it has no {name}")
            if _parameters(theirs) != _parameters(ours):
                raise _not_understood(version, f"{name} has other parameters than expected")

    for module in modules:
        for function in (*scans, mamba_inner_fn):
            if hasattr(module, function.__name__):
                _originals[module, function.__name__] = getattr(module, function.__name__)
                setattr(module, function.__name__, function)
    undo.callback(unpatch)
    return undo


def unpatch() -> None:
    """Gives transformers its own functions back, if it was patched."""
    while _originals:
        (module, name), original = _originals.popitem()
        setattr(module, name, original)


def _parameters(function: Any) -> list[str]:
    """Where the package `kernels` is installed, transformers turns its functions into modules."""
    return [
        name for name in inspect.signature(getattr(type(function), "forward", function)).parameters if name != "self"
    ]


def _not_understood(version: str, reason: str) -> RuntimeError:
    return RuntimeError(
        f"numba_rnn does not understand transformers {version}: {reason}. Nothing was changed. "
        "Releases 5.17 and 5.27 are known to work."
    )
