"""What takes the place of transformers' functions for Mamba-2 and the delta rule. Each maker is given the original."""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from .._ops.linear_attention import gated_delta_rule
from ._mamba import selective_state_update
from ._mamba2 import mamba_chunk_scan_combined

Function = Callable[..., Any]


def _boundaries(keywords: dict[str, Any]) -> Tensor | None:
    """Of packed sequences. Some families rename attention's keyword, and some pass it on."""
    return keywords.get("cu_seq_lens_q") if keywords.get("cu_seqlens") is None else keywords["cu_seqlens"]


def mamba2_chunk_scan(_: Function) -> Function:
    def scan(
        hidden_states: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, chunk_size: int, D: Tensor | None = None,
        dt_bias: Tensor | None = None, initial_states: Tensor | None = None, dt_softplus: bool = False,
        dt_limit: tuple[float, float] = (0.0, math.inf), return_final_states: bool = False, **kwargs: Any,
    ) -> Any:  # fmt: skip
        return mamba_chunk_scan_combined(
            hidden_states, dt, A, B, C, chunk_size, D, kwargs.get("z"), dt_bias, initial_states, kwargs.get("seq_idx"),
            dt_softplus=dt_softplus, dt_limit=dt_limit, return_final_states=return_final_states,
        )  # fmt: skip

    return scan


def mamba2_selective_state_update(_: Function) -> Function:
    def update(
        state: Tensor, hidden_states: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None = None,
        dt_bias: Tensor | None = None, dt_softplus: bool = False, z: Tensor | None = None, **kwargs: Any,
    ) -> Tensor:  # fmt: skip
        return selective_state_update(state, hidden_states, dt, A, B, C, D, z, dt_bias, dt_softplus)

    return update


def torch_recurrent_gated_delta_rule(_: Function) -> Function:
    def recurrent(
        query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, initial_state: Tensor | None = None,
        output_final_state: bool = False, use_qk_l2norm_in_kernel: bool = False, **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:  # fmt: skip
        edges = _boundaries(kwargs) if len(query) == 1 and initial_state is None else None
        o, state = gated_delta_rule(
            query, key, value, g, beta,
            normalize_qk=use_qk_l2norm_in_kernel, initial_state=initial_state, cu_seqlens=edges,
        )  # fmt: skip
        last = state if edges is None else state[-1:]  # the cache has one state for each row
        return o, last if output_final_state else None

    return recurrent


def torch_chunk_gated_delta_rule(original: Function) -> Function:
    run = torch_recurrent_gated_delta_rule(original)

    def chunked(
        query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, chunk_size: int = 64,
        initial_state: Tensor | None = None, output_final_state: bool = False, use_qk_l2norm_in_kernel: bool = False,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:  # fmt: skip
        return run(query, key, value, g, beta, initial_state, output_final_state, use_qk_l2norm_in_kernel, **kwargs)

    return chunked
