"""Calls a step on numbers, arrays or tensors, with the meaning that the op gives it."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from . import dispatch
from .graph import Graph, Node, Symbol

_OPERATORS: dict[str, Any] = {
    "+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv, "power": operator.pow,
    "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge, "==": operator.eq, "!=": operator.ne,
    "&": operator.and_, "|": operator.or_, "~": operator.invert, "negative": operator.neg, "abs": operator.abs,
}  # fmt: skip


class _Evaluated(Graph):
    """Computes each node as the step makes it, so that a debugger can show its value."""

    def __init__(self, like: Any) -> None:
        super().__init__()
        self.like = like
        self.values: list[Any] = []

    def given(self, name: str, j: int, value: Any) -> Symbol:
        self.values.append(value if hasattr(value, "dtype") else self._number(value))
        return super().add(Node(name, (), j))

    def add(self, node: Node) -> Symbol:
        symbol = super().add(node)
        if symbol.id == len(self.values):
            self.values.append(self._value_of(node))
        return symbol

    def _value_of(self, node: Node) -> Any:
        operands = [self.values[i] for i in node.operands]
        if node.operation == "number":
            return self._number(node.value)
        if node.operation in _OPERATORS:
            return _OPERATORS[node.operation](*operands)
        return dispatch.apply(node.operation, *operands)

    def _number(self, value: float) -> Any:
        if hasattr(self.like, "new_full"):
            return self.like.new_full((), value)
        return self.like.dtype.type(value)

    def describe(self, symbol: Symbol) -> str:
        return repr(self.values[symbol.id])


class DirectStep:
    """A comparison counts as 1 or 0 in a step, but NumPy adds booleans by `or`, and torch refuses to subtract them."""

    def __init__(self, step: Callable[..., Any]) -> None:
        self.__wrapped__ = step

    def __call__(self, state: Sequence[Any], x: Sequence[Any], r: Sequence[Any], p: Sequence[Any]) -> tuple[Any, ...]:
        arguments = dict(state=tuple(state), x=tuple(x), r=tuple(r), p=tuple(p))
        values = [value for parts in arguments.values() for value in parts]
        if any([isinstance(value, Symbol) for value in values]):  # another step calls this one
            return self.__wrapped__(state, x, r, p)
        floats = [value for value in values if "float" in str(getattr(value, "dtype", ""))]
        tensors = [value for value in floats if hasattr(value, "new_full")]
        graph = _Evaluated((tensors or floats or [np.float64(0)])[0])
        symbols = [tuple([graph.given(name, j, each) for j, each in enumerate(arguments[name])]) for name in arguments]
        return tuple([graph.values[graph.real(part).id] for part in self.__wrapped__(*symbols)])
