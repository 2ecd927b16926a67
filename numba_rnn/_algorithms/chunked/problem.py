"""The one family of recurrences on a matrix of state.

    g, beta = gate(step)
    new = v - erase @ (exp(g) * h)
    h   = exp(g) * h + beta * outer(k, new)
    out = (scale * q @ h + skip * v) * silu(z)

The decay is one number for each head, or one for each key. Mamba-2's scan and gated linear attention erase nothing, and
the delta rule's erase key is k. It can also be a vector of its own, and may then read the state before its decay.
"""

from typing import Any, NamedTuple

from ..._cuda.language import Array

ALGORITHMS = "auto", "recurrent", "chunked"
NORM_EPSILON = 1e-6
MOST_KEYS = 512  # a warp holds all the keys of some values in its registers
MOST_VALUES = 2048


class Rule(NamedTuple):
    """What an op fixes. `gate(acc_dtype)` gives a device function from `(gates, index, valid)` to `(g, strength)`."""

    gate: Any = None  # a CPU needs none
    delta: bool = False  # whether it erases
    normalize: bool = False  # q and k. Only the delta rule does.
    erase_first: bool = False  # whether an erase key of its own reads the state before its decay


class Problem(NamedTuple):
    q: Array  # (batch, time, key heads, keys)
    k: Array
    v: Array  # (batch, time, heads, values)
    gates: Any  # what the rule's gate reads, at an index of (batch, time, heads). On a CPU: g and the strength.
    key_gates: Array  # or None. A log decay for each key, (batch, time, heads, keys), in place of the gate's.
    start: Array  # or None. (seqs, heads, keys, values), as the final state is.
    scale: float
    dtype: str  # of the output, to which the operands of products may be rounded
    skip: Array = None  # (heads, values)
    z: Array = None  # forward only
    erase: Array = None  # as k. It needs `key_gates`, a key head for each head, and the chunked form.


class Gradients(NamedTuple):
    """The first three are always wanted."""

    q: Array
    k: Array
    v: Array
    g: Array  # of the log decay, in either form
    strength: Array
    start: Array
    skip: Array = None  # (heads, values), or (heads,) for their sums
    erase: Array = None
