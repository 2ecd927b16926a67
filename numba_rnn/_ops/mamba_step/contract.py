"""What the step takes and gives. Its final states may be the arrays of its initial ones."""

from typing import Any, NamedTuple

from ..._core.checks import Spec, check_rank, check_shape, checked_working_type
from ..._core.op import Op
from ..._core.sequences import Sequences

MOST_STATES, MOST_RANK = 64, 512  # a quad of lanes holds a channel's states and its row of `dt_proj` in registers


class Inputs(NamedTuple):
    xz: Any
    conv_weight: Any
    conv_bias: Any
    x_proj: Any
    dt_proj: Any
    dt_bias: Any
    A_log: Any
    D: Any
    conv_state: Any  # it may hold more inputs than the convolution needs
    ssm_state: Any


class Options(NamedTuple):
    pass


def layout(inputs: Inputs, sequences: Sequences, options: Options) -> tuple[tuple[Spec, ...], tuple[Spec, ...]]:
    batch = sequences.seqs
    channels, states = inputs.A_log.shape
    width = inputs.conv_weight.shape[1]
    rank = inputs.dt_proj.shape[1]
    check_rank("conv_state", inputs.conv_state, "batch", "channels", "width")
    check_shape("xz", inputs.xz, batch=batch, time=1, twice_the_channels=2 * channels)
    check_shape("conv1d's weight", inputs.conv_weight, channels=channels, width=width)
    check_shape("x_proj's weight", inputs.x_proj, outputs=rank + 2 * states, channels=channels)
    check_shape("dt_proj's weight", inputs.dt_proj, channels=channels, rank=rank)
    for name in ("conv_bias", "dt_bias", "D"):
        check_shape(name, getattr(inputs, name), channels=channels)
    kept = max(inputs.conv_state.shape[2], width - 1)
    check_shape("conv_state", inputs.conv_state, batch=batch, channels=channels, width=kept)
    check_shape("ssm_state", inputs.ssm_state, batch=batch, channels=channels, states=states)
    checked_working_type(inputs)
    return (Spec((batch, 1, channels), inputs.xz.dtype), inputs.conv_state, inputs.ssm_state), ()


OP = Op(
    name="mamba_step",
    package=__name__.rpartition(".")[0],
    inputs=Inputs,
    optional=("conv_bias", "dt_bias"),
    options=Options,
    outputs=("output", "conv_state", "ssm_state"),
    saved=(),
    extent=lambda inputs, options: inputs.xz.shape[:2],
    layout=layout,
    internal=True,
)
