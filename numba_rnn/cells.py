"""Cells made with `numba_rnn.recurrence`, on the public interface alone. Each is an op, and an example to start from.

All are called as `cell(x, weight, parameters, ...)`, and take inputs that are already projected.
"""

from typing import Any as _Any

from . import math as _math
from ._ops.recurrence import recurrence as _recurrence

__all__ = ["gru", "lif", "lstm", "slstm"]

_Scalars = tuple[_Any, ...]


@_recurrence(states=2)
def lstm(state: _Scalars, x: _Scalars, r: _Scalars, p: _Scalars) -> _Scalars:
    """Long short-term memory (Hochreiter and Schmidhuber, 1997). Four inputs and gates: i, f, g, o. State: (h, c)."""
    i, f, g, o = (given + fed for given, fed in zip(x, r, strict=True))
    c = _math.sigmoid(f) * state[1] + _math.sigmoid(i) * _math.tanh(g)
    return _math.sigmoid(o) * _math.tanh(c), c


@_recurrence(states=1)
def gru(state: _Scalars, x: _Scalars, r: _Scalars, p: _Scalars) -> _Scalars:
    """The gated recurrent unit (Cho et al., 2014), as torch has it. Three inputs and gates: r, z, n. State: (h,).

    The one parameter, if there is one, is the bias of the candidate's product.
    """
    x_reset, x_update, x_new = x
    r_reset, r_update, r_new = r
    if p:
        (bias,) = p
        r_new = r_new + bias
    reset = _math.sigmoid(x_reset + r_reset)
    update = _math.sigmoid(x_update + r_update)
    candidate = _math.tanh(x_new + reset * r_new)
    return (candidate + update * (state[0] - candidate),)


@_recurrence(states=4)
def slstm(state: _Scalars, x: _Scalars, r: _Scalars, p: _Scalars) -> _Scalars:
    """xLSTM's scalar cell (Beck et al., 2024). Four inputs and gates: i, f, z, o. State: (h, c, n, m).

    The input gate is exponential. `m` is the logarithm of a factor taken out of `c` and `n`, so that they stay finite.
    """
    _, c, n, m = state
    i, f, z, o = (given + fed for given, fed in zip(x, r, strict=True))
    kept = _math.where(n == 0, i, m + _math.logsigmoid(f))  # an empty memory takes the scale of its first input
    new_m = _math.maximum(kept, i)
    forget = _math.exp(kept - new_m)
    write = _math.exp(i - new_m)
    c = forget * c + write * _math.tanh(z)
    n = forget * n + write
    return _math.sigmoid(o) * c / n, c, n, new_m


@_recurrence(states=2)
def lif(state: _Scalars, x: _Scalars, r: _Scalars, p: _Scalars) -> _Scalars:
    """A leaky integrate-and-fire neuron. One input, and one gate or none. Parameters: decay, threshold. State: (s, v).

    A spike is 0 or 1, and takes the threshold off the voltage. Its slope is SuperSpike's (Zenke and Ganguli, 2018).
    """
    decay, threshold = p
    (current,) = x
    if r:
        (fed,) = r
        current = current + fed
    v = decay * state[1] + current
    excess = v - threshold
    spike = _math.with_gradient_of(excess > 0, excess / (1 + 4 * abs(excess)))
    return spike, v - spike * threshold
