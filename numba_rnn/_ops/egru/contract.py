"""What the event-based GRU takes and gives, for every back end."""

import math
from typing import Any, NamedTuple

from ..._algorithms.persistent.product import padded
from ..._core.checks import Spec, check_rank, check_shape, checked_working_type
from ..._core.op import Op
from ..._core.sequences import Sequences

TRACE_DECAY, TRACE_GAIN = 0.9, 0.1
NORM_FLOOR = 1e-6  # added to the gradients' norm before dividing by it


class Inputs(NamedTuple):
    """The arrays of a call, or their gradients."""

    x: Any
    kernel: Any
    recurrent_kernel: Any
    bias: Any
    recurrent_bias: Any
    thr: Any
    zoneout_mask: Any
    initial_y: Any
    initial_h: Any
    initial_trace: Any


class Outputs(NamedTuple):
    """The results of a call, or their cotangents."""

    y: Any
    h: Any
    output_gate: Any
    trace: Any
    final_y: Any
    final_h: Any
    final_trace: Any


class Options(NamedTuple):
    dampening_factor: float
    pseudo_derivative_support: float
    max_grad_norm: float  # it clips if this is positive
    zoneout: float


def extent(inputs: Inputs, options: Options) -> tuple[int, int]:
    check_rank("x", inputs.x, "batch", "time", "inputs")
    return inputs.x.shape[:2]


def layout(inputs: Inputs, sequences: Sequences, options: Options) -> tuple[tuple[Spec, ...], tuple[Spec, ...]]:
    check_rank("recurrent_kernel", inputs.recurrent_kernel, "hidden", "3 * hidden")
    batch, time, size = inputs.x.shape
    hidden = inputs.recurrent_kernel.shape[0]
    gates = {"3 * hidden": 3 * hidden}
    check_shape("recurrent_kernel", inputs.recurrent_kernel, hidden=hidden, **gates)
    check_shape("kernel", inputs.kernel, inputs=size, **gates)
    check_shape("bias", inputs.bias, **gates)
    check_shape("recurrent_bias", inputs.recurrent_bias, **gates)
    check_shape("thr", inputs.thr, hidden=hidden)
    check_shape("zoneout_mask", inputs.zoneout_mask, batch=batch, time=time, hidden=hidden)
    for name, spec in zip(("y", "h", "trace"), inputs[-3:], strict=True):
        check_shape(f"initial_state's {name}", spec, seqs=sequences.seqs, hidden=hidden)

    acc_dtype = checked_working_type(inputs)
    output = Spec((batch, time, hidden), inputs.x.dtype)
    state = Spec((sequences.seqs, hidden), acc_dtype)
    return (*[output] * 4, *[state] * 3), (Spec((batch, time, 4 * padded(hidden)), acc_dtype),)


def gradients(inputs: Inputs, options: Options) -> Inputs:
    return inputs._replace(x=Spec(inputs.x.shape, inputs.x.dtype), zoneout_mask=None)


def flops(shapes: Inputs, options: Options) -> int:
    return 2 * math.prod(shapes.x[:2]) * (math.prod(shapes.kernel) + math.prod(shapes.recurrent_kernel))


OP = Op(
    name="egru",
    package=__name__.rpartition(".")[0],
    inputs=Inputs,
    optional=Inputs._fields[-4:],
    options=Options,
    outputs=Outputs._fields,
    saved=("gates",),  # four values a unit, which the back end chooses
    extent=extent,
    layout=layout,
    flops=flops,
    gradients=gradients,
    timed_outputs=4,
    saved_has_gaps=True,
    kept_outputs=3,
    constants=("zoneout_mask",),
)
