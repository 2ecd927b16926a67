"""What a user's recurrence takes and gives, for every back end."""

import collections
import functools
import math
from typing import Any, NamedTuple

from ..._core.checks import Spec, check_rank, check_shape, checked_working_type
from ..._core.op import Call, Op
from ..._core.sequences import Sequences
from ..._steps.units import derive


class Options(NamedTuple):
    step: str  # see `units.trace`
    bidirectional: bool = False  # whether the second half of the heads runs the other way
    precision: str = ""  # of float32 products on a GPU: "tf32", "ieee", or by default the caller's setting
    # `scan` runs the back ends with two more things. These parts of the state after the first are outputs too, which
    # follow the final state. And more arrays may follow the initial state, with the later entries of the step's x.
    shown: int = 0


def split(group: Any, options: Options) -> tuple[list[Any], Any]:
    """Of the inputs or their gradients: the arrays of x, and the initial state."""
    end = 3 + derive(options.step).counts.state
    return [group[0], *group[end:]], group[3:end]


def split_results(group: Any, options: Options) -> tuple[list[Any], Any]:
    """Of the outputs or their cotangents: those with a time axis, and the final state."""
    end = len(group) - options.shown
    return [group[0], *group[end:]], group[1:end]


def extent(inputs: Any, options: Options) -> tuple[int, int]:
    check_rank("x", inputs.x, "batch", "time", "inputs", "hidden")
    return inputs.x.shape[:2]


def _timed(x: Spec, dtype: str, *sizes: int) -> Spec:
    """An array with a row for each step. If time is x's outermost axis, as in `torch.nn.LSTM`, it is this one's too."""
    outer = (1, 0) if x.order and x.order.index(1) < x.order.index(0) else (0, 1)
    return Spec((*x.shape[:2], *sizes), dtype, (*outer, *range(2, 2 + len(sizes))))


def layout(inputs: Any, sequences: Sequences, options: Options) -> tuple[tuple[Spec, ...], tuple[Spec, ...]]:
    x, weight, parameters = inputs[:3]
    hidden = x.shape[3]
    if weight is not None:
        check_rank("weight", weight, "gates", "heads", "size", "size")
        _, heads, size, columns = weight.shape
        if size != columns or heads * size != hidden:
            expected = f"(gates, heads, size, size), with heads * size = x's hidden = {hidden}"
            raise ValueError(f"weight has shape {weight.shape}; expected {expected}")
    if parameters is not None:
        check_rank("parameters", parameters, "count", "hidden")
        check_shape("parameters", parameters, count=parameters.shape[0], hidden=hidden)
    initial_state = split(inputs, options)[1]  # only arrays of the right ranks have had their step traced
    for j, part in enumerate(initial_state):
        check_shape(f"initial_state[{j}]", part, seqs=sequences.seqs, hidden=hidden)

    acc_dtype = checked_working_type(inputs)
    final_state = [Spec((sequences.seqs, hidden), acc_dtype)] * len(initial_state)
    saved = _timed(x, acc_dtype, len(derive(options.step).saved), hidden)
    return (_timed(x, x.dtype, hidden), *final_state), (saved,)


def gradients(inputs: Any, options: Options) -> Any:
    x, *rest = inputs
    return inputs._make([_timed(x, x.dtype, *x.shape[2:]), *(spec and Spec(spec.shape, spec.dtype) for spec in rest)])


def stand_in(call: Call, y: Any) -> Any:
    """Where backward needs only the shape, the type and the memory order of x, a view of y has them."""
    x = call.inputs.x
    if derive(call.options.step).backward_reads_x or call.backend == "reference":  # which runs the steps again
        return x
    return y.unsqueeze(2).expand(x.shape)


def flops(shapes: Any, options: Options) -> int:
    return 2 * math.prod(shapes.x[:2]) * math.prod(shapes.weight or shapes.x[2:])


@functools.cache
def op_for(states: int) -> Op:
    """All steps with that many parts of state are one op, of which the step is an option."""
    names = "x", "weight", "parameters", *(f"initial_{j}" for j in range(states))
    return Op(
        name=f"recurrence_{states}",
        public_name="recurrence",
        package=__name__.rpartition(".")[0],
        inputs=collections.namedtuple("Inputs", names),
        optional=names[1:],
        options=Options,
        outputs=("output", *(f"final_{j}" for j in range(states))),
        saved=("saved",),
        extent=extent,
        layout=layout,
        gradients=gradients,
        flops=flops,
        kept_outputs=1,
        stand_in=stand_in,
    )
