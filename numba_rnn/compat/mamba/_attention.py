"""mamba-ssm's attention layer, for its hybrids, on torch's attention."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ... import steps
from ...nn._checks import dividing
from ...nn._layer import precise
from .._causal_conv1d import causal_conv1d_fn, causal_conv1d_update
from .._tensors import check_rank


class MHA(nn.Module):
    """Self-attention with grouped keys. It may have a convolution, rotary positions, and an MLP beside it."""

    def __init__(
        self, embed_dim: int, num_heads: int, num_heads_kv: int | None = None, head_dim: int | None = None,
        mlp_dim: int = 0, qkv_proj_bias: bool = True, out_proj_bias: bool = True, softmax_scale: float | None = None,
        causal: bool = False, layer_idx: int | None = None, d_conv: int = 0, rotary_emb_dim: int = 0,
        rotary_emb_base: float = 10000.0, rotary_emb_interleaved: bool = False, device: Any = None, dtype: Any = None,
    ) -> None:  # fmt: skip
        super().__init__()
        self.embed_dim, self.num_heads, self.layer_idx, self.d_conv = embed_dim, num_heads, layer_idx, d_conv
        self.num_heads_kv = dividing("num_heads_kv", num_heads_kv or num_heads, "num_heads", num_heads)
        self.head_dim = head_dim or embed_dim // dividing("num_heads", num_heads, "embed_dim", embed_dim)
        self.mlp_dim = -(-mlp_dim // 256) * 256
        self.softmax_scale, self.causal = softmax_scale, causal
        self.rotary_emb_dim, self._rotary = rotary_emb_dim, (rotary_emb_base, rotary_emb_interleaved)
        self._width = width = (num_heads + 2 * self.num_heads_kv) * self.head_dim
        self.in_proj = nn.Linear(embed_dim, width + self.mlp_dim, qkv_proj_bias, device, dtype)
        if d_conv:
            self.conv1d = nn.Conv1d(width, width, d_conv, padding=d_conv - 1, groups=width, device=device, dtype=dtype)
        joined = num_heads * self.head_dim + self.mlp_dim // 2
        self.out_proj = nn.Linear(joined, embed_dim, out_proj_bias, device, dtype)

    def allocate_inference_cache(self, batch_size: int, max_seqlen: int, dtype: Any = None) -> tuple[Tensor, Any]:
        """The keys and values, and the convolution's state or None."""
        like = self.out_proj.weight
        kv = like.new_zeros(batch_size, max_seqlen, 2, self.num_heads_kv, self.head_dim, dtype=dtype)
        return kv, kv.new_zeros(batch_size, self._width, self.d_conv) if self.d_conv else None

    def _rotated(self, x: Tensor, positions: Tensor) -> Tensor:
        (base, is_interleaved), width = self._rotary, self.rotary_emb_dim
        exponents = torch.arange(0, width, 2, device=x.device, dtype=precise(x[:0]).dtype) / -width
        angles = positions[:, :, None, None] * base**exponents
        if not is_interleaved:
            return steps.rotate(x, angles).to(x.dtype)
        pairs = steps.rotate(x[..., :width].unflatten(3, (-1, 2)), angles[..., None])
        return torch.cat([pairs.flatten(3).to(x.dtype), x[..., width:]], 3)

    def _cache_of(self, inference_params: Any, x: Tensor) -> tuple[Tensor, Any]:
        if self.layer_idx is None:
            raise ValueError("inference_params was given to a layer whose layer_idx is None; expected an index")
        cache, first = inference_params.key_value_memory_dict, inference_params.batch_size_offset
        if self.layer_idx not in cache:
            cache[self.layer_idx] = self.allocate_inference_cache(len(x), inference_params.max_seqlen, x.dtype)
        rows: list[Any] = [None if each is None else each[first : first + len(x)] for each in cache[self.layer_idx]]
        kv, conv = rows
        if len(kv) < len(x) or inference_params.seqlen_offset + x.shape[1] > kv.shape[1]:
            found = len(x), inference_params.seqlen_offset + x.shape[1]
            raise ValueError(f"(batch, tokens) is {found}; expected at most the cache's {tuple(kv.shape[:2])}")
        return kv, conv if conv is None or inference_params.seqlen_offset else conv.zero_()

    def forward(self, x: Tensor, inference_params: Any = None) -> Tensor:
        """After the prompt, each row continues at its `lengths_per_sample`, or if that is None at `seqlen_offset`."""
        check_rank("x", x, "batch, time, embed_dim")
        qkv, of_mlp = self.in_proj(x).split([self._width, self.mlp_dim], 2)
        kv, conv = (None, None) if inference_params is None else self._cache_of(inference_params, qkv)
        if self.d_conv:
            weights = self.conv1d.weight[:, 0], self.conv1d.bias
            convolved: Any = (
                causal_conv1d_fn(qkv.mT, *weights) if conv is None else causal_conv1d_update(qkv.mT, conv, *weights)
            )
            qkv = convolved.mT
        q, k, v = qkv.unflatten(2, (-1, self.head_dim)).split([self.num_heads, *[self.num_heads_kv] * 2], 2)

        positions, mask = torch.arange(x.shape[1], device=x.device)[None], None
        continues = inference_params is not None and inference_params.seqlen_offset > 0
        if continues:
            lengths = inference_params.lengths_per_sample
            positions = positions + (inference_params.seqlen_offset if lengths is None else lengths[: len(x), None])
        if self.rotary_emb_dim:
            q, k = self._rotated(q, positions), self._rotated(k, positions)
        if kv is not None:
            kv[torch.arange(len(x), device=x.device)[:, None], positions] = torch.stack([k, v], 2).to(kv.dtype)
        if kv is not None and continues:  # the whole cache, so that a CUDA graph serves every step
            k, v = kv.to(q.dtype).unbind(2)
            last = positions if self.causal else positions[:, -1:]
            mask = torch.arange(kv.shape[1], device=x.device) <= last[:, None, :, None]
        q, k, v = (each.transpose(1, 2) for each in (q, k, v))
        options: Any = dict(attn_mask=mask, is_causal=self.causal and not continues, scale=self.softmax_scale)
        y = functional.scaled_dot_product_attention(q, k, v, **options, enable_gqa=True).transpose(1, 2).flatten(2)
        up, gate = of_mlp.tensor_split(2, 2)
        return self.out_proj(torch.cat([y, up * functional.silu(gate)], 2) if self.mlp_dim else y)
