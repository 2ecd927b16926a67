"""`x @ weight.T`, for contiguous float32 matrices that are not empty."""

import math
from typing import Any, NamedTuple

from ..._core.checks import Spec
from ..._core.op import Op


class Inputs(NamedTuple):
    x: Any
    weight: Any


class Options(NamedTuple):
    tf32: bool


OP = Op(
    name="projection",
    package=__name__.rpartition(".")[0],
    inputs=Inputs,
    optional=(),
    options=Options,
    outputs=("output",),
    saved=(),
    extent=lambda *_: (1, 1),
    layout=lambda inputs, *_: ((Spec((inputs.x.shape[0], inputs.weight.shape[0]), "float32"),), ()),
    flops=lambda shapes, _: 2 * shapes.x[0] * math.prod(shapes.weight),
)
