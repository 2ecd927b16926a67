"""Functions of flash-linear-attention 0.6, where arrays are (batch, time, heads, ...)."""

from ._delta_rule import (
    chunk_delta_rule,
    chunk_gated_delta_rule,
    chunk_kda,
    fused_recurrent_delta_rule,
    fused_recurrent_gated_delta_rule,
    fused_recurrent_kda,
)
from ._linear_attention import chunk_gla, chunk_simple_gla, fused_recurrent_gla, fused_recurrent_simple_gla
from ._patching import patch, unpatch
from ._slot_attention import chunk_gsa, fused_recurrent_gsa
from ._steps import (
    chunk_dplr_delta_rule,
    chunk_gated_delta_product,
    chunk_gdn2,
    chunk_rwkv7,
    fused_recurrent_dplr_delta_rule,
    fused_recurrent_gdn2,
    fused_recurrent_rwkv7,
)

__all__ = [
    "chunk_delta_rule",
    "chunk_dplr_delta_rule",
    "chunk_gated_delta_product",
    "chunk_gated_delta_rule",
    "chunk_gdn2",
    "chunk_gla",
    "chunk_gsa",
    "chunk_kda",
    "chunk_rwkv7",
    "chunk_simple_gla",
    "fused_recurrent_delta_rule",
    "fused_recurrent_dplr_delta_rule",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_gdn2",
    "fused_recurrent_gla",
    "fused_recurrent_gsa",
    "fused_recurrent_kda",
    "fused_recurrent_rwkv7",
    "fused_recurrent_simple_gla",
    "patch",
    "unpatch",
]  # fmt: skip
