"""A graph of operations on one sequence's arrays, and the symbols whose arithmetic builds it.

Operations on single elements broadcast as NumPy's do. A reduction keeps its axes, with one entry each. A *product* is
(heads, rows, depth) times a weight of (heads, depth, columns), and *pairs* is its weight's gradient.
"""

import itertools
import json
import math
import numbers
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

COMPARISONS = "<", "<=", ">", ">=", "==", "!="
LOGIC = "&", "|", "~"
VIEWS = "reshape", "transpose", "slice", "flip", "broadcast"
REDUCTIONS = "sum", "max"
_NOT_ELEMENTWISE = frozenset((*VIEWS, *REDUCTIONS, "concat", "product", "pairs", "total", "spread", "stage", "result"))
_CONDITIONS = frozenset(COMPARISONS + LOGIC)
LONGEST_POWER = 8  # a whole exponent up to this becomes multiplications

Shape = tuple[int, ...]


class Node(NamedTuple):
    operation: str  # an operator, a function's name, "number", "position", or the kind of a given array
    operands: tuple[int, ...] = ()  # earlier nodes
    value: Any = None  # a number, a given array's index, or the operation's axes
    shape: Shape = ()

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_elementwise(self) -> bool:
        return bool(self.operands) and self.operation not in _NOT_ELEMENTWISE

    @property
    def is_condition(self) -> bool:
        return self.operation in _CONDITIONS


def is_compiling() -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and torch.compiler.is_compiling()


def constant(number: Any) -> Any:
    """torch.compile makes a symbol of a number that it has seen change. A kernel needs the value."""
    if not is_compiling():
        return number
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    return guard_scalar(number)


def broadcast_shapes(one: Shape, other: Shape) -> Shape:
    if one == other or not other:
        return one
    if not one:
        return other
    if len(one) < len(other):
        one, other = other, one
    padded = (1,) * (len(one) - len(other)) + other
    if any([a != b and a != 1 and b != 1 for a, b in zip(one, padded, strict=True)]):
        raise ValueError(f"for each sequence, arrays of shapes {one} and {other} do not broadcast together")
    return tuple([a if b == 1 else b for a, b in zip(one, padded, strict=True)])


def squeezed(shape: Shape) -> Shape:
    return tuple([size for size in shape if size != 1])


class Graph:
    """Equal nodes are one node, so what a step computes twice is computed once."""

    def __init__(self, nodes: Iterable[Node] = ()) -> None:
        self.nodes: list[Node] = list(nodes)
        self._ids = {_key(node): i for i, node in enumerate(self.nodes)}

    def __getitem__(self, i: int) -> "Symbol":
        return Symbol(self, i)

    def add(self, node: Node) -> "Symbol":
        i = self._ids.setdefault(_key(node), len(self.nodes))
        if i == len(self.nodes):
            self.nodes.append(node)
        return Symbol(self, i)

    def extend(self, nodes: Sequence[Node]) -> None:
        """With nodes that are all new."""
        self._ids.update(zip(map(_key, nodes), itertools.count(len(self.nodes))))
        self.nodes += nodes

    def key(self) -> tuple[Any, ...]:
        """Equal for equal graphs."""
        return tuple(self._ids)

    def apply(self, operation: str, *operands: Any) -> "Symbol":
        conditions = len(operands) if operation in LOGIC else int(operation == "where")
        ids = []
        shape: Shape = ()
        for i, operand in enumerate(operands):
            symbol = self.condition(operand, operation) if i < conditions else self.real(operand)
            ids.append(symbol.id)
            shape = broadcast_shapes(shape, symbol.shape)
        return self.add(Node(operation, tuple(ids), None, shape))

    def real(self, value: Any) -> "Symbol":
        """A condition counts as 1 or 0."""
        if isinstance(value, Symbol):
            return self.apply("where", value, 1, 0) if value.node.is_condition else value
        if not isinstance(value, (numbers.Real, np.bool_)):
            raise TypeError(f"a value of type {type(value).__name__} was used; expected an array or a Python number")
        return self.add(Node("number", (), constant(float(value)), ()))

    def condition(self, value: Any, operation: str) -> "Symbol":
        if isinstance(value, (bool, np.bool_)):
            return self.apply("==", value, 1)
        if not (isinstance(value, Symbol) and value.node.is_condition):
            raise TypeError(f"`{operation}` was given a value; expected a comparison, in brackets, such as (x[0] > 0)")
        return value

    def positions(self, shape: Shape, axis: int) -> "Symbol":
        """0, 1, 2 and so on along that axis of `shape`, with one entry along the others."""
        line = self.add(Node("position", (), None, (shape[axis],)))
        return line.reshape(tuple([size if i == axis else 1 for i, size in enumerate(shape)]))

    def concat(self, parts: Sequence["Symbol"], axis: int) -> "Symbol":
        parts = [self.real(part) for part in parts]
        first = parts[0].shape
        for part in parts:
            if part.shape[:axis] + part.shape[axis + 1 :] != first[:axis] + first[axis + 1 :]:
                raise ValueError(f"for each sequence, shapes {first} and {part.shape} cannot be joined on axis {axis}")
        parts = [part for part in parts if part.shape[axis]] or parts[:1]
        shape = *first[:axis], sum([part.shape[axis] for part in parts]), *first[axis + 1 :]
        return self.add(Node("concat", tuple([part.id for part in parts]), axis, shape)) if parts[1:] else parts[0]

    def like(self, node: Node, operands: Sequence["Symbol"]) -> "Symbol":
        """A node of another graph, on these operands."""
        if node.operation == "reshape":
            return operands[0].reshape(node.shape)
        return self.add(node._replace(operands=tuple([each.id for each in operands])))

    def describe(self, symbol: "Symbol") -> str:
        return f"<a traced {'condition' if symbol.node.is_condition else 'value'}>"

    def reached(self, outputs: Iterable[int], known: Iterable[int] = ()) -> list[int]:
        """The nodes that the outputs are computed from, in order. Nothing is needed to compute a `known` one."""
        found = set(outputs)
        stops = set(known)
        for i in reversed(range(max(found, default=-1) + 1)):
            if i in found and i not in stops:
                found.update(self.nodes[i].operands)
        return sorted(found)

    def copied(self, outputs: Sequence[int], into: "Graph", known: dict[int, "Symbol"]) -> list["Symbol"]:
        """The outputs in another graph, where the `known` nodes are already. It adds to those."""
        for i in self.reached(outputs, known):
            if i not in known:
                known[i] = into.like(self.nodes[i], [known[each] for each in self.nodes[i].operands])
        return [known[i] for i in outputs]


def _key(node: Node) -> tuple[Any, ...]:
    """A number's text tells 0.0 from -0.0, and equals for NaN."""
    return ("number", repr(node.value)) if node.operation == "number" else tuple(node)


def as_text(*parts: Any) -> str:
    """Of nested tuples. Unlike a function or a graph, text can be an argument of a registered op, and a cache's key."""
    return json.dumps(parts, separators=(",", ":"))


def known_when_compiling(function: Any) -> Any:
    """What `torch.compiler.assume_constant_result` does, with no import of torch: its compiler calls this as it is."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


known_when_compiling(as_text)


def from_text(text: str) -> Any:
    def as_tuples(value: Any) -> Any:
        return tuple(map(as_tuples, value)) if isinstance(value, list) else value

    return as_tuples(json.loads(text))


def _operator(operation: str, swapped: bool = False) -> Callable[..., Any]:
    def method(*operands: Any) -> "Symbol":
        return operands[0].graph.apply(operation, *(operands[::-1] if swapped else operands))

    return method


class Symbol:
    """A node of a graph."""

    __array_ufunc__ = None  # NumPy's scalars then leave their arithmetic to this class

    def __init__(self, graph: Graph, id: int) -> None:
        self.graph = graph
        self.id = id
        self.node = graph.nodes[id]
        self.shape = self.node.shape

    @property
    def operands(self) -> list["Symbol"]:
        return [Symbol(self.graph, i) for i in self.node.operands]

    __add__, __radd__ = _operator("+"), _operator("+", swapped=True)
    __sub__, __rsub__ = _operator("-"), _operator("-", swapped=True)
    __mul__, __rmul__ = _operator("*"), _operator("*", swapped=True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", swapped=True)
    __and__, __or__ = _operator("&"), _operator("|")
    __lt__, __le__, __gt__, __ge__, __eq__, __ne__ = map(_operator, COMPARISONS)
    __neg__ = _operator("negative")
    __abs__ = _operator("abs")
    __invert__ = _operator("~")

    def __pow__(self, exponent: Any) -> "Symbol":
        if isinstance(exponent, Symbol) or exponent not in range(-LONGEST_POWER, LONGEST_POWER + 1):
            return self.graph.apply("power", self, exponent)
        product = self.graph.real(self) if exponent else self.graph.real(1).broadcast(self.shape)
        for _ in range(abs(int(float(exponent))) - 1):
            product = product * self
        return 1 / product if exponent < 0 else product

    def apply(self, operation: str, *others: Any) -> "Symbol":
        return self.graph.apply(operation, self, *others)

    def _view(self, operation: str, value: Any, shape: Shape) -> "Symbol":
        """A condition goes through a view as 1 or 0, so that only real values are ever moved."""
        view = self.graph.add(Node(operation, (self.graph.real(self).id,), value, shape))
        return view != 0 if self.node.is_condition else view

    def reshape(self, shape: Shape) -> "Symbol":
        source = self.operands[0] if self.node.operation == "reshape" else self
        return source if source.shape == shape else source._view("reshape", None, shape)

    def transpose(self, axes: Shape) -> "Symbol":
        shape = tuple([self.shape[axis] for axis in axes])
        moved = [axis for axis in axes if self.shape[axis] != 1]
        if moved == sorted(moved):
            return self.reshape(shape)
        if self.node.operation == "transpose":
            return self.operands[0].transpose(tuple([self.node.value[axis] for axis in axes]))
        return self._view("transpose", axes, shape)

    def slice(self, axis: int, start: int, stop: int) -> "Symbol":
        if stop - start == self.shape[axis]:
            return self
        if self.node.operation == "concat" and self.node.value == axis:
            first = 0
            for part in self.operands:
                if first <= start and stop <= first + part.shape[axis]:
                    return part.slice(axis, start - first, stop - first)
                first += part.shape[axis]
        return self._view("slice", (axis, start), (*self.shape[:axis], stop - start, *self.shape[axis + 1 :]))

    def flip(self, axis: int) -> "Symbol":
        return self if self.shape[axis] == 1 else self._view("flip", axis, self.shape)

    def broadcast(self, shape: Shape) -> "Symbol":
        if broadcast_shapes(shape, self.shape) != shape:
            raise ValueError(f"for each sequence, an array of shape {self.shape} does not broadcast to {shape}")
        same_rank = self.reshape((1,) * (len(shape) - len(self.shape)) + self.shape)
        return same_rank if same_rank.shape == shape else same_rank._view("broadcast", None, shape)

    def reduce(self, operation: str, axes: Iterable[int]) -> "Symbol":
        real = self.graph.real(self)
        reduced = tuple(sorted([axis for axis in axes if self.shape[axis] != 1]))
        shape = tuple([1 if axis in reduced else size for axis, size in enumerate(self.shape)])
        return self.graph.add(Node(operation, (real.id,), reduced, shape)) if reduced else real

    def summed_to(self, shape: Shape) -> "Symbol":
        """The reverse of `broadcast`."""
        padded = (1,) * (len(self.shape) - len(shape)) + shape
        return self.reduce("sum", [axis for axis, size in enumerate(padded) if size == 1]).reshape(shape)

    def product(self, weight: "Symbol") -> "Symbol":
        operands = self.graph.real(self).id, self.graph.real(weight).id
        return self.graph.add(Node("product", operands, None, (*self.shape[:2], weight.shape[2])))

    def pairs(self, other: "Symbol") -> "Symbol":
        return self.graph.add(Node("pairs", (self.id, other.id), None, (self.shape[0], self.shape[2], other.shape[2])))

    def as_sum(self) -> "Symbol":
        """A product or pairs, from multiplications and a sum."""
        left, right = self.operands
        heads, rows, _ = left.shape
        if self.node.operation == "product":
            terms = left.reshape((*left.shape, 1)) * right.reshape((heads, 1, *right.shape[1:]))
            return terms.reduce("sum", [2]).reshape(self.shape)
        terms = left.reshape((*left.shape, 1)) * right.reshape((heads, rows, 1, right.shape[2]))
        return terms.reduce("sum", [1]).reshape(self.shape)

    def __repr__(self) -> str:
        return self.graph.describe(self)
