"""Orders one step of a general loop into *phases*, with a barrier after each.

A node is written out where it is used, unless that would repeat much work. Otherwise it is *named*: it gets a statement
of its own. Statements of one phase and one shape share a loop, and so need no memory for what they pass to each other.
What crosses from one loop to another goes through a *buffer* of the workspace.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from ..._steps.graph import REDUCTIONS, VIEWS, Graph, Node, Shape, squeezed
from ..._steps.source import expression

SPAN = 32  # steps between checkpoints
_LARGE = 2048  # values of a weight that gets a product of its own. A smaller one is multiplied as any other sum.
_CHEAP = 4  # operations that may be repeated
_LONGEST = 40  # operations of a node that is written out where it is used
_SIMPLE = "+", "-", "*", "negative", "where", "abs", "relu", "maximum", "minimum"


class Loop(NamedTuple):
    """What a kernel is written for: one lane's graph, and the roles of its nodes."""

    nodes: tuple[Node, ...]
    lanes: Shape
    states: tuple[int, ...]
    updates: tuple[int, ...]
    inputs: tuple[int, ...]
    constants: tuple[int, ...]
    outputs: tuple[int, ...] = ()  # which are stored at each step
    finals: tuple[int, ...] = ()  # the states that are stored at the end
    sums: tuple[int, ...] = ()  # which are added up over the steps
    backward: bool = False
    keeps_checkpoints: bool = False
    remade: tuple[int, ...] = ()  # the forward pass's states, where a backward loop makes them again,
    remaking: tuple[int, ...] = ()  # and their updates

    @property
    def given(self) -> tuple[int, ...]:
        return *self.states, *self.inputs, *self.constants, *self.remade

    @property
    def roots(self) -> tuple[int, ...]:
        return *self.updates, *self.outputs, *self.sums, *self.remaking

    def weighted(self) -> list[int]:
        """The products of one vector by a large weight."""

        def is_weighted(i: int) -> bool:
            operation, operands, _, shape = self.nodes[i]
            if operation != "product" or i in self.given or shape[:2] != (1, 1):
                return False
            weight = self.nodes[operands[1]]
            return operands[1] in self.constants and weight.size >= _LARGE and min(weight.shape[1:]) > 1

        needed = [] if self.remade or self.lanes else Graph(self.nodes).reached(self.roots, self.given)
        return [i for i in needed if is_weighted(i)]

    def in_sums(self, kept: Collection[int] = ()) -> tuple["Loop", dict[int, int]]:
        """With each product but those `kept` as a sum, and no node that it does not need; and where each node went."""
        graph, new = Graph(self.nodes), Graph()
        known = {i: new.add(Node("leaf", (), i, self.nodes[i].shape)) for i in self.given}
        for i in graph.reached(self.roots, known):
            if i not in known:
                x = new.like(self.nodes[i], [known[each] for each in self.nodes[i].operands])
                known[i] = x.as_sum() if x.node.operation in ("product", "pairs") and i not in kept else x
        ids = {i: x.id for i, x in known.items()}
        roles = "states", "updates", "inputs", "constants", "outputs", "finals", "sums", "remade", "remaking"
        moved: Any = {role: tuple(ids[i] for i in getattr(self, role)) for role in roles}
        return self._replace(nodes=tuple(new.nodes), **moved), ids


class Linear(NamedTuple):
    """An index: a constant, and a multiple of each of some variables."""

    constant: int = 0
    terms: tuple[tuple[str, int], ...] = ()

    @classmethod
    def of(cls, *variables: str) -> "Linear":
        return cls(0, tuple((name, 1) for name in sorted(variables)))

    @classmethod
    def combined(cls, indices: Iterable["Linear"], factors: Iterable[int], constant: int = 0) -> "Linear":
        terms: dict[str, int] = defaultdict(int)
        for index, factor in zip(indices, factors, strict=True):
            constant += factor * index.constant
            for name, multiple in index.terms:
                terms[name] += factor * multiple
        return cls(constant, tuple(sorted(term for term in terms.items() if term[1])))

    def __str__(self) -> str:
        parts = [name if multiple == 1 else f"{multiple} * {name}" for name, multiple in self.terms]
        return " + ".join([str(self.constant)] * (self.constant != 0 or not parts) + parts)


Index = tuple[Linear, ...]


def strides_of(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def flat(index: Index, shape: Shape) -> Linear:
    return Linear.combined(index, strides_of(shape))


def spread_over(shape: Shape, variables: Sequence[Linear]) -> Index:
    """From an index for each axis of more than one entry."""
    given = iter(variables)
    return tuple(Linear() if size == 1 else next(given) for size in shape)


def _unsplit(index: Index, shape: Shape, before: Shape) -> Index | None:
    """The index before a reshape that only splits axes. One that joins axes would need divisions."""
    axes = [(each, size) for each, size in zip(index, shape, strict=True) if size != 1]
    found = []
    for length in before:
        parts: list[tuple[Linear, int]] = []
        while axes and math.prod(size for _, size in parts) < length:
            parts.append(axes.pop(0))
        if math.prod(size for _, size in parts) != length:
            return None
        found.append(flat(tuple(each for each, _ in parts), tuple(size for _, size in parts)))
    return tuple(found)


class Statement(NamedTuple):
    """Evaluates `source` at each index of its shape. `action` says what becomes of the value:

    "name" it, "copy" it to a buffer, "sum" or "max" it into one, "output" it, "add" it up over the steps, or for a
    whole product, "multiply".
    """

    action: str
    source: int
    target: Hashable  # a buffer, or the number of an output or a sum
    strides: Shape = ()  # in the buffer, along each of the source's axes
    offset: int = 0


class Nest(NamedTuple):
    """Statements that share a loop."""

    shape: Shape  # with no axis of one entry
    reduced: tuple[int, ...]
    statements: list[Statement]


class Expressions:
    """Writes the lines that compute nodes. `read(node, index, flat index)` gives one that is given or named."""

    def __init__(self, schedule: "Schedule", read: Callable[[int, Index, Linear], str]) -> None:
        self.nodes, self.is_read, self.read = schedule.nodes, schedule.is_read, read
        self.lines: list[str] = []
        self._known: dict[tuple[int, Index], str] = {}

    def source_of(self, statement: Statement, variables: Sequence[Linear]) -> tuple[str, Index]:
        index = spread_over(self.nodes[statement.source].shape, variables)
        if statement.action == "name":
            self._known[statement.source, index] = self._computed(statement.source, index)
        return self.value(statement.source, index), index

    def value(self, i: int, index: Index) -> str:
        if (i, index) not in self._known:
            self._known[i, index] = self._loaded(i, index) if self.is_read(i) else self._computed(i, index)
        return self._known[i, index]

    def _assigned(self, text: str) -> str:
        self.lines.append(f"v{len(self.lines)} = {text}")
        return f"v{len(self.lines) - 1}"

    def _loaded(self, i: int, index: Index, place: Linear | None = None) -> str:
        text = self.read(i, index, place or flat(index, self.nodes[i].shape))
        return self._assigned(text + " != 0" * self.nodes[i].is_condition)

    def _computed(self, i: int, index: Index) -> str:
        node = self.nodes[i]
        operation, operands, value, shape = node
        if operation == "position":
            return self._assigned(f"real({index[0]})")
        if operation not in VIEWS and operation != "with_gradient_of":
            texts = [self.value(each, self._broadcast(index, each)) for each in operands]
            return self._assigned(expression(node, texts, "real({})"))
        source = operands[0]
        if operation == "reshape":
            before = _unsplit(index, shape, self.nodes[source].shape)
            return self.value(source, before) if before is not None else self._loaded(source, (), flat(index, shape))
        if operation == "transpose":
            index = tuple(index[value.index(axis)] for axis in range(len(index)))
        elif operation in ("slice", "flip"):
            axis, factor, start = (value[0], 1, value[1]) if operation == "slice" else (value, -1, shape[value] - 1)
            index = *index[:axis], Linear.combined([index[axis]], [factor], start), *index[axis + 1 :]
        return self.value(source, self._broadcast(index, source))

    def _broadcast(self, index: Index, i: int) -> Index:
        shape = self.nodes[i].shape
        return tuple(
            Linear() if size == 1 else each for each, size in zip(index[len(index) - len(shape) :], shape, strict=True)
        )


class Schedule:
    """Of the `sinks`, from the `given` nodes. Those are `staged` in buffers, or are read from their arrays."""

    def __init__(self, nodes: Sequence[Node], given: Collection[int], sinks: Sequence[Statement], staged: bool) -> None:
        self.nodes, self.given, self.staged = nodes, set(given), staged
        self.order = [i for i in Graph(nodes).reached((each.source for each in sinks), given) if i not in self.given]
        self.named: set[int] = set()
        self.buffers: dict[Hashable, int] = {}  # their sizes
        self.read: set[int] = set()  # of the given nodes
        self._name_nodes(sinks)
        self._levels: dict[int, int] = {}
        self._nests: dict[tuple[int, Shape, Any], list[Statement]] = defaultdict(list)
        for i in self.order:
            if i in self.named:
                self._add_node(i)
        for sink in sinks:
            self._add(sink)
            if sink.action == "copy":
                self.buffers[sink.target] = nodes[sink.source].size
        self.phases: list[list[Nest]] = [[] for _ in range(max((key[0] + 1 for key in self._nests), default=0))]
        for (level, shape, reduced), statements in self._nests.items():
            self.phases[level].append(Nest(shape, reduced, statements))

    def is_read(self, i: int) -> bool:
        return i in self.named or i in self.given

    def _joins_axes(self, node: Node) -> bool:
        anywhere = (Linear(),) * len(node.shape)
        return (
            node.operation == "reshape" and _unsplit(anywhere, node.shape, self.nodes[node.operands[0]].shape) is None
        )

    def _name_nodes(self, sinks: Sequence[Statement]) -> None:
        reads: dict[int, int] = defaultdict(int)  # how many of a node's values are asked for
        uses: dict[int, int] = defaultdict(int)
        for sink in sinks:
            reads[sink.source] += self.nodes[sink.source].size
            uses[sink.source] += 1
        for i in reversed(self.order):
            node = self.nodes[i]
            for operand in set(node.operands):
                is_view = node.operation in VIEWS
                uses[operand] += uses[i] if is_view else 1
                reads[operand] += (
                    reads[i] if is_view else node.size if node.is_elementwise else self.nodes[operand].size
                )
        costs: dict[int, int] = defaultdict(int)
        for i in self.order:
            node = self.nodes[i]
            is_simple = node.operation in _SIMPLE or node.is_condition or node.size == 1
            cost = sum(costs[each] for each in set(node.operands)) + node.is_elementwise * (1 if is_simple else _CHEAP)
            is_repeated = reads[i] > node.size > 1 or (uses[i] > 1 and cost > _LONGEST // 2)
            in_buffer = bool(node.operands) and (
                node.operands[0] in self.named or (self.staged and node.operands[0] in self.given)
            )
            if (
                node.operation in (*REDUCTIONS, "concat", "product")
                or (self._joins_axes(node) and not in_buffer)
                or (node.is_elementwise and (cost > _LONGEST or (is_repeated and cost > _CHEAP)))
            ):
                self.named.add(i)
            else:
                costs[i] = cost

    def _add_node(self, i: int) -> None:
        node = self.nodes[i]
        strides = strides_of(node.shape)
        if node.is_elementwise:
            self._levels[i] = self._add(Statement("name", i, i, strides))
            return
        self.buffers[i] = node.size
        source = node.operands[0]
        own_strides = strides_of(self.nodes[source].shape)
        if node.operation in REDUCTIONS:
            kept = tuple(0 if axis in node.value else stride for axis, stride in enumerate(strides))
            self._levels[i] = self._add(Statement(node.operation, source, i, kept))
        elif node.operation == "reshape":
            self._levels[i] = self._add(Statement("copy", source, i, own_strides))
        elif node.operation == "concat":
            offsets = [0]
            for part in node.operands:
                offsets.append(offsets[-1] + self.nodes[part].shape[node.value] * strides[node.value])
            self._levels[i] = max(
                self._add(Statement("copy", part, i, strides, at))
                for part, at in zip(node.operands, offsets, strict=False)
            )
        else:
            while self.nodes[source].operation == "reshape":
                [source] = self.nodes[source].operands
            operand: Hashable
            if source in self.given:
                self.read.add(source)
                operand, self._levels[i] = source, 0
            else:
                operand, self.buffers["operand", i] = ("operand", i), self.nodes[source].size
                self._levels[i] = 1 + self._add(
                    Statement("copy", source, operand, strides_of(self.nodes[source].shape))
                )
            self._nests[self._levels[i], (), i].append(Statement("multiply", i, operand))

    def _add(self, statement: Statement) -> int:
        """Puts it in the earliest phase that it can be in."""
        whole = self.nodes[statement.source].shape
        shape = squeezed(whole)
        is_reduction = statement.action in REDUCTIONS
        long_strides = [stride for stride, size in zip(statement.strides, whole, strict=False) if size != 1]
        reduced = tuple(axis for axis, stride in enumerate(long_strides) if is_reduction and not stride)
        variables = [Linear.of(f"i{axis}") for axis in range(len(shape))]
        earliest: dict[int, int] = {}

        def note(i: int, index: Index, place: Linear) -> str:
            node = self.nodes[i]
            if i in self.given:
                self.read.add(i)
            else:
                is_own = (
                    squeezed(node.shape) == shape
                    and index == spread_over(node.shape, variables)
                    and bool(index or not node.shape)
                )
                shares_loop = is_own and node.is_elementwise and not is_reduction
                earliest[i] = max(earliest.get(i, 0), self._levels[i] + (not shares_loop))
            return "read"

        Expressions(self, note).source_of(statement, variables)
        level = max(earliest.values(), default=0)
        self.buffers.update({i: self.nodes[i].size for i in earliest if self._levels[i] < level})
        self._nests[level, shape, reduced].append(statement)
        return level


def sinks_of(loop: Loop, states: Sequence[int], updates: Sequence[int], with_results: bool) -> list[Statement]:
    """A new state waits in a buffer of its own until the step has read the old one."""
    changed = [(state, update) for state, update in zip(states, updates, strict=True) if state != update]
    sinks = [
        Statement("copy", update, ("new", state), strides_of(loop.nodes[update].shape)) for state, update in changed
    ]
    if with_results:
        sinks += [Statement("output", i, j) for j, i in enumerate(loop.outputs)]
        sinks += [Statement("add", i, j, strides_of(loop.nodes[i].shape)) for j, i in enumerate(loop.sums)]
    return sinks
