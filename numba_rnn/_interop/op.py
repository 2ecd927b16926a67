"""How an op declares itself, once, for every array library and back end."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from .checks import Spec
from .sequences import Sequences

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True, eq=False)
class Op:
    """An op's contract.

    `package` holds the modules `cuda` (which the emulator runs too), `cpu` and `reference`, imported on first use.
    Each works on NumPy or CuPy arrays, and fills arrays that were allocated for it:

        forward(inputs, sequences, options, outputs, saved, number, machine)
        backward(inputs, sequences, options, saved, cotangents, gradients, number, machine)

    `number` is the working type. `saved` holds None where no gradient is wanted, and a cotangent of None is zeros.
    With `lengths`, outputs and gradients arrive zeroed, so padding needs no writing. What `cuda` launches must follow
    from the arrays' shapes, types and strides alone, since later calls replay it.
    """

    name: str
    package: str
    inputs: Any  # a named tuple's class: the differentiable arrays
    optional: tuple[str, ...]  # those that may be None
    options: Any  # a named tuple's class, of bools, floats and strings
    outputs: tuple[str, ...]
    saved: tuple[str, ...]  # what forward keeps for backward, beside the inputs
    extent: Callable[[Any], tuple[int, int]]  # batch and time, from the inputs' specs
    layout: Callable[[Any, Sequences, Any], tuple[tuple[Spec, ...], tuple[Spec, ...]]]  # checks; outputs and saved

    def __post_init__(self) -> None:
        OPS[self.name] = self


class Call(NamedTuple):
    """An op with its arguments."""

    op: Op
    inputs: Any
    cu_seqlens: Any
    lengths: Any
    reverse: bool
    options: Any
    backend: str | None


OPS: dict[str, Op] = {}
PUBLIC: list[Callable[..., Any]] = []


def public(function: Function) -> Function:
    """Marks a function that makes one `Call` on its own arguments, so that `vjp` can differentiate it."""
    PUBLIC.append(function)
    return function
