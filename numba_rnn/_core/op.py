"""How an op declares itself, once, for every array library and back end."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from .checks import Spec
from .sequences import Sequences

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True, eq=False)
class Op:
    """An op's contract.

    `package` names the package that holds the modules `cuda` (which the emulator runs too), `cpu` and `reference`.
    They are imported on first use. Each works on NumPy or CuPy arrays, and fills arrays that were allocated for it:

        forward(inputs, sequences, options, outputs, saved, acc_dtype, device)
        backward(inputs, sequences, options, saved, cotangents, gradients, acc_dtype, device)

    `acc_dtype` is the working type. `saved` holds None where no gradient is wanted, and a cotangent of None is zeros.
    With `lengths`, outputs and gradients arrive zeroed, so padding needs no writing. What `cuda` launches must follow
    from the arrays' shapes, types, strides and alignment alone, since later calls replay it.

    For a user's op, `package` is one object that serves every device, and nothing is replayed.
    """

    name: str
    package: Any
    inputs: Any  # a named tuple's class: the differentiable arrays
    optional: tuple[str, ...]  # those that may be None
    options: Any  # a named tuple's class, of bools, ints, floats and strings
    outputs: tuple[str, ...]
    saved: tuple[str, ...]  # what forward keeps for backward, beside the inputs
    extent: Callable[[Any, Any], tuple[int, int]]  # batch and time, from the inputs' specs and the options
    layout: Callable[[Any, Sequences, Any], tuple[tuple[Spec, ...], tuple[Spec, ...]]]  # checks; outputs and saved
    gradients: Callable[[Any, Any], Any] = lambda inputs, options: inputs  # their specs, from backward's inputs
    public_name: str = ""  # for messages, if it is not `name`
    timed_outputs: int = 1  # how many of `outputs` come before the state's parts
    saved_has_gaps: bool = False  # entries that are never written, which a registered op must not return as garbage
    internal: bool = False  # if so, it is only ever given to `execute`, and torch never sees it
    kept_outputs: int = 0  # how many of them backward is given too, after `saved`
    flops: Callable[[Any, Any], int] = lambda shapes, options: 2 * math.prod(shapes[0])  # of the forward pass
    constants: tuple[str, ...] = ()  # the inputs that have no gradient
    # Two ways for an op to let go of its first input. Backward is given the first output in its place;
    reads_output: bool = False
    # or the op is linear in it, and this gives the call, less its input, that takes the cotangent to the gradient.
    transposed: "Callable[[Call], Call] | None" = None
    # For an op that can do so only in some calls: from the call and its first output, what torch keeps in that place.
    stand_in: "Callable[[Call, Any], Any] | None" = None

    def __post_init__(self) -> None:
        if self.internal:
            return
        for listener in ON_DECLARED:
            listener(self)
        OPS[self.name] = self  # last, so that an op that fails here does not fail every later import


class Call(NamedTuple):
    """An op with its arguments."""

    op: Op
    inputs: Any
    cu_seqlens: Any
    lengths: Any
    reverse: bool
    options: Any
    backend: str | None

    def on(self, *inputs: Any) -> "Call":
        return self._replace(inputs=self.op.inputs(*inputs))

    def for_backward(self, outputs: Sequence[Any]) -> "Call":
        """What must be kept of this call to differentiate it."""
        if self.op.transposed:
            return self.op.transposed(self).on(None)
        return self.on(outputs[0], *self.inputs[1:]) if self.op.reads_output else self


OPS: dict[str, Op] = {}
ON_DECLARED: list[Callable[[Op], None]] = []
PUBLIC: list[Callable[..., Any]] = []  # functions, and classes whose objects are such functions


def public(function: Function) -> Function:
    """Marks a function that makes one `Call` on its own arguments, so that `vjp` can differentiate it."""
    PUBLIC.append(function)
    return function
