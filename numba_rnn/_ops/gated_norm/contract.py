"""`x` and `z` are (batch, time, groups, width), and `weight` is (groups, width)."""

from typing import Any, NamedTuple

from ..._core.checks import Spec, check_shape, checked_working_type
from ..._core.op import Op
from ..._core.sequences import Sequences

MOST_WIDTH = 8192  # a block holds a group in its registers


class Inputs(NamedTuple):
    x: Any
    z: Any
    weight: Any


class Options(NamedTuple):
    eps: float
    norm_before_gate: bool
    sigmoid: bool = False  # whether the gate is that, or else SiLU


def layout(inputs: Inputs, sequences: Sequences, options: Options) -> tuple[tuple[Spec, ...], tuple[Spec, ...]]:
    batch, time, groups, width = inputs.x.shape
    check_shape("z", inputs.z, batch=batch, time=time, groups=groups, width=width)
    check_shape("weight", inputs.weight, groups=groups, width=width)
    checked_working_type(inputs)
    return (Spec(inputs.x.shape, inputs.x.dtype),), ()


OP = Op(
    name="gated_norm",
    package=__name__.rpartition(".")[0],
    inputs=Inputs,
    optional=(),
    options=Options,
    outputs=("output",),
    saved=(),
    extent=lambda inputs, options: inputs.x.shape[:2],
    layout=layout,
)
