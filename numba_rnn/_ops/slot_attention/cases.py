"""Gated slot attention's row of the table of ops: random arguments, checks, workloads and peers."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from numba_rnn_reference import gated_slot_attention as reference

from ..._core import samples
from ..._core.cases import Arguments, Entry, Peer, Workload
from ..._core.dtypes import numpy_dtype, working_type
from . import gated_slot_attention


def arguments(
    batch: int,
    time: int,
    heads: int,
    keys: int,
    slots: int,
    *,
    dtype: str = "float32",
    seed: int = 0,
    values: int | None = None,
    group: int = 1,
    gated: bool = True,
    initial_state: bool = False,
    algorithm: str | None = None,
    **layout: Any,
) -> Arguments:
    """Random arguments, with gates like a fresh layer's. `layout` is any of `cu_seqlens`, `lengths` and `reverse`."""
    rng = np.random.default_rng(seed)
    seqs = samples.seqs_of(batch, layout)
    values = keys if values is None else values
    sizes = dict(q=(heads * group, keys), k=(heads, keys), v=(heads, values), s=(heads, slots))
    made: Arguments = {name: samples.normal(rng, (batch, time, *size), dtype) for name, size in sizes.items()}
    if gated:
        g = -np.log1p(np.exp(-made["s"].astype(np.float32))) / 8
        made |= dict(s=(-np.expm1(g)).astype(numpy_dtype(dtype)), g=g.astype(numpy_dtype(dtype)))
    if initial_state:
        shapes = (seqs, heads, keys, slots), (seqs, heads, slots, values)
        made["initial_state"] = tuple(samples.normal(rng, shape, working_type([dtype])) / 4 for shape in shapes)
    return made | samples.sequence_layout(layout) | (dict(algorithm=algorithm) if algorithm else {})


def _torch_loop(given: Arguments) -> tuple[Callable[..., Any], Arguments]:
    import torch

    def loop(q: Any, k: Any, v: Any, s: Any, g: Any) -> Any:
        hk = 0
        hv = 0
        outputs = []
        steps = (x.unbind(1) for x in (q * q.shape[3] ** -0.5, k, v, s, g.exp()))
        for q_t, k_t, v_t, s_t, decay in zip(*steps, strict=True):
            hk = hk * decay[..., None, :] + k_t[..., None] * s_t[..., None, :]
            hv = hv * decay[..., None] + s_t[..., None] * v_t[..., None, :]
            outputs.append((q_t[..., None, :] @ hk).softmax(-1) @ hv)
        return torch.stack(outputs, 1).squeeze(3)

    return loop, given


def _fla(given: Arguments) -> tuple[Callable[..., Any], Arguments]:
    from fla.ops import gsa

    tensors = {name: value for name, value in given.items() if name != "algorithm"}
    if "algorithm" in given or "initial_state" in given:
        return gsa.fused_recurrent_gsa, tensors | dict(output_final_state="initial_state" in given)
    return gsa.chunk_gsa, tensors


def _chunked(shape: tuple[int, ...]) -> Workload:
    return Workload("cuda", shape, "bfloat16")


def _recurrent(shape: tuple[int, ...]) -> Workload:
    return Workload("cuda", shape, "bfloat16", dict(algorithm="recurrent"))


ENTRIES = (
    Entry(
        function=gated_slot_attention,
        reference=reference,
        algorithms=("recurrent", "chunked"),
        arguments=arguments,
        activations=("q", "k", "v", "s", "g"),
        checks=(((1, 21, 1, 8, 8), dict(dtype="float16", initial_state=True, reverse=True)),),
        workloads=(
            _chunked((4, 2048, 4, 512, 64)),
            _chunked((8, 4096, 4, 256, 64)),
            _recurrent((4, 2048, 4, 512, 64)),
            _recurrent((8, 4096, 4, 256, 64)),
            Workload("cuda", (64, 1, 4, 512, 64), "bfloat16", dict(initial_state=True)),
            Workload("cpu", (2, 512, 4, 64, 32), "float32"),
        ),
        peers=(Peer("torch loop", "torch", ("cpu",), _torch_loop), Peer("fla", "fla", ("cuda",), _fla)),
        exponentials=lambda workload: 2 * math.prod(workload.shape[:3]) * workload.shape[4],
        channel_axis=3,
        rounds_operands=True,
    ),
)
