"""What gated linear attention and the gated delta rule take and give, for every back end."""

import math
from typing import Any, NamedTuple

from ..._algorithms.chunked.prepared import Prepared, Shape, chunked_operand, kept_specs
from ..._algorithms.chunked.problem import ALGORITHMS, MOST_KEYS, MOST_VALUES, Gradients, Problem, Rule
from ..._core.checks import (
    Spec,
    as_flag,
    as_number,
    check_at_most,
    check_choice,
    check_rank,
    check_served,
    check_shape,
    checked_working_type,
)
from ..._core.dtypes import name_of
from ..._core.op import Op
from ..._core.sequences import Sequences


class Inputs(NamedTuple):
    """The arrays of a call, or their gradients."""

    q: Any
    k: Any
    v: Any
    g: Any
    beta: Any  # only the delta rule has it
    erase: Any  # only `scan` gives it, and only to the chunked form; see `Problem`
    initial_state: Any


class Options(NamedTuple):
    given_scale: float
    default_scale: bool
    normalize_qk: bool
    algorithm: str
    erase_first: bool = False
    only_scales: bool = False  # whether beta multiplies the write and nothing is erased, as in Mamba-2

    def scale(self, keys: int) -> float:
        return max(keys, 1) ** -0.5 if self.default_scale else self.given_scale


def options_of(scale: Any, normalize_qk: Any, algorithm: Any) -> Options:
    check_choice("algorithm", algorithm, ALGORITHMS)
    given = 0.0 if scale is None else as_number("scale", scale)
    return Options(given, scale is None, as_flag("normalize_qk", normalize_qk), algorithm)


def extent(inputs: Inputs, options: Options) -> tuple[int, int]:
    check_rank("q", inputs.q, "batch", "time", "key_heads", "keys")
    return inputs.q.shape[:2]


def layout(inputs: Inputs, sequences: Sequences, options: Options) -> tuple[tuple[Spec, ...], tuple[Spec, ...]]:
    batch, time, key_heads, keys = inputs.q.shape
    check_shape("k", inputs.k, batch=batch, time=time, key_heads=key_heads, keys=keys)
    check_rank("v", inputs.v, "batch", "time", "heads", "values")
    heads, values = inputs.v.shape[2:]
    check_shape("v", inputs.v, batch=batch, time=time, heads=heads, values=values)
    check_served("v", heads, "k", key_heads, "heads")
    per_key = dict(keys=keys) if inputs.g is not None and len(inputs.g.shape) > 3 else {}
    check_shape("g", inputs.g, batch=batch, time=time, heads=heads, **per_key)
    check_shape("beta", inputs.beta, batch=batch, time=time, heads=heads)
    state = dict(seqs=sequences.seqs, heads=heads, keys=keys, values=values)
    check_shape("initial_state", inputs.initial_state, **state)
    check_at_most("q", keys, "keys", MOST_KEYS)
    check_at_most("v", values, "values", MOST_VALUES)
    acc_dtype = checked_working_type(inputs)
    operand = chunked_operand(inputs.q.dtype, acc_dtype, options.algorithm)
    shape = Shape(batch, time, key_heads, keys, heads, values, _erases(inputs, options), "keys" in per_key)
    saved = kept_specs(shape, sequences, operand)
    return (Spec(inputs.v.shape, inputs.q.dtype), Spec(tuple(state.values()), acc_dtype)), tuple(saved)


def _erases(inputs: Inputs, options: Options) -> bool:
    return (inputs.beta is not None and not options.only_scales) or inputs.erase is not None


def rule_of(inputs: Inputs, options: Options, gate: Any = None) -> Rule:
    return Rule(gate, _erases(inputs, options), options.normalize_qk, options.erase_first)


def problem_of(inputs: Inputs, options: Options) -> Problem:
    q, k, v, g, beta, erase, initial_state = inputs
    head_gates, key_gates = (None, g) if g is not None and len(g.shape) == 4 else (g, None)
    scale = options.scale(q.shape[3])
    return Problem(q, k, v, (head_gates, beta), key_gates, initial_state, scale, name_of(q.dtype), erase=erase)


def gradients_of(found: Inputs) -> Gradients:
    return Gradients(*found[:5], found.initial_state, erase=found.erase)


def flops(shapes: Inputs, options: Options) -> int:
    return (4 if shapes.beta is None else 6) * math.prod(shapes.v) * shapes.k[3]


_BOTH: dict[str, Any] = dict(
    package=__name__.rpartition(".")[0],
    inputs=Inputs,
    options=Options,
    outputs=("output", "state"),
    saved=Prepared._fields,
    saved_has_gaps=True,
    extent=extent,
    layout=layout,
    flops=flops,
)
LINEAR_ATTENTION = Op(name="gated_linear_attention", optional=("g", "beta", "erase", "initial_state"), **_BOTH)
DELTA_RULE = Op(name="gated_delta_rule", optional=("g", "erase", "initial_state"), **_BOTH)
