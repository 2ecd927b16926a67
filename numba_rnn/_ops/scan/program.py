"""A *program* is a graph over whole sequences, in which each recurrence is one *stage*.

A node's array has two more axes in front, by its *domain*: (batch, time), (seqs, 1) or (1, 1). Stages and products are
*stored*: they fill arrays. Every other node is a view of those, or is computed where it is needed, in one fused kernel.
The backward program is derived from the forward one, and computes again all that is not stored.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from ..._core.checks import Spec
from ..._core.sequences import Sequences
from ..._steps.derivatives import Derivation, Gradient
from ..._steps.graph import Graph, Node, Shape, Symbol

CONSTANT, SEQUENCES, STEPS = range(3)  # the domains, by how many of their axes a caller's array has
PRIVATE = 3  # that of what a stage keeps for its own backward pass, in a shape of its own
STORED = "given", "cotangent", "result", "product", "pairs", "total"


class Options(NamedTuple):
    step: str  # see `tracing.trace`
    algorithm: str
    target: str  # "cpu", "gpu", or "old gpu" before compute capability 8.0
    dtype: str  # of the outputs
    operand: str  # to which those of products are rounded
    acc_dtype: str
    backwards: bool  # the call's `reverse`
    is_packed: bool
    is_token: bool  # whether there is one step, on a GPU
    few_units: int  # below which a linear recurrence is worth running in parallel over time


class Result(NamedTuple):
    key: Hashable
    domain: int
    dtype: str
    any_dtype: bool = False  # whether the stage can write another type as quickly


class Extent(NamedTuple):
    sequences: Sequences

    @property
    def batch(self) -> int:
        return self.sequences.seqs if self.sequences.cu_seqlens is None else 1

    def of(self, domain: int) -> tuple[int, int]:
        return ((1, 1), (self.sequences.seqs, 1), (self.batch, self.sequences.time))[domain]

    def in_front(self, domain: int) -> tuple[int, ...]:
        """The axes that a caller's array has."""
        return self.of(domain)[:domain]


def dtype_of(node: Node, options: Options) -> str:
    """Of a stored node."""
    return (
        node.value.dtype
        if node.operation == "result"
        else options.operand
        if node.operation == "product"
        else options.acc_dtype
    )


class Stage:
    """Its node's operands are its arguments, and each of its results is a node of its own."""

    def run(self, executor: Any, operands: list[Symbol], results: dict[Any, Symbol]) -> None:
        """Fills the `results` that are needed, by key."""
        raise NotImplementedError

    def gradients(self, node: Symbol, cotangents: dict[Any, Symbol], wanted: list[bool]) -> Sequence[Symbol | None]:
        """Those of its operands, from those of its results."""
        raise NotImplementedError

    def private_spec(self, key: Any, extent: Extent) -> Spec:
        raise NotImplementedError

    def on(self, operands: Sequence[Symbol]) -> Symbol:
        return operands[0].graph.add(Node("stage", tuple(each.id for each in operands), self))


def result(stage: Symbol, found: Result, shape: Shape = ()) -> Symbol:
    return stage.graph.add(Node("result", (stage.id,), found, shape))


class ProgramGraph(Graph):
    def __init__(self, nodes: Sequence[Node] = ()) -> None:
        super().__init__(nodes)
        self._domains: list[int] = []

    def domain(self, i: int) -> int:
        for node in self.nodes[len(self._domains) : i + 1]:
            if node.operation in ("given", "cotangent", "result"):
                self._domains.append(node.value[1])
            elif node.operation in ("spread", "total", "pairs"):
                self._domains.append(node.value or CONSTANT)
            else:
                self._domains.append(max((self._domains[each] for each in node.operands), default=CONSTANT))
        return self._domains[i]


def domain_of(x: Symbol) -> int:
    graph: Any = x.graph
    return graph.domain(x.id)


def spread(x: Symbol, domain: int) -> Symbol:
    """A constant, for each step or each sequence."""
    x = x.graph.real(x)
    return x if domain_of(x) == domain else x.graph.add(Node("spread", (x.id,), domain, x.shape))


class _ProgramDerivation(Derivation):
    def __init__(self, graph: Graph, sources: Sequence[int]) -> None:
        super().__init__(graph, sources)
        self._cotangents: dict[int, dict[Any, Symbol]] = defaultdict(dict)

    def send(self, y: Symbol, operand: Symbol, gradient: Gradient) -> None:
        if not self.is_active(operand.id):
            return
        if domain_of(operand) == CONSTANT < domain_of(y) and y.node.operation != "product":  # `pairs` adds up itself
            value = self.unguarded(gradient).broadcast(operand.shape)
            gradient = Gradient(self.graph.add(Node("total", (value.id,), None, operand.shape)))
        super().send(y, operand, gradient)

    def pass_on(self, y: Symbol) -> None:
        if y.node.operation == "result":
            if (cotangent := self.gradient_of(y.id)) is not None:
                self._cotangents[y.node.operands[0]][y.node.value.key] = cotangent
        elif y.node.operation != "stage":
            super().pass_on(y)
        elif cotangents := self._cotangents[y.id]:
            gradients = y.node.value.gradients(y, cotangents, list(map(self.is_active, y.node.operands)))
            for operand, gradient in zip(y.node.operands, gradients, strict=True):
                if gradient is not None:
                    self.seed(operand, gradient)


class Program(NamedTuple):
    graph: ProgramGraph
    given: tuple[int, ...]  # the op's inputs
    results: tuple[int, ...]  # its outputs, or backward the gradients that are wanted
    algorithm: str = ""  # this and the next are for `explain`
    notes: tuple[str, ...] = ()

    def backward(self, wanted: Sequence[bool], has_cotangent: Sequence[bool]) -> "Program":
        """Its graph opens with this program's."""
        graph = ProgramGraph(self.graph.nodes)
        sources = [i for i, is_wanted in zip(self.given, wanted, strict=True) if is_wanted]
        derivation = _ProgramDerivation(graph, sources)
        for j, i in enumerate(self.results):
            if has_cotangent[j]:
                derivation.seed(i, graph.add(Node("cotangent", (), (j, graph.domain(i)), graph.nodes[i].shape)))
        derivation.run()

        def gradient_of(i: int) -> int:
            found = derivation.gradient_of(i)
            return spread(graph.real(0).broadcast(graph.nodes[i].shape) if found is None else found, graph.domain(i)).id

        return Program(graph, self.given, tuple(map(gradient_of, sources)))

    def read_by(self, backward: "Program") -> list[Node]:
        """What this program stores and that one reads. It may ask a stage for more results than this one does."""
        nodes, count = backward.graph.nodes, len(self.graph.nodes)
        is_forward = [
            node.operands[0] < count if node.operation == "result" else node.operation == "product" and i < count
            for i, node in enumerate(nodes)
        ]
        stops = [i for i, is_stored in enumerate(is_forward) if is_stored]
        return [nodes[i] for i in backward.graph.reached(backward.results, stops) if is_forward[i]]
