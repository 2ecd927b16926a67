"""The recurrences that are methods of a family's own classes. Each maker is given the original."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ... import steps
from ..._ops.linear_attention import gated_linear_attention
from ..._ops.scan import scan
from ..._ops.scans import linear_scan
from ...nn._layer import precise
from ._packing import packing_of

Function = Callable[..., Any]


def _rg_lru(_: Function) -> Function:
    def _rnn_scan(
        self: Any, hidden_states: Tensor, recurrent_gate: Tensor, reset: Tensor, recurrent_states: Tensor | None,
        acc_dtype: torch.dtype = torch.float32,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        start = None if recurrent_states is None else recurrent_states.to(hidden_states.device)
        y, state = linear_scan(recurrent_gate * ~reset, hidden_states, initial_state=start)
        return y, state.to(acc_dtype)

    return _rnn_scan


def _lightning_attention(original: Function) -> Function:
    names = list(inspect.signature(original).parameters)[2:5]

    @functools.wraps(original)
    def forward(self: Any, hidden_states: Tensor, *arguments: Any, **keywords: Any) -> tuple[Tensor, Tensor]:
        given = dict(zip(names, arguments, strict=False)) | keywords
        mask, cache = given.get(names[1]), given.get(names[2], given.get("past_key_values"))
        qkv = self.act_fn(self.qkv_proj(hidden_states))
        qkv = qkv if mask is None else qkv * mask[:, :, None].to(qkv.dtype)
        q, k, v = qkv.unflatten(2, (self.num_attention_heads, 3, self.head_dim)).unbind(3)
        timed = q, k, v, -precise(self.slope_rate).flatten().expand(q.shape[:3])
        start = None if cache is None else cache.get_linear_cache(self.layer_idx)
        op, packing = functools.partial(gated_linear_attention, scale=1.0), packing_of(given, hidden_states)
        y, state = packing.run(op, timed, start) if packing else op(*timed, initial_state=start)
        if cache is not None:
            cache.set_linear_cache(self.layer_idx, state)
        return self.out_proj(self.output_gate(hidden_states).sigmoid() * self.norm(y.flatten(2))), state

    return forward


def _mlstm(_: Function) -> Function:
    def forward(
        self: Any, query: Tensor, key: Tensor, value: Tensor, igate: Tensor, fgate: Tensor,
        c_initial: Tensor | None = None, n_initial: Tensor | None = None, m_initial: Tensor | None = None,
        return_last_states: bool | None = None, mode: str | None = None,
    ) -> Any:  # fmt: skip
        _, heads, _, keys = query.shape
        shapes = (heads, keys, value.shape[3]), (heads, keys), (heads, 1)
        h, n, m = (
            precise(query.new_zeros(())).expand(1, *shape) if part is None else part
            for part, shape in zip((c_initial, n_initial, m_initial), shapes, strict=True)
        )

        def step(state: Any, q: Any, k: Any, v: Any, i: Any, f: Any) -> Any:
            return steps.mlstm(state, keys**-0.5 * q, k, v, i, f, eps=self.config.eps)

        inputs = [each.transpose(1, 2) for each in (query, key, value, igate, fgate)]
        y, (h, n, m) = scan(step, (h, n, m[..., 0]), *inputs)
        wants_state = self.config.return_last_states if return_last_states is None else return_last_states
        is_inference = "train" not in (mode or self.config.mode)
        return (y.transpose(1, 2), (h, n, m[..., None])) if wants_state or is_inference else y.transpose(1, 2)

    return forward


# For each family: the class, its method, what makes ours, and the attributes that the original may read.
METHODS: dict[str, tuple[str, str, Callable[[Function], Function], str]] = dict(
    recurrent_gemma=("RecurrentGemmaRglru", "_rnn_scan", _rg_lru, ""),
    xlstm=("xLSTMBackend", "forward", _mlstm, "config _train_fn _inference_fn"),
    minimax=(
        "MiniMaxLightningAttention",
        "forward",
        _lightning_attention,
        "act_fn block_size diagonal_decay head_dim key_decay layer_idx norm num_attention_heads out_proj output_gate "
        "qkv_proj query_decay slope_rate",
    ),
)
