"""Makes an installed flash-linear-attention call our functions.

Its own back ends can take over only a few ops whole, and each such call is hidden from torch.compile. So every name
that is bound to one of its functions is bound anew. A back end still catches the calls that reach such an op anyway.
"""

import contextlib
import functools
import pkgutil
import sys
from collections.abc import Callable
from typing import Any

from ..._core.optional import require

Function = Callable[..., Any]
_OPS = dict(
    delta_rule="chunk_delta_rule fused_recurrent_delta_rule",
    gated_delta_product="chunk_gated_delta_product",
    gated_delta_rule="chunk_gated_delta_rule fused_recurrent_gated_delta_rule",
    gdn2="chunk_gdn2 fused_recurrent_gdn2",
    generalized_delta_rule="chunk_dplr_delta_rule fused_recurrent_dplr_delta_rule",
    gla="chunk_gla fused_recurrent_gla",
    gsa="chunk_gsa fused_recurrent_gsa",
    kda="chunk_kda fused_recurrent_kda",
    rwkv7="chunk_rwkv7 fused_recurrent_rwkv7",
    simple_gla="chunk_simple_gla fused_recurrent_simple_gla",
)
_swaps: list[tuple[Function, Function]] = []  # fla's function, and what stands in for it


def patch() -> contextlib.AbstractContextManager[Any]:
    """Makes flash-linear-attention's layers and models run on our ops, short convolution and gated norm.

    They then run on a CPU too. `unpatch()` reverses it, as does leaving `with patch():`. On a release that is not
    understood, it raises `RuntimeError` and changes nothing.
    """
    undo = contextlib.ExitStack()
    if _swaps:
        return undo
    version = require("fla", "numba_rnn.compat.fla.patch").__version__
    try:
        _swaps.extend(list(_replacements()))
    except (ImportError, AttributeError) as error:
        raise RuntimeError(
            f"numba_rnn could not patch fla {version}: {error}. Nothing was changed. Release 0.6.2 is known to work, "
            "and needs Triton to be imported, even on a CPU."
        ) from error
    _register_back_end()
    _rebind({id(theirs): ours for theirs, ours in _swaps})
    undo.callback(unpatch)
    return undo


def unpatch() -> None:
    """Gives fla its own functions back, if it was patched."""
    _rebind({id(ours): theirs for theirs, ours in _swaps})
    _swaps.clear()


def _replacements() -> Any:
    from . import _modules

    package = sys.modules[__name__.rpartition(".")[0]]
    paths = {f"ops.{op}:{name}": getattr(package, name) for op, names in _OPS.items() for name in names.split()}
    paths["modules.causal_conv1d:causal_conv1d"] = _modules.causal_conv1d
    paths["modules.causal_conv1d:ShortConvolution.step"] = _modules.convolution_step
    paths["modules.norm.fused_norm_gate:rms_norm_gated"] = _modules.rms_norm_gated
    for path, ours in (paths | {f"modules.{path}": each for path, each in _modules.ON_THE_CPU.items()}).items():
        theirs = pkgutil.resolve_name(f"fla.{path}")
        yield theirs, _standing_in(theirs, ours, everywhere=path in paths)


def _standing_in(theirs: Function, ours: Function, everywhere: bool) -> Function:
    """A new function, so that `unpatch` leaves alone a name that the user has bound to ours."""

    def function(*arguments: Any, **keywords: Any) -> Any:
        is_ours = everywhere or not any([getattr(each, "is_cuda", False) for each in (*arguments, *keywords.values())])
        return (ours if is_ours else theirs)(*arguments, **keywords)

    return functools.update_wrapper(function, ours if everywhere else theirs, updated=())


def _rebind(replacements: dict[int, Function]) -> None:
    """In every module, and within fla's own in their classes and their tables."""
    for name, module in list(sys.modules.items()):
        names = getattr(module, "__dict__", {})
        inner: list[Any] = (
            [each for each in names.values() if type(each) is dict or isinstance(each, type)]
            if name[:4] == "fla."
            else []
        )
        for owner in (names, *inner):
            for key, value in list((vars(owner) if isinstance(owner, type) else owner).items()):
                if id(value) in replacements and isinstance(owner, type):
                    setattr(owner, key, replacements[id(value)])
                elif id(value) in replacements:
                    owner[key] = replacements[id(value)]


@functools.cache
def _register_back_end() -> None:
    backends = require("fla.backends", "numba_rnn.compat.fla.patch")
    for theirs, ours in _swaps:
        if ours.__name__ in ("chunk_gated_delta_rule", "chunk_kda"):
            backends.register(theirs, priority=-1, verifier=lambda *_, **__: (bool(_swaps), "it is unpatched"))(ours)
