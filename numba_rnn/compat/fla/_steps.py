"""The functions of flash-linear-attention 0.6 that are `numba_rnn.steps` under `scan`."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ... import math, steps
from ..._ops.scan import scan
from ._delta_rule import GATE_KEYWORDS, log_decay
from ._linear_attention import run


def _scanned(
    step: Callable[..., Any], normalizes: bool, v: Any, q: Any, k: Any, *others: Any, scale: Any, initial_state: Any,
    **layout: Any,
) -> Any:  # fmt: skip
    """`v` comes first, since the output has the first input's type."""
    if q.ndim != 4 or v.ndim < 4:
        raise ValueError(
            f"q and v have shapes {tuple(q.shape)} and {tuple(v.shape)}; expected (batch, time, heads, ...)"
        )
    factor = q.shape[3] ** -0.5 if scale is None else scale

    def whole_step(h: Any, v: Any, q: Any, k: Any, *others: Any) -> Any:
        if normalizes:
            q, k = (x * math.rsqrt((x * x).sum(-1)[..., None] + 1e-6) for x in (q, k))
        o, h = step(h, q, k, v, *others)
        return factor * o, h

    if initial_state is None:
        shape = 1, v.shape[-2], q.shape[3], v.shape[-1]
        initial_state = v.new_zeros(()).expand(shape) if hasattr(v, "new_zeros") else np.zeros_like(v, shape=shape)
    return scan(whole_step, initial_state, v, q, k, *others, **layout)


def _run(step: Callable[..., Any], given: dict[str, Any], q: Any, k: Any, v: Any, *others: Any) -> tuple[Any, Any]:
    op = functools.partial(_scanned, step, given.get("use_qk_l2norm_in_kernel", False))
    return run(op, v, q, k, *others, given=given, reads=GATE_KEYWORDS)


def _diagonal_plus_low_rank(h: Any, q: Any, k: Any, v: Any, a: Any, b: Any, gk: Any) -> Any:
    return steps.rwkv7(h, q, gk, k, v, a, b)


def chunk_dplr_delta_rule(
    q: Any, k: Any, v: Any, a: Any, b: Any, gk: Any, scale: float | None = None, initial_state: Any = None,
    output_final_state: bool = False, cu_seqlens: Any = None, cu_seqlens_cpu: Any = None, safe_gate: bool = False,
    chunk_size: int | None = None, disable_recompute: bool = False, cp_context: Any = None,
    lower_bound: float | None = None, **kwargs: Any,
) -> tuple[Any, Any]:  # fmt: skip
    """`steps.rwkv7`, with the log decay `gk`. Returns `(o, final_state)`, with None unless `output_final_state`."""
    return _run(_diagonal_plus_low_rank, locals(), q, k, v, a, b, gk)


def fused_recurrent_dplr_delta_rule(
    q: Any, k: Any, v: Any, a: Any, b: Any, gk: Any, scale: float | None = None, initial_state: Any = None,
    output_final_state: bool = False, reverse: bool = False, cu_seqlens: Any = None,
) -> tuple[Any, Any]:  # fmt: skip
    """As `chunk_dplr_delta_rule`."""
    return _run(_diagonal_plus_low_rank, locals(), q, k, v, a, b, gk)


def chunk_rwkv7(
    r: Any, w: Any, k: Any, v: Any, a: Any, b: Any, scale: float = 1.0, initial_state: Any = None,
    output_final_state: bool = False, cu_seqlens: Any = None, cu_seqlens_cpu: Any = None, safe_gate: bool = False,
    chunk_size: int | None = None, disable_recompute: bool = False, cp_context: Any = None,
    lower_bound: float | None = None,
) -> tuple[Any, Any]:  # fmt: skip
    """As `chunk_dplr_delta_rule`, under RWKV's names."""
    return _run(_diagonal_plus_low_rank, locals(), r, k, v, a, b, w)


def fused_recurrent_rwkv7(
    r: Any, w: Any, k: Any, v: Any, a: Any, b: Any, scale: float | None = None, initial_state: Any = None,
    output_final_state: bool = True, cu_seqlens: Any = None,
) -> tuple[Any, Any]:  # fmt: skip
    """As `chunk_rwkv7`, but its default `scale` is keys ** -0.5."""
    return _run(_diagonal_plus_low_rank, locals(), r, k, v, a, b, w)


def chunk_gdn2(
    q: Any, k: Any, v: Any, g: Any, b: Any, w: Any, scale: float | None = None, initial_state: Any = None,
    output_final_state: bool = False, use_qk_l2norm_in_kernel: bool = False, use_gate_in_kernel: bool = False,
    cu_seqlens: Any = None, cu_seqlens_cpu: Any = None, safe_gate: bool = False, lower_bound: float | None = None,
    disable_recompute: bool = False, return_intermediate_states: bool = False, state_v_first: bool = False,
    cp_context: Any = None, **kwargs: Any,
) -> tuple[Any, Any]:  # fmt: skip
    """`steps.gated_deltanet2`, with the keywords of `chunk_kda`."""
    return _run(steps.gated_deltanet2, locals(), q, k, v, log_decay(locals() | kwargs), b, w)


def fused_recurrent_gdn2(
    q: Any, k: Any, v: Any, g: Any, b: Any, w: Any, A_log: Any = None, dt_bias: Any = None, scale: float | None = None,
    initial_state: Any = None, output_final_state: bool = False, use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False, lower_bound: float | None = None, state_v_first: bool = False,
    cu_seqlens: Any = None, **kwargs: Any,
) -> tuple[Any, Any]:  # fmt: skip
    """As `chunk_gdn2`."""
    return _run(steps.gated_deltanet2, locals(), q, k, v, log_decay(locals()), b, w)


def chunk_gated_delta_product(
    q: Any, k: Any, v: Any, g: Any, beta: Any, num_householder: int, scale: float | None = None,
    initial_state: Any = None, output_final_state: bool = False, use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Any = None, cu_seqlens_cpu: Any = None, cp_context: Any = None, **kwargs: Any,
) -> tuple[Any, Any]:  # fmt: skip
    """`steps.delta_product`. The time axis of `k`, `v` and `beta` has `num_householder` entries for each step."""
    given, writes = dict(locals()), []
    for name, x in dict(k=k, v=v, beta=beta).items():
        if x.shape[1] != q.shape[1] * num_householder:
            raise ValueError(f"{name} has shape {tuple(x.shape)}; expected time * num_householder along axis 1")
        writes.append(x.reshape(x.shape[0], q.shape[1], num_householder, *x.shape[2:]))
    return _run(steps.delta_product, given, q, *writes, *([] if g is None else [g]))
