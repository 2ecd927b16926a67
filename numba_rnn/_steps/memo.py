"""A step is traced at every call, since its Python may do anything. The long formulas that it calls are memoised.

Such a formula depends only on the graph so far, and on what the tracer reads of each operand. It adds some nodes, may
close over some of its operands, and returns new arrays.
"""

import functools
import operator
from typing import Any, NamedTuple

from .graph import Node, Symbol, is_compiling
from .traced import INTEGER, Function, Traced, Tracer, is_array, kind_of, tracer_of
from .units import REMEMBERED_STEPS


class _Effect(NamedTuple):
    nodes: list[Node]
    closed_over: list[int]  # by their places among the operands that are arrays
    results: list[tuple[int, int | None, bool, bool]]  # each one's node and batch axis; whether it varies, or is whole


_effects: dict[Any, _Effect] = {}


def _place(array: Any, arrays: list[Any]) -> int | None:
    return next((i for i, each in enumerate(arrays) if each is array), None)


def _described(value: Any, tracer: Tracer, arrays: list[Any]) -> Any:
    """All that a formula reads of an operand. It adds those that are real arrays to `arrays`."""
    if isinstance(value, Traced):
        tracer.lifted(value)  # which refuses one that may not be used
        return value.symbol.id, value.axis, value.varies, value.kind
    if isinstance(value, (tuple, list)):
        return tuple([_described(each, tracer, arrays) for each in value])
    if not is_array(value):
        return repr(value)
    arrays.append(value)
    known = arrays, tracer.closed_over, tracer.never_negative, tracer.identities
    return (
        tuple(map(operator.index, value.shape)),
        kind_of(value),
        *[_place(value, each) if each else None for each in known],
    )


def _is_plain(tracer: Tracer) -> bool:
    """A symbolic batch cannot be a key, and a rehearsal wants to see each array that is used."""
    return tracer.like is not None and type(tracer.batch) is int and tracer.copies is None


def memoised(formula: Function) -> Function:
    """For one that returns no view of an operand, and changes none."""

    @functools.wraps(formula)
    def call(*operands: Any, **keywords: Any) -> Any:
        tracer = tracer_of(operands)
        if is_compiling() or tracer is None or not _is_plain(tracer):
            return formula(*operands, **keywords)
        graph, arrays = tracer.graph, list[Any]()
        given = _described([*operands, *keywords.values()], tracer, arrays)
        key = formula, tuple(keywords), given, tracer.batch, tracer.like.dtype, graph.key()
        if effect := _effects.get(key):
            graph.extend(effect.nodes)
            tracer.closed_over += [arrays[i] for i in effect.closed_over]
            made = [
                Traced(tracer, Symbol(graph, i), axis, varies, is_integer=is_whole)
                for i, axis, varies, is_whole in effect.results
            ]
            return tuple(made) if made[1:] else made[0]

        nodes, closed_over, fixed = len(graph.nodes), len(tracer.closed_over), len(tracer.for_each_sequence)
        result = formula(*operands, **keywords)
        places: list[Any] = [_place(each, arrays) for each in tracer.closed_over[closed_over:]]
        if None not in places and len(tracer.for_each_sequence) == fixed:  # it has made no array of its own
            if len(_effects) > 16 * REMEMBERED_STEPS:
                _effects.clear()
            results = result if isinstance(result, tuple) else [result]
            described = [(each.symbol.id, each.axis, each.varies, each.kind == INTEGER) for each in results]
            _effects[key] = _Effect(graph.nodes[nodes:], places, described)
        return result

    return call
