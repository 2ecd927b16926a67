"""Runs a program: what the CPU and the GPU share."""

import importlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from ..._core.dtypes import name_of
from ..._core.op import Op
from ..._core.sequences import Sequences
from ..._steps.graph import VIEWS, Node, Shape, Symbol
from .contract import backward_of, saved_by
from .planning import program_of
from .program import CONSTANT, PRIVATE, STEPS, STORED, Extent, Options, Program, ProgramGraph, dtype_of
from .schedule import Loop
from .strided import NeedsCopy, Strided

Job = tuple[Symbol, Strided]  # a node, and the array to fill with it


class Executor:
    """One pass. A subclass has the device's own ways to allocate, to fill arrays, to multiply and to loop."""

    back_end: str

    def __init__(self, device: Any, options: Options, sequences: Sequences, program: Program) -> None:
        self.device, self.options, self.extent = device, options, Extent(sequences)
        self.graph = ProgramGraph(program.graph.nodes)
        self.is_padded = sequences.lengths is not None
        self._arrays: dict[int, Any] = {}
        self._copies: dict[tuple[int, str], Strided] = {}

    def allocate(self, shape: Shape, dtype: str, zeroed: bool = False) -> Any:
        raise NotImplementedError

    def plain(self, view: Strided) -> Any:
        raise NotImplementedError

    def fill(self, jobs: Sequence[Job]) -> None:
        """With nodes that are not stored, or with totals."""
        raise NotImplementedError

    def multiply(self, y: Symbol) -> None:
        """A product or pairs."""
        raise NotImplementedError

    def loop(self, loop: Loop, operands: Sequence[Symbol], targets: Sequence[Strided], checkpoints: Any) -> None:
        raise NotImplementedError

    def shift(self, values: Strided, first: Strided, shifted: Strided | None, last: Strided, backward: bool) -> None:
        raise NotImplementedError

    def add_up(self, totals: Strided, parts: Strided) -> None:
        """Over each of the domain's axes along which the totals have one entry."""
        raise NotImplementedError

    def with_substeps(self, count: int) -> Sequences:
        raise NotImplementedError

    def run_op(self, op: Op, direction: str, *arguments: Any) -> None:
        back_end = importlib.import_module(f"{op.package}.{self.back_end}")
        getattr(back_end, direction)(*arguments, self.options.acc_dtype, self.device)

    def new(self, domain: int, shape: Shape, dtype: str) -> Strided:
        array = self.allocate((*self.extent.of(domain), *shape), dtype, zeroed=self.is_padded and domain == STEPS)
        return Strided.of(array, 2, shape)

    def dtype_of(self, node: Node) -> str:
        return dtype_of(node, self.options)

    def target(self, y: Symbol) -> Strided:
        """Where a stored node goes."""
        if y.id not in self._arrays:
            self._arrays[y.id] = self.new(self.graph.domain(y.id), y.shape, self.dtype_of(y.node))
        return self._arrays[y.id]

    def private(self, y: Symbol) -> Any:
        return self._arrays[y.id]

    def view_of(self, x: Symbol) -> Strided | None:
        """None unless the node is a view of a stored one."""
        node = x.node
        if node.operation in STORED:
            return self._arrays[x.id]
        source = self.view_of(x.operands[0]) if node.operation in (*VIEWS, "spread") else None
        try:
            return source and (
                source.over(self.extent.of(node.value)) if node.operation == "spread" else source.viewed(node)
            )
        except NeedsCopy:
            return None

    def arrays(
        self, symbols: Sequence[Symbol], dtypes: Sequence[str | None], dense_rows: bool = False, dense: bool = False
    ) -> list[Strided]:
        """Views where those will do, and otherwise new arrays. A type of None means any."""
        found, jobs = [], list[Job]()
        for x, dtype in zip(symbols, dtypes, strict=True):
            view = self.view_of(x)
            fits = view and dtype in (None, name_of(view.array.dtype))
            if not (view and fits and (view.is_dense or not dense) and (view.has_dense_rows or not dense_rows)):
                view = self._computed(x, dtype or self.options.acc_dtype, not (dense or dense_rows), jobs)
            found.append(view)
        self.fill(jobs)
        return found

    def copy_of(self, x: Symbol, dtype: str) -> Strided:
        """A dense array of this pass's own."""
        jobs: list[Job] = []
        view = self._computed(x, dtype, False, jobs)
        self.fill(jobs)
        return view

    def _computed(self, x: Symbol, dtype: str, may_repeat: bool, jobs: list[Job]) -> Strided:
        """What only repeats a smaller node is a view of that one's array."""
        chain = [x]
        while may_repeat and chain[-1].node.operation in (*VIEWS, "spread"):
            chain += chain[-1].operands
        repeating = [i for i, each in enumerate(chain[:-1]) if each.node.operation in ("broadcast", "spread")]
        for depth in [i + 1 for i in repeating[::-1]] + [0]:
            source = chain[depth]
            view = self._copies.get((source.id, dtype)) or self.new(self.graph.domain(source.id), source.shape, dtype)
            try:
                whole = view
                for node in (each.node for each in chain[:depth][::-1]):
                    whole = whole.over(self.extent.of(node.value)) if node.operation == "spread" else whole.viewed(node)
            except NeedsCopy:
                continue
            if (source.id, dtype) not in self._copies:
                self._copies[source.id, dtype] = view
                jobs.append((source, view))
            break
        return whole

    def give(self, i: int, array: Any) -> None:
        """One of the caller's, or one that forward saved. An axis of one entry broadcasts."""
        domain = self.graph.domain(i)
        if domain != PRIVATE:
            array = Strided.of(array, domain, self.graph.nodes[i].shape).over(self.extent.of(domain))
        self._arrays[i] = array

    def run(self, results: Sequence[tuple[int, Any]], saved: Sequence[tuple[int, Any]] = ()) -> None:
        """Fills each of those arrays with its node."""
        graph = self.graph
        known = set(self._arrays)
        for i, array in saved:
            self.give(i, array)
        needed = [i for i in graph.reached([i for i, _ in (*results, *saved)], known) if i not in known]
        uses = Counter([i for i, _ in results] + [operand for i in needed for operand in graph.nodes[i].operands])
        jobs, sums = [], []
        for i, array in results:
            domain = graph.domain(i)
            view = Strided.of(array, domain, graph.nodes[i].shape)
            if view.sizes[:2] != self.extent.of(domain):  # the gradient of what was broadcast
                sums.append((view, self.new(domain, view.shape, self.options.acc_dtype)))
                view = sums[-1][1]
            if not self._placed(graph[i], view, uses):
                jobs.append((graph[i], view))

        of_stage: dict[int, dict[Any, Symbol]] = defaultdict(dict)
        for i in (i for i in needed if graph.nodes[i].operation == "result"):
            of_stage[graph.nodes[i].operands[0]][graph.nodes[i].value.key] = graph[i]
        for y in (graph[i] for i in needed):
            if y.node.operation == "stage":
                y.node.value.run(self, y.operands, of_stage[y.id])
            elif y.node.operation in ("product", "pairs"):
                self.multiply(y)
        # Nothing but a parameter's gradient reads a total. So they come last, in one pass with the other gradients.
        totals = [graph[i] for i in needed if graph.nodes[i].operation == "total"]
        is_late = [graph.domain(y.id) == CONSTANT for y, _ in jobs]
        self.fill(
            [job for job, late in zip(jobs, is_late, strict=True) if not late] + [(y, self.target(y)) for y in totals]
        )
        self.fill([job for job, late in zip(jobs, is_late, strict=True) if late])
        for pair in sums:
            self.add_up(*pair)

    def _placed(self, y: Symbol, view: Strided, uses: Counter[int]) -> bool:
        """Lets a stored node go straight to the caller's array, if that is all it is for or the types agree."""
        is_alone = uses[y.id] == 1
        try:
            while y.node.operation in ("reshape", "transpose"):
                view, y = view.unviewed(y.node, y.operands[0].shape), y.operands[0]
                is_alone &= uses[y.id] == 1
        except NeedsCopy:
            return False
        node = y.node
        if (
            node.operation not in STORED
            or y.id in self._arrays
            or (node.operation in ("product", "pairs") and not view.is_dense)
        ):
            return False
        takes_any = node.operation == "total" or (node.operation == "result" and node.value.any_dtype)
        if name_of(view.array.dtype) != self.dtype_of(node) and not (takes_any and is_alone):
            return False
        self._arrays[y.id] = view
        return True

    @classmethod
    def forward(
        cls, inputs: Any, sequences: Sequences, options: Options, outputs: Any, saved: Any, acc_dtype: str, device: Any
    ) -> None:
        program = program_of(options)
        executor = cls(device, options, sequences, program)
        for i, array in zip(program.given, inputs, strict=True):
            executor.give(i, array)
        nodes = saved_by(options, inputs._constants)
        kept = [
            (executor.graph.add(node).id, array) for node, array in zip(nodes, saved, strict=True) if array is not None
        ]
        executor.run(list(zip(program.results, outputs, strict=True)), kept)

    @classmethod
    def backward(
        cls, inputs: Any, sequences: Sequences, options: Options, saved: Any, cotangents: Any, gradients: Any,
        acc_dtype: str, device: Any,
    ) -> None:  # fmt: skip
        program = backward_of(options, inputs._constants, tuple(each is not None for each in cotangents))
        executor = cls(device, options, sequences, program)
        graph = executor.graph
        for i, array in zip(program.given, inputs, strict=True):
            executor.give(i, array)
        for node, array in zip(saved_by(options, inputs._constants), saved, strict=True):
            executor.give(graph.add(node).id, array)
        for i, node in enumerate(graph.nodes):
            if node.operation == "cotangent":
                executor.give(i, cotangents[node.value[0]])
        executor.run(list(zip(program.results, (each for each in gradients if each is not None), strict=True)))
