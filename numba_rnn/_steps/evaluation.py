"""Calls a step on numbers, arrays or tensors, with the meaning that the op gives it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from . import dispatch
from .graph import Graph, Node, Symbol
from .on_arrays import OPERATORS
from .traced import Traced, Tracer


class _Evaluated(Graph):
    """Computes each node as the step makes it, so that a debugger can show its value."""

    def __init__(self, sample: Any) -> None:
        super().__init__()
        self.sample = sample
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
        if node.operation in OPERATORS:
            return OPERATORS[node.operation](*operands)
        return dispatch.apply(node.operation, *operands)

    def _number(self, value: float) -> Any:
        if hasattr(self.sample, "new_full"):
            return self.sample.new_full((), value)
        return self.sample.dtype.type(value)

    def describe(self, symbol: Symbol) -> str:
        return repr(self.values[symbol.id])


class DirectStep:
    """A comparison counts as 1 or 0 in a step, but NumPy adds booleans by `or`, and torch refuses to subtract them."""

    def __init__(self, step: Callable[..., Any]) -> None:
        self.__wrapped__ = step

    def __call__(self, state: Sequence[Any], x: Sequence[Any], r: Sequence[Any], p: Sequence[Any]) -> tuple[Any, ...]:
        arguments = dict(state=tuple(state), x=tuple(x), r=tuple(r), p=tuple(p))
        values = [value for parts in arguments.values() for value in parts]
        if any([isinstance(value, Traced) for value in values]):  # another step calls this one
            return self.__wrapped__(state, x, r, p)
        floats = [value for value in values if "float" in str(getattr(value, "dtype", ""))]
        tensors = [value for value in floats if hasattr(value, "new_full")]
        graph = _Evaluated((tensors or floats or [np.float64(0)])[0])
        tracer = Tracer(graph)
        traced = [
            tuple([Traced(tracer, graph.given(name, j, each), None, True) for j, each in enumerate(parts)])
            for name, parts in arguments.items()
        ]
        return tuple([graph.values[graph.real(tracer.lifted(part).symbol).id] for part in self.__wrapped__(*traced)])
