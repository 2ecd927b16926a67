"""What the RNN takes and gives, for every back end."""

import math
from typing import Any, NamedTuple

from ..._core.checks import Spec, check_rank, check_shape, checked_working_type
from ..._core.op import Op
from ..._core.sequences import Sequences


class Inputs(NamedTuple):
    """The arrays of a call, or their gradients."""

    x: Any  # in the backward pass, the output
    weight: Any
    initial_state: Any


class Options(NamedTuple):
    limit: float  # of the gradient; infinite for no clipping
    input_heads: int  # all that the backward pass needs to know of x


class Loop(NamedTuple):
    """The arrays of a pass over time. Backward is the same loop as forward: reversed, with another cell."""

    given: Any  # x, or the cotangent of y
    y: Any  # for backward alone
    start: Any  # the initial state, or the cotangent of the final one
    results: Any  # y, or the gradient of x for each head
    finish: Any  # the final state, or the gradient of the initial one


def extent(inputs: Inputs, options: Options) -> tuple[int, int]:
    check_rank("x", inputs.x, "batch", "time", "input_heads", "size")
    return inputs.x.shape[:2]


def layout(inputs: Inputs, sequences: Sequences, options: Options) -> tuple[tuple[Spec, ...], tuple[Spec, ...]]:
    batch, time, input_heads, size = inputs.x.shape
    check_rank("weight", inputs.weight, "weight_heads", "size", "size")
    weight_heads, *square = inputs.weight.shape
    if square != [size, size]:
        expected = f"a square matrix of x's size for each head, (weight_heads, {size}, {size})"
        raise ValueError(f"weight has shape {inputs.weight.shape}; expected {expected}")
    fewer = min(input_heads, weight_heads)
    heads = max(input_heads, weight_heads)
    if fewer != heads and (fewer == 0 or heads % fewer):
        raise ValueError(
            f"x has {input_heads} heads and weight has {weight_heads}; expected the smaller count to divide the larger"
        )
    check_shape("initial_state", inputs.initial_state, seqs=sequences.seqs, heads=heads, size=size)
    acc_dtype = checked_working_type(inputs)
    return (Spec((batch, time, heads, size), inputs.x.dtype), Spec((sequences.seqs, heads, size), acc_dtype)), ()


def gradients(inputs: Inputs, options: Options) -> Inputs:
    batch, time, _, size = inputs.x.shape
    return inputs._replace(x=Spec((batch, time, options.input_heads, size), inputs.x.dtype))


def flops(shapes: Inputs, options: Options) -> int:
    return 2 * math.prod(shapes.x[:2]) * max(shapes.x[2], shapes.weight[0]) * shapes.x[3] ** 2


OP = Op(
    name="rnn",
    package=__name__.rpartition(".")[0],
    inputs=Inputs,
    optional=("initial_state",),
    options=Options,
    outputs=("output", "state"),
    saved=(),
    extent=extent,
    layout=layout,
    flops=flops,
    gradients=gradients,
    reads_output=True,
)
