"""Softmax's row of the table of ops: random arguments, checks, workloads and peers."""

import math

import numpy as np

from numba_rnn_reference import softmax as reference

from ..._core.cases import Arguments, Entry, Workload
from ..._core.samples import COPY, normal, torch_peer
from . import softmax


def arguments(*shape: int, dtype: str = "float32", seed: int = 0, axis: int = -1) -> Arguments:
    return dict(x=normal(np.random.default_rng(seed), shape, dtype), axis=axis)


ENTRIES = (
    Entry(
        function=softmax,
        reference=reference,
        algorithms=(),
        arguments=arguments,
        activations=("x",),
        checks=(((3, 5, 72), {}), ((2, 2100, 3), dict(axis=1))),
        workloads=(
            Workload("cuda", (8, 16, 8192, 64), "float32"),
            Workload("cuda", (8, 16, 8192, 64), "bfloat16"),
            Workload("cpu", (4, 8, 2048, 64), "float32"),
        ),
        peers=(COPY, torch_peer("softmax")),
        exponentials=lambda work: math.prod(work.shape),
        time_axis=2,
        channel_axis=3,
    ),
)
