"""What softmax takes and gives, for every back end."""

from typing import Any, NamedTuple

from ..._core.checks import Spec, check_axis, check_dtype
from ..._core.dtypes import REAL
from ..._core.op import Op
from ..._core.sequences import Sequences


class Inputs(NamedTuple):
    x: Any  # in the backward pass, the output


class Options(NamedTuple):
    axis: int


def extent(inputs: Inputs, options: Options) -> tuple[int, int]:
    check_dtype("x", inputs.x, REAL)
    check_axis(options.axis, "x", inputs.x)
    return 1, inputs.x.shape[options.axis]


def layout(inputs: Inputs, sequences: Sequences, options: Options) -> tuple[tuple[Spec, ...], tuple[Spec, ...]]:
    return (inputs.x,), ()


OP = Op(
    name="softmax",
    package=__name__.rpartition(".")[0],
    inputs=Inputs,
    optional=(),
    options=Options,
    outputs=("output",),
    saved=(),
    extent=extent,
    layout=layout,
    reads_output=True,
)
