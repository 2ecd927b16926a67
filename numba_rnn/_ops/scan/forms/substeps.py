"""Reads a step that is linear in a matrix as sub-steps, each of at most one decay, one write and one read."""

import collections
import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...._steps.graph import VIEWS, Symbol, squeezed
from .algebra import KEY, MOST_UNROLLED, READ, VALUE, Algebra, Factor, Labels, Term
from .recurrence import Obstacle, Recurrence

_LOG_OF_ZERO = -1e4  # its exponential is 0 in every type, and unlike infinity it can be subtracted
_NEGATIVE = "its decay may be negative. Within the step, make it with exp, sigmoid or abs, and masks"


class _Write(NamedTuple):
    key: tuple[Factor, ...]
    values: list[Term]
    erases: list[Term]  # with the sign that they have in the new state


class Query(NamedTuple):
    base: int
    factors: tuple[Factor, ...]


class Read(NamedTuple):
    """A sum over the matrix's keys that later work needs. It has a list of terms for each entry of its other axes."""

    id: int
    labels: Labels
    pieces: list[list[Term]]


@dataclass
class Substep:
    """Each vector is (*heads, entries), and None where there is none."""

    log_decay: Any = None
    key: Any = None
    value: Any = None
    beta: Any = None
    erase: Any = None  # None with a beta means the key
    erases_first: bool = False
    query: Query | None = None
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


def sum_of(terms: Sequence[Symbol]) -> Any:
    return functools.reduce(operator.add, terms) if terms else None


def _without(factors: Sequence[Factor], some: Sequence[Factor]) -> list[Factor] | None:
    """None unless all of those are there."""
    left, taken = collections.Counter(factors), collections.Counter(some)
    return None if taken - left else list((left - taken).elements())


def _peeled(x: Symbol) -> Symbol:
    while x.node.operation in ("reshape", "transpose"):
        [x] = x.operands
    return x


class Analysis:
    def __init__(self, algebra: Algebra, reads: Sequence[int]) -> None:
        self.algebra, self.graph = algebra, algebra.graph
        self.registers = 0  # more keys; see `_erase_together`
        self.substeps: list[Substep] = []
        self.reads = [self._read(self.graph[i]) for i in reads]
        terms = [term for read in self.reads for piece in read.pieces for term in piece]
        queries = list(dict.fromkeys(Query(term.base[0], term.on(READ)) for term in terms if term.base))
        for before, base in zip([None, *algebra.bases], algebra.bases, strict=False):
            if before is not None:
                self._link(before, algebra.terms(self.graph[base], algebra.layout, is_defined=True))
            for query in queries:
                if query.base == base:
                    self._at(2).query = query

    def _read(self, y: Symbol) -> Read:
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
                    return Read(y.id, (*heads, *(VALUE if i == place else None for i in range(len(others)))), pieces)
                except Obstacle as found:
                    obstacle = found.kept()
        raise obstacle

    def _at(self, time: int) -> Substep:
        if not self.substeps or time <= max(self.substeps[-1].times):
            self.substeps.append(Substep())
        self.substeps[-1].times.append(time)
        return self.substeps[-1]

    def _vector(self, terms: Sequence[Term], side: Any, skipped: Any = KEY, sign: int = 1) -> Any:
        factors = ([each for each in term.factors if each.side != skipped] for term in terms)
        return sum_of(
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
            self._erase_together(erasing, sum_of(logs))
        else:
            if logs:
                self._at(0).log_decay = sum_of(logs)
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
            substep.value = sum_of([product(own or (), VALUE, term.number / -erase.number) for term, own in pairs])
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


def analyses(recurrence: Recurrence, needed: Sequence[int], as_column: bool) -> Iterator[Analysis | Obstacle]:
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
            yield Analysis(algebra, [i for i in reads if i in used])
        except Obstacle as obstacle:
            yield obstacle.kept()
