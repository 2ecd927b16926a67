"""Views that turn mamba-ssm's layouts into those of `selective_scan`."""

import torch
from torch import Tensor

from .._core.checks import as_flag
from .._core.op import Call
from .._ops.selective_scan import selective_scan
from .._ops.selective_scan.contract import OP, Inputs, Options
from .._runtime.libraries import whereabouts
from .._runtime.torch.bridge import call_in_place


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
    _check_rank("u", u, "batch, channels, time")
    _check_rank("A", A, "channels, states")
    for name, tensor in (("delta", delta), ("z", u if z is None else z)):
        _check_rank(name, tensor, "batch, channels, time")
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
    )
    return (y.mT, state) if return_last_state else y.mT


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
) -> Tensor:
    """One token, in one kernel. Updates `state` in place, in its own type, and returns the output.

    Args:
        state: (batch, channels, states).
        x, dt, z: (batch, channels), as the output is.
        A: (channels, states).
        B, C: (batch, states) or (batch, groups, states).
        D, dt_bias: (channels,).
    """
    _check_rank("state", state, "batch, channels, states")
    _check_rank("A", A, "channels, states")
    for name, tensor in (("x", x), ("dt", dt), ("z", x if z is None else z)):
        _check_rank(name, tensor, "batch, channels")
        if tensor.shape != state.shape[:2]:
            expected = tuple(state.shape[:2])
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}; expected (batch, channels) = {expected}")
    for name, tensor in (("B", B), ("C", C)):
        _check_rank(name, tensor, "batch, states", "batch, groups, states")
    if A.is_complex() and not state.is_complex():
        raise TypeError(f"state has type {state.dtype}; expected a complex type, since A is complex")

    gate = None if z is None else z.unsqueeze(1)
    inputs = Inputs(x.unsqueeze(1), dt.unsqueeze(1), A, B.unsqueeze(1), C.unsqueeze(1), D, gate, dt_bias, state)
    [y] = call_in_place(Call(OP, inputs, None, None, False, Options(as_flag("dt_softplus", dt_softplus), "auto"), None))
    return y.squeeze(1)


def _check_rank(name: str, tensor: Tensor, *forms: str) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is {whereabouts(tensor)}; expected a torch tensor")
    if tensor.ndim not in [form.count(",") + 1 for form in forms]:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; expected " + " or ".join(f"({f})" for f in forms))


def _time_second(name: str, matrix: Tensor, u: Tensor, A: Tensor) -> Tensor:
    _check_rank(name, matrix, "batch, states, time", "batch, groups, states, time", "channels, states")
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
