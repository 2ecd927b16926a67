"""The arguments by which the op of linear attention runs a step's sub-steps, and the way back from its results."""

import math
from typing import Any

from ...._algorithms.chunked.problem import MOST_KEYS, MOST_VALUES
from ...._steps.graph import Symbol, squeezed
from ...linear_attention import contract
from ..program import SEQUENCES, STEPS
from .algebra import KEY, READ, VALUE, Term
from .ops import Slot
from .recurrence import Known, Obstacle, Recurrence
from .substeps import Analysis, Query, Read, Substep, sum_of

_NO_CHUNKS = "erase keys of their own run in chunks only on a GPU from compute capability 8.0, and not in float64"


def _joined(rows: list[Symbol]) -> Symbol:
    """Along the first axis. Rows that were cut from one array in this order are that array, which needs no copy."""
    cuts = [row.operands[0] if row.node.operation == "reshape" else row for row in rows]
    if all(cut.node.operation == "slice" for cut in cuts):
        [whole], (axis, _) = cuts[0].operands, cuts[0].node.value
        is_outermost = math.prod(whole.shape[: axis + 1]) == whole.shape[axis] == len(rows)
        if is_outermost and all(cut.id == whole.slice(axis, n, n + 1).id for n, cut in enumerate(cuts)):
            return whole.reshape((len(rows), *rows[0].shape[1:]))
    return rows[0].graph.concat(rows, 0)


class Rule:
    """The op's arguments, as nodes of the step with an axis of sub-steps."""

    def __init__(self, recurrence: Recurrence, analysis: Analysis) -> None:
        self.recurrence, self.analysis, self.graph = recurrence, analysis, recurrence.graph
        algebra, substeps = analysis.algebra, analysis.substeps
        self.heads = tuple(algebra.sizes[head] for head in algebra.heads)
        self.keys, self.values = algebra.sizes[KEY] + analysis.registers, algebra.sizes.get(VALUE, 1)
        if self.keys > MOST_KEYS or self.values > MOST_VALUES:
            raise Obstacle(f"the matrix has over {MOST_KEYS} keys or {MOST_VALUES} values")
        writing = [each for each in substeps if each.key is not None]
        by_key = [each.erase is None and each.beta is not None for each in writing]
        self.own_erase = any(isinstance(each.erase, Symbol | tuple) for each in writing) or any(by_key) != all(by_key)
        self.is_delta = any(by_key) and not self.own_erase
        self.erases_first = any(each.erases_first for each in substeps)
        logs = [each.log_decay for each in substeps if each.log_decay is not None]
        self.per_key = self.own_erase or any(each.shape[-1:] not in ((), (1,)) for each in logs)
        self.only_scales = not (self.per_key or self.is_delta) and all(each.beta is not None for each in writing)
        self.has_decay = bool(logs) or self.own_erase
        self.arguments = self._stacked_arguments()

        self.terms = [term for read in analysis.reads for piece in read.pieces for term in piece]
        numbers = {term.number for term in self.terms if term.base}
        self.scale = numbers.pop() if len(numbers) == 1 else 1.0
        options = recurrence.options
        has_chunks = options.target == "gpu" and options.acc_dtype == "float32"
        algorithm = "chunked" if has_chunks and (self.own_erase or options.algorithm == "chunked") else "auto"
        self.settings = contract.Options(self.scale, False, False, algorithm, self.erases_first, self.only_scales)
        self.obstacle = _NO_CHUNKS if self.own_erase and not has_chunks else ""

    def all_but_values(self) -> tuple[Any, ...]:
        shared = tuple((name, x.id) for name, x in self.arguments.items() if name != "v")
        return shared, self.settings, self.heads

    def _padded(self, vector: Any) -> Any:
        """With the spare rows. A pair stands for a vector and one of those rows, which is 1."""
        if vector is None or not self.analysis.registers:
            return vector
        vector, row = vector if isinstance(vector, tuple) else (vector, -1)
        spare = self.graph.real(self.graph.positions((self.analysis.registers,), 0) == row)
        own = self.graph.real(0 if vector is None else vector).broadcast(
            (*self.heads, self.analysis.algebra.sizes[KEY])
        )
        return self.graph.concat([own, spare.broadcast((*self.heads, self.analysis.registers))], len(self.heads))

    def _arguments(self, substep: Substep) -> dict[str, Any]:
        product = self.analysis.algebra.product
        key, value, beta, erase, log_decay = substep.key, substep.value, substep.beta, substep.erase, substep.log_decay
        if beta is not None and not (self.is_delta or self.only_scales):
            erase = beta * key if erase is None else None
            value, beta = None if value is None else beta * value, None
        erase, log_decay = self._padded(None if isinstance(erase, int) else erase), self._padded(log_decay)
        if self.erases_first and not substep.erases_first and erase is not None and log_decay is not None:
            erase = erase * log_decay.apply("exp")
        query = None if substep.query is None else product(substep.query.factors, READ)
        return dict(q=self._padded(query), k=self._padded(key), erase=erase, g=log_decay, v=value, beta=beta)

    def _stacked(self, vectors: list[Any], heads: tuple[int, ...], size: int | None) -> Symbol:
        """(sub-steps, heads, size). In a reversed sequence, the sub-steps are reversed too."""
        shape = 1, math.prod(heads), *([] if size is None else [size])
        rows = [self.graph.real(0 if x is None else x).broadcast((*heads, size or 1)).reshape(shape) for x in vectors]
        return _joined(rows[:: -1 if self.recurrence.options.backwards else 1])

    def _stacked_arguments(self) -> dict[str, Symbol]:
        each = [self._arguments(substep) for substep in self.analysis.substeps]
        columns = {name: [own[name] for own in each] for name in each[0]}
        key_heads = list(self.heads)
        for axis in reversed(range(0 if self.own_erase else len(key_heads))):  # adjacent heads may share q and k
            if any(x.shape[axis] != 1 for x in columns["q"] + columns["k"] if x is not None):
                break
            key_heads[axis] = 1
        arguments = {name: self._stacked(columns[name], tuple(key_heads), self.keys) for name in "qk"}
        arguments["v"] = self._stacked(columns["v"], self.heads, self.values)
        if self.has_decay:
            arguments["g"] = self._stacked(columns["g"], self.heads, self.keys if self.per_key else None)
        if self.is_delta or self.only_scales:
            arguments["beta"] = self._stacked(columns["beta"], self.heads, None)
        if self.own_erase:
            arguments["erase"] = self._stacked(columns["erase"], self.heads, self.keys)
        return arguments

    def slot(self, name: str, shape: tuple[int, ...]) -> Slot:
        options, is_operand = self.recurrence.options, name in ("q", "k", "v", "erase")
        domain = SEQUENCES if name == "initial_state" else STEPS
        return Slot(domain, shape, options.operand if is_operand else options.acc_dtype, any_dtype=not is_operand)

    def keys_down(self, state: Symbol) -> Symbol:
        keys, heads = self.keys - self.analysis.registers, math.prod(self.heads)
        if self.analysis.algebra.layout[-1] == KEY:
            state = state.reshape((heads, self.values, keys)).transpose((0, 2, 1))
        spare = state.graph.real(0).broadcast((heads, self.analysis.registers, self.values))
        return state.graph.concat([state.reshape((heads, keys, self.values)), spare], 1)

    def as_given(self, state: Symbol) -> Symbol:
        state = state.slice(1, 0, self.keys - self.analysis.registers)
        state = state.transpose((0, 2, 1)) if self.analysis.algebra.layout[-1] == KEY else state
        return state.reshape(self.graph.nodes[self.recurrence.states[0]].shape)

    def value_of(self, read: Read, found: Symbol, known: Known) -> Symbol:
        program, algebra = found.graph, self.analysis.algebra
        queries = [each.query for each in self.analysis.substeps][:: -1 if self.recurrence.options.backwards else 1]
        shape = *self.heads, self.values

        def value_of(term: Term) -> Symbol:
            factors, number = term.on(None, VALUE), term.number / (self.scale if term.base else 1)
            [rest] = self.graph.copied([algebra.product(factors, VALUE, number).id], program, known)
            if not term.base:
                return rest.broadcast(shape)
            n = queries.index(Query(term.base[0], term.on(READ)))
            reading = found.slice(0, n, n + 1).reshape(shape)
            return reading * rest if factors or number != 1 else reading

        pieces = [sum_of([*map(value_of, piece)] or [program.real(0).broadcast(shape)]) for piece in read.pieces]
        joined = program.concat([each.reshape((*self.heads, 1, self.values)) for each in pieces], len(self.heads))
        own = self.graph.nodes[read.id].shape
        sizes = squeezed(own)
        order = sorted(range(len(sizes)), key=lambda axis: read.labels[axis] == VALUE)
        back = tuple(order.index(axis) for axis in range(len(order)))
        return joined.reshape(tuple(sizes[axis] for axis in order)).transpose(back).reshape(own)

    def description(self, names: str, values: int) -> str:
        rule = (
            "a rule with erase keys of its own"
            if self.own_erase
            else "the delta rule"
            if self.is_delta
            else "linear attention"
        )
        decay = f"a decay for each {'key' if self.per_key else 'head'}" if self.has_decay else "no decay"
        count = len(self.analysis.substeps)
        substeps = f", as {count} sub-steps" if count > 1 else ""
        how = "on the CPU's kernels for a matrix" if self.recurrence.options.target == "cpu" else "in chunks"
        sizes = f"{math.prod(self.heads)} x {self.keys} x {values}"
        follows = "follow, as one matrix," if names.startswith("parts") else "follows"
        return f"{names.capitalize()} ({sizes}) {follows} {rule}, with {decay}. It runs {how}{substeps}."
