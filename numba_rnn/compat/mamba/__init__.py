"""mamba-ssm's functions, layers and language model, for torch tensors on the CPU or a GPU."""

from ..._core import optional as _optional

_optional.require("torch", "numba_rnn.compat.mamba")

from ._attention import MHA  # noqa: E402
from ._gated_norms import GatedLayerNorm, GatedRMSNorm, layernorm_fn, rmsnorm_fn  # noqa: E402
from ._generation import GenerationMixin, InferenceParams, decode, sample, update_graph_cache  # noqa: E402
from ._mamba3 import Mamba3, mamba3_siso_combined  # noqa: E402
from ._model import MambaConfig, MambaLMHeadModel, MixerModel, create_block  # noqa: E402
from ._modules import Block, GatedMLP, Mamba, Mamba2, Mamba2Simple  # noqa: E402
from ._norms import RMSNorm, layer_norm_fn, rms_norm_fn  # noqa: E402
from ._selective_scan import mamba_inner_fn, selective_scan_fn, selective_scan_ref, selective_state_update  # noqa: E402
from ._ssd import mamba_chunk_scan_combined, mamba_split_conv1d_scan_combined, ssd_minimal_discrete  # noqa: E402

__all__ = [
    "MHA", "Block", "GatedLayerNorm", "GatedMLP", "GatedRMSNorm", "GenerationMixin", "InferenceParams", "Mamba",
    "Mamba2", "Mamba2Simple", "Mamba3", "MambaConfig", "MambaLMHeadModel", "MixerModel", "RMSNorm", "create_block",
    "decode", "layer_norm_fn", "layernorm_fn", "mamba3_siso_combined", "mamba_chunk_scan_combined", "mamba_inner_fn",
    "mamba_split_conv1d_scan_combined", "rms_norm_fn", "rmsnorm_fn", "sample", "selective_scan_fn",
    "selective_scan_ref", "selective_state_update", "ssd_minimal_discrete", "update_graph_cache",
]  # fmt: skip
