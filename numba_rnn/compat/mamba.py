"""mamba-ssm's functions, layers and language model, for torch tensors on the CPU or a GPU."""

from .._core import optional as _optional

_optional.require("torch", "numba_rnn.compat.mamba")

from ._mamba import mamba_inner_fn, selective_scan_fn, selective_scan_ref, selective_state_update  # noqa: E402
from ._mamba2 import mamba_chunk_scan_combined, mamba_split_conv1d_scan_combined  # noqa: E402
from ._mamba3 import Mamba3, mamba3_siso_combined  # noqa: E402
from ._mamba_gated_norms import GatedLayerNorm, GatedRMSNorm, layernorm_fn, rmsnorm_fn  # noqa: E402
from ._mamba_generation import GenerationMixin, InferenceParams  # noqa: E402
from ._mamba_model import MambaConfig, MambaLMHeadModel, MixerModel, create_block  # noqa: E402
from ._mamba_modules import Block, GatedMLP, Mamba, Mamba2  # noqa: E402
from ._mamba_norms import RMSNorm, layer_norm_fn, rms_norm_fn  # noqa: E402

__all__ = [
    "Block", "GatedLayerNorm", "GatedMLP", "GatedRMSNorm", "GenerationMixin", "InferenceParams", "Mamba", "Mamba2",
    "MambaConfig", "MambaLMHeadModel", "MixerModel", "RMSNorm", "create_block", "layer_norm_fn", "layernorm_fn",
    "mamba_chunk_scan_combined", "mamba_inner_fn", "mamba_split_conv1d_scan_combined", "rms_norm_fn", "rmsnorm_fn",
    "selective_scan_fn", "selective_scan_ref", "selective_state_update", "Mamba3", "mamba3_siso_combined",
]  # fmt: skip
