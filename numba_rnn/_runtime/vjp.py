"""Gradients without torch."""

import functools
from collections.abc import Callable
from typing import Any

from .._core.checks import Spec, as_parts, check_dtype
from .._core.dtypes import COMPLEX, REAL, name_of
from .._core.op import PUBLIC
from . import execute
from .dispatch import tape
from .libraries import whereabouts
from .plan import plan_of


def vjp(op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> tuple[Any, Callable[..., dict[str, Any]]]:
    """Runs `op(*args, **kwargs)` on NumPy or CuPy arrays, and returns `(result, pullback)`.

    `pullback(d_output, d_state=None)` takes the cotangents of the result, where None is zeros, and returns the
    gradient of each array argument by name. It may be called many times, and reads the arguments and the result again
    each time: leave them unchanged until then. Where the output or the state is a tuple, so is its cotangent, and so
    is the gradient of `initial_state`. For `scan`, the names are `state`, `inputs` and `parameters`.

    >>> import numpy as np, numba_rnn as nr
    >>> ones = np.ones((1, 3, 1), np.float32)
    >>> (y, state), pullback = nr.vjp(nr.selective_scan, ones, ones, np.log([[0.5]]), ones, ones)
    >>> pullback(np.ones_like(y))["u"].ravel().tolist()
    [1.75, 1.5, 1.0]
    """
    function = op.func if isinstance(op, functools.partial) else op
    if function not in PUBLIC and type(function) not in PUBLIC:
        raise TypeError(f"op is {op!r}; expected one of numba_rnn's ops, such as numba_rnn.selective_scan")
    recorded: list[Any] = []
    token = tape.set(recorded)
    try:
        result = op(*args, **kwargs)
    finally:
        tape.reset(token)
    if not recorded:
        raise TypeError("vjp was given torch tensors; expected NumPy or CuPy arrays (for tensors, use torch.autograd)")
    [(call, library, outputs, saved, naming)] = recorded
    specs = plan_of(call, library).outputs
    home = whereabouts(outputs[0])
    call = call.for_backward(outputs)
    saved = [*saved, *outputs[: call.op.kept_outputs]]

    def check(cotangents: Any) -> None:
        for name, cotangent, spec in zip(call.op.outputs, cotangents, specs, strict=True):
            if cotangent is not None:
                _check_cotangent(name, cotangent, spec, home)

    def named_pullback(d_output: Any, d_state: Any = None) -> dict[str, Any]:
        cotangents = naming.cotangents(d_output, d_state)
        check(cotangents)
        return naming.gradients(execute.backward(call, library, saved, cotangents))

    def pullback(d_output: Any, d_state: Any = None) -> dict[str, Any]:
        if d_state is not None and len(specs) == 1:
            raise TypeError(f"d_state was given, but {call.op.name} has no state; expected d_output alone")
        timed = call.op.outputs[: call.op.timed_outputs]
        state_parts = call.op.outputs[call.op.timed_outputs :]
        state_is_tuple = len(state_parts) > 1 or state_parts == ("final_0",)
        d_outputs = as_parts("d_output", d_output, *timed) if len(timed) > 1 else (d_output,)
        d_states = as_parts("d_state", d_state, *state_parts) if state_is_tuple else (d_state,)[: len(state_parts)]
        cotangents = (*d_outputs, *d_states)
        check(cotangents)
        if call.op.transposed:
            d_output = library.empty(specs[0], zeroed=True) if d_output is None else d_output
            found, _ = execute.forward(call.on(d_output), library, save=False)
        else:
            found = execute.backward(call, library, saved, cotangents)
        gradients = dict(zip(call.inputs._fields, found, strict=True))
        if state_is_tuple and isinstance(call.op.package, str):
            parts = tuple(gradients.pop(f"initial_{name.removeprefix('final_')}") for name in state_parts)
            gradients["initial_state"] = parts if any(part is not None for part in parts) else None
        return {name: gradient for name, gradient in gradients.items() if gradient is not None}

    return result, named_pullback if naming else pullback


def _check_cotangent(name: str, cotangent: Any, spec: Spec, home: str) -> None:
    if whereabouts(cotangent) != home:
        raise TypeError(f"d_{name} is {whereabouts(cotangent)}; expected {home}, as the {name} is")
    if cotangent.shape != spec.shape:
        raise ValueError(f"d_{name} has shape {cotangent.shape}; expected that of the {name}, {spec.shape}")
    allowed = REAL + COMPLEX if spec.dtype in COMPLEX else REAL
    check_dtype(f"d_{name}", Spec(cotangent.shape, name_of(cotangent.dtype)), allowed)
