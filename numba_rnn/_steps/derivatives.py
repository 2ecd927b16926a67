"""The backward step, by reverse-mode differentiation of the forward step's graph.

Each gradient carries a *guard*: the condition under which it counts. `where` narrows the guard and leaves the value
alone, and the value is set to 0 only where guards meet. So a NaN in a branch that was not taken never multiplies a 0.
Nor does one in a part of the state that no loss reads, whose guard is that its own gradient is not 0.
"""

import functools
import operator
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from .graph import Graph, Node, Symbol
from .tracing import Counts, load

REMEMBERED_STEPS = 256  # a program may make cells without end, so what is derived from one is not kept for ever
# Each of these may have a slope that is not finite, at operands that are.
_STEEP = "/", "power", "exp", "expm1", "log", "log1p", "sqrt"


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


class Gradient(NamedTuple):
    value: Any
    guard: Any = None  # always, if None


@functools.lru_cache(REMEMBERED_STEPS)
def derive(text: str) -> Step:
    counts, graph, outputs = load(text)
    forward_nodes = len(graph.nodes)
    arriving: dict[int, list[Gradient]] = defaultdict(list)
    for j, output in enumerate(outputs):
        d_part = graph.add(Node("d_state", value=j))
        arriving[output].append(Gradient(d_part, d_part != 0 if _may_spoil(graph, outputs, j) else None))
    for i in reversed(range(forward_nodes)):
        if arriving[i] and graph.nodes[i].operands:
            total, guard = _merged(graph, arriving[i])
            for operand, share, condition in _shares(Symbol(graph, i), total):
                both = condition if guard is None else guard if condition is None else guard & condition
                arriving[operand.id].append(Gradient(share, both))

    def gradient_of(name: str, j: int) -> int:
        found = arriving[graph.add(Node(name, value=j)).id]
        return _unguarded(graph, _merged(graph, found)).id if found else graph.real(0).id

    d_state, d_x, d_r, d_p = (
        tuple(gradient_of(name, j) for j in range(count)) for name, count in counts._asdict().items()
    )
    gradients = [*d_state, *d_x, *d_r, *d_p]
    saved = _saved(graph, gradients, forward_nodes)
    reads_x = any(graph.nodes[i].operation == "x" for i in graph.reached(gradients, saved))
    return Step(counts, graph, outputs, saved, d_state, d_x, d_r, d_p, reads_x)


def _may_spoil(graph: Graph, outputs: tuple[int, ...], j: int) -> bool:
    """Whether a part that no loss reads could make a gradient NaN while the output stays finite."""
    if any(graph.nodes[i].operation in _STEEP for i in graph.reached([outputs[j]])):
        return True
    return j > 0 and outputs[j] not in graph.reached(outputs[:1])  # it may overflow unseen


def _unguarded(graph: Graph, gradient: Gradient) -> Symbol:
    return (
        graph.real(gradient.value)
        if gradient.guard is None
        else graph.apply("where", gradient.guard, gradient.value, 0)
    )


def _merged(graph: Graph, gradients: list[Gradient]) -> Gradient:
    guards = {None if each.guard is None else each.guard.id: each.guard for each in gradients}
    if len(guards) == 1:
        return Gradient(functools.reduce(operator.add, (each.value for each in gradients)), gradients[0].guard)
    total = functools.reduce(operator.add, (_unguarded(graph, each) for each in gradients))
    return Gradient(total, None if None in guards else functools.reduce(operator.or_, guards.values()))


def _shares(y: Symbol, d: Any) -> Iterator[tuple[Symbol, Any, Any]]:
    """For `y`'s operands: each, its share of `y`'s gradient `d`, and the condition under which it has that share."""
    f = y.graph.apply
    node = y.graph.nodes[y.id]
    a, *others = (Symbol(y.graph, i) for i in node.operands)
    b = others[0] if others else a
    match node.operation:
        case "where":
            yield from ((b, d, a), (others[1], d, ~a))
        case "maximum" | "minimum":  # a tie is shared equally
            share = f("where", a == b, d * 0.5, d)
            loses = operator.lt if node.operation == "maximum" else operator.gt
            yield from ((a, share, ~loses(a, b)), (b, share, ~loses(b, a)))
        case "relu":
            yield a, d, ~(a <= 0)
        case "abs":
            yield a, f("where", a < 0, -d, d), a != 0
        case "power":
            yield a, d * b * f("power", a, b - 1), b != 0
            yield b, d * y * f("log", a), ~((a == 0) & (b >= 0))
        case "with_gradient_of":
            yield b, d, None
        case operation:
            yield from (
                (operand, share, None) for operand, share in zip((a, b), _smooth(operation, y, a, b, d), strict=False)
            )


def _smooth(operation: str, y: Any, a: Any, b: Any, d: Any) -> tuple[Any, ...]:
    """The shares of operands `a` and `b`, for `y = operation(a, b)`."""
    f = y.graph.apply
    rules = {
        "+": lambda: (d, d),
        "-": lambda: (d, -d),
        "*": lambda: (d * b, d * a),
        "/": lambda: (d / b, -(d / b) * y),
        "negative": lambda: (-d,),
        "exp": lambda: (d * y,),
        "expm1": lambda: (d * f("exp", a),),
        "log": lambda: (d / a,),
        "log1p": lambda: (d / (1 + a),),
        "sqrt": lambda: (d / (2 * y),),
        "sin": lambda: (d * f("cos", a),),
        "cos": lambda: (-d * f("sin", a),),
        "tanh": lambda: (d * (1 - y * y),),
        "sigmoid": lambda: (d * (y * (1 - y)),),
        "softplus": lambda: (d * f("sigmoid", a),),
        "logsigmoid": lambda: (d * f("sigmoid", -a),),
        "silu": lambda: (d * (f("sigmoid", a) + y * (1 - f("sigmoid", a))),),
    }
    return rules[operation]()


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
            if user >= forward_nodes or not stands_alone or Symbol(graph, user).is_condition:
                break
            i = user
        return i

    return tuple(advanced(i) for i in needed if graph.nodes[i].operation in ("state", "r"))
