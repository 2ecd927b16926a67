"""Reverse-mode differentiation of a graph.

Each gradient carries a *guard*: the condition under which it counts. `where` narrows the guard and leaves the value
alone, and the value is set to 0 only where guards meet or shapes change. So a NaN in a branch that was not taken never
multiplies a 0. Nor does one in a part of the state that no loss reads, whose guard is that its own gradient is not 0.
"""

import functools
import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from .graph import Graph, Symbol

# Each of these may have a slope that is not finite, at operands that are.
_STEEP = "/", "power", "exp", "expm1", "log", "log1p", "sqrt", "rsqrt"


class Gradient(NamedTuple):
    value: Any
    guard: Any = None  # always, if None


class Derivation:
    """The gradients of the `sources`, which it adds to their graph. Nothing before a source is differentiated."""

    def __init__(self, graph: Graph, sources: Iterable[int]) -> None:
        self.graph = graph
        self.forward_nodes = len(graph.nodes)
        self._sources = set(sources)
        self._active = set(self._sources)
        for i, node in enumerate(graph.nodes):
            operands = node.operands[1:] if node.operation == "with_gradient_of" else node.operands
            if not node.is_condition and node.operation != "floor" and self._active.intersection(operands):
                self._active.add(i)
        self._arriving: dict[int, list[Gradient]] = defaultdict(list)
        self._windows: dict[tuple[int, int], list[tuple[int, Symbol]]] = defaultdict(list)  # of slices, by axis

    def is_active(self, i: int) -> bool:
        return i in self._active

    def seed(self, i: int, value: Symbol, guard: Symbol | None = None) -> None:
        if i in self._active:
            self._arriving[i].append(Gradient(value, guard))

    def run(self) -> None:
        for i in reversed(range(self.forward_nodes)):
            if i in self._active and i not in self._sources:
                self.pass_on(self.graph[i])

    def gradient_of(self, i: int) -> Symbol | None:
        found = self._total(i)
        return found and self.unguarded(found).broadcast(self.graph.nodes[i].shape)

    def send(self, y: Symbol, operand: Symbol, gradient: Gradient) -> None:
        self.seed(operand.id, *gradient)

    def pass_on(self, y: Symbol) -> None:
        if not (found := self._total(y.id)):
            return
        if y.node.is_elementwise:
            for operand, share, condition in _shares(y, found.value):
                guards = [each for each in (found.guard, condition) if each is not None]
                gradient = Gradient(share, functools.reduce(operator.and_, guards) if guards else None)
                if operand.shape != y.shape and self.is_active(operand.id):
                    gradient = Gradient(self.unguarded(gradient).broadcast(y.shape).summed_to(operand.shape))
                self.send(y, operand, gradient)
            return
        d = self.unguarded(found).broadcast(y.shape)
        if y.node.operation == "slice":
            self._windows[y.node.operands[0], y.node.value[0]].append((y.node.value[1], d))
            return
        for operand, share in zip(y.operands, _moved_back(y, d), strict=True):
            self.send(y, operand, Gradient(share))

    def _total(self, i: int) -> Gradient | None:
        shape = self.graph.nodes[i].shape
        for axis in range(len(shape)):
            if windows := self._windows.pop((i, axis), None):
                self._arriving[i].append(Gradient(_laid_out(self.graph, windows, shape, axis)))
        if not (gradients := self._arriving[i]):
            return None
        guards = {None if each.guard is None else each.guard.id: each.guard for each in gradients}
        if len(guards) == 1:
            return Gradient(functools.reduce(operator.add, (each.value for each in gradients)), gradients[0].guard)
        total = functools.reduce(operator.add, map(self.unguarded, gradients))
        return Gradient(total, None if None in guards else functools.reduce(operator.or_, guards.values()))

    def unguarded(self, gradient: Gradient) -> Symbol:
        value, guard = gradient
        return self.graph.real(value) if guard is None else guard.apply("where", value, 0)


def is_steep(graph: Graph, i: int, known: Iterable[int] = ()) -> bool:
    """Whether a gradient of 0 for this node could turn into NaN on its way."""
    return any(graph.nodes[each].operation in _STEEP for each in graph.reached([i], known))


def _laid_out(graph: Graph, windows: list[tuple[int, Symbol]], shape: tuple[int, ...], axis: int) -> Symbol:
    """The gradients of slices, side by side in their array's shape. Those that overlap are added."""
    edges = sorted({0, shape[axis], *(edge for start, d in windows for edge in (start, start + d.shape[axis]))})
    parts = []
    for low, high in itertools.pairwise(edges):
        terms = [
            d.slice(axis, low - start, high - start) for start, d in windows if start <= low < start + d.shape[axis]
        ]
        nothing = graph.real(0).broadcast((*shape[:axis], high - low, *shape[axis + 1 :]))
        parts.append(functools.reduce(operator.add, terms) if terms else nothing)
    return graph.concat(parts, axis)


def _moved_back(y: Symbol, d: Symbol) -> list[Symbol]:
    """The gradients of the operands of a node that is not elementwise."""
    a, *others = y.operands
    value = y.node.value
    match y.node.operation:
        case "reshape" | "spread":
            return [d.reshape(a.shape)]
        case "transpose":
            return [d.transpose(tuple(np.argsort(value).tolist()))]
        case "flip":
            return [d.flip(value)]
        case "broadcast":
            return [d.summed_to(a.shape)]
        case "sum":
            return [d.broadcast(a.shape)]
        case "max":  # a tie is shared equally
            return [(a == y).apply("where", d / (a == y).reduce("sum", value), 0)]
        case "concat":
            ends = np.cumsum([0, *(each.shape[value] for each in y.operands)]).tolist()
            return [d.slice(value, start, stop) for start, stop in itertools.pairwise(ends)]
    return [d.product(others[0].transpose((0, 2, 1))), a.pairs(d)]


def _shares(y: Symbol, d: Any) -> Iterator[tuple[Symbol, Any, Any]]:
    """For `y`'s operands: each, its share of `y`'s gradient `d`, and the condition under which it has that share."""
    f = y.graph.apply
    a, *others = y.operands
    b = others[0] if others else a
    match y.node.operation:
        case "where":
            yield from ((b, d, a), (others[1], d, ~a))
        case "maximum" | "minimum":  # a tie is shared equally
            share = f("where", a == b, d * 0.5, d)
            loses = operator.lt if y.node.operation == "maximum" else operator.gt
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
        "rsqrt": lambda: (d * y * (-0.5 * y * y),),
        "sin": lambda: (d * f("cos", a),),
        "cos": lambda: (-d * f("sin", a),),
        "tanh": lambda: (d * (1 - y * y),),
        "atan": lambda: (d / (1 + a * a),),
        "erf": lambda: (d * (2 / math.sqrt(math.pi)) * f("exp", -a * a),),
        "sigmoid": lambda: (d * (y * (1 - y)),),
        "softplus": lambda: (d * f("sigmoid", a),),
        "logsigmoid": lambda: (d * f("sigmoid", -a),),
        "silu": lambda: (d * (f("sigmoid", a) + y * (1 - f("sigmoid", a))),),
    }
    return rules[operation]()
