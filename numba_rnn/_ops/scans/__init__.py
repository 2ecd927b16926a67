"""The three scans that share one skeleton: the cumulative sum, its logarithmic twin, and the linear scan."""

from typing import Any, TypeVar

from ..._core.checks import as_axis, check_choice
from ..._core.dtypes import requested_name
from ..._core.op import Call, Op, public
from ..._runtime.dispatch import call
from .contract import CUMSUM, LINEAR_SCAN, LOGCUMSUMEXP, LinearInputs, Options, PrefixInputs

Array = TypeVar("Array")
_ALGORITHMS = ("auto", "sequential", "parallel")


@public
def cumsum(
    x: Array,
    axis: int = 1,
    *,
    reverse: bool = False,
    cu_seqlens: Any = None,
    dtype: Any = None,
    algorithm: str = "auto",
    backend: str | None = None,
) -> Array:
    """The cumulative sum along an axis: `y[t] = y[t-1] + x[t]`.

    Args:
        x: real, of any rank. `y` has its shape and memory order.
        axis: by default 1, the time axis of a (batch, time, ...) array.
        reverse: sums from the last entry to the first.
        cu_seqlens: boundaries that cut `axis` into sequences, each summed on its own.
        dtype: the type of `y`, as a torch or NumPy type or a name. None is that of `x`. Sums are at least float32.
        algorithm: "sequential" or "parallel" (over the axis) forces that GPU algorithm.
        backend: "cuda", "cpu", "reference" or "emulator". None follows the array's device.

    >>> import numpy as np
    >>> cumsum(np.ones((1, 5)), cu_seqlens=[0, 2, 5], reverse=True).tolist()
    [[2.0, 1.0, 3.0, 2.0, 1.0]]
    """
    return _prefix(CUMSUM, x, axis, reverse, cu_seqlens, dtype, algorithm, backend)


@public
def logcumsumexp(
    x: Array,
    axis: int = 1,
    *,
    reverse: bool = False,
    cu_seqlens: Any = None,
    dtype: Any = None,
    algorithm: str = "auto",
    backend: str | None = None,
) -> Array:
    """`log(cumsum(exp(x)))` along an axis, with no overflow. The arguments are those of `cumsum`.

    An entry of -inf adds nothing, and its gradient is 0.

    >>> import numpy as np
    >>> logcumsumexp(np.array([-np.inf, 1000, 0, 1000]), axis=0).round(3).tolist()
    [-inf, 1000.0, 1000.0, 1000.693]
    """
    return _prefix(LOGCUMSUMEXP, x, axis, reverse, cu_seqlens, dtype, algorithm, backend)


@public
def linear_scan(
    a: Array,
    x: Array,
    *,
    initial_state: Array | None = None,
    cu_seqlens: Any = None,
    lengths: Any = None,
    reverse: bool = False,
    algorithm: str = "auto",
    backend: str | None = None,
) -> tuple[Array, Array]:
    """The recurrence `h[t] = a[t] * h[t-1] + x[t]`, real or complex. Returns `(h, final_state)`.

    Args:
        a: the gates, which broadcast to `x`.
        x: (batch, time, ...). `h` has its shape, memory order and type, made complex if any input is.
        initial_state: (seqs, ...), as `final_state` is. None is zeros.
        cu_seqlens: for packed sequences, their `seqs + 1` boundaries along time; `batch` is then 1.
        lengths: for padded sequences, (batch,). Padding affects nothing, and its outputs and gradients are 0.
        reverse: runs each sequence from its last step to its first.
        algorithm: "sequential" or "parallel" (over time) forces that GPU algorithm.
        backend: "cuda", "cpu", "reference" or "emulator". None follows the arrays' device.

    >>> import numpy as np
    >>> h, state = linear_scan(np.array(0.5), np.ones((1, 3)))
    >>> h.tolist(), state.tolist()
    ([[1.0, 1.5, 1.75]], [1.75])
    """
    check_choice("algorithm", algorithm, _ALGORITHMS)
    inputs = LinearInputs(a, x, initial_state)
    options = Options(LINEAR_SCAN.name, 1, "", algorithm)
    h, final_state = call(Call(LINEAR_SCAN, inputs, cu_seqlens, lengths, reverse, options, backend))
    return h, final_state


def _prefix(
    op: Op, x: Array, axis: int, reverse: bool, cu_seqlens: Any, dtype: Any, algorithm: str, backend: str | None
) -> Array:
    check_choice("algorithm", algorithm, _ALGORITHMS)
    options = Options(op.name, as_axis(axis), "" if dtype is None else requested_name(dtype), algorithm)
    return call(Call(op, PrefixInputs(x), cu_seqlens, None, reverse, options, backend))[0]
