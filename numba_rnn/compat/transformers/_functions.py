"""What takes the place of transformers' functions. Each maker is given the original, for the calls it must keep."""

import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._ops.causal_conv1d import causal_conv1d
from ..._ops.causal_conv1d.contract import MOST_WIDTH
from ..._ops.selective_scan import selective_scan
from ...nn._layer import SequenceLayout, precise
from ...nn._mamba import fused_step, has_plain_children, weights_of
from ...nn._mamba_mixing import Operands, mix
from .. import _causal_conv1d
from ..mamba._selective_scan import scan_time_last, selective_state_update
from . import _matrix_state as matrix_state
from ._caches import Slot, slot_of
from ._packing import packing_of

Function = Callable[..., Any]
_ACTIVATIONS = None, "silu", "swish"


class _Offered(threading.local):
    """transformers gives its scan no cached state. Its caller is wrapped, and leaves one here for each call to come."""

    def __init__(self) -> None:
        self.states: list[Tensor] = []


_offered = _Offered()


def mamba_selective_scan(_: Function) -> Function:
    def scan(
        hidden_states: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None = None,
        z: Tensor | None = None, delta_bias: Tensor | None = None, delta_softplus: bool = False,
        return_last_state: bool = False, use_mambapy: bool = False, use_associative_scan: bool = False, **kwargs: Any,
    ) -> Any:  # fmt: skip
        start = _offered.states.pop(0) if _offered.states else None
        if packing := packing_of(kwargs, hidden_states, time_axis=2):

            def op(u: Tensor, delta: Tensor, B: Tensor, C: Tensor, z: Any, **state: Any) -> Any:
                options = dict(z=z, delta_bias=delta_bias, delta_softplus=delta_softplus)
                return selective_scan(u, delta, A, B, C, D, **options, **state)

            timed = [None if each is None else each.mT for each in (hidden_states, dt, B, C, z)]
            y, state = packing.run(op, timed, start)
            y = y.mT
        else:
            y, state = scan_time_last(hidden_states, dt, A, B, C, D, z, delta_bias, delta_softplus, start)
        return (y, state) if return_last_state else y

    return scan


def mamba_selective_state_update(_: Function) -> Function:
    def update(
        state: Tensor, hidden_states: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None = None,
        dt_bias: Tensor | None = None, dt_softplus: bool = False, z: Tensor | None = None, **kwargs: Any,
    ) -> Tensor:  # fmt: skip
        return selective_state_update(state, hidden_states, dt, A, B, C, D, z, dt_bias, dt_softplus)

    return update


def _is_ours(x: Tensor, weight: Tensor, activation: Any) -> bool:
    return activation in _ACTIVATIONS and weight.shape[-1] <= MOST_WIDTH and x.device.type in ("cpu", "cuda")


def causal_conv1d_fn(original: Function) -> Function:
    def convolve(
        hidden_states: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None,
        dilation: int = 1, **kwargs: Any,
    ) -> Any:  # fmt: skip
        packing = packing_of(kwargs, hidden_states, time_axis=2)
        packing = packing and packing.after(hidden_states.shape[2] - packing.opens.shape[1])
        if dilation == 1 and _is_ours(hidden_states, weight, activation):
            if packing is None:
                return _causal_conv1d.causal_conv1d_fn(hidden_states, weight, bias, activation=activation)
            op = functools.partial(causal_conv1d, weight=weight, bias=bias, activation=activation and "silu")
            return packing.run(op, [hidden_states.mT], None)[0].mT

        kwargs = {name: value for name, value in kwargs.items() if name != "seq_idx"}
        kwargs |= {} if dilation == 1 else dict(dilation=dilation)
        theirs = functools.partial(original, weight=weight, bias=bias, activation=activation, **kwargs)
        if packing is None:
            return theirs(hidden_states)
        samples = hidden_states.mT.flatten(0, 1).split(packing.edges.diff().tolist())
        return torch.cat([theirs(each.T[None])[0].T for each in samples]).unflatten(0, packing.opens.shape).mT

    return convolve


def causal_conv1d_update(original: Function) -> Function:
    def update(
        hidden_states: Tensor, conv_state: Tensor, weight: Tensor, bias: Tensor | None = None,
        activation: str | None = None,
    ) -> Tensor:  # fmt: skip
        chosen = _causal_conv1d.causal_conv1d_update if _is_ours(hidden_states, weight, activation) else original
        return chosen(hidden_states, conv_state, weight, bias, activation=activation)

    return update


def declined(_: Function) -> Function:
    """For mamba-ssm's fused layers, which would skip adapters and the mask. None sends the model on without them."""
    return lambda *arguments, **keywords: None


def _from_cached_state(mixer: Any, cache: Any, x: Tensor, run: Callable[[], Any]) -> Any:
    filled = cache is not None and x.shape[1] > 1 and cache.has_previous_state(mixer.layer_idx)
    if not filled or (state := cache.layers[mixer.layer_idx].recurrent_states[0]) is None:
        return run()
    state = state.clone()  # the cache overwrites it
    _offered.states = list(state.unbind(1)) if state.ndim == 4 else [state]  # Zamba scans head by head
    try:
        return run()
    finally:
        _offered.states = []


def mamba_scan_forward(original: Function) -> Function:
    def scan_forward(
        module: Any, hidden_states: Tensor, time_step: Tensor, B: Tensor, C: Tensor, gate: Tensor, cache: Any,
        **kwargs: Any,
    ) -> Any:  # fmt: skip
        run = functools.partial(original, module, hidden_states, time_step, B, C, gate, cache, **kwargs)
        return _from_cached_state(module, cache, B, run)

    return scan_forward


def mixer_forward(original: Function, offers_state: bool) -> Function:
    """For the class that calls the scan. With no mask, an ordinary Mamba layer runs as `nn.Mamba` does."""
    _, _, cache_name, mask_name, *_ = inspect.signature(original).parameters

    @functools.wraps(original)
    def forward(self: Any, hidden_states: Tensor, *arguments: Any, **keywords: Any) -> Any:
        given = dict(zip((cache_name, mask_name), arguments, strict=False)) | keywords
        cache = given.get(cache_name, given.get("cache_params"))
        is_whole = given.get(mask_name) is None and packing_of(given, hidden_states) is None
        if is_whole and _is_ordinary_mixer(self):
            layout, slot = SequenceLayout(len(hidden_states)), slot_of(cache, self.layer_idx)
            if cache is None or slot:
                return self.out_proj(_mixed(self, self.in_proj(hidden_states), slot, layout).to(hidden_states.dtype))
        run = functools.partial(original, self, hidden_states, *arguments, **keywords)
        return _from_cached_state(self, cache, hidden_states, run) if offers_state else run()

    return forward


def _mixed(mixer: Any, xz: Tensor, slot: Slot | None, layout: SequenceLayout) -> Tensor:
    if slot and slot.takes_token(xz) and (y := fused_step(mixer, xz, *slot.states(), layout)) is not None:
        slot.count_token()
        return y
    states = slot.copies() if slot else (None, None)
    y, _, state = mix(Operands(xz, *weights_of(mixer), -precise(mixer.A_log).exp(), mixer.D, *states), layout)
    if slot:
        slot.update(xz[..., : len(mixer.D)], mixer.conv1d.kernel_size[0], state)
    return y


def _is_ordinary_mixer(mixer: torch.nn.Module) -> bool:
    children = {name for name, _ in mixer.named_children()} - {"act"}
    known = children == {"in_proj", "conv1d", "x_proj", "dt_proj", "out_proj"} and type(mixer).__name__ == "MambaMixer"
    return known and mixer.activation in _ACTIVATIONS[1:] and has_plain_children(mixer)


MAKERS: dict[str, Callable[[Function], Function]] = dict(
    mamba_selective_scan=mamba_selective_scan,
    mamba_selective_state_update=mamba_selective_state_update,
    mamba_scan_forward=mamba_scan_forward,
    mamba_inner_fn=declined,
    mamba2_chunk_scan=matrix_state.mamba2_chunk_scan,
    mamba2_selective_state_update=matrix_state.mamba2_selective_state_update,
    mamba2_split_conv1d_scan_combined=declined,
    torch_chunk_gated_delta_rule=matrix_state.torch_chunk_gated_delta_rule,
    torch_recurrent_gated_delta_rule=matrix_state.torch_recurrent_gated_delta_rule,
    chunk_kimi_delta_attention=matrix_state.torch_chunk_gated_delta_rule,
    recurrent_kimi_delta_attention=matrix_state.torch_recurrent_gated_delta_rule,
    causal_conv1d_fn=causal_conv1d_fn,
    causal_conv1d_update=causal_conv1d_update,
)
