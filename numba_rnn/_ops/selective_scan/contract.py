"""What the selective scan takes and gives, for every back end."""

import math
from typing import Any, NamedTuple

from ..._core.checks import SPARE, Spec, check_dtype, check_rank, check_shape
from ..._core.dtypes import COMPLEX, REAL, working_type
from ..._core.op import Op
from ..._core.sequences import Sequences

# The backward pass recomputes the states from one in this many. At 16 states they weigh as much as a bfloat16 `y`.
CHECKPOINT_STEPS = 32


class Inputs(NamedTuple):
    """The arrays of a call, or their gradients."""

    u: Any
    delta: Any
    A: Any
    B: Any
    C: Any
    D: Any
    z: Any
    delta_bias: Any
    initial_state: Any


class Options(NamedTuple):
    delta_softplus: bool
    algorithm: str


def extent(inputs: Inputs, options: Options) -> tuple[int, int]:
    check_rank("u", inputs.u, "batch", "time", "channels")
    return inputs.u.shape[:2]


def layout(inputs: Inputs, sequences: Sequences, options: Options) -> tuple[tuple[Spec, ...], tuple[Spec, ...]]:
    batch, time, channels = inputs.u.shape
    check_rank("A", inputs.A, "channels", "states")
    states = inputs.A.shape[1]
    check_shape("A", inputs.A, channels=channels, states=states)
    check_shape("delta", inputs.delta, batch=batch, time=time, channels=channels)
    check_shape("z", inputs.z, batch=batch, time=time, channels=channels)
    check_shape("D", inputs.D, channels=channels)
    check_shape("delta_bias", inputs.delta_bias, channels=channels)
    _check_matrix("B", inputs.B, batch, time, channels, states)
    _check_matrix("C", inputs.C, batch, time, channels, states)
    check_shape("initial_state", inputs.initial_state, seqs=sequences.seqs, channels=channels, states=states)

    given = {name: spec for name, spec in zip(Inputs._fields, inputs, strict=True) if spec is not None}
    for name, spec in given.items():
        if spec.dtype in REAL:
            continue
        follows_A = name in ("B", "C", "initial_state")
        if name == "A" or (follows_A and inputs.A.dtype in COMPLEX):
            check_dtype(name, spec, REAL + COMPLEX)
        else:
            check_dtype(name, spec, REAL, ", since A is real" if follows_A else "")

    acc_dtype = working_type([spec.dtype for spec in given.values()])
    final_state = Spec((sequences.seqs, channels, states), acc_dtype)
    checkpoints = Spec((sequences.chunks(CHECKPOINT_STEPS) + SPARE, states, channels), acc_dtype)
    return (inputs.u, final_state), (checkpoints,)


def _check_matrix(name: str, spec: Spec, batch: int, time: int, channels: int, states: int) -> None:
    match spec.shape:
        case (_, _):
            check_shape(name, spec, channels=channels, states=states)
        case (_, _, _):
            check_shape(name, spec, batch=batch, time=time, states=states)
        case (_, _, groups, _):
            check_shape(name, spec, batch=batch, time=time, groups=groups, states=states)
            if groups == 0 or channels % groups:
                raise ValueError(f"{name} has {groups} groups; expected a number that divides channels = {channels}")
        case _:
            forms = "(batch, time, states), (batch, time, groups, states) or (channels, states)"
            raise ValueError(f"{name} has shape {spec.shape}; expected {forms}")


def with_groups(arrays: Inputs) -> Inputs:
    """Views B and C as (batch, time, groups, states); a constant one becomes (1, 1, channels, states)."""
    B, C = (m if m.ndim == 4 else m[:, :, None] if m.ndim == 3 else m[None, None] for m in arrays[3:5])
    return Inputs(*arrays[:3], B, C, *arrays[5:])


def flops(shapes: Inputs, options: Options) -> int:
    return 4 * math.prod(shapes.u) * shapes.A[1]


OP = Op(
    name="selective_scan",
    package=__name__.rpartition(".")[0],
    inputs=Inputs,
    optional=("D", "z", "delta_bias", "initial_state"),
    options=Options,
    outputs=("output", "state"),
    saved=("checkpoints",),
    saved_has_gaps=True,
    extent=extent,
    layout=layout,
    flops=flops,
)
