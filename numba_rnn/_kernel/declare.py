"""Makes a user's two functions an op: differentiable in torch, traceable by torch.compile, and known to `vjp`."""

import collections
import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._core.checks import Spec, as_flag, as_number
from .._core.dtypes import COMPLEX, REAL
from .._core.op import OPS, Call, Op, public
from .._runtime.dispatch import call

_RESERVED = {"cu_seqlens", "lengths", "reverse", "backend", "save"}  # the registered op has these parameters already


class _BackEnd(NamedTuple):
    """Calls the user's functions as `execute` calls an op's modules."""

    run: Callable[..., None]
    differentiate: Callable[..., None]
    outputs: Any

    def forward(self, inputs: Any, _: Any, options: Any, outputs: Any, saved: Any, acc_dtype: str, device: Any) -> None:
        with _current(device):
            self.run(inputs, self.outputs(*outputs), **options._asdict())

    def backward(
        self, inputs: Any, _: Any, options: Any, kept: Any, cotangents: Any, gradients: Any, acc_dtype: str, device: Any
    ) -> None:
        with _current(device) as library:
            given = [library.zeros_like(y) if d_y is None else d_y for y, d_y in zip(kept, cotangents, strict=True)]
            self.differentiate(inputs, self.outputs(*kept), self.outputs(*given), gradients, **options._asdict())


@contextlib.contextmanager
def _current(device: Any) -> Iterator[Any]:
    """Gives the array library. On a GPU, CuPy then works on the caller's device and stream."""
    if not hasattr(device, "stream"):
        yield np
        return
    cupy = sys.modules["cupy"]
    with cupy.cuda.Device(device.index), cupy.cuda.Stream.from_external(_Stream(device.stream)):
        yield cupy


class _Stream(NamedTuple):
    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


def _option(name: str, kind: type, value: Any) -> Any:
    if kind is bool:
        return as_flag(name, value)
    if kind is float:
        return as_number(name, value)
    if not isinstance(value, kind):
        raise TypeError(f"{name} is {value!r}; expected {'an integer' if kind is int else 'a string'}")
    return value


def _tuple_of(name: str, parameters: Sequence[inspect.Parameter]) -> Any:
    defaults = [each.default for each in parameters if each.default is not each.empty]
    return collections.namedtuple(name, [each.name for each in parameters], defaults=defaults)


def _parameters(layout: Callable[..., Any]) -> tuple[Any, Any]:
    """The classes of the op's inputs and of its options."""
    every = list(inspect.signature(layout).parameters.values())
    arrays = [each for each in every if each.kind is each.POSITIONAL_OR_KEYWORD]
    settings = [each for each in every if each.kind is each.KEYWORD_ONLY]
    for each in every:
        is_array = each in arrays and (each.default is each.empty or (each.default is None and each is not every[0]))
        if not (is_array or (each in settings and type(each.default) in (bool, int, float, str))):
            raise TypeError(
                f"{layout.__name__} has the parameter {each}; expected arrays, of which later ones may default to "
                "None, and then keyword-only options that default to a bool, an int, a float or a string"
            )
        if each.name in _RESERVED:
            raise ValueError(f"{layout.__name__} has a parameter named {each.name}, which is taken; expected another")
    if not arrays:
        raise TypeError(f"{layout.__name__} takes no array; expected at least one")
    options = _tuple_of("Options", settings)
    options.__annotations__ = {each.name: type(each.default) for each in settings}
    return _tuple_of("Inputs", arrays), options


def _unused(name: str) -> str:
    """A notebook's cell may declare an op again, while the earlier one is still in use."""
    return (
        _unused(f"{name}_")
        if name in OPS or f"{name}_backward" in OPS or name.removesuffix("_backward") in OPS
        else name
    )


def op(
    *, forward: Callable[..., None], backward: Callable[..., None], outputs: Sequence[str] = ("output",)
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Declares an op on NumPy, CuPy and torch arrays. The decorated function gives its signature and its checks.

    That function is called with a `Spec` (`shape` and `dtype`) for each array, and returns a `Spec` for each of
    `outputs`. The other two are given NumPy or CuPy arrays in named tuples, and fill what was allocated for them:

        forward(inputs, outputs, **options)
        backward(inputs, outputs, cotangents, gradients, **options)
    """
    results: Any = collections.namedtuple("Outputs", outputs)  # type: ignore[misc]
    single = len(outputs) == 1

    def declare(describe: Callable[..., Any]) -> Callable[..., Any]:
        inputs, options = _parameters(describe)
        names = inputs._fields
        kinds = options.__annotations__

        def layout(specs: Any, _: Any, settings: Any) -> tuple[tuple[Spec, ...], tuple[Spec, ...]]:
            found = describe(*specs, **settings._asdict())
            found = tuple(found) if type(found) in (tuple, list) else (found,)
            if len(found) != len(outputs) or not all(isinstance(each, Spec) for each in found):
                raise TypeError(f"{describe.__name__} returned {found!r}; expected a Spec for each of {tuple(outputs)}")
            return tuple(each._replace(shape=tuple(each.shape)) for each in found), ()

        declared = Op(
            name=_unused(describe.__name__),
            package=_BackEnd(forward, backward, results),
            inputs=inputs,
            optional=tuple(inputs._field_defaults),
            options=options,
            outputs=tuple(outputs),
            saved=(),
            extent=lambda *_: (1, 1),
            layout=layout,
            gradients=lambda specs, _: [each if each and each.dtype in REAL + COMPLEX else None for each in specs],
            kept_outputs=len(outputs),
        )

        @functools.wraps(describe)
        def function(*arrays: Any, **keywords: Any) -> Any:
            for name in keywords:
                if name not in names and name not in kinds:
                    raise TypeError(f"{describe.__name__} was given {name}; expected any of {(*names, *kinds)}")
            given = inputs(*arrays, **{name: value for name, value in keywords.items() if name in names})
            settings = {name: _option(name, kinds[name], value) for name, value in keywords.items() if name in kinds}
            found = call(Call(declared, given, None, None, False, options(**settings), None))
            return found[0] if single else tuple(found)

        return public(function)

    return declare
