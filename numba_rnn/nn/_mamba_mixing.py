"""A Mamba layer between `in_proj` and `out_proj`, from its weights.

On ordinary tensors it is one autograd function. That keeps neither the convolution's output nor delta, but makes them
again in backward, and the ops write their gradients straight into those of the projections.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .._core.op import Call
from .._ops.causal_conv1d import causal_conv1d
from .._ops.causal_conv1d import contract as convolution
from .._ops.selective_scan import contract as scan
from .._ops.selective_scan import selective_scan
from .._runtime import execute
from .._runtime.torch.libraries import library_of
from .._runtime.torch.tensors import checked
from ._fused import backward_op_by_op, is_plain_backward, is_worth_fusing
from ._layer import SequenceLayout


class Operands(NamedTuple):
    xz: Tensor  # `in_proj`'s output, (batch, time, 2 * channels)
    conv_weight: Tensor
    conv_bias: Tensor | None
    x_proj: Tensor
    dt_proj: Tensor
    dt_bias: Tensor | None
    A: Tensor
    D: Tensor | None
    conv_state: Tensor | None = None
    ssm_state: Tensor | None = None


def mix(given: Operands, layout: SequenceLayout) -> tuple[Tensor, Tensor, Tensor]:
    """The gated output of the scan, and the two final states."""
    if not is_worth_fusing(given):
        return _op_by_op(given, layout)
    device = given.xz.device.type
    if not torch.is_autocast_enabled(device) or given.xz.dtype == torch.float64:
        return _Fused.apply(layout, *given)
    xz, x_proj, dt_proj = (
        each.to(torch.get_autocast_dtype(device)) for each in (given.xz, given.x_proj, given.dt_proj)
    )
    return _Fused.apply(layout, *given._replace(xz=xz, x_proj=x_proj, dt_proj=dt_proj))


def _split(projected: Tensor, given: Operands) -> Any:
    """`x_proj`'s output as dt, B and C."""
    states = given.A.shape[1]
    return projected.split([given.dt_proj.shape[1], states, states], dim=2)


def _op_by_op(given: Operands, layout: SequenceLayout) -> tuple[Tensor, Tensor, Tensor]:
    x, z = given.xz.chunk(2, dim=2)
    u, conv_state = causal_conv1d(
        x, given.conv_weight, given.conv_bias, activation="silu", initial_state=given.conv_state, **layout.keywords()
    )
    dt, B, C = _split(functional.linear(u, given.x_proj), given)
    delta = functional.linear(dt, given.dt_proj)
    options: Any = dict(z=z, delta_bias=given.dt_bias, delta_softplus=True, initial_state=given.ssm_state)
    y, ssm_state = selective_scan(u, delta, given.A, B, C, given.D, **options, **layout.keywords())
    return y, conv_state, ssm_state


def _convolution_call(given: Operands, layout: SequenceLayout) -> Call:
    inputs = convolution.Inputs(given.xz.chunk(2, dim=2)[0], given.conv_weight, given.conv_bias, given.conv_state)
    return Call(convolution.OP, inputs, *layout[1:], convolution.Options(silu=True), None)


def _scan_call(given: Operands, layout: SequenceLayout, u: Tensor, projected: Tensor) -> Call:
    dt, B, C = _split(projected, given)
    delta = functional.linear(dt, given.dt_proj)
    z = given.xz.chunk(2, dim=2)[1]
    inputs = scan.Inputs(u, delta, given.A, B, C, given.D, z, given.dt_bias, given.ssm_state)
    return Call(scan.OP, inputs, *layout[1:], scan.Options(delta_softplus=True, algorithm="auto"), None)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, layout: SequenceLayout, *tensors: Any) -> tuple[Tensor, Tensor, Tensor]:
        given = Operands(*tensors)
        library = library_of(given.xz.device)
        (u, conv_state), _ = execute.forward(checked(_convolution_call(given, layout)), library, save=False)
        projected = functional.linear(u, given.x_proj)
        call = checked(_scan_call(given, layout, u, projected))
        (y, ssm_state), (checkpoints,) = execute.forward(call, library, save=True)

        context.settings = layout.seqs, layout.reverse
        context.save_for_backward(*given, layout.cu_seqlens, layout.lengths, projected, checkpoints)
        context.set_materialize_grads(False)
        return y, conv_state, ssm_state

    @staticmethod
    def backward(context: Any, *cotangents: Any) -> tuple[Any, ...]:
        *tensors, cu_seqlens, lengths, projected, checkpoints = context.saved_tensors
        seqs, reverse = context.settings
        given = Operands(*tensors)
        layout = SequenceLayout(seqs, cu_seqlens, lengths, reverse)
        with torch.autocast(given.xz.device.type, enabled=False):
            if not is_plain_backward(given, cotangents):
                return None, *backward_op_by_op(lambda each: _op_by_op(Operands(*each), layout), given, cotangents)
            return None, *_backward(given, layout, projected, checkpoints, cotangents)


def _backward(given: Operands, layout: SequenceLayout, projected: Tensor, checkpoints: Tensor, cotangents: Any) -> Any:
    d_y, d_conv_state, d_ssm_state = cotangents
    library = library_of(given.xz.device)
    convolving = _convolution_call(given, layout)
    (u, _), _ = execute.forward(convolving, library, save=False)

    allocate = torch.empty_like if layout.lengths is None else torch.zeros_like
    d_xz = allocate(given.xz)
    d_projected = allocate(projected)
    d_x, d_z = d_xz.chunk(2, dim=2)
    d_dt, d_B, d_C = _split(d_projected, given)
    scanning = _scan_call(given, layout, u, projected)
    into = dict(z=d_z, B=d_B, C=d_C)
    if u.is_cuda and layout.lengths is None:  # there, a thread reads each value of delta before it writes its gradient
        into["delta"] = scanning.inputs.delta
    of_scan = execute.backward(scanning, library, [checkpoints], (d_y, d_ssm_state), into)

    d_delta = of_scan.delta.flatten(0, 1)
    d_dt_proj = d_delta.T @ _split(projected, given)[0].flatten(0, 1)
    torch.mm(d_delta, given.dt_proj, out=d_dt.flatten(0, 1))
    d_x_proj = d_projected.flatten(0, 1).T @ u.flatten(0, 1)
    d_u = of_scan.u.flatten(0, 1).addmm_(d_projected.flatten(0, 1), given.x_proj).view(u.shape)
    of_conv = execute.backward(convolving, library, [], (d_u, d_conv_state), dict(x=d_x))

    return Operands(
        xz=d_xz,
        conv_weight=of_conv.weight,
        conv_bias=of_conv.bias,
        x_proj=d_x_proj,
        dt_proj=d_dt_proj,
        dt_bias=of_scan.delta_bias,
        A=of_scan.A,
        D=of_scan.D,
        conv_state=of_conv.initial_state,
        ssm_state=of_scan.initial_state,
    )
