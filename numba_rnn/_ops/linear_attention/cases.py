"""The two ops' rows of the table of ops: random arguments, checks, workloads and peers."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np

import numba_rnn_reference as references

from ..._core import samples
from ..._core.cases import Arguments, Entry, Peer, Workload
from ..._core.dtypes import numpy_dtype, working_type
from . import gated_delta_rule, gated_linear_attention


def arguments(
    batch: int,
    time: int,
    heads: int,
    keys: int,
    *,
    dtype: str = "float32",
    seed: int = 0,
    values: int | None = None,
    group: int = 1,
    gate: str | None = "key",
    gate_dtype: str | None = None,
    initial_state: bool = False,
    **layout: Any,
) -> Arguments:
    """Random arguments, with gates like a fresh layer's. `gate` is "head", "key" or None, and `heads` counts key heads.

    `layout` is any of `cu_seqlens`, `lengths` and `reverse`.
    """
    rng = np.random.default_rng(seed)
    values = keys if values is None else values
    each = batch, time, heads * group
    made: Arguments = {name: samples.normal(rng, (batch, time, heads, keys), dtype) for name in "qk"}
    made |= dict(v=samples.normal(rng, (*each, values), dtype), g=None)
    if gate:
        logits = samples.normal(rng, (*each, keys) if gate == "key" else each, "float32")
        made["g"] = (-np.log1p(np.exp(logits)) / 16).astype(numpy_dtype(gate_dtype or dtype))
    if initial_state:
        shape = samples.seqs_of(batch, layout), heads * group, keys, values
        made["initial_state"] = samples.normal(rng, shape, working_type([dtype]))
    return made | samples.sequence_layout(layout)


def delta_arguments(
    *shape: int,
    dtype: str = "float32",
    seed: int = 0,
    gate: str | None = "head",
    normalize_qk: bool = True,
    weakened: float = 1,
    **options: Any,
) -> Arguments:
    """As `arguments`. The gates are in the working type, and the keys no longer than 1 by the time they are used.

    The log decay is `weakened` by that factor.
    """
    made = arguments(*shape, dtype=dtype, seed=seed, gate=gate, gate_dtype=working_type([dtype]), **options)
    made["beta"] = np.random.default_rng(seed + 1).random(made["v"].shape[:3]).astype(numpy_dtype(dtype))
    if gate:
        made["g"] /= weakened
    if not normalize_qk:
        k = made["k"].astype(np.float64)
        made["k"] = (k / np.sqrt((k**2).sum(3, keepdims=True) + 1)).astype(numpy_dtype(dtype))
    return made | dict(normalize_qk=normalize_qk)


def _transformers(given: Arguments) -> tuple[Callable[..., Any], Arguments]:
    from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

    def chunked(q: Any, k: Any, v: Any, g: Any, beta: Any, normalize_qk: bool) -> Any:
        return inspect.unwrap(torch_chunk_gated_delta_rule)(q, k, v, g, beta, use_qk_l2norm_in_kernel=normalize_qk)

    return chunked, given


def _fla(given: Arguments) -> tuple[Callable[..., Any], Arguments]:
    from fla.ops import gated_delta_rule, gla, kda

    tensors = {name: value for name, value in given.items() if name != "normalize_qk"}
    if "beta" not in given:
        return gla.chunk_gla, tensors
    function = kda.chunk_kda if given["g"].ndim == 4 else gated_delta_rule.chunk_gated_delta_rule
    return functools.partial(function, use_qk_l2norm_in_kernel=given["normalize_qk"]), tensors


def _flash_qla(given: Arguments) -> tuple[Callable[..., Any], Arguments]:
    from flash_qla import chunk_gated_delta_rule

    tensors = {name: value for name, value in given.items() if name != "normalize_qk"}
    return functools.partial(chunk_gated_delta_rule, use_qk_l2norm_in_kernel=given["normalize_qk"]), tensors


def _flashinfer(given: Arguments) -> tuple[Callable[..., Any], Arguments]:
    """It takes packed sequences alone, and the decay itself."""
    import torch
    from flashinfer.gdn_prefill import chunk_gated_delta_rule

    batch, time = given["q"].shape[:2]
    edges = torch.arange(batch + 1, device=given["q"].device) * time
    tensors = {name: given[name].detach().flatten(0, 1) for name in ("q", "k", "v", "g", "beta")}
    tensors |= dict(g=tensors["g"].float().exp(), beta=tensors["beta"].float())
    return functools.partial(chunk_gated_delta_rule, cu_seqlens=edges, output_final_state=True), tensors


def _is_plain(workload: Workload) -> bool:
    is_special = {"gate", "cu_seqlens"} & set(workload.options) or workload.options.get("normalize_qk", True)
    return workload.shape[1] > 1 and not is_special


_DOCUMENTS = [0, 1500, 2300, 7100, 7500, 11000, 17900, 18600, 21700, 26900, 27200, 30100, 32768]
_MODELS: tuple[tuple[tuple[int, ...], Arguments], ...] = (
    ((4, 4096, 32, 128), {}),
    ((4, 4096, 16, 128), {}),
    ((1, 32768, 16, 128), dict(group=2)),
    ((1, 32768, 2, 128), dict(group=4)),
    ((1, 32768, 2, 128), dict(group=4, weakened=1024)),
    ((1, 32768, 16, 128), dict(group=4, cu_seqlens=_DOCUMENTS)),
    ((4, 4096, 32, 128), dict(gate="key")),
    ((1, 32768, 8, 128), dict(gate="key")),
)
_NEWER = (
    Peer("FlashQLA", "flash_qla", ("cuda",), _flash_qla, serves=_is_plain),
    Peer("FlashInfer", "flashinfer", ("cuda",), _flashinfer, differentiable=False, serves=_is_plain),
)
_FLA = Peer("fla", "fla", ("cuda",), _fla, serves=lambda each: each.shape[1] > 1 and "cu_seqlens" not in each.options)
_BOTH: Arguments = dict(
    algorithms=("recurrent", "chunked"),
    exponentials=lambda workload: math.prod(workload.shape[:3]),
    channel_axis=3,
    rounds_operands=True,
)
ENTRIES = (
    Entry(
        function=gated_linear_attention,
        reference=references.gated_linear_attention,
        arguments=arguments,
        activations=("q", "k", "v", "g"),
        checks=(((1, 13, 1, 8), dict(dtype="float16", initial_state=True, reverse=True)),),
        workloads=(Workload("cuda", (4, 4096, 32, 128), "bfloat16"), Workload("cpu", (2, 512, 4, 64), "float32")),
        peers=(_FLA,),
        **_BOTH,
    ),
    Entry(
        function=gated_delta_rule,
        reference=references.gated_delta_rule,
        arguments=delta_arguments,
        activations=("q", "k", "v", "g", "beta"),
        checks=(((1, 13, 1, 8), dict(dtype="float16", initial_state=True, lengths=[11])),),
        gpu_checks=(
            ((2, 130, 1, 128), dict(dtype="bfloat16", initial_state=True)),
            ((1, 1100, 1, 128), dict(dtype="bfloat16", group=2)),  # long enough for its time to be split
            ((1, 130, 1, 128), dict(dtype="bfloat16", gate="key")),
        ),
        workloads=(
            Workload("cuda", (4, 4096, 32, 128), "bfloat16"),
            Workload("cuda", (1, 32768, 32, 128), "bfloat16"),
            Workload("cuda", (4, 4096, 32, 128), "bfloat16", dict(gate="key")),
            *(Workload("cuda", shape, "bfloat16", dict(options, normalize_qk=False)) for shape, options in _MODELS),
            Workload("cuda", (4, 4096, 32, 128), "float16"),
            Workload("cuda", (64, 1, 32, 128), "bfloat16", dict(initial_state=True)),
            Workload("cpu", (2, 512, 4, 64), "float32"),
        ),
        peers=(Peer("transformers", "transformers", ("cpu",), _transformers), _FLA, *_NEWER),
        **_BOTH,
    ),
)
