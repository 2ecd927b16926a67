"""The body of a user's loop, as fused kernels.

`arguments` traces the step. `planning` gives each recurrence in it one of the `forms`, and so makes a `program`, which
`execution` runs on either device.
"""

from collections.abc import Callable
from typing import Any

from ..._core.op import Call, public
from ..._runtime.dispatch import call, tape
from ..._steps.graph import is_compiling, known_when_compiling
from . import arguments, defining_loop
from .arguments import Layout
from .contract import op_of
from .dtypes import dtype_name, returned
from .explanation import explanation
from .naming import Naming
from .program import Options


@public
def scan(
    step: Callable[..., Any],
    state: Any,
    *inputs: Any,
    parameters: dict[str, Any] | None = None,
    cu_seqlens: Any = None,
    lengths: Any = None,
    reverse: bool = False,
    algorithm: str = "auto",
    backend: str | None = None,
) -> tuple[Any, Any]:
    """Runs this loop, and returns the outputs stacked along axis 1, and the last state.

        for t in range(time):
            output, state = step(state, *(x[:, t] for x in inputs))

    Args:
        step: the loop's body, in torch's or NumPy's spelling. What it closes over gets gradients too.
        state: an array, or a tuple of arrays, of (seqs, ...). A first axis of 1 broadcasts. It may be None.
        inputs: each (batch, time, ...), of any type. A batch or time axis of 1 broadcasts.
        parameters: arrays by name, which the step takes as keywords. `vjp` gives their gradients.
        cu_seqlens: for packed sequences, their `seqs + 1` boundaries along time; `batch` is then 1.
        lengths: for padded sequences, (batch,). Padding affects nothing, and its outputs and gradients are 0.
        reverse: runs each sequence from its last step to its first.
        algorithm: "sequential", "parallel" or "chunked" forces that one, and raises if the step lacks its form.
        backend: "cuda", "cpu", "reference" or "emulator", or "loop" for the loop itself. None follows the arrays.

    >>> import numpy as np
    >>> y, h = scan(lambda h, x: (h, h / 2 + x), np.zeros((1, 1)), np.ones((1, 3, 1)), backend="reference")
    >>> y.ravel().tolist(), h.item()
    ([0.0, 1.0, 1.5], 1.75)
    """
    checked = arguments.checked(
        step, state, inputs, parameters, Layout(cu_seqlens, lengths, reverse), algorithm, backend
    )
    if backend == "loop" and checked.time > 0:
        if algorithm in ("parallel", "chunked"):
            explain(step, state, *inputs, parameters=parameters, cu_seqlens=cu_seqlens, algorithm=algorithm)
        return defining_loop.run(step, *checked[:3], *checked.layout)
    backend = None if backend == "loop" else backend
    trace, arrays, options = arguments.traced(step, checked, algorithm, backend)
    given = trace.states + trace.inputs + trace.parameters
    constants = _constants(arrays, given)
    if is_compiling():
        results = _compiled_call(_registered_name(tuple(options), constants), arrays, checked.layout, options, backend)
    else:
        op = op_of(options, constants)
        results = call(Call(op, op.inputs(*arrays), *checked.layout, options, backend))
        if recorded := tape.get():
            recorded[-1] = recorded[-1]._replace(naming=Naming(checked.given, trace))
    return returned(results, trace, checked.given, options)


def explain(
    step: Callable[..., Any],
    state: Any,
    *inputs: Any,
    parameters: dict[str, Any] | None = None,
    cu_seqlens: Any = None,
    lengths: Any = None,
    reverse: bool = False,
    algorithm: str = "auto",
    backend: str | None = None,
) -> str:
    """Says how `scan` would run: the algorithm, what leaves the loop, and what prevents a faster one.

    With no GPU at hand, `backend="emulator"` gives the answer for one.

    >>> import numpy as np
    >>> print(explain(lambda h, x: (h, np.tanh(h + x)), np.zeros((1, 4)), np.ones((1, 3, 4))))
    Algorithm: sequential.
    The state runs step by step, in a general loop.
    It is not parallel over time, since the state goes through `tanh`.
    Outside the loop: nothing.
    """
    checked = arguments.checked(
        step, state, inputs, parameters, Layout(cu_seqlens, lengths, reverse), algorithm, backend
    )
    return explanation(arguments.traced(step, checked, algorithm, backend)[2])


def _constants(arrays: list[Any], given: list[Any]) -> tuple[bool, ...]:
    """A transform or a tracer may ask later for a gradient that no tensor needs now."""
    is_sure = False
    if hasattr(arrays[0], "requires_grad"):
        from ..._runtime.torch.tensors import is_plain_eager

        is_sure = is_plain_eager()
    is_floating = ["float" in dtype_name(x) for x in given]
    return tuple(
        [
            not own or (is_sure and not getattr(x, "requires_grad", False))
            for x, own in zip(arrays, is_floating, strict=True)
        ]
    )


@known_when_compiling
def _registered_name(options: tuple[Any, ...], constants: tuple[bool, ...]) -> str:
    """torch.compile cannot follow the planning, nor the declaring of an op."""
    from ..._runtime.torch.registered import operator_of

    op = op_of(Options(*options), constants)
    operator_of(op)  # which refuses one with too many arguments
    return op.name


def _compiled_call(name: str, arrays: list[Any], layout: Layout, options: Options, backend: Any) -> list[Any]:
    import torch

    from ..._runtime.torch.tensors import boundaries_as_tensors, wants_gradient

    boundaries = boundaries_as_tensors(arrays[0], layout.cu_seqlens, layout.lengths)
    return getattr(torch.ops.numba_rnn, name)(
        *arrays, *boundaries, layout.reverse, *options, backend, wants_gradient(arrays)
    )
