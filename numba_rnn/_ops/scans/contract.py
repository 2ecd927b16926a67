"""What the scans take and give, for every back end."""

from typing import Any, NamedTuple

from ..._algorithms.scan import CHECKPOINT_STEPS
from ..._core.checks import SPARE, Spec, check_axis, check_dtype, checked_working_type
from ..._core.columns import Viewer, as_columns, broadcast
from ..._core.dtypes import COMPLEX, REAL, name_of, working_type
from ..._core.op import Call, Op
from ..._core.sequences import Sequences

Specs = tuple[Spec, ...]


class PrefixInputs(NamedTuple):
    x: Any


class LinearInputs(NamedTuple):
    a: Any
    x: Any
    initial_state: Any


class Options(NamedTuple):
    recurrence: str  # the op's name
    axis: int
    dtype: str  # of the output; empty to follow x
    algorithm: str


def _prefix_extent(inputs: PrefixInputs, options: Options) -> tuple[int, int]:
    check_dtype("x", inputs.x, REAL)
    check_axis(options.axis, "x", inputs.x)
    return 1, inputs.x.shape[options.axis]


def _prefix_layout(inputs: PrefixInputs, sequences: Sequences, options: Options) -> tuple[Specs, Specs]:
    y = inputs.x._replace(dtype=options.dtype or inputs.x.dtype)
    if options.recurrence == "cumsum":
        return (y,), ()
    return (y,), (_checkpoints(y, options.axis, working_type([inputs.x.dtype, y.dtype])),) * 2


def _linear_extent(inputs: LinearInputs, options: Options) -> tuple[int, int]:
    if len(inputs.x.shape) < 2:
        raise ValueError(f"x has shape {inputs.x.shape}; expected (batch, time, ...)")
    return inputs.x.shape[:2]


def _linear_layout(inputs: LinearInputs, sequences: Sequences, options: Options) -> tuple[Specs, Specs]:
    a, x, initial_state = inputs
    acc_dtype = checked_working_type(inputs, REAL + COMPLEX)
    pairs = zip(reversed(a.shape), reversed(x.shape), strict=False)
    if len(a.shape) > len(x.shape) or not all(own == wanted or own == 1 for own, wanted in pairs):
        raise ValueError(f"a has shape {a.shape}; expected one that broadcasts to that of x, {x.shape}")
    state = Spec((sequences.seqs, *x.shape[2:]), acc_dtype)
    if initial_state is not None and initial_state.shape != state.shape:
        raise ValueError(f"initial_state has shape {initial_state.shape}; expected (seqs, ...) = {state.shape}")
    h = x._replace(dtype=working_type([x.dtype, "complex64"])) if acc_dtype in COMPLEX else x
    return (h, state), (_checkpoints(x, 1, acc_dtype),)


def _checkpoints(model: Spec, axis: int, acc_dtype: str) -> Spec:
    """The state before step `k * CHECKPOINT_STEPS` of each sequence, for k from 1 up."""
    shape = list(model.shape)
    shape[axis] = shape[axis] // CHECKPOINT_STEPS + SPARE
    return Spec(tuple(shape), acc_dtype, model.order)


def _reversed_sum(call: Call) -> Call:
    return call._replace(reverse=not call.reverse, options=call.options._replace(dtype=name_of(call.inputs.x.dtype)))


def with_gate(arrays: PrefixInputs | LinearInputs) -> LinearInputs:
    """The inputs of any of the scans, or their gradients, with None for what it lacks."""
    return arrays if isinstance(arrays, LinearInputs) else LinearInputs(None, arrays.x, None)


def pair(arrays: Any) -> tuple[Any, ...]:
    """Outputs, cotangents or checkpoints, filled up with None."""
    return (*arrays, None, None)[:2]


def shared_axes(gate: Any, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The axes along which a gate is broadcast to `shape`."""
    own = (1,) * (len(shape) - len(gate.shape)) + gate.shape
    return tuple(axis for axis in range(len(shape)) if own[axis] != shape[axis])


def in_columns(
    sequences: Sequences, axis: int, least_rank: int, view: Viewer, gate: Any, along: list[Any], states: list[Any]
) -> tuple[Sequences, list[Any]]:
    """The gate, the arrays `along` the axis and the states as (row, *columns, axis), and the sequences in those.

    Padded sequences are rows. Dense ones are just more columns of one sequence. Packed ones have their states along
    the last axis.
    """
    packed = sequences.cu_seqlens is not None
    padded = sequences.lengths is not None
    gate = None if gate is None else broadcast(gate, along[0].shape, view)
    place = 0 if packed else 1

    def with_axis(state: Any) -> Any:
        shape, strides = state.shape, state.strides
        return view(state, (*shape[:place], 1, *shape[place:]), (*strides[:place], 0, *strides[place:]))

    states = [None if state is None else with_axis(state) for state in states]
    *folded, gate = as_columns([*along, *states, gate], axis % len(along[0].shape), padded, least_rank, view)
    return sequences if packed or padded else sequences._replace(seqs=1), [gate, *folded]


_PREFIX: dict[str, Any] = dict(
    package=__name__.rpartition(".")[0],
    inputs=PrefixInputs,
    optional=(),
    options=Options,
    outputs=("output",),
    extent=_prefix_extent,
    layout=_prefix_layout,
)
CUMSUM = Op(name="cumsum", saved=(), transposed=_reversed_sum, **_PREFIX)
LOGCUMSUMEXP = Op(name="logcumsumexp", saved=("rests", "peaks"), saved_has_gaps=True, **_PREFIX)
LINEAR_SCAN = Op(
    name="linear_scan",
    package=_PREFIX["package"],
    inputs=LinearInputs,
    optional=("initial_state",),
    options=Options,
    outputs=("output", "state"),
    saved=("checkpoints",),
    saved_has_gaps=True,
    extent=_linear_extent,
    layout=_linear_layout,
)
