"""A stage that runs the back ends of one of the library's own ops."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ...._core.checks import Spec
from ...._core.op import Op
from ...._core.sequences import Sequences
from ...._steps.graph import Shape, Symbol
from ..program import PRIVATE, STEPS, Extent, Result, Stage, result, spread


class Slot(NamedTuple):
    """One of the op's arrays."""

    domain: int
    shape: Shape  # after the domain's axes. With sub-steps, that of a `STEPS` array opens with their count.
    dtype: str
    any_dtype: bool = False  # whether the op is as quick on another type
    is_read_back: bool = True  # whether backward reads its values


class OpStage(Stage):
    """`arguments` has None for what is left out. Backward is given the first `kept` outputs too."""

    def __init__(
        self, op: Op, options: Any, arguments: Sequence[Slot | None], outputs: Sequence[Slot], substeps: int = 0
    ) -> None:
        self.op, self.options, self.arguments, self.outputs, self.substeps = op, options, arguments, outputs, substeps
        self.slots = [each for each in arguments if each]

    def results(self, operands: Sequence[Symbol | None]) -> list[Symbol]:
        given = [each for each in operands if each is not None]
        node = self.on([spread(each, slot.domain) for each, slot in zip(given, self.slots, strict=True)])
        return [self._result(node, j, slot) for j, slot in enumerate(self.outputs)]

    @staticmethod
    def _result(node: Symbol, key: Any, slot: Slot) -> Symbol:
        return result(node, Result(key, slot.domain, slot.dtype, slot.any_dtype), slot.shape)

    def op_shape(self, slot: Slot, extent: Extent) -> Shape:
        if slot.domain == STEPS and self.substeps:
            return extent.batch, extent.sequences.time * self.substeps, *slot.shape[1:]
        return *extent.in_front(slot.domain), *slot.shape

    def private_spec(self, key: Any, extent: Extent) -> Spec:
        specs = self.op.inputs(*(slot and Spec(self.op_shape(slot, extent), slot.dtype) for slot in self.arguments))
        sequences = extent.sequences._replace(time=extent.sequences.time * max(self.substeps, 1))
        return self.op.layout(specs, sequences, self.options)[1][self.op.saved.index(key)]

    def arrays(self, executor: Any, symbols: Sequence[Symbol], slots: Sequence[Slot]) -> list[Any]:
        """An op on a matrix is quick only on rows that are dense, and sub-steps must lie evenly in time."""
        dtypes = [None if slot.any_dtype else slot.dtype for slot in slots]
        found = executor.arrays(symbols, dtypes, dense_rows=bool(self.substeps), dense=self.substeps > 1)
        return [self.shaped(executor, *pair) for pair in zip(found, slots, strict=True)]

    def shaped(self, executor: Any, strided: Any, slot: Slot) -> Any:
        return executor.plain(strided.as_shape(self.op_shape(slot, executor.extent)))

    def target(self, executor: Any, symbol: Symbol | None, slot: Slot) -> Any:
        found = executor.new(slot.domain, slot.shape, slot.dtype) if symbol is None else executor.target(symbol)
        return self.shaped(executor, found, slot)

    def inputs(self, arrays: Sequence[Any]) -> Any:
        given = iter(arrays)
        return self.op.inputs(*(slot and next(given) for slot in self.arguments))

    def sequences(self, executor: Any) -> Sequences:
        return executor.with_substeps(self.substeps) if self.substeps > 1 else executor.extent.sequences

    def run(self, executor: Any, operands: list[Symbol], results: dict[Any, Symbol]) -> None:
        inputs = self.inputs(self.arrays(executor, operands, self.slots))
        outputs = [self.target(executor, results.get(j), slot) for j, slot in enumerate(self.outputs)]
        saved = [executor.private(results[name]) if name in results else None for name in self.op.saved]
        executor.run_op(self.op, "forward", inputs, self.sequences(executor), self.options, outputs, saved)

    def gradients(self, node: Symbol, cotangents: dict[Any, Symbol], wanted: list[bool]) -> Sequence[Symbol | None]:
        def or_stand_in(symbol: Symbol, slot: Slot) -> Symbol:
            return symbol if slot.is_read_back else spread(node.graph.real(0).broadcast(slot.shape), slot.domain)

        saved = [result(node, Result(name, PRIVATE, "")) for name in self.op.saved]
        kept = [(self._result(node, j, slot), slot) for j, slot in enumerate(self.outputs[: self.op.kept_outputs])]
        read = [or_stand_in(*pair) for pair in (*zip(node.operands, self.slots, strict=True), *kept)]
        backward = _Backward(self, tuple(cotangents)).on([*read, *saved, *cotangents.values()])
        return [self._result(backward, j, slot) if wanted[j] else None for j, slot in enumerate(self.slots)]


class _Backward(Stage):
    def __init__(self, forward: OpStage, with_cotangent: tuple[int, ...]) -> None:
        self.forward, self.with_cotangent = forward, with_cotangent

    def run(self, executor: Any, operands: list[Symbol], results: dict[Any, Symbol]) -> None:
        stage, op = self.forward, self.forward.op
        read_slots = [*stage.slots, *stage.outputs[: op.kept_outputs]]
        count, first_cotangent = len(read_slots), len(read_slots) + len(op.saved)
        slots = read_slots + [stage.outputs[j] for j in self.with_cotangent]
        arrays = stage.arrays(executor, operands[:count] + operands[first_cotangent:], slots)
        saved = [*map(executor.private, operands[count:first_cotangent]), *arrays[len(stage.slots) : count]]
        given = dict(zip(self.with_cotangent, arrays[count:], strict=True))
        cotangents = [given.get(j) for j in range(len(stage.outputs))]
        gradients = stage.inputs([stage.target(executor, results.get(j), slot) for j, slot in enumerate(stage.slots)])
        layout = stage.inputs(arrays), stage.sequences(executor), stage.options
        executor.run_op(op, "backward", *layout, saved, cotangents, gradients)
