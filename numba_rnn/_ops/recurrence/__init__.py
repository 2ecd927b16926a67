"""An op from one step of one unit, written by the user."""

import functools
from collections.abc import Callable
from typing import Any

from .cell import Cell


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

    `op.step` runs one step on numbers, arrays or tensors. `op.source(inputs, gates=0, parameters=0)` gives the derived
    forward and backward steps as Python, for those lengths of `x`, `r` and `p`.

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
    return functools.partial(Cell, states)
