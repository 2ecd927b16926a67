"""One trace stands for every step of the loop. So a new step is traced many times, and must always do the same."""

import contextlib
import itertools
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

from ..._steps.errors import return_line
from ..._steps.side_effects import reachable_numbers
from ..._steps.traced import CUSTOM_GRADIENT, StepError, tracer_of
from ..._steps.tracing import Given, Trace, leaves, trace_once
from ..._steps.units import REMEMBERED_STEPS

REHEARSALS = 32  # even a counter that cannot be seen may show every few steps, as in a clockwork RNN
_rehearsed: dict[tuple[Any, str], float] = {}  # the most steps that each is known to be right for


def rehearse_if_new(step: Callable[..., Any], given: Given, first: Trace) -> None:
    key = getattr(step, "__code__", type(step)), first.text
    time = max([x.shape[1] for x in leaves(given.inputs)], default=0)
    if _rehearsed.get(key, -1) >= time and not _is_jit_tracing():
        return
    if _is_tensor(given.like):
        from ..._runtime.torch.tensors import unobserved

        with unobserved():  # a checkpoint runs the step again with no rehearsal, and must see the same ops
            counts = _rehearse(step, given, first, time)
    else:
        counts = _rehearse(step, given, first, time)
    if len(_rehearsed) > REMEMBERED_STEPS:
        _rehearsed.clear()
    _rehearsed[key] = time if counts else math.inf


def _is_tensor(array: Any) -> bool:
    return hasattr(array, "requires_grad")


def _is_jit_tracing() -> bool:
    """`torch.jit.trace` calls a model twice, and fails unless both calls do the same, rehearsal included."""
    torch = sys.modules.get("torch")
    return torch is not None and torch.jit.is_tracing()


def _rehearse(step: Callable[..., Any], given: Given, first: Trace, time: int) -> bool:
    """Whether the step changes a Python number. Such a one is called for every step, since any of them may differ."""
    # torch tells which tensors change in place. Of NumPy's and CuPy's arrays, any that the step uses may.
    is_torch = _is_tensor(given.like)
    if is_torch:
        copies = [(each, each.detach().clone()) for each in first.changed]
    else:
        arguments = {id(each) for each in leaves([given.state, given.inputs, given.parameters])}
        copies = [(each, each.copy()) for each in _arrays(first) if id(each) not in arguments]
    before = reachable_numbers(step)
    with _refusing_custom_gradients():
        second = trace_once(step, given, first.parts, None if is_torch else copies)
    counts = reachable_numbers(step) != before
    if any(_differ(*pair) for pair in copies):
        raise TypeError(
            f"{return_line(step)}: it changes in place an array that it closes over, or has already used. Write "
            "`a = a + b` for `a += b`, and keep what must last in the state"
        )

    later = (trace_once(step, given, first.parts) for _ in range(max(REHEARSALS, time * counts) - 1))
    for each in itertools.chain([second], later):
        if each.text != first.text or any(map(_differ, _arrays(first), _arrays(each))):
            raise TypeError(
                f"{return_line(step)}: it does something else when it is called again, so it counts steps or draws "
                "random numbers. Keep a counter in the state, and pass what varies from step to step as an input"
            )
    return counts


def _arrays(trace: Trace) -> list[Any]:
    return trace.states + trace.inputs + trace.parameters


def _differ(one: Any, other: Any) -> bool:
    """False too where the values cannot be read."""
    if one is other:
        return False
    if _is_tensor(one):
        from ..._runtime.torch.tensors import is_readable

        if not (is_readable(one) and is_readable(other)):
            return False
    return not ((one == other) | (one != one)).all()


@contextlib.contextmanager
def _refusing_custom_gradients() -> Iterator[None]:
    """torch has no hook for an autograd function, and one that hands back its argument leaves no other trace."""

    def watch(frame: Any, event: str, _: Any) -> None:
        is_apply = event == "call" and frame.f_code.co_qualname == "Function.apply"
        if is_apply and tracer_of(frame.f_locals.get("args", ())) is not None:
            raise StepError(CUSTOM_GRADIENT)

    is_free = sys.getprofile() is None
    if is_free:
        sys.setprofile(watch)
    try:
        yield
    finally:
        if is_free:
            sys.setprofile(None)
