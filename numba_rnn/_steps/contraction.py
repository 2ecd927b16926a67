"""Matrix products and `einsum`. One by a weight becomes a *product*, and any other multiplications and a sum."""

import math
import string
from collections.abc import Sequence
from typing import Any, NamedTuple

from .graph import Symbol
from .memo import memoised
from .traced import BOOLEAN, StepError, Traced, kind_of, mixes_sequences, tracer_of

_UNNAMED = "0123456789"  # the labels of the axes that an ellipsis stands for


class _Factor(NamedTuple):
    symbol: Symbol
    labels: str  # of its axes, none of which has a single entry
    varies: bool

    def arranged(self, labels: str, sizes: dict[str, int]) -> Symbol:
        """With its axes in that order, and one entry along those that it lacks."""
        order = tuple([self.labels.index(label) for label in labels if label in self.labels])
        return self.symbol.transpose(order).reshape(
            tuple([sizes[each] if each in self.labels else 1 for each in labels])
        )


def _only(labels: str, wanted: str, present: bool = True) -> str:
    return "".join([label for label in labels if (label in wanted) == present])


def _summed(factor: _Factor, kept: str, sizes: dict[str, int]) -> _Factor:
    labels = _only(factor.labels, kept)
    symbol = factor.symbol.reduce("sum", [i for i, label in enumerate(factor.labels) if label not in kept])
    return _Factor(symbol.reshape(tuple([sizes[label] for label in labels])), labels, factor.varies)


def _multiplied(one: _Factor, other: _Factor, kept: str, sizes: dict[str, int]) -> _Factor:
    x, weight = (one, other) if one.varies else (other, one)
    shared = _only(x.labels, weight.labels)
    heads, depth = _only(shared, kept), _only(shared, kept, False)
    rows, columns = _only(x.labels, shared, False), _only(weight.labels, shared, False)
    if x.varies and not weight.varies and depth and not (heads and rows):
        counts = [math.prod([sizes[label] for label in group]) for group in (heads, rows, depth, columns)]
        left = x.arranged(heads + rows + depth, sizes).reshape(tuple(counts[:3]))
        right = weight.arranged(heads + depth + columns, sizes).reshape((counts[0], *counts[2:]))
        labels = heads + rows + columns
        return _Factor(left.product(right).reshape(tuple([sizes[label] for label in labels])), labels, True)
    larger, smaller = (one, other) if one.symbol.node.size >= other.symbol.node.size else (other, one)
    labels = larger.labels + _only(smaller.labels, larger.labels, False)
    terms = one.arranged(labels, sizes) * other.arranged(labels, sizes)
    return _summed(_Factor(terms, labels, one.varies or other.varies), kept, sizes)


def _spelt_out(term: str, rank: int) -> str:
    unnamed = rank - len(term.replace("...", ""))
    if unnamed < 0 or (unnamed and "..." not in term):
        raise ValueError(f"einsum's term {term!r} does not fit an array of {rank} axes")
    return term.replace("...", _UNNAMED[len(_UNNAMED) - unnamed :])


def _labels(equation: str, operands: Sequence[Any]) -> tuple[list[str], str]:
    given, arrow, result = equation.replace(" ", "").partition("->")
    terms = [_spelt_out(term, each.ndim) for term, each in zip(given.split(","), operands, strict=True)]
    if any([term.count(label) > 1 for term in terms for label in term]):
        raise StepError("einsum's diagonals cannot be traced. Use diagonal")
    used = "".join(terms)
    if not arrow:
        result = "..." + "".join(sorted([each for each in used if used.count(each) == 1 and each not in _UNNAMED]))
    return terms, result.replace("...", _only(_UNNAMED, used))


def einsum(equation: str, operands: Sequence[Any]) -> Traced:
    tracer = tracer_of(operands)
    terms, result = _labels(equation, operands)
    pairs = list(zip(operands, terms, strict=True))
    of_batch = [term[each.axis] for each, term in pairs if isinstance(each, Traced) and each.axis is not None]
    batch = of_batch[0] if of_batch else "?"
    if any([label != batch or label not in result for label in of_batch]):
        raise mixes_sequences("a product sums over the batch axis, or pairs it with another")

    sizes: dict[str, int] = {}
    factors = []
    for operand, term in pairs:
        x = tracer.lifted(operand, term.find(batch))
        for label, size in zip(term, x.symbol.shape, strict=True):
            is_misfit = label == batch and x.axis is None and size != 1
            if is_misfit or (size != 1 and sizes.get(label, 1) not in (1, size)):
                shapes = " and ".join([str(tuple(each.shape)) for each in operands])
                raise ValueError(f"arrays of shapes {shapes} do not fit in a product")
            sizes[label] = size if size != 1 else sizes.get(label, 1)
        labels = "".join([label for label, size in zip(term, x.symbol.shape, strict=True) if size != 1])
        symbol = tracer.graph.real(x.symbol).reshape(tuple([sizes[label] for label in labels]))
        factors.append(_Factor(symbol, labels, x.varies))

    while len(factors) > 1:
        # The first factor takes a partner with which it shares an axis, so that no outer product comes too early.
        sharing = [
            i for i in range(1, len(factors)) if _only(_only(factors[i].labels, factors[0].labels), result, False)
        ]
        one, other = factors[0], factors.pop(sharing[0] if sharing else 1)
        kept = result + "".join([each.labels for each in factors[1:]])
        one, other = _summed(one, kept + other.labels, sizes), _summed(other, kept + one.labels, sizes)
        factors[0] = _multiplied(one, other, kept, sizes)
    last = _summed(factors[0], result, sizes)
    found = Traced(tracer, last.arranged(result, sizes), result.index(batch) if of_batch else None, last.varies)
    found = found != 0 if all([kind_of(each) == BOOLEAN for each in operands]) else found
    return operands[0].view_of(found) if len(operands) == 1 and len(result) == len(terms[0]) else found


@memoised
def matmul(left: Any, right: Any) -> Traced:
    of_left, of_right = ("...ik" if left.ndim > 1 else "k"), ("...kj" if right.ndim > 1 else "k")
    if not left.ndim or not right.ndim or left.shape[-1] != right.shape[-2 if right.ndim > 1 else 0]:
        raise ValueError(f"arrays of shapes {tuple(left.shape)} and {tuple(right.shape)} do not fit in a product")
    return einsum(f"{of_left},{of_right}->...{_only('ij', of_left + of_right)}", (left, right))


def tensordot(left: Any, right: Any, axes: Any) -> Traced:
    """`axes` is how many are summed over, or a list of them for each operand."""
    summed = (range(-axes, 0), range(axes)) if isinstance(axes, int) else axes
    of_left, of_right = string.ascii_lowercase[: left.ndim], list(string.ascii_uppercase[: right.ndim])
    for one, other in zip(*[[each] if isinstance(each, int) else each for each in summed], strict=True):
        of_right[other] = of_left[one]
    labels = of_left + "".join(of_right)
    result = "".join([label for label in labels if labels.count(label) == 1])
    return einsum(f"{of_left},{''.join(of_right)}->{result}", (left, right))


@memoised
def linear(input: Any, weight: Any, bias: Any = None) -> Traced:
    if input.shape[-1] != weight.shape[-1]:
        raise ValueError(f"an input of shape {tuple(input.shape)} does not fit a weight of {tuple(weight.shape)}")
    y = einsum("...k,jk->...j" if weight.ndim == 2 else "...k,k->...", (input, weight))
    return y if bias is None else y + bias
