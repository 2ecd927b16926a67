"""A traced array's type. All floating types are the working type in a step, so only its kind can change."""

from typing import Any

import numpy as np

from . import shaping
from .formulas import as_real, truncate
from .graph import Shape
from .traced import BOOLEAN, FLOATING, INTEGER, NUMPY, Traced, kind_of

# The words in the names of torch's types, old ones such as `LongTensor` too, and of NumPy's.
_WORDS = {
    BOOLEAN: ("bool",),
    INTEGER: ("int", "long", "short", "char", "byte"),
    FLOATING: ("float", "double", "half"),
}


def converted(x: Traced, kind: str) -> Traced:
    if kind == x.kind:
        return x
    if kind == BOOLEAN:
        return x != 0
    real = truncate(x) if x.kind == FLOATING else as_real(x)
    return real.as_integer() if kind == INTEGER else real


def _kind_named(x: Traced, *arguments: Any) -> str:
    """By whichever argument is a type or has one. If none does, it is the kind of `x`."""
    for each in arguments:
        if isinstance(each, Traced):
            return each.kind
        if each is not None and not isinstance(each, bool):
            name = np.dtype(each).name if x.tracer.names is NUMPY else str(getattr(each, "dtype", each)).lower()
            for kind, words in _WORDS.items():
                if any([word in name for word in words]):
                    return kind
    return x.kind


def to(x: Any, *arguments: Any, **keywords: Any) -> Any:
    if not isinstance(x, Traced):  # as in `weight.type_as(h)`
        return x.to(arguments[0].device, arguments[0].dtype)
    return converted(x, _kind_named(x, *arguments, *keywords.values()))


def filled(like: Traced, shape: Shape, value: Any, dtype: Any = None) -> Traced:
    return converted(shaping.filled(like, shape, value), _kind_named(like, dtype))


def keeping_kind(x: Any, result: Traced) -> Traced:
    """For a function that puts numbers into `x`."""
    return converted(result, kind_of(x))
