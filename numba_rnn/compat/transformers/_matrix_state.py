"""What takes the place of transformers' functions for Mamba-2 and the delta rule. Each maker is given the original."""

import functools
import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..._ops.linear_attention import gated_delta_rule
from ..._ops.ssd import ssd
from ..mamba._selective_scan import selective_state_update
from ._packing import packing_of

Function = Callable[..., Any]


def _run(op: Function, timed: tuple[Any, ...], state: Tensor | None, keywords: dict[str, Any]) -> Any:
    packing = packing_of(keywords, timed[0])
    return packing.run(op, timed, state) if packing else op(*timed, initial_state=state)


def mamba2_chunk_scan(_: Function) -> Function:
    def scan(
        hidden_states: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, chunk_size: int, D: Tensor | None = None,
        dt_bias: Tensor | None = None, initial_states: Tensor | None = None, dt_softplus: bool = False,
        dt_limit: tuple[float, float] = (0.0, math.inf), return_final_states: bool = False, **kwargs: Any,
    ) -> Any:  # fmt: skip
        def op(x: Tensor, dt: Tensor, B: Tensor, C: Tensor, z: Any, **state: Any) -> Any:
            options = dict(z=z, delta_bias=dt_bias, delta_softplus=dt_softplus, delta_limit=dt_limit)
            return ssd(x, dt, A, B, C, D, **options, **state)

        y, state = _run(op, (hidden_states, dt, B, C, kwargs.get("z")), initial_states, kwargs)
        return (y, state) if return_final_states else y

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
        op = functools.partial(gated_delta_rule, normalize_qk=use_qk_l2norm_in_kernel)
        o, state = _run(op, (query, key, value, g, beta), initial_state, kwargs)
        return o, state if output_final_state else None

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
