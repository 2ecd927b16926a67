"""Puts modules with the names of mamba-ssm and causal-conv1d in `sys.modules`."""

import importlib
import importlib.machinery
import importlib.util
import sys
import warnings
from typing import Any

_NORMS = "RMSNorm layer_norm_fn rms_norm_fn"
_CONVOLUTION = "causal_conv1d_fn causal_conv1d_update"
_MODULES = {  # with `theirs=ours` where the names differ
    "causal_conv1d": _CONVOLUTION,
    "causal_conv1d.causal_conv1d_interface": f"{_CONVOLUTION} causal_conv1d_ref",
    "causal_conv1d.causal_conv1d_varlen": "causal_conv1d_varlen_states",
    "mamba_ssm": "Mamba Mamba2 Mamba3 MambaLMHeadModel selective_scan_fn mamba_inner_fn",
    "mamba_ssm.models.config_mamba": "MambaConfig",
    "mamba_ssm.models.mixer_seq_simple": "MambaConfig MambaLMHeadModel MixerModel create_block _init_weights",
    "mamba_ssm.modules.block": "Block",
    "mamba_ssm.modules.mamba2": "Mamba2",
    "mamba_ssm.modules.mamba2_simple": "Mamba2Simple",
    "mamba_ssm.modules.mamba3": "Mamba3",
    "mamba_ssm.modules.mamba_simple": "Block Mamba",
    "mamba_ssm.modules.mha": "MHA",
    "mamba_ssm.modules.mlp": "GatedMLP",
    "mamba_ssm.modules.ssd_minimal": "ssd_minimal_discrete",
    "mamba_ssm.ops.selective_scan_interface": "mamba_inner_fn selective_scan_fn selective_scan_ref",
    "mamba_ssm.ops.triton.layer_norm": _NORMS,
    "mamba_ssm.ops.triton.layernorm": _NORMS,
    "mamba_ssm.ops.triton.layernorm_gated": "LayerNorm=GatedLayerNorm RMSNorm=GatedRMSNorm layernorm_fn rmsnorm_fn",
    "mamba_ssm.ops.triton.mamba3.mamba3_siso_combined": "mamba3_siso_combined",
    "mamba_ssm.ops.triton.selective_state_update": "selective_state_update",
    "mamba_ssm.ops.triton.ssd_combined": "mamba_chunk_scan_combined mamba_split_conv1d_scan_combined",
    "mamba_ssm.utils.generation": "GenerationMixin InferenceParams decode sample update_graph_cache",
    "mamba_ssm.utils.hf": "load_config_hf=read_config load_state_dict_hf",
}
_VERSIONS = {"causal_conv1d": "1.6.0", "mamba_ssm": "2.3.0"}  # whose interfaces these follow
_ORIGIN = "numba_rnn.compat"


def install() -> None:
    """Makes `import mamba_ssm` and `import causal_conv1d` give numba_rnn's versions, in this process.

    If either of the real packages has been imported already, it warns and changes nothing.
    """
    imported = [name for name in _VERSIONS if sys.modules.get(name) is not None]
    if real := [name for name in imported if getattr(sys.modules[name].__spec__, "origin", None) != _ORIGIN]:
        message = f"{real[0]} is imported already, so numba_rnn.compat.install() changed nothing. Call it earlier."
        warnings.warn(message, stacklevel=2)
        return

    ours: dict[str, Any] = {}
    for source in ("causal_conv1d", "mamba", "mamba._model", "mamba._checkpoints"):
        ours |= vars(importlib.import_module(f"{__package__}.{source}"))
    for path, names in _MODULES.items():
        pairs = (name.split("=") for name in names.split())
        vars(_module(path)).update({pair[0]: ours[pair[-1]] for pair in pairs})
    for name, version in _VERSIONS.items():
        _module(name).__version__ = version


def _module(path: str) -> Any:
    if sys.modules.get(path) is None:
        spec = importlib.machinery.ModuleSpec(path, None, origin=_ORIGIN, is_package=True)
        sys.modules[path] = importlib.util.module_from_spec(spec)
        parent, _, name = path.rpartition(".")
        if parent:
            setattr(_module(parent), name, sys.modules[path])
    return sys.modules[path]
