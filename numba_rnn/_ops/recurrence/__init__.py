"""An op from one step of one unit, written by the user."""

import functools
import operator
from collections.abc import Callable
from typing import Any

from ..._core.checks import as_parts
from ..._core.op import Call, public
from ..._runtime.dispatch import call
from ..._steps import source, tracing
from ..._steps.derivatives import derive
from .contract import Options, op_for


def recurrence(*, states: int = 1) -> Callable[[Callable[..., Any]], Any]:
    """A decorator that makes an op of `step(state, x, r, p)`, one step of one unit, and derives its gradient.

    The step's four arguments are tuples of scalars, and it returns the new state, a tuple of `states`. The first part
    of the state is the output, and is what the weight multiplies. A step may use arithmetic, comparisons, Python
    numbers, loops, helper functions and the functions of `numba_rnn.math`.

    The op is `op(x, weight=None, parameters=None, *, initial_state=None, cu_seqlens=None, lengths=None, reverse=False,
    backend=None)`, and returns `(y, final_state)`.

    - `x` is (batch, time, inputs, hidden), and gives `x[j]`. `y` is (batch, time, hidden), in its type.
    - `weight` is (gates, heads, size, size), with hidden = heads * size. It gives `r[j]`, a unit of
      `state[0] @ weight[j, head]`.
    - `parameters` is (count, hidden), and gives `p[j]`.
    - A state is a tuple of `states` arrays, each (seqs, hidden).

    `op.step` is the function itself. `op.source(inputs, gates=0, parameters=0)` gives the derived forward and backward
    steps as Python, for those lengths of `x`, `r` and `p`.

    >>> import numpy as np
    >>> @recurrence()
    ... def decay(state, x, r, p):
    ...     return (state[0] / 2 + x[0],)
    >>> y, (h,) = decay(np.ones((1, 3, 1, 1)))
    >>> y.ravel().tolist()
    [1.0, 1.5, 1.75]
    """
    if isinstance(states, bool) or not isinstance(states, int) or states < 1:
        raise ValueError(f"states is {states!r}; expected a positive integer")
    return functools.partial(_declare, states)


def _length(array: Any) -> int:
    return 0 if array is None else operator.index(array.shape[0])


def _declare(states: int, step: Callable[..., Any]) -> Any:
    if not callable(step):
        raise TypeError(f"the step is {step!r}; expected a function of (state, x, r, p)")
    op = op_for(states)
    part_names = tuple(f"state[{j}]" for j in range(states))
    texts: dict[tuple[int, ...], str] = {}

    def traced(*counts: int) -> str:
        if counts not in texts:
            texts[counts] = tracing.trace(step, tracing.Counts(states, *counts))
        return texts[counts]

    # What `torch.compiler.assume_constant_result` does, with no import of torch: its compiler calls this as it is.
    vars(traced)["_dynamo_marked_constant"] = True

    def run(
        x: Any, weight: Any, parameters: Any, initial_state: Any, layout: tuple[Any, ...], backend: Any, **options: Any
    ) -> tuple[Any, tuple[Any, ...]]:
        inputs = op.inputs(x, weight, parameters, *as_parts("initial_state", initial_state, *part_names))
        ranks = (x, 4), (weight, 4), (parameters, 2)
        well_formed = x is not None and all([each is None or getattr(each, "ndim", 0) == rank for each, rank in ranks])
        # Anything else is refused by the checks that all ops share, before they look at the step.
        text = traced(operator.index(x.shape[2]), _length(weight), _length(parameters)) if well_formed else ""
        cu_seqlens, lengths, reverse = layout
        y, *state = call(Call(op, inputs, cu_seqlens, lengths, reverse, Options(text, **options), backend))
        return y, tuple(state)

    def function(
        x: Any,
        weight: Any = None,
        parameters: Any = None,
        *,
        initial_state: Any = None,
        cu_seqlens: Any = None,
        lengths: Any = None,
        reverse: bool = False,
        backend: str | None = None,
    ) -> tuple[Any, tuple[Any, ...]]:
        return run(x, weight, parameters, initial_state, (cu_seqlens, lengths, reverse), backend)

    def readable(inputs: int, gates: int = 0, parameters: int = 0) -> str:
        return source.readable(derive(traced(inputs, gates, parameters)))

    for name in ("__module__", "__name__", "__qualname__", "__doc__"):  # not `wraps`, since the signature is its own
        setattr(function, name, getattr(step, name, getattr(function, name)))
    vars(function).update(step=step, source=readable, _run=run)
    return public(function)
