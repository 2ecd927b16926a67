"""The causal convolution's row of the table of ops: random arguments, checks, workloads and peers."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from numba_rnn_reference import causal_conv1d as reference

from ..._core import samples
from ..._core.cases import Arguments, Entry, Peer, Workload
from ..._core.dtypes import working_type
from . import causal_conv1d


def arguments(
    batch: int,
    time: int,
    channels: int,
    *,
    width: int = 4,
    dtype: str = "float32",
    seed: int = 0,
    activation: str | None = "silu",
    initial_state: bool = False,
    time_last: bool = False,
    **layout: Any,
) -> Arguments:
    """Random arguments. `layout` is any of `cu_seqlens`, `lengths` and `reverse`."""
    rng = np.random.default_rng(seed)
    real = working_type([dtype])
    x = samples.normal(rng, (batch, time, channels), dtype)
    made = dict(
        x=samples.with_axis_last(x, 1) if time_last else x,
        weight=samples.normal(rng, (channels, width), real) / 2,
        bias=samples.normal(rng, (channels,), real),
    )
    if initial_state:
        made["initial_state"] = samples.normal(rng, (samples.seqs_of(batch, layout), channels, width - 1), dtype)
    return made | samples.sequence_layout(layout) | dict(activation=activation)


def _torch(given: Arguments) -> tuple[Callable[..., Any], Arguments]:
    """With time contiguous, as it prefers."""
    from torch.nn import functional

    def convolve(x: Any, weight: Any, bias: Any, activation: str) -> Any:
        channels, width = weight.shape
        y = functional.conv1d(x, weight[:, None].to(x.dtype), bias.to(x.dtype), padding=width - 1, groups=channels)
        return functional.silu(y[..., : x.shape[2]])

    return convolve, given | dict(x=given["x"].detach().mT.contiguous().requires_grad_())


def _upstream(given: Arguments) -> tuple[Callable[..., Any], Arguments]:
    from causal_conv1d import causal_conv1d_fn

    return causal_conv1d_fn, given | dict(x=given["x"].detach().mT.requires_grad_())


ENTRIES = (
    Entry(
        function=causal_conv1d,
        reference=reference,
        algorithms=(),
        arguments=arguments,
        activations=("x",),
        checks=(
            ((2, 37, 12), dict(initial_state=True, lengths=[37, 2])),
            ((1, 45, 3), dict(width=7, time_last=True, cu_seqlens=[0, 40, 40, 45], reverse=True)),
            ((2, 40, 3), dict(activation=None, time_last=True)),
        ),
        workloads=(
            Workload("cuda", (8, 2048, 4096), "bfloat16", also_time_last=True),
            Workload("cpu", (4, 1024, 1024), "float32"),
        ),
        peers=(
            Peer("torch", "torch", ("cpu", "cuda"), _torch),
            Peer("causal-conv1d", "causal_conv1d", ("cuda",), _upstream),
        ),
        exponentials=lambda work: 2 * math.prod(work.shape),
    ),
)
