"""The scans' rows of the table of ops: random arguments, checks, workloads and peers."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

import numba_rnn_reference as reference

from ..._core.cases import Arguments, Entry, Peer, Workload
from ..._core.dtypes import numpy_dtype
from ..._core.samples import COPY, normal, seqs_of, sequence_layout, torch_peer, with_axis_last
from . import cumsum, linear_scan, logcumsumexp

_ALGORITHMS = ("sequential", "parallel")


def prefix_arguments(
    *shape: int, dtype: str = "float32", seed: int = 0, axis: int = 1, time_last: bool = False, **layout: Any
) -> Arguments:
    """`time_last` makes `axis` contiguous. `layout` is any of `cu_seqlens` and `reverse`."""
    x = normal(np.random.default_rng(seed), shape, dtype)
    return dict(x=with_axis_last(x, axis) if time_last else x, axis=axis) | sequence_layout(layout)


def linear_arguments(
    *shape: int,
    dtype: str = "float32",
    seed: int = 0,
    gate_shape: tuple[int, ...] | None = None,
    initial_state: bool = False,
    time_last: bool = False,
    **layout: Any,
) -> Arguments:
    """Gates of size 0.9 to 1, so that a state lasts across threads and tiles; complex ones turn as well."""
    rng = np.random.default_rng(seed)
    gate_shape = shape if gate_shape is None else gate_shape
    a = 1 - np.asarray(rng.random(gate_shape, np.float32)) ** 2 / 10
    a = a * np.exp(1j * rng.normal(size=gate_shape)) if "complex" in dtype else a
    made = dict(a=np.asarray(a, numpy_dtype(dtype)), x=normal(rng, shape, dtype))
    if time_last:
        made = {name: with_axis_last(array, 1) if array.ndim == len(shape) else array for name, array in made.items()}
    if initial_state:
        seqs = seqs_of(shape[0], layout)
        made["initial_state"] = normal(rng, (seqs, *shape[2:]), dtype)
    return made | sequence_layout(layout)


def _product(given: Arguments) -> tuple[Callable[..., Any], Arguments]:
    return lambda a, x: a * x, given


def _prefix_entry(function: Callable[..., Any], exponentials: int, *workloads: Workload) -> Entry:
    return Entry(
        function=function,
        reference=getattr(reference, function.__name__),
        algorithms=_ALGORITHMS,
        arguments=prefix_arguments,
        activations=("x",),
        checks=(((2, 150, 12), {}), ((2, 700), dict(cu_seqlens=[0, 650, 650, 700], reverse=True))),
        workloads=(*workloads, Workload("cpu", (4, 8, 2048, 64), "float32", dict(axis=2))),
        peers=(COPY, torch_peer(function.__name__)),
        exponentials=lambda work: exponentials * math.prod(work.shape),
        time_axis=2,
        channel_axis=3,
    )


def _on_gpu(shape: tuple[int, ...], dtype: str) -> Workload:
    return Workload("cuda", shape, dtype, dict(axis=2))


ENTRIES = (
    _prefix_entry(
        cumsum,
        0,
        _on_gpu((8, 16, 8192, 64), "float32"),
        _on_gpu((8, 16, 8192, 64), "bfloat16"),
        _on_gpu((1, 4, 262144, 64), "float32"),
    ),
    _prefix_entry(logcumsumexp, 2, _on_gpu((8, 16, 8192, 64), "float32")),
    Entry(
        function=linear_scan,
        reference=reference.linear_scan,
        algorithms=_ALGORITHMS,
        arguments=linear_arguments,
        activations=("a", "x"),
        checks=(
            ((2, 150, 12), dict(initial_state=True, lengths=[150, 70])),
            ((1, 700, 2), dict(dtype="complex64", gate_shape=(2,), time_last=True, cu_seqlens=[0, 650, 700])),
        ),
        workloads=(
            Workload(
                "cuda",
                (8, 8192, 1536),
                "float32",
                also_time_last=True,
            ),
            Workload("cpu", (4, 4096, 512), "float32"),
        ),
        peers=(Peer("torch.mul", "torch", ("cpu", "cuda"), _product),),
        exponentials=lambda work: 0,
    ),
)
