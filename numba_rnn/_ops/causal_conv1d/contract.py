"""What the causal convolution takes and gives, for every back end."""

import dataclasses
import math
from typing import Any, NamedTuple

from ..._core.checks import Spec, check_choice, check_rank, check_shape, checked_working_type
from ..._core.op import Op
from ..._core.sequences import Sequences

MOST_WIDTH = 32  # a thread holds a channel's weights, and as many inputs, in its registers


class Inputs(NamedTuple):
    """The arrays of a call, or their gradients."""

    x: Any
    weight: Any
    bias: Any
    initial_state: Any


class Options(NamedTuple):
    silu: bool


def options_of(activation: str | None) -> Options:
    check_choice("activation", activation, (None, "silu", "swish"))
    return Options(activation is not None)


def extent(inputs: Inputs, options: Options) -> tuple[int, int]:
    check_rank("x", inputs.x, "batch", "time", "channels")
    return inputs.x.shape[:2]


def layout(inputs: Inputs, sequences: Sequences, options: Options) -> tuple[tuple[Spec, ...], tuple[Spec, ...]]:
    check_rank("weight", inputs.weight, "channels", "width")
    channels = inputs.x.shape[2]
    width = inputs.weight.shape[1]
    check_shape("weight", inputs.weight, channels=channels, width=width)
    if not 1 <= width <= MOST_WIDTH:
        raise ValueError(f"weight has a width of {width}; expected 1 to {MOST_WIDTH}")
    check_shape("bias", inputs.bias, channels=channels)
    state = {"seqs": sequences.seqs, "channels": channels, "width - 1": width - 1}
    check_shape("initial_state", inputs.initial_state, **state)
    checked_working_type(inputs)
    return (inputs.x, Spec(tuple(state.values()), inputs.x.dtype)), ()


OP = Op(
    name="causal_conv1d",
    package=__name__.rpartition(".")[0],
    inputs=Inputs,
    optional=("bias", "initial_state"),
    options=Options,
    outputs=("output", "state"),
    saved=(),
    extent=extent,
    layout=layout,
    flops=lambda shapes, _: 2 * math.prod(shapes.x) * shapes.weight[1],
)


def _token_layout(inputs: Inputs, sequences: Sequences, options: Options) -> tuple[tuple[Spec, ...], tuple[Spec, ...]]:
    (y, state), saved = layout(inputs._replace(initial_state=None), sequences, options)
    seqs, channels, least = state.shape
    check_shape("state", inputs.initial_state, seqs=seqs, channels=channels, width=least + 1)
    return (y, inputs.initial_state), saved


# For one token on a GPU, with no gradient: the state holds one input more than it needs, as other libraries' do.
WITH_SPARE_INPUT = dataclasses.replace(OP, layout=_token_layout, internal=True)
