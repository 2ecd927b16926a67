"""A group of parts of the state that feed each other, and what a form for it must offer."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ...._steps.graph import Graph, Symbol, squeezed
from ..program import Options

Known = dict[int, Symbol]  # nodes of the step, and what they are in the program


class Obstacle(Exception):
    """Why a form does not apply. Its message completes a sentence."""

    def kept(self) -> "Obstacle":
        """Without the traceback, whose frames would hold the caller's tensors until the next garbage collection."""
        return self.with_traceback(None)


class StepGraph(Graph):
    largest_row = 0  # the size of the largest input or output

    def __init__(self) -> None:
        super().__init__()
        self._sources: list[tuple[int, int]] = []

    def _of(self, i: int) -> tuple[int, int]:
        for node in self.nodes[len(self._sources) : i + 1]:
            parts = 1 << node.value if node.operation == "state" else 0
            rank = dict(state=2, input=2, parameter=1).get(node.operation, 0)
            for operand in node.operands:
                parts, rank = parts | self._sources[operand][0], max(rank, self._sources[operand][1])
            self._sources.append((parts, rank))
        return self._sources[i]

    def parts(self, i: int) -> int:
        """Those of the old state that a node depends on, as bits."""
        return self._of(i)[0]

    def varies(self, i: int) -> bool:
        return self._of(i)[1] == 2

    def is_literal(self, i: int) -> bool:
        """Whether it follows from numbers alone."""
        return self._of(i)[1] == 0

    def is_large(self, i: int) -> bool:
        """Whether it is a matrix that should not be kept for each step."""
        node = self.nodes[i]
        return self.varies(i) and len(squeezed(node.shape)) > 1 and node.size > 2 * self.largest_row


class Recurrence(NamedTuple):
    graph: StepGraph
    parts: list[int]
    states: list[int]  # the nodes of the old ones
    updates: list[int]  # and of the new
    options: Options

    @property
    def mask(self) -> int:
        return sum(1 << j for j in self.parts)

    @property
    def size(self) -> int:
        return sum(self.graph.nodes[i].size for i in self.states)

    @property
    def is_large(self) -> bool:
        return any(map(self.graph.is_large, self.states))

    @property
    def has_matrix(self) -> bool:
        """Whether a part has two axes, and is larger than any input or output."""
        nodes = self.graph.nodes
        sizes = [nodes[i].size for i in self.states if len(squeezed(nodes[i].shape)) > 1]
        return any(size > self.graph.largest_row for size in sizes)

    @property
    def has_weight(self) -> bool:
        return self.multiplies(self.mask)

    @property
    def names(self) -> str:
        if sum(node.operation == "state" for node in self.graph.nodes) == len(self.parts):
            return "the state"
        return f"part{'s' * (len(self.parts) > 1)} {', '.join(map(str, self.parts))} of the state"

    def depends(self, i: int) -> bool:
        return bool(self.graph.parts(i) & self.mask)

    def multiplies(self, parts: int) -> bool:
        """Whether the new state needs a vector that depends on those parts times a weight."""
        nodes = self.graph.nodes
        products = (i for i in self.graph.reached(self.updates) if nodes[i].operation == "product")
        return any(self.graph.parts(i) & parts and nodes[i].shape[1] == 1 for i in products)

    def core(self) -> list[int]:
        """The nodes from the old state to the new."""
        return [i for i in self.graph.reached([*self.states, *self.updates]) if self.depends(i)]

    def with_rest(self, needed: Sequence[int], later: int, joins: Callable[[int], bool]) -> list[int]:
        """The core, and each node after it that `joins` the loop. `later` parts are not known yet."""
        inside = set(self.core())
        for i in self.graph.reached(needed):
            is_ready = all(each in inside for each in self.graph.nodes[i].operands if self.depends(each))
            if self.depends(i) and is_ready and not self.graph.parts(i) & later and joins(i):
                inside.add(i)
        return sorted(inside)

    def shown(self, inside: Sequence[int], needed: Sequence[int]) -> list[int]:
        """The loop's nodes that the `needed` ones are computed from. A condition is made again from its operands."""
        values = {i for i in inside if not self.graph.nodes[i].is_condition}
        return [i for i in self.graph.reached(needed, values) if i in values]


class Form(NamedTuple):
    """`build(program, known, initial state)` adds its stage, makes its results `known`, and returns the final state."""

    recurrence: Recurrence
    algorithm: str
    description: str
    needs: list[int]  # the nodes of the step that it reads, or some that those are computed from
    build: Callable[[Graph, Known, list[Symbol]], list[Symbol]]
    obstacle: str = ""  # to running it on this device, though the step has the form
    rules: tuple[Any, ...] = ()  # of a form for matrices, that of each
