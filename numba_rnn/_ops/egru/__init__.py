"""The event-based GRU (Subramoney et al., 2023)."""

from typing import Any, Generic, NamedTuple, TypeVar

from ..._core.checks import as_number, as_parts
from ..._core.op import Call, public
from ..._runtime.dispatch import call
from .contract import OP, Inputs, Options

Array = TypeVar("Array")


class Outputs(NamedTuple, Generic[Array]):
    """Each is (batch, time, hidden)."""

    y: Array
    h: Array
    output_gate: Array
    trace: Array


@public
def egru(
    x: Array,
    kernel: Array,
    recurrent_kernel: Array,
    bias: Array,
    recurrent_bias: Array,
    thr: Array,
    *,
    dampening_factor: float = 0.7,
    pseudo_derivative_support: float = 1.0,
    max_grad_norm: float | None = None,
    zoneout: float = 0.0,
    zoneout_mask: Array | None = None,
    initial_state: tuple[Array | None, Array | None, Array | None] | None = None,
    cu_seqlens: Any = None,
    lengths: Any = None,
    reverse: bool = False,
    backend: str | None = None,
) -> tuple[Outputs[Array], tuple[Array, Array, Array]]:
    """A GRU whose units speak only on passing a threshold. Returns `((y, h, output_gate, trace), (y, h, trace))`.

        pz, pr, pg = split(x[t] @ kernel + bias);  qz, qr, qg = split(y @ recurrent_kernel + recurrent_bias)
        z = sigmoid(pz + qz);  r = sigmoid(pr + qr);  g = tanh(pg + r * qg)
        c = h + m * (1 - z) * (g - h);  output_gate = o = c > thr
        y = o * c;  h = c - o * thr;  trace = 0.9 * trace + 0.1 * y

    Args:
        x: (batch, time, inputs). The four outputs are (batch, time, hidden), in its type.
        kernel, recurrent_kernel: (inputs, 3 * hidden) and (hidden, 3 * hidden).
        bias, recurrent_bias: (3 * hidden,).
        thr: (hidden,).
        dampening_factor, pseudo_derivative_support: the height, and the reciprocal of the half-width, of the triangle
            that stands for the threshold's derivative.
        max_grad_norm: if positive, limits the joint norm of the gradients of the five parameters and the initial y.
        zoneout: with no mask, m is `1 - zoneout`, as in evaluation.
        zoneout_mask: m in training, (batch, time, hidden), floating or boolean. It has no gradient.
        initial_state: `(y, h, trace)`, each (seqs, hidden). None is zeros.
        cu_seqlens: for packed sequences, their `seqs + 1` boundaries along time; `batch` is then 1.
        lengths: for padded sequences, (batch,). Padding affects nothing, and its outputs and gradients are 0.
        reverse: runs each sequence from its last step to its first.
        backend: "cuda", "cpu", "reference" or "emulator". None follows the arrays' device.

    >>> import numpy as np
    >>> zeros = np.zeros((1, 3))
    >>> outputs, state = egru(np.ones((1, 4, 1)), np.array([[0, 0, 9.0]]), zeros, zeros[0], zeros[0], np.array([0.7]))
    >>> outputs.y.ravel().round(2).tolist()
    [0.0, 0.75, 0.0, 0.76]
    """
    rate = as_number("zoneout", zoneout)
    norm = 0.0 if max_grad_norm is None else as_number("max_grad_norm", max_grad_norm)
    if not 0 <= rate <= 1:
        raise ValueError(f"zoneout is {zoneout}; expected a rate from 0 to 1")
    height = as_number("dampening_factor", dampening_factor)
    options = Options(height, as_number("pseudo_derivative_support", pseudo_derivative_support), norm, rate)
    state = as_parts("initial_state", initial_state, "y", "h", "trace")
    inputs = Inputs(x, kernel, recurrent_kernel, bias, recurrent_bias, thr, _floating(zoneout_mask), *state)
    y, h, gate, trace, final_y, final_h, final_trace = call(
        Call(OP, inputs, cu_seqlens, lengths, reverse, options, backend)
    )
    return Outputs(y, h, gate, trace), (final_y, final_h, final_trace)


def _floating(mask: Any) -> Any:
    if not str(getattr(mask, "dtype", "")).endswith("bool"):
        return mask
    return mask.half() if hasattr(mask, "half") else mask.astype("float16")
