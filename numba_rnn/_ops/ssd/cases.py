"""Mamba-2's row of the table of ops: random arguments, checks, workloads and peers."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from numba_rnn_reference import ssd as reference

from ..._core import samples
from ..._core.cases import Arguments, Entry, Peer, Workload
from ..._core.dtypes import working_type
from . import ssd


def arguments(
    batch: int,
    time: int,
    heads: int,
    size: int,
    groups: int,
    states: int,
    *,
    dtype: str = "float32",
    seed: int = 0,
    gated: bool = False,
    wide_D: bool = False,
    delta_limit: tuple[float, float] | None = None,
    initial_state: bool = False,
    **layout: Any,
) -> Arguments:
    """Random arguments, with step sizes and decays like a fresh layer's. `gated` adds z.

    `layout` is any of `cu_seqlens`, `lengths` and `reverse`.
    """
    rng = np.random.default_rng(seed)
    real = working_type([dtype])
    step_sizes = np.exp(rng.uniform(math.log(1e-3), math.log(1e-1), heads))
    made: Arguments = dict(
        u=samples.normal(rng, (batch, time, heads, size), dtype),
        delta=samples.normal(rng, (batch, time, heads), dtype),
        A=-rng.uniform(1, 16, heads).astype(real),
        B=samples.normal(rng, (batch, time, groups, states), dtype),
        C=samples.normal(rng, (batch, time, groups, states), dtype),
        D=samples.normal(rng, (heads, size) if wide_D else (heads,), real),
        delta_bias=np.log(np.expm1(step_sizes)).astype(real),
    )
    if gated:
        made["z"] = samples.normal(rng, made["u"].shape, dtype)
    if initial_state:
        made["initial_state"] = samples.normal(rng, (samples.seqs_of(batch, layout), heads, size, states), real)
    return made | samples.sequence_layout(layout) | dict(delta_softplus=True, delta_limit=delta_limit)


def _called_as_upstream(function: Callable[..., Any], chunk_size: int) -> Callable[..., Any]:
    def scan(u: Any, delta: Any, A: Any, B: Any, C: Any, D: Any, delta_bias: Any, **_: Any) -> Any:
        return function(u, delta, A, B, C, chunk_size, D=D, dt_bias=delta_bias, dt_softplus=True)

    return scan


def _transformers(given: Arguments) -> tuple[Callable[..., Any], Arguments]:
    """With chunks of 64, which a CPU runs faster than the models' 256."""
    from transformers.models.mamba2.modeling_mamba2 import mamba2_chunk_scan

    return _called_as_upstream(inspect.unwrap(mamba2_chunk_scan), 64), given


def _mamba_ssm(given: Arguments) -> tuple[Callable[..., Any], Arguments]:
    from mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined

    return _called_as_upstream(mamba_chunk_scan_combined, 256), given


ENTRIES = (
    Entry(
        function=ssd,
        reference=reference,
        algorithms=("recurrent", "chunked"),
        arguments=arguments,
        activations=("u", "delta", "B", "C", "z"),
        checks=(((1, 13, 2, 8, 1, 8), dict(dtype="float16", initial_state=True, reverse=True)),),
        workloads=(
            Workload("cuda", (8, 2048, 24, 64, 1, 128), "bfloat16"),
            Workload("cuda", (4, 4096, 80, 64, 1, 128), "bfloat16"),
            Workload("cuda", (1, 32768, 128, 64, 8, 128), "bfloat16"),
            Workload("cuda", (4, 4096, 32, 128, 1, 256), "bfloat16"),
            *(Workload("cuda", (8, 2048, 24, 64, 1, 128), dtype) for dtype in ("float16", "float32")),
            Workload("cuda", (64, 1, 80, 64, 1, 128), "bfloat16", dict(initial_state=True)),
            Workload("cpu", (2, 512, 8, 64, 1, 64), "float32"),
        ),
        peers=(
            Peer("transformers", "transformers", ("cpu",), _transformers),
            Peer("mamba-ssm", "mamba_ssm", ("cuda",), _mamba_ssm, serves=lambda workload: workload.shape[1] > 1),
        ),
        exponentials=lambda workload: math.prod(workload.shape[:3]),
        channel_axis=3,
        rounds_operands=True,
    ),
)
