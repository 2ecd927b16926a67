"""Runs a whole mixer of transformers on the path of our own layers.

A mixer is recognised by the attributes that its `forward` reads. One that reads any other may do something else, and
keeps its own `forward`, with the swapped functions. So does any call that our path would not serve exactly.
"""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._ops.causal_conv1d import contract as convolution
from ..._runtime.torch.private import may_have_hooks
from ..._runtime.torch.tensors import ORDINARY
from ...nn._convolution import is_plain_convolution
from ...nn._delta_mixing import delta_inputs, delta_mixer, log_decay
from ...nn._gated_norm import Norm
from ...nn._layer import SequenceLayout, precise
from ...nn._mamba2_mixing import Sizes, scan_inputs
from ...nn._mixing import Mixer, Operands, mix, mix_in_place
from .._tensors import Rows, as_one_row
from ._caches import Slot, slot_of
from ._packing import packing_of

Function = Callable[..., Any]
_SILU = "silu", "swish"
_NORM_READS = {"weight", "variance_epsilon", "activation", "group_size", "n_groups", "norm_before_gate"}
_GATE_READS = {
    "f_proj",
    "f_a_proj",
    "f_b_proj",
    "dt_bias",
    "A_log",
    "num_heads",
    "head_dim",
    "safe_gate",
    "lower_bound",
}
_GATE_READS |= {"safe_gate_lower_bound"}


class Projected(NamedTuple):
    """What a family's description gives."""

    mixer: Callable[[Norm | None], Mixer]
    projected: tuple[Tensor, ...]  # see `Operands`
    others: Any
    norm: Any  # the module, or None if the op applies the gate
    settings: Norm | None  # of that module, unless the caller must apply it
    out_proj: Any


def attributes_read(function: Function) -> set[str]:
    try:
        return set(re.findall(r"\bself\.(\w+)", inspect.getsource(function)))
    except (OSError, TypeError):
        return {"?"}


def _is_plain(module: Any, known: dict[type, Function]) -> bool:
    """Whether calling it runs the `forward` that was recognised, which another library's patch would not."""
    is_own = type(module) in known and type(module).forward is known[type(module)] and "forward" not in vars(module)
    return is_own and not may_have_hooks(module)


def _mamba2(mixer: Any, x: Tensor, is_token: bool, known: Any) -> Projected:
    sizes = Sizes(mixer.num_heads, mixer.head_dim, mixer.n_groups, mixer.ssm_state_size)
    if hasattr(mixer, "ssm_in_multiplier"):
        projected = mixer.in_proj(x * mixer.ssm_in_multiplier)
        projected = projected * mixer.mup_vector.to(projected.dtype)
    else:
        projected = mixer.in_proj(x)
    dt_limit = None if is_token else tuple(mixer.time_step_limit)  # as transformers has it
    others = scan_inputs(-precise(mixer.A_log).exp(), mixer.D, mixer.dt_bias, None)
    norm = mixer.norm if getattr(mixer, "mamba_rms_norm", True) else None
    settings = _settings_of(norm, True, known)
    if norm is None or settings:
        return Projected(functools.partial(sizes.mixer, dt_limit), (projected,), others, norm, settings, mixer.out_proj)
    z, xbc, dt = projected.split(sizes.cuts, 2)
    uncut = functools.partial(sizes.mixer, dt_limit, is_cut=False)
    return Projected(uncut, (xbc, z), others._replace(delta=dt), norm, None, mixer.out_proj)


def _gated_delta_net(
    mixer: Any, projected: Any, a: Tensor, b: Tensor, norm: Any, out_proj: Any, known: Any
) -> Projected:
    beta = 2 * b.sigmoid() if getattr(mixer, "allow_neg_eigval", False) else b.sigmoid()
    sizes = mixer.num_k_heads, mixer.head_k_dim, mixer.num_v_heads, mixer.head_v_dim
    others = delta_inputs(log_decay(a, mixer.A_log, mixer.dt_bias), beta, None)
    return Projected(
        functools.partial(delta_mixer, *sizes), projected, others, norm, _settings_of(norm, False, known), out_proj
    )


def _qwen3_5(mixer: Any, x: Tensor, is_token: bool, known: Any) -> Projected:
    projected = mixer.in_proj_qkv(x), mixer.in_proj_z(x)
    return _gated_delta_net(mixer, projected, mixer.in_proj_a(x), mixer.in_proj_b(x), mixer.norm, mixer.out_proj, known)


def _qwen3_next(mixer: Any, x: Tensor, is_token: bool, known: Any) -> Projected:
    """Its projection has q, k, v and z side by side for each key head, so each takes one copy."""
    *qkvz, b, a = mixer.fix_query_key_value_ordering(mixer.in_proj_qkvz(x), mixer.in_proj_ba(x))
    return _gated_delta_net(mixer, tuple([each.flatten(2) for each in qkvz]), a, b, mixer.norm, mixer.out_proj, known)


def _olmo(mixer: Any, x: Tensor, is_token: bool, known: Any) -> Projected:
    projected = mixer.q_proj(x), mixer.k_proj(x), mixer.v_proj(x), mixer.g_proj(x)
    return _gated_delta_net(mixer, projected, mixer.a_proj(x), mixer.b_proj(x), mixer.o_norm, mixer.o_proj, known)


def _kimi(mixer: Any, x: Tensor, is_token: bool, known: Any) -> Projected:
    by_head, gate = (mixer.num_heads, mixer.head_dim), mixer.forget_gate
    if _is_plain(gate, known):
        raw = gate.f_proj(x) if hasattr(gate, "f_proj") else gate.f_b_proj(gate.f_a_proj(x))
        bound = gate.lower_bound if getattr(gate, "safe_gate", False) else getattr(gate, "safe_gate_lower_bound", None)
        g = log_decay(raw.unflatten(2, by_head), gate.A_log, gate.dt_bias, bound)
    else:
        g = gate(x)
    z = mixer.g_proj(x) if hasattr(mixer, "g_proj") else mixer.g_b_proj(mixer.g_a_proj(x))
    projected, others = (
        (mixer.q_proj(x), mixer.k_proj(x), mixer.v_proj(x), z),
        delta_inputs(g, mixer.b_proj(x).sigmoid(), None),
    )
    norm = mixer.o_norm, _settings_of(mixer.o_norm, False, known)
    return Projected(functools.partial(delta_mixer, *by_head, *by_head), projected, others, *norm, mixer.o_proj)


_ALL_READ = "conv1d activation layer_idx conv_kernel_size training"
_DELTA_READS = "A_log dt_bias key_dim value_dim head_k_dim head_v_dim num_k_heads num_v_heads"
# For each description: the attributes that a mixer must read, and the others that it may.
_FAMILIES: dict[Function, tuple[str, str]] = {
    _mamba2: (
        "in_proj out_proj A_log norm time_step_limit",
        "D dt_bias chunk_size conv_dim head_dim intermediate_size n_groups num_heads ssm_state_size ssm_in_multiplier "
        "mup_vector mamba_rms_norm",
    ),
    _qwen3_5: ("in_proj_qkv in_proj_z in_proj_a in_proj_b norm out_proj", _DELTA_READS),
    _qwen3_next: ("in_proj_qkvz in_proj_ba fix_query_key_value_ordering norm out_proj", _DELTA_READS),
    _olmo: ("q_proj k_proj v_proj g_proj a_proj b_proj o_norm o_proj allow_neg_eigval", _DELTA_READS),
    _kimi: ("q_proj k_proj v_proj b_proj forget_gate o_norm o_proj", "g_proj g_a_proj g_b_proj head_dim qkv_dim"),
}


def description_of(forward: Function) -> Function | None:
    reads = attributes_read(forward)
    for describe, (needed, optional) in _FAMILIES.items():
        if set(needed.split()) <= reads <= set(f"{needed} {optional} {_ALL_READ}".split()):
            return describe
    return None


def known_children(module: Any) -> dict[type, Function]:
    """A family's gated norms and forget gates, if they read nothing that is new to us; each with its `forward`."""
    kinds = dict(RMSNormGated=_NORM_READS, ForgetGate=_GATE_READS)
    return {
        child: child.forward
        for name, child in vars(module).items()
        for ending, reads in kinds.items()
        if name.endswith(ending)
        and getattr(getattr(child, "forward", None), "__module__", "").startswith("transformers")
        if attributes_read(child.forward) <= reads
    }


def _settings_of(norm: Any, is_mamba2: bool, known: Any) -> Norm | None:
    activation = getattr(norm, "activation", "silu")
    if not _is_plain(norm, known) or activation not in (*_SILU, "sigmoid"):
        return None
    if not torch.compiler.is_compiling() and type(norm.weight) not in ORDINARY:
        return None
    group_size = getattr(norm, "group_size", len(norm.weight) // getattr(norm, "n_groups", 1))
    norm_before_gate = getattr(norm, "norm_before_gate", not is_mamba2)
    return Norm(norm.variance_epsilon, group_size, norm_before_gate, activation == "sigmoid")


def _convolutions(conv: Any, inputs: Any, state: Tensor | None) -> tuple[convolution.Inputs, ...]:
    """One for each of the inputs, which lie side by side in the module's channels."""
    whole = conv.weight.squeeze(1), conv.bias, state
    if len(inputs) < 2:
        return (convolution.Inputs(None, *whole),)
    widths = [x.shape[2] for x in inputs]
    parts = [
        [None] * len(widths) if x is None else x.split(widths, axis) for x, axis in zip(whole, (0, 0, 1), strict=True)
    ]
    return tuple([convolution.Inputs(None, *each) for each in zip(*parts, strict=True)])


def _mixed(module: Any, found: Projected, slot: Slot | None, mask: Any, rows: Rows | None) -> Tensor:
    norm = found.settings
    mixer = found.mixer(norm)
    projected: tuple[Any, ...] = found.projected
    if found.norm is not None and norm is None:  # the caller applies that module
        projected = *projected[:-1], None
    inputs, weight = projected[:1] if mixer.cuts else projected[:-1], found.norm.weight if norm else None
    layout = SequenceLayout(len(rows.edges) - 1, rows.edges) if rows else SequenceLayout(len(projected[0]))
    if slot and slot.takes_token(projected[0]):
        slot.count_token()
        conv_cache, cache = slot.states()
        given = Operands(projected, _convolutions(module.conv1d, inputs, conv_cache), found.others, weight, mask)
        return mix_in_place(mixer, given._replace(others=given.others._replace(initial_state=cache)), layout)
    conv_state, state = slot.copies() if slot else (None, None)
    others = found.others._replace(initial_state=state)
    y, *_, state = mix(
        mixer, Operands(projected, _convolutions(module.conv1d, inputs, conv_state), others, weight, mask), layout
    )
    if slot:
        parts = mixer.split(projected)[0]
        slot.update(torch.cat(list(parts), 2) if parts[1:] else parts[0], module.conv1d.kernel_size[0], state)
    return y


def whole_mixer(original: Function, describe: Function, known: dict[type, Function]) -> Function:
    _, _, cache_name, mask_name, *_ = inspect.signature(original).parameters
    is_mamba2 = describe is _mamba2

    @functools.wraps(original)
    def forward(self: Any, hidden_states: Tensor, *arguments: Any, **keywords: Any) -> Any:
        given = dict(zip((cache_name, mask_name), arguments, strict=False)) | keywords
        cache, mask = given.get(cache_name, given.get("cache_params")), given.get(mask_name)
        slot, packing = slot_of(cache, self.layer_idx), packing_of(given, hidden_states)
        is_served = cache is None or (slot is not None and packing is None)
        if not (is_served and self.activation in _SILU and is_plain_convolution(self.conv1d)):
            return original(self, hidden_states, *arguments, **keywords)

        x, (batch, time, _) = hidden_states, hidden_states.shape
        mask = None if mask is None else mask[:, :, None].to(x.dtype)
        x = x if mask is None else x * mask
        rows = packing and packing.rows(x)
        x, mask = (as_one_row(x), as_one_row(mask)) if rows else (x, mask)
        found = describe(self, x, time == 1 and slot is not None and slot.is_filled(), known)
        after_convolution = mask.to(found.projected[0].dtype) if is_mamba2 and mask is not None else None
        y = _mixed(self, found, slot, after_convolution, rows)
        if found.norm is not None and found.settings is None:
            by_group = y.shape if is_mamba2 else (-1, found.mixer(None).vectors[2][2])
            y = found.norm(y.reshape(by_group), found.projected[-1].reshape(by_group)).reshape(y.shape)
        y = y.view(batch, time, y.shape[2]) if rows else y
        return found.out_proj(y.to(x.dtype) if is_mamba2 and y.dtype != x.dtype else y)

    return forward
