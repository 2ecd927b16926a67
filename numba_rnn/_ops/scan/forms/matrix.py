"""A step that is linear in a matrix runs on the chunked kernels of the delta rule and of linear attention.

    h = decay * h + sum over r of outer(write[r], value[r] - erase[r] @ h);    output = f(query @ h, ...)

Those kernels decay, write and read once a step. So a step with more becomes several *sub-steps*. The cheapest rule that
serves them all is chosen: one that erases nothing, the delta rule, or one with erase keys of their own.
"""

import collections
import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...._algorithms.chunked.problem import MOST_KEYS, MOST_VALUES
from ...._steps.graph import VIEWS, Graph, Symbol, squeezed
from ...linear_attention import contract
from ..program import SEQUENCES, STEPS
from .algebra import KEY, MOST_UNROLLED, READ, VALUE, Algebra, Factor, Labels, Term
from .ops import OpStage, Slot
from .recurrence import Form, Known, Obstacle, Recurrence

_LOG_OF_ZERO = -1e4  # its exponential is 0 in every type, and unlike infinity it can be subtracted
_NEGATIVE = "its decay may be negative. Within the step, make it with exp, sigmoid or abs, and masks"


class _Write(NamedTuple):
    key: tuple[Factor, ...]
    values: list[Term]
    erases: list[Term]  # with the sign that they have in the new state


class _Query(NamedTuple):
    base: int
    factors: tuple[Factor, ...]


class _Read(NamedTuple):
    """A sum over the matrix's keys that later work needs. It has a list of terms for each entry of its other axes."""

    id: int
    labels: Labels
    pieces: list[list[Term]]


@dataclass
class _Substep:
    """Each vector is (*heads, entries), and None where there is none."""

    log_decay: Any = None
    key: Any = None
    value: Any = None
    beta: Any = None
    erase: Any = None  # None with a beta means the key
    erases_first: bool = False
    query: _Query | None = None
    times: list[int] = field(default_factory=list)  # of what it has, where decay, write and read are 0, 1 and 2


def _log(x: Symbol) -> Symbol:
    """Of a value that cannot be negative."""
    operation, operands = x.node.operation, x.operands
    if operation == "exp":
        return operands[0]
    if operation == "sigmoid":
        return operands[0].apply("logsigmoid")
    if operation == "number" and x.node.value >= 0:
        return x.graph.real(math.log(x.node.value) if x.node.value else _LOG_OF_ZERO)
    if operation in VIEWS:
        return x.graph.like(x.node, [_log(operands[0]).broadcast(operands[0].shape)])
    is_square = operation == "*" and operands[0].id == operands[1].id
    if operation in ("abs", "relu", "softplus") or is_square:
        return (x == 0).apply("where", _LOG_OF_ZERO, x.apply("log"))
    if operation in ("*", "/"):
        return _log(operands[0]).apply("+" if operation == "*" else "-", _log(operands[1]))
    if operation in ("power", "sqrt"):
        return _log(operands[0]) * (operands[1] if operands[1:] else 0.5)
    if operation == "where":
        return operands[0].apply("where", *map(_log, operands[1:]))
    if operation == "-" and operands[0].node.value == 1 and operands[0].node.operation == "number":
        return _log(_complement(operands[1]))
    raise Obstacle(_NEGATIVE)


def _complement(x: Symbol) -> Symbol:
    """1 - x, for a gate or a mask."""
    operation, operands = x.node.operation, x.operands
    if operation == "sigmoid":
        return (-operands[0]).apply("sigmoid")
    if operation == "number":
        return x.graph.real(1 - x.node.value)
    if operation in VIEWS:
        return x.graph.like(x.node, [_complement(operands[0])])
    if operation == "where":
        return operands[0].apply("where", *map(_complement, operands[1:]))
    raise Obstacle(_NEGATIVE)


def _sum(terms: Sequence[Symbol]) -> Any:
    return functools.reduce(operator.add, terms) if terms else None


def _without(factors: Sequence[Factor], some: Sequence[Factor]) -> list[Factor] | None:
    """None unless all of those are there."""
    left, taken = collections.Counter(factors), collections.Counter(some)
    return None if taken - left else list((left - taken).elements())


def _peeled(x: Symbol) -> Symbol:
    while x.node.operation in ("reshape", "transpose"):
        [x] = x.operands
    return x


class _Analysis:
    def __init__(self, algebra: Algebra, reads: Sequence[int]) -> None:
        self.algebra, self.graph = algebra, algebra.graph
        self.registers = 0  # more keys; see `_erase_together`
        self.substeps: list[_Substep] = []
        self.reads = [self._read(self.graph[i]) for i in reads]
        terms = [term for read in self.reads for piece in read.pieces for term in piece]
        queries = list(dict.fromkeys(_Query(term.base[0], term.on(READ)) for term in terms if term.base))
        for before, base in zip([None, *algebra.bases], algebra.bases, strict=False):
            if before is not None:
                self._link(before, algebra.terms(self.graph[base], algebra.layout, is_defined=True))
            for query in queries:
                if query.base == base:
                    self._at(2).query = query

    def _read(self, y: Symbol) -> _Read:
        algebra, sizes = self.algebra, squeezed(y.shape)
        heads, others = algebra.heads, sizes[len(algebra.heads) :]
        obstacle = Obstacle("it sums over the matrix's heads or its columns")
        places = (
            [i for i, size in enumerate(others) if size == algebra.sizes[VALUE]] if VALUE in algebra.sizes else [-1]
        )
        for place in places[::-1] if sizes[: len(heads)] == tuple(algebra.sizes[head] for head in heads) else ():
            choices = [[VALUE] if i == place else [("at", n) for n in range(size)] for i, size in enumerate(others)]
            if math.prod(map(len, choices)) <= MOST_UNROLLED:
                try:
                    pieces = [algebra.terms(y, (*heads, *labels)) for labels in itertools.product(*choices)]
                    return _Read(y.id, (*heads, *(VALUE if i == place else None for i in range(len(others)))), pieces)
                except Obstacle as found:
                    obstacle = found
        raise obstacle

    def _at(self, time: int) -> _Substep:
        if not self.substeps or time <= max(self.substeps[-1].times):
            self.substeps.append(_Substep())
        self.substeps[-1].times.append(time)
        return self.substeps[-1]

    def _vector(self, terms: Sequence[Term], side: Any, skipped: Any = KEY, sign: int = 1) -> Any:
        factors = ([each for each in term.factors if each.side != skipped] for term in terms)
        return _sum(
            [self.algebra.product(own, side, sign * term.number) for own, term in zip(factors, terms, strict=True)]
        )

    def _link(self, before: int, terms: list[Term]) -> None:
        """From one base to the next."""
        if any(term.base and (term.base[0] != before or term.on(VALUE)) for term in terms):
            raise Obstacle("it scales the matrix's columns differently, or reads an earlier matrix")
        decays = [term for term in terms if term.base and term.base[1] == KEY]
        decay = self._decay(decays)
        writes: dict[Any, _Write] = {}
        for term in (term for term in terms if term not in decays):
            write = writes.setdefault(term.on(KEY), _Write(term.on(KEY), [], []))
            (write.erases if term.base else write.values).append(term)
        erasing = [write for write in writes.values() if write.erases]

        logs = [_log(self.algebra.arranged(factor, KEY)) for factor in decay.factors]
        logs += [self.algebra.product([], KEY, math.log(decay.number))] * (decay.number != 1)
        if len(erasing) > 1:
            self._erase_together(erasing, _sum(logs))
        else:
            if logs:
                self._at(0).log_decay = _sum(logs)
            for write in erasing:
                self._erase(write, decay if logs else None)
        for write in (write for write in writes.values() if not write.erases):
            self._write(write)

    def _decay(self, terms: list[Term]) -> Term:
        """Two terms are one decay if they are `h - gate * h`, as in an interpolation."""
        if len(terms) == 2:
            kept, taken = sorted(terms, key=lambda term: -term.number)
            if taken.number == -kept.number and (gate := _without(taken.factors, kept.factors)):
                rest = 1 - self.algebra.product(gate, KEY)
                labels = (
                    label for label, size in zip((*self.algebra.heads, KEY), rest.shape, strict=True) if size != 1
                )
                terms = [kept._replace(factors=(*kept.factors, Factor(rest.id, tuple(labels))))]
        if len(terms) != 1 or terms[0].number < 0:
            raise Obstacle(_NEGATIVE)
        return terms[0]

    def _write(self, write: _Write) -> None:
        substep = self._at(1)
        substep.key, substep.value = self.algebra.product(write.key, KEY), self._vector(write.values, VALUE)
        [term, *others] = write.values
        if not others and term.on(None):  # which the kernels can apply themselves, if each head has one decay
            substep.beta = self.algebra.product(term.on(None), VALUE, term.number)
            substep.value, substep.erase = self.algebra.product(term.on(VALUE), VALUE), 0

    def _erase(self, write: _Write, decay: Term | None) -> None:
        substep, erases, product = self._at(1), write.erases, self.algebra.product
        if decay:  # the erase keys read the state before it, unless they have the decay in them
            own = [factor.relabelled(KEY, READ) for factor in decay.factors]
            rests = [_without(term.factors, own) for term in erases]
            substep.erases_first = None in rests
            if not substep.erases_first:
                erases = [
                    Term(term.number / decay.number, tuple(rest or ()))
                    for term, rest in zip(erases, rests, strict=True)
                ]

        erase = erases[0]
        is_by_key = tuple(factor.relabelled(READ, KEY) for factor in erase.on(READ)) == write.key
        scalars = collections.Counter(erase.on(None))
        of_key = [factor for factor, count in scalars.items() if count > 1]  # such as its norm
        beta = _without(erase.on(None), of_key * 2) or []
        values = [_without(term.on(VALUE, None), beta + of_key) for term in write.values]
        if is_by_key and len(erases) == 1 and not substep.erases_first and None not in values:
            substep.key, substep.beta = product([*write.key, *of_key], KEY), product(beta, VALUE, -erase.number)
            pairs = zip(write.values, values, strict=True)
            substep.value = _sum([product(own or (), VALUE, term.number / -erase.number) for term, own in pairs])
        else:
            substep.key, substep.value = product(write.key, KEY), self._vector(write.values, VALUE)
            substep.erase = self._vector(erases, READ, sign=-1)

    def _erase_together(self, writes: list[_Write], log_decay: Any) -> None:
        """All read the same matrix. So the later ones' readings wait in spare rows while the first is written."""
        self.registers = max(self.registers, len(writes) - 1)
        for row, write in enumerate(writes[1:]):
            substep = self._at(1)
            substep.key, substep.erase = (None, row), (self._vector(write.erases, READ), row)
        if log_decay is not None:
            self._at(0).log_decay = log_decay
        for row, write in enumerate(writes, -1):
            substep = self._at(1)
            substep.key, substep.value = self.algebra.product(write.key, KEY), self._vector(write.values, VALUE)
            substep.erase = (None, row) if row >= 0 else self._vector(write.erases, READ, sign=-1)
            substep.erases_first = row < 0


def _matrix_nodes(recurrence: Recurrence, needed: Sequence[int]) -> tuple[set[int], list[int]]:
    """The nodes that hold a whole matrix made from the state; and the sums and products that read those.

    The state times a transition matrix is both.
    """
    graph, whole, reads = recurrence.graph, set(recurrence.states), []
    size, core = graph.nodes[recurrence.states[0]].size, set(recurrence.core())
    for i in graph.reached([*needed, *recurrence.updates]):
        if whole.intersection(graph.nodes[i].operands):
            is_read = graph.nodes[i].operation in ("sum", "product")
            if is_read:
                reads.append(i)
            if not is_read or (i in core and graph.nodes[i].size == size):
                whole.add(i)
    return whole, reads


def _analyses(recurrence: Recurrence, needed: Sequence[int], as_column: bool) -> Iterator[_Analysis | Obstacle]:
    graph, [state], [update] = recurrence.graph, recurrence.states, recurrence.updates
    whole, reads = _matrix_nodes(recurrence, needed)
    used = graph.reached(needed, reads)
    if whole.intersection(used):
        raise Obstacle("an output or another part of the state needs the whole matrix")
    shape, core = squeezed(graph.nodes[state].shape), recurrence.core()
    # Each matrix that is read on the way to the new state is a base, so that an erase follows the writes before it.
    read = {_peeled(x).id for i in reads for first in graph[i].operands for x in _peeled(first).operands}
    last = update
    while graph.nodes[last].operation == "reshape" and squeezed(graph[last].operands[0].shape) == shape:
        [last] = graph.nodes[last].operands
    between = sorted(
        i for i in read & whole if i in core and squeezed(graph.nodes[i].shape) == shape and state < i < last
    )
    sides = [(KEY,)] if as_column else [(KEY, VALUE), (VALUE, KEY)]
    for chain, own in itertools.product(([between, []] if between else [[]]), sides):
        algebra = Algebra(recurrence, (*range(len(shape) - len(own)), *own), list(dict.fromkeys([state, *chain, last])))
        try:
            yield _Analysis(algebra, [i for i in reads if i in used])
        except Obstacle as obstacle:
            yield obstacle


def form_of(recurrence: Recurrence, needed: Sequence[int], as_column: bool = False) -> Form:
    """`as_column` takes a vector for a matrix with one column."""
    shape = squeezed(recurrence.graph.nodes[recurrence.states[0]].shape)
    if len(shape) < (1 if as_column else 2) or 0 in shape:
        raise Obstacle("its state is no matrix")
    if len(recurrence.states) > 1:
        raise Obstacle("the matrix and other parts of the state feed each other")
    attempts = list(_analyses(recurrence, needed, as_column))
    found = [each for each in attempts if isinstance(each, _Analysis) and any(s.key is not None for s in each.substeps)]
    obstacles = [each for each in attempts if isinstance(each, Obstacle)]
    if not found:
        telling = [each for each in obstacles if "columns" not in str(each)]
        raise (telling or obstacles or [Obstacle("nothing is written to the matrix")])[0]
    analysis = min(found, key=lambda each: len(each.substeps))
    if not (as_column or recurrence.has_matrix or analysis.reads):
        raise Obstacle("its state is no matrix")
    return _Rule(recurrence, analysis).form()


class _Rule:
    """The op's arguments, as nodes of the step with an axis of sub-steps."""

    def __init__(self, recurrence: Recurrence, analysis: _Analysis) -> None:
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

    def _arguments(self, substep: _Substep) -> dict[str, Any]:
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
        return self.graph.concat(rows[:: -1 if self.recurrence.options.backwards else 1], 0)

    def form(self) -> Form:
        graph, options, analysis = self.graph, self.recurrence.options, self.analysis
        each = [self._arguments(substep) for substep in analysis.substeps]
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

        terms = [term for read in analysis.reads for piece in read.pieces for term in piece]
        numbers = {term.number for term in terms if term.base}
        scale = numbers.pop() if len(numbers) == 1 else 1.0
        has_chunks = options.target == "gpu" and options.acc_dtype == "float32"
        algorithm = "chunked" if has_chunks and (self.own_erase or options.algorithm == "chunked") else "auto"
        settings = contract.Options(scale, False, False, algorithm, self.erases_first, self.only_scales)

        def build(program: Graph, known: Known, initial: list[Symbol]) -> list[Symbol]:
            given = dict(zip(arguments, graph.copied([x.id for x in arguments.values()], program, known), strict=True))
            given["initial_state"] = self._keys_down(initial[0])
            slots = {name: self._slot(name, x.shape) for name, x in given.items()}
            outputs = self._slot("v", given["v"].shape), slots["initial_state"]._replace(any_dtype=False)
            names = contract.Inputs._fields
            stage = OpStage(contract.LINEAR_ATTENTION, settings, [*map(slots.get, names)], outputs, len(each))
            found, final = stage.results([*map(given.get, names)])
            for read in analysis.reads:
                known[read.id] = self._value_of(read, found, scale, known)
            return [self._as_given(final)]

        factors = [factor.id for term in terms for factor in term.on(None, VALUE)]
        obstacle = ""
        if self.own_erase and not has_chunks:
            obstacle = (
                "erase keys of their own run in chunks only on a GPU from compute capability 8.0, and not in float64"
            )
        return Form(
            self.recurrence,
            "chunked",
            self._description(),
            [x.id for x in arguments.values()] + factors,
            build,
            obstacle,
        )

    def _slot(self, name: str, shape: tuple[int, ...]) -> Slot:
        options, is_operand = self.recurrence.options, name in ("q", "k", "v", "erase")
        domain = SEQUENCES if name == "initial_state" else STEPS
        return Slot(domain, shape, options.operand if is_operand else options.acc_dtype, any_dtype=not is_operand)

    def _keys_down(self, state: Symbol) -> Symbol:
        keys, heads = self.keys - self.analysis.registers, math.prod(self.heads)
        if self.analysis.algebra.layout[-1] == KEY:
            state = state.reshape((heads, self.values, keys)).transpose((0, 2, 1))
        spare = state.graph.real(0).broadcast((heads, self.analysis.registers, self.values))
        return state.graph.concat([state.reshape((heads, keys, self.values)), spare], 1)

    def _as_given(self, state: Symbol) -> Symbol:
        state = state.slice(1, 0, self.keys - self.analysis.registers)
        state = state.transpose((0, 2, 1)) if self.analysis.algebra.layout[-1] == KEY else state
        return state.reshape(self.graph.nodes[self.recurrence.states[0]].shape)

    def _value_of(self, read: _Read, found: Symbol, scale: float, known: Known) -> Symbol:
        program, algebra = found.graph, self.analysis.algebra
        queries = [each.query for each in self.analysis.substeps][:: -1 if self.recurrence.options.backwards else 1]
        shape = *self.heads, self.values

        def value_of(term: Term) -> Symbol:
            factors, number = term.on(None, VALUE), term.number / (scale if term.base else 1)
            [rest] = self.graph.copied([algebra.product(factors, VALUE, number).id], program, known)
            if not term.base:
                return rest.broadcast(shape)
            n = queries.index(_Query(term.base[0], term.on(READ)))
            reading = found.slice(0, n, n + 1).reshape(shape)
            return reading * rest if factors or number != 1 else reading

        pieces = [_sum([*map(value_of, piece)] or [program.real(0).broadcast(shape)]) for piece in read.pieces]
        joined = program.concat([each.reshape((*self.heads, 1, self.values)) for each in pieces], len(self.heads))
        own = self.graph.nodes[read.id].shape
        sizes = squeezed(own)
        order = sorted(range(len(sizes)), key=lambda axis: read.labels[axis] == VALUE)
        back = tuple(order.index(axis) for axis in range(len(order)))
        return joined.reshape(tuple(sizes[axis] for axis in order)).transpose(back).reshape(own)

    def _description(self) -> str:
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
        sizes = f"{math.prod(self.heads)} x {self.keys} x {self.values}"
        return f"{self.recurrence.names.capitalize()} ({sizes}) follows {rule}, with {decay}. It runs {how}{substeps}."
