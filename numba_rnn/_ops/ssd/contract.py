"""What Mamba-2's scan takes and gives, for every back end."""

import math
from typing import Any, NamedTuple

from ..._algorithms.chunked.prepared import Prepared, Shape, chunked_operand, kept_specs
from ..._algorithms.chunked.problem import ALGORITHMS, MOST_KEYS, MOST_VALUES
from ..._core.checks import (
    Spec,
    as_flag,
    as_number,
    as_parts,
    check_at_most,
    check_choice,
    check_rank,
    check_served,
    check_shape,
    checked_working_type,
)
from ..._core.op import Op
from ..._core.sequences import Sequences
from ..selective_scan.contract import Inputs as Inputs


class Options(NamedTuple):
    delta_softplus: bool
    low: float
    high: float
    algorithm: str


def options_of(delta_softplus: Any, delta_limit: Any, algorithm: Any) -> Options:
    check_choice("algorithm", algorithm, ALGORITHMS)
    low, high = -math.inf, math.inf
    if delta_limit is not None:
        given = as_parts("delta_limit", delta_limit, "low", "high")
        low, high = as_number("delta_limit[0]", given[0]), as_number("delta_limit[1]", given[1])
        if low > high:
            raise ValueError(f"delta_limit is {(low, high)}; expected (low, high) with low <= high")
    return Options(as_flag("delta_softplus", delta_softplus), low, high, algorithm)


def extent(inputs: Inputs, options: Options) -> tuple[int, int]:
    check_rank("u", inputs.u, "batch", "time", "heads", "size")
    return inputs.u.shape[:2]


def layout(inputs: Inputs, sequences: Sequences, options: Options) -> tuple[tuple[Spec, ...], tuple[Spec, ...]]:
    batch, time, heads, size = inputs.u.shape
    check_shape("delta", inputs.delta, batch=batch, time=time, heads=heads)
    check_shape("z", inputs.z, batch=batch, time=time, heads=heads, size=size)
    check_shape("A", inputs.A, heads=heads)
    check_shape("delta_bias", inputs.delta_bias, heads=heads)
    per_value = dict(size=size) if inputs.D is not None and len(inputs.D.shape) > 1 else {}
    check_shape("D", inputs.D, heads=heads, **per_value)
    check_rank("B", inputs.B, "batch", "time", "groups", "states")
    groups, states = inputs.B.shape[2:]
    for name in ("B", "C"):
        check_shape(name, getattr(inputs, name), batch=batch, time=time, groups=groups, states=states)
    check_served("u", heads, "B", groups, "groups")
    state = dict(seqs=sequences.seqs, heads=heads, size=size, states=states)
    check_shape("initial_state", inputs.initial_state, **state)
    check_at_most("B", states, "states", MOST_KEYS)
    check_at_most("u", size, "values in a head", MOST_VALUES)
    acc_dtype = checked_working_type(inputs)
    operand = chunked_operand(inputs.u.dtype, acc_dtype, options.algorithm)
    batch, time, groups, states = inputs.C.shape
    shape = Shape(batch, time, groups, states, heads, inputs.u.shape[3], delta=False, per_key=False)
    saved = kept_specs(shape, sequences, operand)
    return (Spec(inputs.u.shape, inputs.u.dtype), Spec(tuple(state.values()), acc_dtype)), tuple(saved)


OP = Op(
    name="ssd",
    package=__name__.rpartition(".")[0],
    inputs=Inputs,
    optional=("D", "z", "delta_bias", "initial_state"),
    options=Options,
    outputs=("output", "state"),
    saved=Prepared._fields,
    saved_has_gaps=True,
    extent=extent,
    layout=layout,
    flops=lambda shapes, _: 4 * math.prod(shapes.u) * shapes.B[3],
)
