"""A step whose units meet in at most one product runs in the tuned loops of `recurrence`.

Each array of the step is cut into *fields* of one value for each unit. An integer array then says, for each entry of a
node, which node of one unit's graph it is, and for which unit. Views just move those integers.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...._algorithms.persistent.loop import MOST_GATES
from ...._steps import units
from ...._steps.graph import VIEWS, Graph, Node, Symbol
from ...._steps.on_arrays import value_of
from ...recurrence import contract
from ..program import CONSTANT, SEQUENCES, STEPS
from .ops import OpStage, Slot
from .recurrence import Form, Known, Obstacle, Recurrence

MOST_FIELDS = 32  # of all kinds. A thread holds each in registers, for each of its units.
_DEEPEST = 8  # operations on the inputs that join a loop with no weight


def _peeled(x: Symbol, operations: Sequence[str]) -> tuple[Symbol, list[Node]]:
    views: list[Node] = []
    while x.node.operation in operations:
        views.insert(0, x.node)
        [x] = x.operands
    return x, views


def _is_narrow(recurrence: Recurrence) -> bool:
    """A few threads then wait for each of a step's instructions in turn, so whatever can should leave the loop."""
    return recurrence.size < recurrence.options.few_units


class _Units:
    """Finds one unit's step. A node's *code* is `its node there * hidden + its unit`, for each of its entries."""

    def __init__(self, recurrence: Recurrence, heads: int, hidden: int, is_weighted: bool) -> None:
        self.recurrence, self.step = recurrence, recurrence.graph
        self.heads, self.hidden = heads, hidden
        self.fuses = not is_weighted and not _is_narrow(recurrence)
        self.graph = Graph()
        self.codes: dict[int, np.ndarray] = {}
        self.given: dict[str, dict[int, Symbol]] = dict(state={}, x={}, r={}, p={})  # arrays of (fields, hidden)

    def fields(self, kind: str, array: Symbol) -> np.ndarray:
        """The nodes of its fields, whose indices are settled later."""
        self.given[kind][array.id] = array
        count = array.shape[0]
        if count > MOST_FIELDS:
            raise Obstacle(f"a unit would hold over {MOST_FIELDS} values")
        return np.array([self.graph.add(Node(kind, (), (array.id, j))).id for j in range(count)])

    def in_order(self, kind: str, x: Symbol) -> np.ndarray:
        """The code of an array whose fields lie one after another."""
        nodes = self.fields(kind, x.reshape((x.node.size // self.hidden, self.hidden)))
        return (nodes[:, None] * self.hidden + np.arange(self.hidden)).reshape(x.shape)

    def by_head(self, nodes: np.ndarray) -> np.ndarray:
        """The flat code of fields that lie side by side within each head."""
        return (nodes[:, None] * self.hidden + np.arange(self.hidden).reshape(self.heads, 1, -1)).ravel()

    def outside(self, x: Symbol, unit: np.ndarray, depth: int = 0) -> np.ndarray:
        """The code of an operand that does not depend on the state, for a node whose entries have those units."""
        kind, hidden = "x" if self.step.varies(x.id) else "p", self.hidden
        if x.node.operation == "number":
            return self.graph.add(x.node).id * hidden + unit
        is_fused = self.fuses and kind == "x" and depth < _DEEPEST and not self.step.parts(x.id)
        if x.node.is_elementwise and (is_fused or x.node.is_condition):
            return self.applied(x.node, [self.outside(each, unit, depth + 1) for each in x.operands], unit)
        if x.node.size == 1:
            return self.fields(kind, x.reshape((1, 1)).broadcast((1, hidden)))[0] * hidden + unit
        base, views = _peeled(x, VIEWS)
        if self._adds_a_bias(base):  # in the loop, which spares a pass over all steps each way
            terms = [functools.reduce(self._like, views, each.broadcast(base.shape)) for each in base.operands]
            return self.applied(base.node, [self.outside(each, unit, depth + 1) for each in terms], unit)
        if base.node.size % hidden == 0 and base.node.size <= MOST_GATES * hidden:
            places = functools.reduce(_viewed, views, np.arange(base.node.size).reshape(base.shape))
            if (places % hidden == unit).all():
                return np.broadcast_to(self.in_order(kind, base).ravel()[places], unit.shape)
        whole, count = x.broadcast(unit.shape), unit.size // hidden
        if (unit.ravel() == np.arange(unit.size) % hidden).all():
            return self.in_order(kind, whole)
        by_field = whole.reshape((self.heads, count, hidden // self.heads)).transpose((1, 0, 2))
        code = self.by_head(self.fields(kind, by_field.reshape((count, hidden)))).reshape(unit.shape)
        return _checked(code, unit, hidden)

    def _like(self, x: Symbol, view: Node) -> Symbol:
        return self.step.like(view, [x])

    def _adds_a_bias(self, x: Symbol) -> bool:
        """To a product of the inputs."""
        timed = [_peeled(each, VIEWS)[0] for each in x.operands if self.step.varies(each.id)]
        return x.node.operation == "+" and [each.node.operation for each in timed] == ["product"]

    def applied(self, node: Node, operands: list[np.ndarray], unit: np.ndarray) -> np.ndarray:
        nodes = np.stack([_checked(each, unit, self.hidden).ravel() // self.hidden for each in operands], 1)
        distinct, which = np.unique(nodes, axis=0, return_inverse=True)
        found = np.array([self.graph.add(Node(node.operation, tuple(row))).id for row in distinct.tolist()])
        return found[which].reshape(unit.shape) * self.hidden + unit

    def add(self, y: Symbol) -> None:
        node = y.node
        inner = [self.codes[i] for i in node.operands if i in self.codes]
        if node.operation == "product":
            gates = node.size // self.hidden
            weight = y.operands[1].reshape(
                (self.heads, -(-self.hidden // self.heads), gates, self.hidden // self.heads)
            )
            self.codes[y.id] = self.by_head(self.fields("r", weight.transpose((2, 0, 1, 3)))).reshape(node.shape)
        elif node.is_elementwise:
            unit = np.broadcast_to(inner[0] % self.hidden, node.shape)
            if node.size % self.hidden:
                raise Obstacle("it works on some of its units alone")
            operands = [self.codes[x.id] if x.id in self.codes else self.outside(x, unit) for x in y.operands]
            self.codes[y.id] = self.applied(node, operands, unit)
        elif node.operation in (*VIEWS, "concat") and len(inner) == len(node.operands):
            self.codes[y.id] = value_of(node, [each[None, None] for each in inner], None)[0, 0]
        else:
            raise Obstacle(f"its units also meet in a `{node.operation}`")

    def nodes_of(self, i: int) -> list[int]:
        """Of each field of a node, which must have them in order."""
        code = self.codes[i].ravel()
        rows = code.reshape(-1, self.hidden) if code.size % self.hidden == 0 else np.zeros((1, 1), int) - 1
        if (rows != rows[:, :1] // self.hidden * self.hidden + np.arange(rows.shape[1])).any():
            raise Obstacle("it moves values from unit to unit")
        return (rows[:, 0] // self.hidden).tolist()


def _viewed(array: np.ndarray, view: Node) -> np.ndarray:
    return value_of(view, [array[None, None]], None)[0, 0]


def _checked(code: np.ndarray, unit: np.ndarray, hidden: int) -> np.ndarray:
    if (code % hidden != unit).any():
        raise Obstacle("it moves values from unit to unit")
    return np.broadcast_to(code, unit.shape)


def _fed_back(recurrence: Recurrence) -> tuple[Symbol | None, int]:
    """What the weights multiply, if there are any, and the number of heads."""
    graph = recurrence.graph
    products = [graph[i] for i in recurrence.core() if graph.nodes[i].operation == "product"]
    if not products:
        return None, 1
    operands = [each.operands[0] for each in products]
    heads, rows, size = operands[0].shape
    if any(each.id != operands[0].id for each in operands):
        raise Obstacle("it has products of different operands")
    if rows > 1 or any(each.shape[2] % size for each in products):
        raise Obstacle("a product's result is not a whole number of gates")
    if sum(each.shape[2] for each in products) > MOST_GATES * size:
        raise Obstacle(f"it has over {MOST_GATES} gates")
    operand = _peeled(operands[0], ["reshape"])[0]
    sources = [graph.nodes[i].operation for i in graph.reached([operand.id])]
    if "input" in sources or graph.parts(operand.id) & ~recurrence.mask:
        raise Obstacle("a product's operand depends on the inputs")
    return operand, heads


def form_of(recurrence: Recurrence, needed: Sequence[int], later: int) -> Form:
    graph = recurrence.graph
    operand, heads = _fed_back(recurrence)
    if recurrence.is_large or (operand is None and recurrence.options.target == "cpu"):
        raise Obstacle("its state is a matrix")
    if operand is not None or _is_narrow(recurrence):
        return _form(recurrence, recurrence.core(), needed, operand, heads)
    try:  # with no weight, memory is the limit, so the outputs are best made in the loop too
        inside = recurrence.with_rest(needed, later, lambda i: graph.nodes[i].is_elementwise)
        return _form(recurrence, inside, needed, None, heads)
    except Obstacle:
        return _form(recurrence, recurrence.core(), needed, None, heads)


def _form(recurrence: Recurrence, inside: list[int], needed: Sequence[int], operand: Symbol | None, heads: int) -> Form:
    graph, options = recurrence.graph, recurrence.options
    states, updates = list(recurrence.states), list(recurrence.updates)
    hidden = max(graph.nodes[i].size for i in states) if operand is None else operand.node.size
    shown = recurrence.shown(inside, needed)
    if operand is not None and operand.id not in states:
        # A function of the state becomes a part of it, which the step before computes.
        [new] = graph.copied([operand.id], graph, {old: graph[new] for old, new in zip(states, updates, strict=True)})
        inside = sorted({*inside, *(i for i in graph.reached([new.id]) if recurrence.depends(i))})
        states, updates = [*states, operand.id], [*updates, new.id]
    if not hidden or any(graph.nodes[i].size % hidden for i in states):
        raise Obstacle("the parts of its state differ in size")

    found = _Units(recurrence, heads, hidden, operand is not None)
    for i in inside:
        if i in states:
            found.codes[i] = found.in_order("state", graph[i])
        else:
            found.add(graph[i])
    for x in (graph[i] for i in updates if not recurrence.depends(i)):
        found.codes[x.id] = found.outside(x, (np.arange(x.node.size) % hidden).reshape(x.shape))
    olds = [node for i in states for node in found.nodes_of(i)]
    news = [node for i in updates for node in found.nodes_of(i)]
    visible = [node for i in shown for node in found.nodes_of(i)]
    # The op's state opens with what the weight multiplies, and then has what is shown, which need not be read again.
    parts: list[tuple[int | None, int]] = list(zip(olds, news, strict=True))
    parts += [(None, node) for node in dict.fromkeys(visible) if node not in news]
    first = olds[0] if operand is None else found.nodes_of(operand.id)[0]
    parts.sort(key=lambda part: (part[0] != first or operand is None, part[1] not in visible))
    timed = max([1, *(j + 1 for j, (_, new) in enumerate(parts) if new in visible)])
    arrays = {kind: sorted(given.values(), key=lambda x: -x.shape[0]) for kind, given in found.given.items()}
    text = _text(found.graph, arrays, parts)
    derived = units.derive(text)
    if sum(derived.counts) > MOST_FIELDS:
        raise Obstacle(f"a unit would hold over {MOST_FIELDS} values")
    dtype = options.acc_dtype if operand is None else options.operand

    def build(program: Graph, known: Known, initial: list[Symbol]) -> list[Symbol]:
        xs, weights, parameters = (graph.copied([x.id for x in arrays[kind]], program, known) for kind in "xrp")
        constants = {i: known[i] for i in known if not graph.varies(i)}
        starts = graph.copied(states, program, constants | dict(zip(recurrence.states, initial, strict=True)))
        rows = [row for start in starts for row in _rows(start, hidden)]
        start_of = dict(zip(olds, rows, strict=True))
        first_x, *more = xs or [program.real(0).broadcast((1, hidden))]
        joined = [program.concat(each, 0) if each else None for each in (weights, parameters)]
        operands = [first_x, *joined, *(None if old is None else start_of[old] for old, _ in parts), *more]

        def slot(j: int, x: Symbol) -> Slot:
            if j and j < 3 + len(parts):
                return Slot(CONSTANT if j < 3 else SEQUENCES, x.shape, options.acc_dtype, any_dtype=True)
            is_free = bool(j) or operand is None  # the first x sets the type of the product's operands
            return Slot(STEPS, x.shape, options.acc_dtype if is_free else dtype, is_free, derived.backward_reads_x)

        slots = [None if x is None else slot(j, x) for j, x in enumerate(operands)]
        y = Slot(STEPS, (hidden,), dtype, operand is None, is_read_back=operand is not None)
        outputs = [y, *[Slot(SEQUENCES, (hidden,), options.acc_dtype)] * len(parts)]
        outputs += [Slot(STEPS, (hidden,), options.acc_dtype, any_dtype=True)] * (timed - 1)
        stage = OpStage(_op(len(parts), len(more)), contract.Options(text, shown=timed - 1), slots, outputs)
        results = stage.results(operands)
        steps = dict(zip((new for _, new in parts), [results[0], *results[1 + len(parts) :]], strict=False))
        finals = dict(zip((old for old, _ in parts), results[1:], strict=False))

        def whole(i: int, rows: dict[Any, Symbol]) -> Symbol:
            return program.concat([rows[node] for node in found.nodes_of(i)], 0).reshape(graph.nodes[i].shape)

        known.update({i: whole(i, steps) for i in shown})
        return [whole(i, finals) for i in recurrence.states]

    names = recurrence.names.capitalize()
    how = "with a thread for each unit" if operand is None else "in the persistent loop, with its weight on the chip"
    needs = [x.id for kind in "xrp" for x in arrays[kind]]
    return Form(recurrence, "sequential", f"{names} runs step by step, {how}.", needs, build)


def _rows(x: Symbol, hidden: int) -> list[Symbol]:
    flat = x.reshape((math.prod(x.shape),))
    return [flat.slice(0, first, first + hidden) for first in range(0, flat.shape[0], hidden)]


def _text(graph: Graph, arrays: dict[str, list[Symbol]], parts: list[tuple[int | None, int]]) -> str:
    """With each field at its index."""
    index = {("state", graph.nodes[old].value): j for j, (old, _) in enumerate(parts) if old is not None}
    counts = [len(parts)]
    for kind in "xrp":
        fields = [(kind, (x.id, j)) for x in arrays[kind] for j in range(x.shape[0])]
        index |= {field: j for j, field in enumerate(fields)}
        counts.append(max(len(fields), kind == "x"))
    nodes = (node._replace(value=index.get((node.operation, node.value), node.value)) for node in graph.nodes)
    return units.text_of(units.Counts(*map(int, counts)), Graph(nodes), [new for _, new in parts])


@functools.cache
def _op(states: int, more_inputs: int) -> Any:
    op = contract.op_for(states)
    names = [*op.inputs._fields, *(f"x_{j}" for j in range(more_inputs))]
    return dataclasses.replace(op, inputs=collections.namedtuple("inputs", names), internal=True)
