"""The step of one unit, `step(state, x, r, p)`: its trace, and its backward step."""

import dis
import functools
import inspect
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from . import dynamo
from .derivatives import Derivation, is_steep
from .errors import CAUGHT, explained, return_line
from .graph import Graph, Node, as_text, from_text, is_compiling
from .traced import StepError, Traced, Tracer

REMEMBERED_STEPS = 256  # a program may make steps without end, so what is derived from one is not kept for ever
_ARRAYS = dict(state="`states`", x="axis 2 of x", r="axis 0 of weight", p="axis 0 of parameters")


class Counts(NamedTuple):
    """The lengths of the step's four arguments."""

    state: int
    x: int
    r: int
    p: int


class Step(NamedTuple):
    """Both directions of a step, as nodes of one graph."""

    counts: Counts
    graph: Graph
    state: tuple[int, ...]  # the new one
    saved: tuple[int, ...]  # the forward values that backward reads, beside x and p
    d_state: tuple[int, ...]  # of the old one
    d_x: tuple[int, ...]
    d_r: tuple[int, ...]
    d_p: tuple[int, ...]
    backward_reads_x: bool


class _Argument(tuple[Any, ...]):
    name: str

    @classmethod
    def named(cls, name: str, values: tuple[Any, ...]) -> tuple[Any, ...]:
        argument = cls(values)
        argument.name = name
        return argument

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, int) and not -len(self) <= index < len(self):
            raise IndexError(
                f"it reads {self.name}[{index}], but {self.name} has length {len(self)}, from {_ARRAYS[self.name]}. "
                "Give the op a larger one, or change the index"
            )
        return super().__getitem__(index)


def trace(step: Callable[..., Any], counts: Counts) -> str:
    """The step as text for `derive`."""
    graph = Graph()
    tracer = Tracer(graph)
    if is_compiling():
        dynamo.prepare()
    arguments = []
    for name, count in zip(Counts._fields, counts, strict=True):
        values = tuple([Traced(tracer, graph.add(Node(name, (), j)), None, True) for j in range(count)])
        arguments.append(values if is_compiling() else _Argument.named(name, values))
    try:
        result = step(*arguments)
    except CAUGHT as error:
        lengths = "; ".join(f"{name} has {count}, from {_ARRAYS[name]}" for name, count in counts._asdict().items())
        raise explained(error, "step(state, x, r, p)", f"The arrays' shapes set the lengths: {lengths}") from error

    is_tuple = isinstance(result, (tuple, list))
    if not is_tuple or len(result) != counts.state:
        found = f"{len(result)} parts" if is_tuple else "None" if result is None else "no tuple"
        raise ValueError(
            f"{return_line(step)}: it returns {found}; expected the new state, a tuple of {counts.state}. Change "
            "`states`, or what it returns. One part is written `return (h,)`"
        )
    try:
        return text_of(counts, graph, [graph.real(tracer.lifted(part).symbol).id for part in result])
    except (StepError, TypeError) as error:
        raise TypeError(f"{return_line(step)}: {error}") from None


def text_of(counts: Counts, graph: Graph, new_state: list[int]) -> str:
    return as_text(tuple(counts), tuple([tuple(node) for node in graph.nodes]), tuple(new_state))


def may_read_parameters(step: Callable[..., Any]) -> bool:
    """False only where the step's code never names its last argument."""
    code = getattr(step, "__code__", None)
    if code is None or code.co_argcount != 4 + inspect.ismethod(step):
        return True
    name = code.co_varnames[code.co_argcount - 1]
    used = [each.argval for each in dis.get_instructions(code)]
    return any(name in (each if isinstance(each, tuple) else (each,)) for each in used)


@functools.lru_cache(REMEMBERED_STEPS)
def derive(text: str) -> Step:
    lengths, nodes, outputs = from_text(text)
    counts, graph = Counts(*lengths), Graph(Node(*node) for node in nodes)
    given = [[graph.add(Node(name, value=j)).id for j in range(count)] for name, count in counts._asdict().items()]
    derivation = Derivation(graph, (i for part in given for i in part))
    for j, output in enumerate(outputs):
        d_part = graph.add(Node("d_state", value=j))
        derivation.seed(output, d_part, d_part != 0 if _may_spoil(graph, outputs, j) else None)
    derivation.run()

    def gradient_of(i: int) -> int:
        found = derivation.gradient_of(i)
        return graph.real(0).id if found is None else found.id

    d_state, d_x, d_r, d_p = (tuple(map(gradient_of, part)) for part in given)
    gradients = [*d_state, *d_x, *d_r, *d_p]
    saved = _saved(graph, gradients, derivation.forward_nodes)
    reads_x = any(graph.nodes[i].operation == "x" for i in graph.reached(gradients, saved))
    return Step(counts, graph, outputs, saved, d_state, d_x, d_r, d_p, reads_x)


def _may_spoil(graph: Graph, outputs: tuple[int, ...], j: int) -> bool:
    """Whether a part that no loss reads could make a gradient NaN while the output stays finite."""
    may_overflow_unseen = j > 0 and outputs[j] not in graph.reached(outputs[:1])
    return may_overflow_unseen or is_steep(graph, outputs[j])


def _saved(graph: Graph, gradients: list[int], forward_nodes: int) -> tuple[int, ...]:
    """The old state and the products, or in place of one, the later value that is all that backward uses it for."""
    needed = graph.reached(gradients)
    users = defaultdict(set)
    transient: set[int] = set()  # what cannot be had from x and p
    for i in needed:
        node = graph.nodes[i]
        for operand in node.operands:
            users[operand].add(i)
        if node.operation in ("state", "r") or transient.intersection(node.operands):
            transient.add(i)

    def advanced(i: int) -> int:
        while len(users[i]) == 1:
            [user] = users[i]
            stands_alone = transient.intersection(graph.nodes[user].operands) == {i}
            if user >= forward_nodes or not stands_alone or graph.nodes[user].is_condition:
                break
            i = user
        return i

    return tuple(advanced(i) for i in needed if graph.nodes[i].operation in ("state", "r"))
