"""What the norm takes and gives."""

from typing import Any, NamedTuple

from ..._core.checks import Spec, check_shape, checked_working_type
from ..._core.op import Op
from ..._core.sequences import Sequences

MOST_WIDTH = 8192  # a block holds a row in its registers


class Inputs(NamedTuple):
    x: Any
    residual: Any
    weight: Any


class Options(NamedTuple):
    eps: float
    sum_dtype: str


def layout(inputs: Inputs, sequences: Sequences, options: Options) -> tuple[tuple[Spec, ...], tuple[Spec, ...]]:
    batch, _, width = inputs.x.shape
    check_shape("residual", inputs.residual, batch=batch, time=1, width=width)
    check_shape("weight", inputs.weight, width=width)
    checked_working_type(inputs)
    return (Spec(inputs.x.shape, inputs.x.dtype), Spec(inputs.x.shape, options.sum_dtype)), ()


OP = Op(
    name="add_norm",
    package=__name__.rpartition(".")[0],
    inputs=Inputs,
    optional=("residual",),
    options=Options,
    outputs=("output", "sum"),
    saved=(),
    extent=lambda inputs, options: inputs.x.shape[:2],
    layout=layout,
    internal=True,
)
