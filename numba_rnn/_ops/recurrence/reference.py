"""A user's recurrence by way of `numba_rnn_reference`."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from numba_rnn_reference import recurrence

from ..._core.sequences import Sequences
from ..._steps import on_arrays, source
from ..._steps.units import REMEMBERED_STEPS, derive
from .contract import Options
from .directions import each_direction


@functools.lru_cache(REMEMBERED_STEPS)
def steps_of(text: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Forward and backward, from their readable source. A branch that is not taken may overflow unseen."""
    scope = source.defined(source.readable(derive(text), "real({})"), on_arrays.FUNCTIONS | dict(real=np.float64))
    return np.errstate(all="ignore")(scope["forward"]), np.errstate(all="ignore")(scope["backward"])


def forward(
    inputs: Any, sequences: Sequences, options: Options, outputs: Any, saved: Any, acc_dtype: str, device: Any
) -> None:
    step, _ = steps_of(options.step)
    if saved[0] is not None:
        saved[0][...] = 0  # backward runs the steps again
    for layout, given, targets in each_direction(options, sequences, inputs, outputs):
        y, state = recurrence.forward(step, *given[:3], initial_state=given[3:], **layout.keywords())
        for target, value in zip(targets, (y, *state), strict=True):
            target[...] = value


def backward(
    inputs: Any,
    sequences: Sequences,
    options: Options,
    saved: Any,
    cotangents: Any,
    gradients: Any,
    acc_dtype: str,
    device: Any,
) -> None:
    steps = steps_of(options.step)
    for layout, given, (d_y, *d_state), targets in each_direction(options, sequences, inputs, cotangents, gradients):
        found = recurrence.backward(*steps, d_y, d_state, *given[:3], initial_state=given[3:], **layout.keywords())
        values = found["x"], found["weight"], found["parameters"], *found["initial_state"]
        for target, value in zip(targets, values, strict=True):
            if target is not None:
                target[...] = value
