"""What a scan takes and gives, for every back end: the state's parts, the inputs, and what the step closes over."""

import collections
import functools
import math
from typing import Any

from ..._core.checks import Spec, checked_working_type
from ..._core.op import Op
from ..._core.sequences import Sequences
from ..._steps.graph import Node
from ..._steps.tracing import load
from ..._steps.units import REMEMBERED_STEPS
from .planning import program_of
from .program import PRIVATE, STEPS, Extent, Options, Program, dtype_of

Constants = tuple[bool, ...]  # for each of the op's inputs, whether it needs no gradient


@functools.lru_cache(REMEMBERED_STEPS)
def backward_of(options: Options, constants: Constants, has_cotangent: tuple[bool, ...]) -> Program:
    return program_of(options).backward([not each for each in constants], has_cotangent)


@functools.lru_cache(REMEMBERED_STEPS)
def saved_by(options: Options, constants: Constants) -> list[Node]:
    program = program_of(options)
    return program.read_by(backward_of(options, constants, (True,) * len(program.results)))


def _longest(sizes: Any) -> int:
    return next((size for size in sizes if size != 1), 1)


def extent(inputs: Any, options: Options) -> tuple[int, int]:
    step = load(options.step)
    states, timed = inputs[: len(step.states)], inputs[len(step.states) :][: step.inputs]
    batch = _longest(spec.shape[0] for spec in (*timed, *(() if options.is_packed else states)))
    return batch, _longest(spec.shape[1] for spec in timed)


def layout(inputs: Any, sequences: Sequences, options: Options) -> tuple[tuple[Spec, ...], tuple[Spec, ...]]:
    checked_working_type(inputs)
    program, sizes = program_of(options), Extent(sequences)
    graph = program.graph

    def output(i: int) -> Spec:
        domain = graph.domain(i)
        is_fixed = domain != STEPS and graph.nodes[i].shape[:1] != (1,)  # see `Tracer.for_each_sequence`
        shape = *sizes.in_front(domain), *graph.nodes[i].shape[0 if is_fixed else 1 :]
        return Spec(shape, options.dtype if domain == STEPS else options.acc_dtype)

    def saved(node: Node) -> Spec:
        domain = node.value.domain if node.operation == "result" else graph.domain(node.operands[0])
        if domain == PRIVATE:
            return graph.nodes[node.operands[0]].value.private_spec(node.value.key, sizes)
        return Spec((*sizes.in_front(domain), *node.shape), dtype_of(node, options))

    return tuple(map(output, program.results)), tuple(map(saved, saved_by(options, inputs._constants)))


def gradients(inputs: Any, options: Options) -> Any:
    pairs = zip(inputs, inputs._constants, strict=True)
    return inputs._make([None if is_constant else Spec(spec.shape, spec.dtype) for spec, is_constant in pairs])


def flops(shapes: Any, options: Options) -> int:
    """Two for each term of the step's matrix products and outer products. With none, two for each unit of state."""
    step = load(options.step)
    nodes = step.graph.nodes
    used = {i: nodes[i] for i in step.graph.reached(step.updates + step.outputs)}
    summed = {node.operands[0] for node in used.values() if node.operation == "sum"}
    terms = 0
    for i, node in used.items():
        if node.operation == "product":
            terms += node.size * nodes[node.operands[0]].shape[2]
        elif node.operation == "*" and len(set(node.operands)) == 2:
            is_outer = all(nodes[each].size < node.size for each in node.operands)
            terms += node.size if is_outer or i in summed else 0
    steps = math.prod(extent([Spec(shape, options.dtype) for shape in shapes], options))
    return 2 * steps * (terms or sum(nodes[i].size for i in step.states))


def op_of(options: Options, constants: Constants) -> Op:
    step = load(options.step)
    return op_for(len(step.states), step.inputs, constants, len(step.outputs), len(saved_by(options, constants)))


@functools.cache
def op_for(states: int, inputs: int, constants: Constants, outputs: int, saved: int) -> Op:
    """All steps with as many arrays of each kind are one op, of which the step is an option."""
    counts = dict(state=states, input=inputs, closed_over=len(constants) - states - inputs)
    names = [f"{kind}_{j}" for kind, count in counts.items() for j in range(count)]
    flags = "".join("c" if each else "g" for each in constants)
    return Op(
        name=f"scan_{states}_{inputs}_{flags}_{outputs}_{saved}",
        public_name="scan",
        package=__name__.rpartition(".")[0],
        inputs=type("Inputs", (collections.namedtuple("fields", names),), dict(_constants=constants, __slots__=())),
        optional=(),
        options=Options,
        outputs=(*(f"output_{j}" for j in range(outputs)), *(f"final_{j}" for j in range(states))),
        timed_outputs=outputs,
        saved=tuple(f"saved_{j}" for j in range(saved)),
        saved_has_gaps=True,
        extent=extent,
        layout=layout,
        gradients=gradients,
        flops=flops,
        constants=tuple(name for name, is_constant in zip(names, constants, strict=True) if is_constant),
    )
