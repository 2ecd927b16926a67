"""What gated slot attention takes and gives, for every back end."""

import math
from typing import Any, NamedTuple

from ..._core.checks import Spec, check_at_most, check_rank, check_shape, checked_working_type
from ..._core.op import Op
from ..._core.sequences import Sequences

MOST_CHANNELS, MOST_SLOTS = 1024, 256  # a warp holds a row of a state in its registers


class Inputs(NamedTuple):
    """The arrays of a call, or their gradients."""

    q: Any
    k: Any
    v: Any
    s: Any
    g: Any
    initial_hk: Any
    initial_hv: Any


class Options(NamedTuple):
    given_scale: float
    default_scale: bool
    algorithm: str

    def scale(self, keys: int) -> float:
        return max(keys, 1) ** -0.5 if self.default_scale else self.given_scale


class Sweep(NamedTuple):
    """One pass of `state = state * exp(g) + outer(weights, channels)` for each query head, on (slots, channels).

    The state's gradient follows the same recurrence from the other end, which takes the decay last in each step.
    """

    channels: Any  # k or v; going back, q or the output's cotangent
    weights: Any  # s; going back, the gradient of the scores, or the probabilities
    g: Any
    start: Any
    finish: Any


def extent(inputs: Inputs, options: Options) -> tuple[int, int]:
    check_rank("q", inputs.q, "batch", "time", "query_heads", "keys")
    return inputs.q.shape[:2]


def layout(inputs: Inputs, sequences: Sequences, options: Options) -> tuple[tuple[Spec, ...], tuple[Spec, ...]]:
    batch, time, query_heads, keys = inputs.q.shape
    seqs = sequences.seqs
    for name, last in (("k", "keys"), ("v", "values"), ("s", "slots")):
        check_rank(name, getattr(inputs, name), "batch", "time", "heads", last)
    heads = inputs.k.shape[2]
    values = inputs.v.shape[3]
    slots = inputs.s.shape[3]
    check_shape("k", inputs.k, batch=batch, time=time, heads=heads, keys=keys)
    check_shape("v", inputs.v, batch=batch, time=time, heads=heads, values=values)
    for name in ("s", "g"):
        check_shape(name, getattr(inputs, name), batch=batch, time=time, heads=heads, slots=slots)
    if heads != query_heads and (heads == 0 or query_heads == 0 or query_heads % heads):
        raise ValueError(f"q has {query_heads} heads and k has {heads}; expected q's to be a multiple of k's")
    check_shape("initial_state's hk", inputs.initial_hk, seqs=seqs, heads=heads, keys=keys, slots=slots)
    check_shape("initial_state's hv", inputs.initial_hv, seqs=seqs, heads=heads, slots=slots, values=values)
    check_at_most("q", keys, "keys", MOST_CHANNELS)
    check_at_most("v", values, "values", MOST_CHANNELS)
    check_at_most("s", slots, "slots", MOST_SLOTS)

    acc_dtype = checked_working_type(inputs)
    o = Spec((batch, time, query_heads, values), inputs.q.dtype)
    scores = Spec((batch, time, query_heads, slots), acc_dtype)
    return (o, Spec((seqs, heads, keys, slots), acc_dtype), Spec((seqs, heads, slots, values), acc_dtype)), (scores,)


def flops(shapes: Inputs, options: Options) -> int:
    return 2 * math.prod(shapes.s[:2]) * (shapes.q[2] + shapes.k[2]) * (shapes.k[3] + shapes.v[3]) * shapes.s[3]


OP = Op(
    name="gated_slot_attention",
    package=__name__.rpartition(".")[0],
    inputs=Inputs,
    optional=("g", "initial_hk", "initial_hv"),
    options=Options,
    outputs=("output", "hk", "hv"),
    saved=("scores",),
    extent=extent,
    layout=layout,
    flops=flops,
)
