"""mamba-ssm's language model."""

import dataclasses
import functools
import math
from collections import namedtuple
from typing import Any

import torch
from torch import Tensor, nn

from . import _checkpoints as checkpoints
from ._attention import MHA
from ._generation import GenerationMixin
from ._mamba3 import Mamba3
from ._modules import Block, GatedMLP, Mamba, Mamba2, add_and_norm
from ._norms import RMSNorm

_EMBEDDINGS = "backbone.embedding.weight", "lm_head.weight"
_LAYERS = dict(Mamba1=Mamba, Mamba2=Mamba2, Mamba3=Mamba3)
CausalLMOutput = namedtuple("CausalLMOutput", ["logits"])


@dataclasses.dataclass
class MambaConfig:
    d_model: int = 2560
    d_intermediate: int = 0
    n_layer: int = 64
    vocab_size: int = 50277
    ssm_cfg: dict[str, Any] = dataclasses.field(default_factory=dict)
    attn_layer_idx: list[int] = dataclasses.field(default_factory=list)
    attn_cfg: dict[str, Any] = dataclasses.field(default_factory=dict)
    rms_norm: bool = True
    residual_in_fp32: bool = True
    fused_add_norm: bool = True
    pad_vocab_size_multiple: int = 8
    tie_embeddings: bool = True


def create_block(
    d_model: int,
    d_intermediate: int = 0,
    ssm_cfg: dict[str, Any] | None = None,
    attn_layer_idx: list[int] | None = None,
    attn_cfg: dict[str, Any] | None = None,
    norm_epsilon: float = 1e-5,
    rms_norm: bool = False,
    residual_in_fp32: bool = False,
    fused_add_norm: bool = False,
    layer_idx: int | None = None,
    device: Any = None,
    dtype: Any = None,
) -> Block:
    """A `Block` around `Mamba(d_model, **ssm_cfg)`, with a gated MLP if `d_intermediate` is not 0.

    With `layer="Mamba2"` or `"Mamba3"` in `ssm_cfg`, the mixer is that one. At the layers of `attn_layer_idx`
    it is `MHA(d_model, **attn_cfg)`.
    """
    settings = dict(ssm_cfg or {})
    if (kind := settings.pop("layer", "Mamba1")) not in _LAYERS:
        raise NotImplementedError(f"ssm_cfg asks for the layer {kind!r}, but numba_rnn has only {', '.join(_LAYERS)}")
    placed = dict(device=device, dtype=dtype)
    mixer: Any = functools.partial(_LAYERS[kind], layer_idx=layer_idx, **settings, **placed)
    if layer_idx in (attn_layer_idx or ()):
        mixer = functools.partial(MHA, layer_idx=layer_idx, **(attn_cfg or {}), **placed)
    mlp: Any = functools.partial(GatedMLP, hidden_features=d_intermediate, **placed) if d_intermediate else nn.Identity
    norm = functools.partial(RMSNorm if rms_norm else nn.LayerNorm, eps=norm_epsilon, **placed)
    block: Any = Block(d_model, mixer, mlp, norm, fused_add_norm, residual_in_fp32)
    block.layer_idx = layer_idx
    return block


@torch.no_grad()
def _init_weights(
    module: nn.Module,
    n_layer: int,
    initializer_range: float = 0.02,
    rescale_prenorm_residual: bool = True,
    n_residuals_per_layer: int = 1,
) -> None:
    """GPT-2's scheme: what adds to the residual shrinks with the root of the depth. Programs import it by this name."""
    if isinstance(module, nn.Embedding):
        module.weight.normal_(std=initializer_range)
    if isinstance(module, nn.Linear) and module.bias is not None and not getattr(module.bias, "_no_reinit", False):
        module.bias.zero_()
    for name, child in module.named_children():
        if rescale_prenorm_residual and name in ("out_proj", "fc2") and isinstance(child, nn.Linear):
            bound = 1 / math.sqrt(child.in_features * n_residuals_per_layer * n_layer)
            child.weight.uniform_(-bound, bound)


class MixerModel(nn.Module):
    """The embedding, the blocks and the last norm."""

    def __init__(
        self,
        d_model: int,
        n_layer: int,
        d_intermediate: int = 0,
        vocab_size: int = 50277,
        ssm_cfg: dict[str, Any] | None = None,
        attn_layer_idx: list[int] | None = None,
        attn_cfg: dict[str, Any] | None = None,
        norm_epsilon: float = 1e-5,
        rms_norm: bool = False,
        initializer_cfg: dict[str, Any] | None = None,
        fused_add_norm: bool = False,
        residual_in_fp32: bool = False,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.residual_in_fp32, self.fused_add_norm = residual_in_fp32, fused_add_norm
        self.embedding = nn.Embedding(vocab_size, d_model, device=device, dtype=dtype)
        mixers = d_model, d_intermediate, ssm_cfg, attn_layer_idx, attn_cfg
        norms = norm_epsilon, rms_norm, residual_in_fp32, fused_add_norm
        self.layers: Any = nn.ModuleList(create_block(*mixers, *norms, i, device, dtype) for i in range(n_layer))
        self.norm_f = (RMSNorm if rms_norm else nn.LayerNorm)(d_model, eps=norm_epsilon, device=device, dtype=dtype)
        settings: Any = dict(n_layer=n_layer, n_residuals_per_layer=2 if d_intermediate else 1)
        self.apply(functools.partial(_init_weights, **settings | (initializer_cfg or {})))

    def allocate_inference_cache(self, batch_size: int, max_seqlen: int, dtype: Any = None, **kwargs: Any) -> Any:
        caches = (layer.allocate_inference_cache(batch_size, max_seqlen, dtype, **kwargs) for layer in self.layers)
        return dict(enumerate(caches))

    def forward(self, input_ids: Tensor, inference_params: Any = None, **mixer_kwargs: Any) -> Tensor:
        x, residual = self.embedding(input_ids), None
        for layer in self.layers:
            x, residual = layer(x, residual, inference_params=inference_params, **mixer_kwargs)
        return add_and_norm(self.norm_f, x, residual, in_fp32=False)[0]


class MambaLMHeadModel(nn.Module, GenerationMixin):
    """The language model, with mamba-ssm's parameter names and checkpoints."""

    def __init__(self, config: Any, initializer_cfg: Any = None, device: Any = None, dtype: Any = None) -> None:
        super().__init__()
        self.config = config
        settings = {each.name: getattr(config, each.name) for each in dataclasses.fields(MambaConfig)}
        multiple = settings.pop("pad_vocab_size_multiple")
        del settings["tie_embeddings"]
        words = settings["vocab_size"] = -(-config.vocab_size // multiple) * multiple
        self.backbone = MixerModel(**settings, initializer_cfg=initializer_cfg, device=device, dtype=dtype)
        self.lm_head = nn.Linear(config.d_model, words, False, device, dtype)
        self.tie_weights()
        self.register_load_state_dict_pre_hook(_check_tie)

    def tie_weights(self) -> None:
        if self.config.tie_embeddings:
            self.lm_head.weight = self.backbone.embedding.weight

    def allocate_inference_cache(self, batch_size: int, max_seqlen: int, dtype: Any = None, **kwargs: Any) -> Any:
        return self.backbone.allocate_inference_cache(batch_size, max_seqlen, dtype, **kwargs)

    def forward(
        self,
        input_ids: Tensor,
        position_ids: Tensor | None = None,
        inference_params: Any = None,
        num_last_tokens: int = 0,
        **mixer_kwargs: Any,
    ) -> CausalLMOutput:
        """The logits of the last `num_last_tokens` tokens, or with 0 of all. `position_ids` is not needed."""
        x = self.backbone(input_ids, inference_params=inference_params, **mixer_kwargs)
        return CausalLMOutput(self.lm_head(x[:, -num_last_tokens:] if num_last_tokens > 0 else x))

    @classmethod
    def from_pretrained(cls, pretrained_model_name: Any, device: Any = None, dtype: Any = None, **kwargs: Any) -> Any:
        """From a folder, or from a repository of the Hugging Face Hub."""
        settings = checkpoints.read_config(pretrained_model_name)
        weights = checkpoints.read_weights(pretrained_model_name) if "d_model" in settings else {}
        if "d_model" not in settings or "backbone.embeddings.weight" in weights:
            raise ValueError(
                f"{pretrained_model_name} has no d_model in its config, or no {_EMBEDDINGS[0]}; expected a checkpoint "
                "in mamba-ssm's format, not in that of transformers"
            )
        config = MambaConfig()
        config.tie_embeddings = _are_tied(weights, settings.get("tie_embeddings"))
        vars(config).update(settings)
        if config.tie_embeddings and (shared := [weights[name] for name in _EMBEDDINGS if name in weights]):
            weights |= dict.fromkeys(_EMBEDDINGS, shared[0])
        model = cls(config, device=device, dtype=dtype, **kwargs)
        model.load_state_dict(weights)
        return model

    def save_pretrained(self, save_directory: Any) -> None:
        """An earlier checkpoint there is replaced only once the new one is whole."""
        checkpoints.write(save_directory, vars(self.config), self.state_dict())


def _are_tied(weights: dict[str, Any], stated: bool | None, prefix: str = "") -> bool:
    """Where the config does not say, the weights do. Tying two that differ would lose one of them."""
    both = [weights[prefix + name] for name in _EMBEDDINGS if prefix + name in weights]
    differ = len(both) == 2 and both[0].shape == both[1].shape and not both[0].is_meta
    differ = differ and not both[0].isclose(both[1].to(both[0]), rtol=0, atol=0, equal_nan=True).all()
    if stated and differ:
        raise ValueError(f"{' and '.join(_EMBEDDINGS)} differ, but the model ties them; expected tie_embeddings=False")
    return not differ if stated is None else stated


def _check_tie(model: Any, weights: dict[str, Any], prefix: str, *_: Any) -> None:
    _are_tied(weights, model.config.tie_embeddings, prefix)
