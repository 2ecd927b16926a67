"""Expands what is linear in a matrix of state into a sum of terms, as `einsum` would write them.

Each axis has a *label*. A term is a number, times *factors* that have at most one axis beside the heads', times perhaps
one *base*: the matrix as it is at some point of the step. However a step is spelt, its terms come out the same.
"""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...._steps.graph import Symbol, squeezed
from .recurrence import Obstacle, Recurrence

# The labels. A head's is its number, a summed axis has ("sum", a number), and a single entry of one ("at", its index).
KEY, VALUE, READ = "key", "value", "read"  # the last is a key that a sum over the base runs along
MOST_TERMS = 64
MOST_UNROLLED = 8  # entries of an axis of writes or reads
_DELTA = -1  # the id of Kronecker's delta, a factor with two axes. The sum over one of them removes it.

Labels = tuple[Any, ...]  # for a node's axes of more than one entry


class Factor(NamedTuple):
    id: int
    labels: Labels

    @property
    def side(self) -> Any:
        """Its label that is not a head's, or None."""
        return next(iter(_sides(self.labels)), None)

    def relabelled(self, old: Any, new: Any) -> "Factor":
        return Factor(self.id, tuple(new if label == old else label for label in self.labels))


class Term(NamedTuple):
    number: float
    factors: tuple[Factor, ...] = ()
    base: tuple[int, Any] | None = None  # its node, and the label of its keys

    def on(self, *sides: Any) -> tuple[Factor, ...]:
        return tuple(sorted((factor for factor in self.factors if factor.side in sides), key=repr))


def _sides(labels: Labels) -> list[Any]:
    return [label for label in labels if not isinstance(label, int) and label[0] != "at"]


def _times(ones: list[Term], others: list[Term]) -> list[Term]:
    if any(one.base for one in ones) and any(other.base for other in others):
        raise Obstacle("it multiplies the matrix by something that depends on the matrix")
    return [Term(a.number * b.number, a.factors + b.factors, a.base or b.base) for a in ones for b in others]


def _scaled(terms: list[Term], number: float) -> list[Term]:
    return _times(terms, [Term(number)])


def _is_diagonal(condition: Symbol) -> bool:
    sides = [each.operands[0] if each.node.operation == "reshape" else each for each in condition.operands]
    is_of_positions = all(each.node.operation == "position" for each in sides)
    return condition.node.operation == "==" and is_of_positions and sides[0].id == sides[1].id


def _renamed(term: Term, old: Any, new: Any) -> Term:
    factors = (each.relabelled(old, new) for each in term.factors)
    base = (term.base[0], new) if term.base and term.base[1] == old else term.base
    return Term(term.number, tuple(each for each in factors if each != Factor(_DELTA, (new, new))), base)


class Algebra:
    """`layout` is the labels of the state's axes. `bases` are the nodes at which an expansion stops."""

    def __init__(self, recurrence: Recurrence, layout: Labels, bases: Sequence[int]) -> None:
        self.recurrence, self.graph, self.layout, self.bases = recurrence, recurrence.graph, layout, bases
        self.sizes = dict(zip(layout, squeezed(self.graph.nodes[recurrence.states[0]].shape), strict=True))
        self.heads = tuple(label for label in layout if isinstance(label, int))
        self._sums = itertools.count()

    def terms(self, x: Symbol, labels: Labels, is_defined: bool = False) -> list[Term]:
        """Of a base that `is_defined` here, in terms of earlier ones."""
        if x.id in self.bases and not is_defined:
            key = labels[self.layout.index(KEY)]
            if labels == tuple(key if label == KEY else label for label in self.layout) and _sides((key,)) != []:
                return [Term(1, (), (x.id, key))]
            if x.id == self.recurrence.states[0]:
                raise Obstacle("it mixes the matrix's heads or its columns")
        found = self._expanded(x, labels)
        if len(found) > MOST_TERMS:
            raise Obstacle(f"it expands to over {MOST_TERMS} terms")
        return found

    def _expanded(self, x: Symbol, labels: Labels) -> list[Term]:
        operation, operands = x.node.operation, x.operands
        by_axis = dict(zip((axis for axis, size in enumerate(x.shape) if size != 1), labels, strict=True))

        def labels_of(operand: Symbol) -> Labels:
            shift = len(x.shape) - len(operand.shape)
            return tuple(by_axis[axis + shift] for axis, size in enumerate(operand.shape) if size != 1)

        def of(operand: Symbol) -> list[Term]:
            return self.terms(operand, labels_of(operand))

        def is_vector(operand: Symbol) -> bool:
            return len(_sides(labels_of(operand))) < 2

        if operation == "number":
            return [Term(x.node.value)] if x.node.value else []
        if operation == "reshape" and squeezed(x.shape) == squeezed(operands[0].shape):
            return self.terms(operands[0], labels)
        if operation == "transpose":
            moved = sorted(by_axis, key=lambda axis: x.node.value[axis])
            return self.terms(operands[0], tuple(by_axis[axis] for axis in moved))
        if operation in ("broadcast", "negative", "*"):
            return _scaled(functools.reduce(_times, map(of, operands)), -1 if operation == "negative" else 1)
        if not self.recurrence.depends(x.id) and len(_sides(labels)) < 2:
            return [Term(1, (Factor(x.id, labels),))]

        if operation in ("+", "-"):
            return of(operands[0]) + _scaled(of(operands[1]), 1 if operation == "+" else -1)
        if operation == "/" and not self.recurrence.depends(operands[1].id):
            divisor = operands[1].node
            is_number = divisor.operation == "number" and divisor.value
            if is_number or is_vector(operands[1]):
                return _times(of(operands[0]), [Term(1 / divisor.value)] if is_number else of(1 / operands[1]))
        if operation == "where" and not self.recurrence.depends(operands[0].id) and is_vector(operands[0]):
            masks = self.graph.real(operands[0]), self.graph.real(~operands[0])
            return _times(of(masks[0]), of(operands[1])) + _times(of(masks[1]), of(operands[2]))
        if operation == "where" and _is_diagonal(operands[0]) and of(operands[2]) == []:
            pair = labels_of(operands[0])
            if VALUE not in pair and len(_sides(pair)) == 2:
                return _times([Term(1, (Factor(_DELTA, pair),))], of(operands[1]))
        if operation == "product":
            return self.terms(x.as_sum(), labels)
        if operation == "sum":
            return self._summed(operands[0], by_axis, x.node.value)
        if operation == "reshape" and self.recurrence.depends(x.id):
            raise Obstacle("it merges or splits the matrix's axes, as a product by a weight does")
        if self.recurrence.depends(x.id):
            raise Obstacle(f"the matrix goes through `{'detach' if operation == 'with_gradient_of' else operation}`")
        raise Obstacle("it uses a whole matrix that is no outer product, as a decay for each entry is")

    def _summed(self, x: Symbol, by_axis: dict[int, Any], axes: Sequence[int]) -> list[Term]:
        if not axes:
            return self.terms(x, tuple(by_axis[axis] for axis in sorted(by_axis)))
        axis, *rest = axes
        label = "sum", next(self._sums)
        try:
            return [self._over(term, label, x.shape[axis]) for term in self._summed(x, by_axis | {axis: label}, rest)]
        except Obstacle:
            if x.shape[axis] > MOST_UNROLLED or self.recurrence.depends(x.id):
                raise
        return [term for n in range(x.shape[axis]) for term in self._summed(x, by_axis | {axis: ("at", n)}, rest)]

    def _over(self, term: Term, label: Any, size: int) -> Term:
        for factor in term.factors:
            if factor.id == _DELTA and label in factor.labels:
                return _renamed(term, label, factor.labels[factor.labels[0] == label])
        if term.base and term.base[1] == label:
            return Term(term.number, tuple(each.relabelled(label, READ) for each in term.factors), (term.base[0], READ))
        along = term.on(label)
        if not along:
            return term._replace(number=term.number * size)
        total = self.product(along, label).reduce("sum", [len(self.heads)])
        labels = tuple(head for head in self.heads if total.shape[head] != 1)
        return term._replace(factors=(*(each for each in term.factors if each.side != label), Factor(total.id, labels)))

    def product(self, factors: Sequence[Factor], side: Any, number: float = 1) -> Symbol:
        """With an axis for each head and one for that side, of one entry where no factor has it."""
        arranged = [self.arranged(factor, side) for factor in factors]
        arranged += [self.graph.real(number).reshape((1,) * (len(self.heads) + 1))] * (number != 1 or not factors)
        return functools.reduce(operator.mul, arranged)

    def arranged(self, factor: Factor, side: Any) -> Symbol:
        x = self.graph.real(self.graph[factor.id])
        x = x.reshape(squeezed(x.shape))
        for axis, label in enumerate(factor.labels):
            x = x.slice(axis, label[1], label[1] + 1) if isinstance(label, tuple) and label[0] == "at" else x
        wanted = *self.heads, side
        own = [factor.labels.index(label) for label in wanted if label in factor.labels]
        x = x.transpose((*own, *(axis for axis in range(len(x.shape)) if axis not in own)))
        sizes = iter(x.shape)
        return x.reshape(tuple(next(sizes) if label in factor.labels else 1 for label in wanted))
