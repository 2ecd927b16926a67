"""A Mamba-2 layer between `in_proj` and `out_proj`, from its weights.

On ordinary GPU tensors it is one autograd function. That makes the convolution's output again in backward, and the ops
write their gradients straight into that of the projection.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .._core.op import Call
from .._ops.causal_conv1d import contract as convolution
from .._ops.ssd import contract as scan
from .._runtime import execute
from .._runtime.dispatch import call
from .._runtime.torch.libraries import library_of
from .._runtime.torch.tensors import checked
from ._fused import backward_op_by_op, is_plain_backward, is_worth_fusing
from ._gated_norm import gated_rms_norm, has_kernel, norm_call
from ._layer import SequenceLayout


class Operands(NamedTuple):
    zxbcdt: Tensor  # `in_proj`'s output, or its last part
    conv_weight: Any
    conv_bias: Tensor | None
    dt_bias: Tensor | None
    A: Tensor
    D: Tensor | None
    norm_weight: Tensor | None  # with no norm, the scan applies the gate
    conv_state: Tensor | None = None
    ssm_state: Tensor | None = None


class Settings(NamedTuple):
    heads: int
    size: int
    groups: int
    states: int
    dt_limit: tuple[float, float]
    eps: float
    norm_before_gate: bool

    @property
    def channels(self) -> int:
        return self.heads * self.size

    @property
    def convolved(self) -> int:
        return self.channels + 2 * self.groups * self.states

    @property
    def projected(self) -> int:
        return self.channels + self.convolved + self.heads

    def split(self, zxbcdt: Tensor) -> Any:
        """Into z, what is convolved, and dt."""
        return zxbcdt.split([self.channels, self.convolved, self.heads], dim=2)

    def split_convolved(self, xbc: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, B, C = xbc.split([self.channels, self.groups * self.states, self.groups * self.states], dim=2)
        by_group = self.groups, self.states
        return self.by_head(x), B.unflatten(2, by_group), C.unflatten(2, by_group)

    def by_head(self, channels: Tensor) -> Tensor:
        return channels.unflatten(2, (self.heads, self.size))


def convolution_call(given: Operands, settings: Settings, layout: SequenceLayout) -> Call:
    inputs = convolution.Inputs(settings.split(given.zxbcdt)[1], given.conv_weight, given.conv_bias, given.conv_state)
    return Call(convolution.OP, inputs, *layout[1:], convolution.Options(silu=True), None)


def scan_call(given: Operands, settings: Settings, layout: SequenceLayout, xbc: Tensor, gated: bool) -> Call:
    z, _, dt = settings.split(given.zxbcdt)
    x, B, C = settings.split_convolved(xbc)
    inputs = scan.Inputs(
        x, dt, given.A, B, C, given.D, settings.by_head(z) if gated else None, given.dt_bias, given.ssm_state
    )
    return Call(scan.OP, inputs, *layout[1:], scan.options_of(True, settings.dt_limit, "auto"), None)


def beside_mlp(projected: Tensor, width: int, y: Tensor) -> Tensor:
    """The first `2 * width` channels of `in_proj`'s output skip the scan, as a gated MLP."""
    if not width:
        return y
    return torch.cat([functional.silu(projected[..., :width]) * projected[..., width : 2 * width], y], dim=2)


def _norm_arguments(given: Operands, settings: Settings, y: Tensor) -> tuple[Any, ...]:
    z = settings.split(given.zxbcdt)[0]
    group_size = settings.channels // settings.groups
    return y.flatten(2), z, given.norm_weight, settings.eps, group_size, settings.norm_before_gate


def mix(given: Operands, settings: Settings, layout: SequenceLayout) -> tuple[Tensor, Tensor, Tensor]:
    """The gated output, and the two final states."""
    fits = given.norm_weight is not None and has_kernel(given.zxbcdt, settings.channels // settings.groups)
    if fits and is_worth_fusing(given):
        return _Fused.apply(settings, layout, *given)
    return _op_by_op(given, settings, layout)


def _op_by_op(given: Operands, settings: Settings, layout: SequenceLayout) -> tuple[Tensor, Tensor, Tensor]:
    xbc, conv_state = call(convolution_call(given, settings, layout))
    y, ssm_state = call(scan_call(given, settings, layout, xbc, gated=given.norm_weight is None))
    y = y.flatten(2) if given.norm_weight is None else gated_rms_norm(*_norm_arguments(given, settings, y))
    return y, conv_state, ssm_state


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, settings: Settings, layout: SequenceLayout, *tensors: Any) -> tuple[Tensor, ...]:
        given = Operands(*tensors)
        library = library_of(given.zxbcdt.device)
        (xbc, conv_state), _ = execute.forward(checked(convolution_call(given, settings, layout)), library, save=False)
        scanning = checked(scan_call(given, settings, layout, xbc, False))
        (y, ssm_state), of_scan = execute.forward(scanning, library, save=True)
        (normed,), _ = execute.forward(checked(norm_call(*_norm_arguments(given, settings, y))), library, save=False)

        context.settings = settings, layout.seqs, layout.reverse
        context.save_for_backward(*given, layout.cu_seqlens, layout.lengths, y, *of_scan)
        context.set_materialize_grads(False)
        return normed.flatten(2), conv_state, ssm_state

    @staticmethod
    def backward(context: Any, *cotangents: Any) -> tuple[Any, ...]:
        tensors, count = context.saved_tensors, len(Operands._fields)
        given = Operands(*tensors[:count])
        cu_seqlens, lengths, *kept = tensors[count:]
        settings, seqs, reverse = context.settings
        layout = SequenceLayout(seqs, cu_seqlens, lengths, reverse)
        if not is_plain_backward(given, cotangents):
            return None, None, *backward_op_by_op(lambda each: _op_by_op(each, settings, layout), given, cotangents)
        return None, None, *_backward(given, settings, layout, kept, cotangents)


def _backward(given: Operands, settings: Settings, layout: SequenceLayout, kept: list[Tensor], cotangents: Any) -> Any:
    y, *saved = kept
    d_normed, d_conv_state, d_ssm_state = cotangents
    library = library_of(y.device)
    allocate = torch.empty_like if layout.lengths is None else torch.zeros_like
    d_zxbcdt = allocate(given.zxbcdt, memory_format=torch.contiguous_format)
    d_z, d_unconvolved, d_dt = settings.split(d_zxbcdt)

    norming = norm_call(*_norm_arguments(given, settings, y))
    by_group = norming.inputs.x.shape[2:]
    d_normed = None if d_normed is None else d_normed.unflatten(2, by_group)
    of_norm = execute.backward(norming, library, [], (d_normed,), dict(z=d_z.unflatten(2, by_group)))

    convolving = convolution_call(given, settings, layout)
    (xbc, _), _ = execute.forward(convolving, library, save=False)
    d_xbc = allocate(xbc)
    into = dict(zip(("u", "B", "C"), settings.split_convolved(d_xbc), strict=True), delta=d_dt)
    d_y = settings.by_head(of_norm.x.flatten(2))
    of_scan = execute.backward(scan_call(given, settings, layout, xbc, False), library, saved, (d_y, d_ssm_state), into)
    of_conv = execute.backward(convolving, library, [], (d_xbc, d_conv_state), dict(x=d_unconvolved))

    return Operands(
        zxbcdt=d_zxbcdt,
        conv_weight=of_conv.weight,
        conv_bias=of_conv.bias,
        dt_bias=of_scan.delta_bias,
        A=of_scan.A,
        D=of_scan.D,
        norm_weight=of_norm.weight.flatten(),
        conv_state=of_conv.initial_state,
        ssm_state=of_scan.initial_state,
    )
