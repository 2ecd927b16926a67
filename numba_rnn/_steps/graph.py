"""A graph of scalar operations, and the symbols whose arithmetic builds it."""

import numbers
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, NoReturn

import numpy as np

COMPARISONS = "<", "<=", ">", ">=", "==", "!="
LOGIC = "&", "|", "~"
LONGEST_POWER = 8  # a whole exponent up to this becomes multiplications


class Node(NamedTuple):
    operation: str  # an operator, a function of `numba_rnn.math`, "number", or the name of an argument of the step
    operands: tuple[int, ...] = ()  # earlier nodes
    value: Any = None  # of a number, or an argument's index


def is_compiling() -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and torch.compiler.is_compiling()


def _constant(number: float) -> float:
    """torch.compile makes a symbol of a number that it has seen change. A kernel needs the value."""
    if not is_compiling():
        return number
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    return guard_scalar(number)


class Graph:
    """Equal nodes are one node, so what a step computes twice is computed once."""

    def __init__(self, nodes: Iterable[Node] = ()) -> None:
        self.nodes: list[Node] = []
        self._ids: dict[tuple[Any, ...], int] = {}
        for node in nodes:
            self.add(node)

    def add(self, node: Node) -> "Symbol":
        key = node.operation, node.operands, repr(node.value)  # the text tells 0.0 from -0.0, and equals for NaN
        if key not in self._ids:
            self._ids[key] = len(self.nodes)
            self.nodes.append(node)
        return Symbol(self, self._ids[key])

    def apply(self, operation: str, *operands: Any) -> "Symbol":
        conditions = len(operands) if operation in LOGIC else operation == "where"
        symbols = [self.condition(each, operation) for each in operands[:conditions]]
        symbols += [self.real(each) for each in operands[conditions:]]
        return self.add(Node(operation, tuple(symbol.id for symbol in symbols)))

    def real(self, value: Any) -> "Symbol":
        """A condition counts as 1 or 0."""
        if not isinstance(value, Symbol) and isinstance(value, (numbers.Real, np.bool_)):
            return self.add(Node("number", value=_constant(float(value))))
        if not isinstance(value, Symbol):
            raise TypeError(
                f"a value of type {type(value).__name__} was used; expected a Python number, or a value made from the "
                "step's arguments. Arrays go in x or parameters"
            )
        if value.graph is not self:
            raise TypeError("a value from another call of a step was used; keep what must last in the state")
        return self.apply("where", value, 1, 0) if value.is_condition else value

    def condition(self, value: Any, operation: str) -> "Symbol":
        if isinstance(value, (bool, np.bool_)):
            return self.apply("==", value, 1)
        if not (isinstance(value, Symbol) and value.is_condition and value.graph is self):
            raise TypeError(f"`{operation}` was given a value; expected a comparison, in brackets, such as (x[0] > 0)")
        return value

    def describe(self, symbol: "Symbol") -> str:
        return f"<a traced {'condition' if symbol.is_condition else 'value'}>"

    def reached(self, outputs: Iterable[int], known: Iterable[int] = ()) -> list[int]:
        """The nodes that the outputs are computed from, in order. Nothing is needed to compute a `known` one."""
        found = set(outputs)
        stops = set(known)
        for i in reversed(range(len(self.nodes))):
            if i in found and i not in stops:
                found.update(self.nodes[i].operands)
        return sorted(found)


def _operator(operation: str, swapped: bool = False) -> Callable[..., Any]:
    def method(*operands: Any) -> "Symbol":
        return operands[0].graph.apply(operation, *(operands[::-1] if swapped else operands))

    return method


class Symbol:
    """Stands for one unit's value while a step is traced."""

    __array_ufunc__ = None  # NumPy's scalars then leave their arithmetic to this class

    def __init__(self, graph: Graph, id: int) -> None:
        self.graph = graph
        self.id = id

    @property
    def is_condition(self) -> bool:
        return self.graph.nodes[self.id].operation in COMPARISONS + LOGIC

    __add__, __radd__ = _operator("+"), _operator("+", swapped=True)
    __sub__, __rsub__ = _operator("-"), _operator("-", swapped=True)
    __mul__, __rmul__ = _operator("*"), _operator("*", swapped=True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", swapped=True)
    __and__, __rand__ = _operator("&"), _operator("&", swapped=True)
    __or__, __ror__ = _operator("|"), _operator("|", swapped=True)
    __lt__, __le__, __gt__, __ge__, __eq__, __ne__ = map(_operator, COMPARISONS)
    __rpow__ = _operator("power", swapped=True)
    __neg__ = _operator("negative")
    __abs__ = _operator("abs")
    __invert__ = _operator("~")

    def __pos__(self) -> "Symbol":
        return self

    def __pow__(self, exponent: Any) -> "Symbol":
        if not (isinstance(exponent, numbers.Real) and exponent in range(-LONGEST_POWER, LONGEST_POWER + 1)):
            return self.graph.apply("power", self, exponent)
        product = self.graph.real(self if exponent else 1)
        for _ in range(abs(int(float(exponent))) - 1):
            product = product * self
        return 1 / product if exponent < 0 else product

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "it branches on a value, as `if`, `and`, `or`, `not`, `min` and `max` do. Use numba_rnn.math.where"
            "(condition, a, b), `&`, `|`, `~`, minimum or maximum"
        )

    def __repr__(self) -> str:
        return self.graph.describe(self)
