"""mamba-ssm's functions: views that turn its layouts into ours."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..._algorithms.chunked.problem import MOST_KEYS, MOST_VALUES
from ..._core.checks import as_flag
from ..._core.op import Call
from ..._ops.selective_scan import selective_scan
from ..._ops.selective_scan.contract import OP, Inputs, Options
from ..._ops.ssd import contract as ssd
from ..._runtime.torch.bridge import call_in_place
from ..._runtime.torch.tensors import wants_gradient
from ...nn._layer import SequenceLayout
from ...nn._mamba_mixing import Operands, mix
from .._causal_conv1d import causal_conv1d_fn
from .._tensors import check_rank, update_rows
from ._norms import rms_norm_fn


def selective_scan_fn(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`numba_rnn.selective_scan` with time last. Returns `out`, or `(out, last_state)`; both are differentiable.

    Args:
        u, delta, z: (batch, channels, time), as `out` is.
        A: (channels, states).
        B, C: (batch, states, time), (batch, groups, states, time) or (channels, states). With complex `A`, a real one
            that varies has 2 * time entries along its last axis: real and imaginary parts, interleaved.
        D, delta_bias: (channels,).
    """
    y, state = scan_time_last(u, delta, A, B, C, D, z, delta_bias, delta_softplus, None)
    return (y, state) if return_last_state else y


def selective_scan_ref(*arguments: Any, **keywords: Any) -> Any:
    """The same as `selective_scan_fn`, which runs on any device. For a second opinion, see `backend="reference"`."""
    return selective_scan_fn(*arguments, **keywords)


def scan_time_last(
    u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None, z: Tensor | None,
    delta_bias: Tensor | None, delta_softplus: bool, initial_state: Tensor | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    check_rank("u", u, "batch, channels, time")
    check_rank("A", A, "channels, states")
    for name, tensor in (("delta", delta), ("z", u if z is None else z)):
        check_rank(name, tensor, "batch, channels, time")
        if tensor.shape != u.shape:
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}; expected that of u, {tuple(u.shape)}")
    y, state = selective_scan(
        u.mT,
        delta.mT,
        A,
        _time_second("B", B, u, A),
        _time_second("C", C, u, A),
        D,
        z=None if z is None else z.mT,
        delta_bias=delta_bias,
        delta_softplus=delta_softplus,
        initial_state=initial_state,
    )
    return y.mT, state


def selective_state_update(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    state_batch_indices: Tensor | None = None,
) -> Tensor:
    """One token, in one kernel. Updates `state` in place, in its own type, and returns the output.

    Args:
        state: (batch, channels, states).
        x, dt, z: (batch, channels), as the output is.
        A: (channels, states).
        B, C: (batch, states) or (batch, groups, states).
        D, dt_bias: (channels,).
        state_batch_indices: (batch,), the rows of a larger `state` to use. A negative one is padding, and gives 0.

    In Mamba-2's form, the channels are two axes, (heads, size).
    """
    check_rank("state", state, "batch, channels, states", "batch, heads, size, states")
    check_rank("x", x, "batch, channels" if state.ndim == 3 else "batch, heads, size")
    if state_batch_indices is not None:

        def update(rows: Tensor) -> Tensor:
            return selective_state_update(rows, x, dt, A, B, C, D, z, dt_bias, dt_softplus)

        return update_rows("state_batch_indices", state_batch_indices, state, len(x), update)
    if state.ndim == 4 and _is_one_for_each_head(x, dt, A, B, C, dt_bias):
        gate, bias = None if z is None else z[:, None], None if dt_bias is None else dt_bias[:, 0]
        inputs = Inputs(x[:, None], dt[:, None, :, 0], A[:, 0, 0], B[:, None], C[:, None], D, gate, bias, state)
        [y] = call_in_place(Call(ssd.OP, inputs, None, None, False, ssd.options_of(dt_softplus, None, "auto"), None))
        return y.squeeze(1)
    if state.ndim == 4:
        merged = state.flatten(1, 2)
        u, dt, z, D, dt_bias = (_merged(each) for each in (x, dt, z, D, dt_bias))
        y = selective_state_update(merged, u, dt, A.flatten(0, 1), B, C, D, z, dt_bias, dt_softplus)
        if state.stride(1) != state.shape[2] * state.stride(2):  # so that flattening may have copied it
            state.copy_(merged.view(state.shape))
        return y.unflatten(1, x.shape[1:])

    check_rank("A", A, "channels, states")
    for name, tensor in (("x", x), ("dt", dt), ("z", x if z is None else z)):
        check_rank(name, tensor, "batch, channels")
        if tensor.shape != state.shape[:2]:
            expected = tuple(state.shape[:2])
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}; expected (batch, channels) = {expected}")
    for name, tensor in (("B", B), ("C", C)):
        check_rank(name, tensor, "batch, states", "batch, groups, states")
    if A.is_complex() and not state.is_complex():
        raise TypeError(f"state has type {state.dtype}; expected a complex type, since A is complex")

    gate = None if z is None else z.unsqueeze(1)
    inputs = Inputs(x.unsqueeze(1), dt.unsqueeze(1), A, B.unsqueeze(1), C.unsqueeze(1), D, gate, dt_bias, state)
    [y] = call_in_place(Call(OP, inputs, None, None, False, Options(as_flag("dt_softplus", dt_softplus), "auto"), None))
    return y.squeeze(1)


def _is_one_for_each_head(x: Tensor, dt: Any, A: Any, B: Any, C: Any, dt_bias: Any) -> bool:
    """Whether the step size and the decay are one number for each head, expanded, as they are in Mamba-2."""
    check_rank("dt", dt, "batch, heads, size")
    check_rank("A", A, "heads, size, states")
    if not (x.numel() and A.numel()) or A.is_complex() or any(getattr(each, "ndim", 0) != 3 for each in (B, C)):
        return False
    if dt_bias is not None and (dt_bias.shape != x.shape[1:] or dt_bias.stride(1)):
        return False
    fits = dt.shape == x.shape and A.shape == (*x.shape[1:], B.shape[2]) and B.shape == C.shape
    is_served = fits and x.shape[1] % max(B.shape[1], 1) == 0 and B.shape[2] <= MOST_KEYS and x.shape[2] <= MOST_VALUES
    return is_served and dt.stride(2) == A.stride(1) == A.stride(2) == 0 and not wants_gradient((dt, A, dt_bias))


def _merged(tensor: Any) -> Any:
    return None if tensor is None else tensor.flatten(-2)


def mamba_inner_fn(
    xz: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    x_proj_weight: Tensor,
    delta_proj_weight: Tensor,
    out_proj_weight: Tensor | None,
    out_proj_bias: Tensor | None,
    A: Tensor,
    B: Tensor | None = None,
    C: Tensor | None = None,
    D: Tensor | None = None,
    delta_bias: Tensor | None = None,
    B_proj_bias: Tensor | None = None,
    C_proj_bias: Tensor | None = None,
    delta_softplus: bool = True,
    checkpoint_lvl: int = 1,
    b_rms_weight: Tensor | None = None,
    c_rms_weight: Tensor | None = None,
    dt_rms_weight: Tensor | None = None,
    b_c_dt_rms_eps: float = 1e-6,
) -> Tensor:
    """A Mamba layer after `in_proj`: `xz` is (batch, 2 * channels, time), and the result (batch, time, d_model).

    With `out_proj_weight=None`, the result is the scan's, (batch, time, channels). `checkpoint_lvl` is not needed.
    """
    check_rank("xz", xz, "batch, 2 * channels, time")
    check_rank("conv1d_weight", conv1d_weight, "channels, 1, width")
    check_rank("A", A, "channels, states")
    check_rank("x_proj_weight", x_proj_weight, "outputs, channels")
    check_rank("delta_proj_weight", delta_proj_weight, "channels, rank")
    rank = delta_proj_weight.shape[1]
    states = A.shape[1] * (2 if A.is_complex() else 1)
    extras = B, C, B_proj_bias, C_proj_bias, b_rms_weight, c_rms_weight, dt_rms_weight
    if delta_softplus and not A.is_complex() and all(each is None for each in extras):
        weights = conv1d_weight.squeeze(1), conv1d_bias, x_proj_weight, delta_proj_weight, delta_bias, A, D
        y, _, _ = mix(Operands(xz.mT.contiguous(), *weights), SequenceLayout(len(xz)))
    else:
        x, z = xz.chunk(2, dim=1)
        u: Any = causal_conv1d_fn(x, conv1d_weight.squeeze(1), conv1d_bias, activation="silu")
        projected = functional.linear(u.mT, x_proj_weight)

        def normed(values: Tensor, weight: Tensor | None) -> Tensor:
            return values if weight is None else rms_norm_fn(values, weight, None, eps=b_c_dt_rms_eps)

        def matrix(values: Tensor, bias: Tensor | None, weight: Tensor | None) -> Tensor:
            values = normed(values if bias is None else values + bias.to(values.dtype), weight)
            return values.unflatten(2, (-1, 2)).transpose(1, 2).flatten(2) if A.is_complex() else values.mT

        B = matrix(projected[..., rank : rank + states], B_proj_bias, b_rms_weight) if B is None else B
        C = matrix(projected[..., -states:], C_proj_bias, c_rms_weight) if C is None else C
        delta = normed(functional.linear(projected[..., :rank], delta_proj_weight), dt_rms_weight)
        y = scan_time_last(u, delta.mT, A, B, C, D, z, delta_bias, delta_softplus, None)[0].mT
    return y if out_proj_weight is None else functional.linear(y, out_proj_weight, out_proj_bias)


def _time_second(name: str, matrix: Tensor, u: Tensor, A: Tensor) -> Tensor:
    check_rank(name, matrix, "batch, states, time", "batch, groups, states, time", "channels, states")
    if matrix.ndim == 2:
        return matrix
    interleaved = A.is_complex() and not matrix.is_complex()
    expected = (u.shape[0], *matrix.shape[1:-2], A.shape[1], u.shape[2] * (2 if interleaved else 1))
    if matrix.shape != expected:
        axes = f"batch, {'groups, ' * (matrix.ndim == 4)}states, {'2 * ' * interleaved}time"
        raise ValueError(f"{name} has shape {tuple(matrix.shape)}; expected ({axes}) = {expected}")
    if interleaved:
        pairs = matrix.to(torch.promote_types(matrix.dtype, torch.float32)).unflatten(-1, (u.shape[2], 2))
        viewable = pairs.is_contiguous() and (torch.compiler.is_compiling() or pairs.storage_offset() % 2 == 0)
        matrix = torch.view_as_complex(pairs) if viewable else torch.complex(pairs[..., 0], pairs[..., 1])
    return matrix.movedim(-1, 1)
