"""Gradients without torch."""

import functools
from collections.abc import Callable
from typing import Any

from . import execute
from .checks import Spec, check_dtype
from .dispatch import tape
from .dtypes import COMPLEX, REAL, name_of
from .op import PUBLIC
from .places import refuse_stranger, whereabouts


def vjp(op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> tuple[Any, Callable[..., dict[str, Any]]]:
    """Runs `op(*args, **kwargs)` on NumPy or CuPy arrays, and returns `(result, pullback)`.

    `pullback(d_output, d_state=None)` takes the cotangents of the result, where None is zeros, and returns the
    gradient of each array argument by name. It may be called many times, and reads the arguments again each time:
    leave them unchanged until then.

    >>> import numpy as np, numba_rnn as nr
    >>> ones = np.ones((1, 3, 1), np.float32)
    >>> (y, state), pullback = nr.vjp(nr.selective_scan, ones, ones, np.log([[0.5]]), ones, ones)
    >>> pullback(np.ones_like(y))["u"].ravel().tolist()
    [1.75, 1.5, 1.0]
    """
    if (op.func if isinstance(op, functools.partial) else op) not in PUBLIC:
        raise TypeError(f"op is {op!r}; expected one of numba_rnn's ops, such as numba_rnn.selective_scan")
    recorded: list[Any] = []
    token = tape.set(recorded)
    try:
        result = op(*args, **kwargs)
    finally:
        tape.reset(token)
    if not recorded:
        raise TypeError("vjp was given torch tensors; expected NumPy or CuPy arrays (for tensors, use torch.autograd)")
    [(call, place, saved)] = recorded

    def pullback(d_output: Any, d_state: Any = None) -> dict[str, Any]:
        cotangents = d_output, d_state
        for name, cotangent, spec in zip(
            call.op.outputs, cotangents, execute.plan_of(call, place).outputs, strict=True
        ):
            if cotangent is None:
                continue
            if whereabouts(cotangent) != whereabouts(call.inputs[0]):
                refuse_stranger(f"d_{name}", cotangent, call.inputs._fields[0], call.inputs[0])
            if cotangent.shape != spec.shape:
                raise ValueError(f"d_{name} has shape {cotangent.shape}; expected that of the {name}, {spec.shape}")
            allowed = REAL + COMPLEX if spec.dtype in COMPLEX else REAL
            check_dtype(f"d_{name}", Spec(cotangent.shape, name_of(cotangent.dtype)), allowed)
        gradients = zip(call.inputs._fields, execute.backward(call, place, saved, cotangents), strict=True)
        return {name: gradient for name, gradient in gradients if gradient is not None}

    return result, pullback
