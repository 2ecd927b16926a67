"""Any step, as plain loops in double precision: output, state = step(state, x[t]).

The step and its derivative are arguments. Each works on one sequence, and takes and gives lists of arrays:

    step(state, x, parameters) -> (outputs, new_state)
    step_backward(d_outputs, d_new_state, state, x, parameters) -> (d_state, d_x, d_parameters)
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ._sequences import filled, walks

Array = np.ndarray


def forward(
    step: Callable[..., Any],
    state: Sequence[Array],
    inputs: Sequence[Array],
    parameters: Sequence[Array],
    output_shapes: Sequence[tuple[int, ...]],
    *,
    tape: dict[tuple[int, int], Any] | None = None,
    **layout: Any,
) -> tuple[list[Array], list[Array]]:
    """Returns the outputs and the final state. `layout` is `cu_seqlens`, `lengths` and `reverse`."""
    state, inputs, parameters = ([filled(x.shape, x) for x in arrays] for arrays in (state, inputs, parameters))
    batch, time = inputs[0].shape[:2]
    outputs = [np.zeros((batch, time, *shape)) for shape in output_shapes]
    for n, (row, positions) in enumerate(walks(batch, time, **layout)):
        for t in positions:
            given = [part[n].copy() for part in state], [x[row, t] for x in inputs], parameters
            found, new_state = step(*given)
            for output, value in zip(outputs, found, strict=True):
                output[row, t] = value
            for part, value in zip(state, new_state, strict=True):
                part[n] = value
            if tape is not None:
                tape[row, t] = given
    return outputs, state


def backward(
    step: Callable[..., Any],
    step_backward: Callable[..., Any],
    d_outputs: Sequence[Array | None],
    d_final_state: Sequence[Array | None],
    state: Sequence[Array],
    inputs: Sequence[Array],
    parameters: Sequence[Array],
    output_shapes: Sequence[tuple[int, ...]],
    **layout: Any,
) -> tuple[list[Array], list[Array], list[Array]]:
    """The gradients of the state, the inputs and the parameters. A cotangent of None is zeros."""
    tape: dict[tuple[int, int], Any] = {}
    results = forward(step, state, inputs, parameters, output_shapes, tape=tape, **layout)
    d_y, d_state = (
        [filled(y.shape, None if d is None else d.reshape(y.shape)) for y, d in zip(found, given, strict=True)]
        for found, given in zip(results, (d_outputs, d_final_state), strict=True)
    )
    d_inputs, d_parameters = ([np.zeros(x.shape) for x in arrays] for arrays in (inputs, parameters))
    for n, (row, positions) in enumerate(walks(*inputs[0].shape[:2], **layout)):
        for t in reversed(positions):
            of_state, of_x, of_parameters = step_backward(
                [d[row, t] for d in d_y], [d[n].copy() for d in d_state], *tape[row, t]
            )
            for total, value in zip(d_state, of_state, strict=True):
                total[n] = value
            for total, value in zip(d_inputs, of_x, strict=True):
                total[row, t] = value.reshape(total.shape[2:])
            for total, value in zip(d_parameters, of_parameters, strict=True):
                total += value
    return d_state, d_inputs, d_parameters
