"""A part whose units each follow `h = a * h + b` runs as a linear scan, in parallel over time."""

import math
from collections.abc import Sequence
from typing import Any

from ...._steps.graph import Graph, Symbol, squeezed
from ...scans.contract import LINEAR_SCAN
from ...scans.contract import Options as ScanOptions
from ..program import SEQUENCES, STEPS, Result, Stage, result, spread
from .ops import OpStage, Slot
from .recurrence import Form, Known, Obstacle, Recurrence

_Affine = tuple[Any, Any]  # a and b, each a symbol or a number


class Shift(Stage):
    """From each step's value and one for each sequence to start with: the value before each step, and the last."""

    def __init__(self, dtype: str, backward: bool = False) -> None:
        self.dtype, self.backward = dtype, backward

    def results(self, values: Symbol, first: Symbol) -> list[Symbol]:
        node = self.on([spread(values, STEPS), spread(first, SEQUENCES)])
        return [result(node, Result(each, each, self.dtype, True), values.shape) for each in (STEPS, SEQUENCES)]

    def run(self, executor: Any, operands: list[Symbol], results: dict[Any, Symbol]) -> None:
        shape = operands[0].shape
        given = executor.arrays([each.reshape((math.prod(shape),)) for each in operands], [None, None])
        shifted = executor.target(results[STEPS]) if STEPS in results else None
        last = (
            executor.target(results[SEQUENCES]) if SEQUENCES in results else executor.new(SEQUENCES, shape, self.dtype)
        )
        executor.shift(*given, shifted, last, self.backward)

    def gradients(self, node: Symbol, cotangents: dict[Any, Symbol], wanted: list[bool]) -> Sequence[Symbol | None]:
        zeros = node.graph.real(0).broadcast(node.operands[0].shape)
        return Shift(self.dtype, backward=True).results(*(cotangents.get(each, zeros) for each in (STEPS, SEQUENCES)))


def _times(a: Any, b: Any) -> Any:
    if isinstance(a, Symbol) or a not in (0, 1):
        return a * b if isinstance(b, Symbol) or b not in (0, 1) else b and a
    return a and b


def _plus(a: Any, b: Any) -> Any:
    return b if not isinstance(a, Symbol) and a == 0 else a if not isinstance(b, Symbol) and b == 0 else a + b


def _affine(y: Symbol, known: dict[int, _Affine]) -> _Affine:
    operation, operands = y.node.operation, y.operands
    (a, b), *others = (known.get(each.id, (0, each)) for each in operands)
    c, d = others[0] if others else (0, 0)
    dependent = [each.id in known for each in operands]
    if operation == "reshape" and squeezed(y.shape) == squeezed(operands[0].shape):
        a, b = (y.graph.real(x).broadcast(operands[0].shape).reshape(y.shape) if x else 0 for x in (a, b))
        return a, b
    if not y.node.is_elementwise or any(
        operands[i].node.size != y.node.size for i, is_so in enumerate(dependent) if is_so
    ):
        raise Obstacle(f"its units meet in a `{operation}`")
    if operation in ("+", "-", "negative"):
        signs = {"+": (1, 1), "-": (1, -1), "negative": (-1, 0)}[operation]
        return _plus(_times(signs[0], a), _times(signs[1], c)), _plus(_times(signs[0], b), _times(signs[1], d))
    if operation == "*" and not all(dependent):
        return _plus(_times(a, d), _times(c, b)), _times(b, d)
    if operation == "/" and not dependent[1]:
        return a / d, b and b / d
    if operation == "where" and not dependent[0]:
        return operands[0].apply("where", c, others[1][0]), operands[0].apply("where", d, others[1][1])
    raise Obstacle(f"the state goes through `{'detach' if operation == 'with_gradient_of' else operation}`")


def form_of(recurrence: Recurrence) -> Form:
    graph, (state, *others), (update, *_) = recurrence.graph, recurrence.states, recurrence.updates
    if others:
        raise Obstacle(f"parts {', '.join(map(str, recurrence.parts))} of the state feed each other")
    affine: dict[int, _Affine] = {state: (1, 0)}
    for i in recurrence.core():
        if i != state:
            affine[i] = _affine(graph[i], affine)
    is_delay = update not in affine
    shape, acc_dtype = graph.nodes[state].shape, recurrence.options.acc_dtype
    units = squeezed(shape)
    a, b = (graph.real(each).broadcast(shape).id for each in affine.get(update, (0, graph[update])))

    def build(program: Graph, known: Known, initial: list[Symbol]) -> list[Symbol]:
        gates, values, start = (each.reshape(units) for each in (*graph.copied([a, b], program, known), *initial))
        if not is_delay:
            slots = [Slot(domain, units, acc_dtype, any_dtype=True) for domain in (STEPS, STEPS, SEQUENCES)]
            outputs = slots[1], Slot(SEQUENCES, units, acc_dtype)
            options = ScanOptions(LINEAR_SCAN.name, 1, "", "parallel")
            values, final = OpStage(LINEAR_SCAN, options, slots, outputs).results([gates, values, start])
            known[update] = values.reshape(shape)
        before, last = Shift(acc_dtype).results(values, start)
        known[state] = before.reshape(shape)
        return [(last if is_delay else final).reshape(shape)]

    how = "only holds the last step's value" if is_delay else "is linear, and runs in parallel over time"
    return Form(recurrence, "parallel", f"{recurrence.names.capitalize()} {how}.", [a, b], build)
