"""Calls the body of a user's loop on traced arrays, and describes it as text."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from . import compiled_side_effects, dynamo
from .errors import CAUGHT, explained, return_line
from .graph import Graph, Node, Shape, as_text, broadcast_shapes, from_text, is_compiling
from .traced import KINDS, Traced, Tracer, kind_of, mixes_sequences
from .units import REMEMBERED_STEPS

Part = tuple[Shape, str]  # of the state: its shape for one sequence, and its kind


class Given(NamedTuple):
    """A call's arguments."""

    state: Any  # arrays, in any nest of tuples, lists and dicts
    inputs: tuple[Any, ...]  # each a nest likewise
    parameters: dict[str, Any]  # which the step takes as keywords
    seqs: int
    packed: bool
    like: Any


class Trace(NamedTuple):
    text: str
    states: list[Any]  # these three are the op's arrays. They include what the step closes over.
    inputs: list[Any]
    parameters: list[Any]
    output: Any  # this and the next are nests of each result's kind
    new_state: Any
    changed: list[Any]  # the tensors that the step changes in place, other than traced ones
    parts: list[Part]  # of the new state


class Step(NamedTuple):
    """The given arrays are the nodes "state", "input" and "parameter". The batch axis is the first, with one entry."""

    graph: Graph
    initial_shapes: tuple[tuple[int, ...], ...]  # which may broadcast to the state's
    states: tuple[int, ...]
    updates: tuple[int, ...]
    outputs: tuple[int, ...]
    inputs: int


def leaves(nest: Any) -> list[Any]:
    if isinstance(nest, dict):
        return leaves([nest[key] for key in sorted(nest)])
    if isinstance(nest, (tuple, list)):
        return [leaf for part in nest for leaf in leaves(part)]
    return [] if nest is None else [nest]


def with_leaves(nest: Any, values: Iterator[Any]) -> Any:
    if isinstance(nest, dict):
        found = {key: with_leaves(nest[key], values) for key in sorted(nest)}
        return {key: found[key] for key in nest}
    if isinstance(nest, (tuple, list)):
        parts = [with_leaves(part, values) for part in nest]
        return type(nest)(*parts) if hasattr(nest, "_fields") else parts if isinstance(nest, list) else tuple(parts)
    return None if nest is None else next(values)


def trace(step: Callable[..., Any], given: Given) -> Trace:
    parts = [((1, *part.shape[1:]), kind_of(part)) for part in leaves(given.state)]
    found = trace_once(step, given, parts)
    while found.parts != parts:  # a state of zeros may start smaller than it goes on, or as integers
        parts = found.parts
        found = trace_once(step, given, parts)
    return found


def trace_once(step: Callable[..., Any], given: Given, parts: list[Part], copies: Any = None) -> Trace:
    """`copies` is a list for `Tracer.copies`."""
    graph = Graph()
    tracer = Tracer(graph, given.seqs, given.like)
    states, inputs = leaves(given.state), leaves(given.inputs)
    old = [tracer.given("state", j, states[j], shape, 0, kind) for j, (shape, kind) in enumerate(parts)]
    steps = [tracer.given("input", j, x, (1, *x.shape[2:]), 0) for j, x in enumerate(inputs)]
    named = {name: tracer.lifted(array) for name, array in given.parameters.items()}
    has_steps = any([x.shape[1] != 1 for x in inputs])
    for each in [*named.values(), *[steps[j] for j, x in enumerate(inputs) if has_steps and x.shape[1] == 1]]:
        each.memory.outlasts_step = True
    tracer.copies = copies
    try:
        with _watching(tracer):
            result = step(with_leaves(given.state, iter(old)), *with_leaves(given.inputs, iter(steps)), **named)
    except CAUGHT as error:
        raise explained(error, f"step(state{', x' * len(given.inputs)})") from error
    if is_compiling() and compiled_side_effects.has_counted():
        raise TypeError("The step changes a Python number or a list, so it cannot be compiled. Keep that in the state")
    try:
        outputs, updates = _results(tracer, result, len(states))
        new_parts = [_fitted(j, each, parts[j]) for j, each in enumerate(updates)]
    except (TypeError, ValueError) as error:
        raise (ValueError if isinstance(error, ValueError) else TypeError)(f"{return_line(step)}: {error}") from None

    kinds = iter([each.kind for each in outputs] + [kind for _, kind in new_parts])
    output, new_state = with_leaves(result[0], kinds), with_leaves(result[1], kinds)
    output_ids = [graph.real(each.symbol).id for each in outputs]
    update_ids = [graph.real(each.symbol).broadcast(new_parts[j][0]).id for j, each in enumerate(updates)]
    # What the step closes over for each sequence is an input that broadcasts over time, or if packed a constant state.
    role, first = ("state", len(states)) if given.packed else ("input", len(inputs))
    nodes = [
        (role, (), first + node.value, node.shape) if node.operation == "fixed" else tuple(node) for node in graph.nodes
    ]
    kept = [i for i, node in enumerate(graph.nodes) if node.operation == "fixed" and given.packed]
    initial_shapes = [(1, *[int(size) for size in part.shape[1:]]) for part in states] + [nodes[i][3] for i in kept]
    results = tuple(update_ids + kept), tuple(output_ids)
    fixed = tracer.for_each_sequence
    states, inputs = (states + fixed, inputs) if given.packed else (states, inputs + [each[:, None] for each in fixed])
    text = as_text(tuple(nodes), tuple(initial_shapes), *results, len(inputs))
    return Trace(text, states, inputs, tracer.closed_over, output, new_state, tracer.changed, new_parts)


def _results(tracer: Tracer, result: Any, parts: int) -> tuple[list[Traced], list[Traced]]:
    if not isinstance(result, (tuple, list)) or len(result) != 2:
        found = (
            f"{len(result)} values" if isinstance(result, (tuple, list)) else "None" if result is None else "one value"
        )
        raise ValueError(f"it returns {found}; expected the pair (output, new state), such as `return h, h`")
    if len(leaves(result[1])) != parts:
        raise ValueError(f"its new state has {len(leaves(result[1]))} parts; expected the initial state's {parts}")
    outputs, updates = ([_by_sequence(tracer, each) for each in leaves(nest)] for nest in result)
    return outputs, updates


def _by_sequence(tracer: Tracer, value: Any) -> Traced:
    x = tracer.lifted(value, 0 if getattr(value, "ndim", 0) else None)
    if x.axis not in (None, 0):
        raise mixes_sequences(f"a result of shape {x.shape} does not have the batch as its first axis")
    if x.symbol.shape[:1] != (1,):
        raise ValueError(f"it returns an array of shape {x.shape}; expected a first axis of the batch's {tracer.batch}")
    return x


def _fitted(j: int, update: Traced, part: Part) -> Part:
    new, (old, kind) = update.symbol.shape, part
    if len(new) != len(old) or any([a != b and b != 1 for a, b in zip(new, old, strict=False)]):
        raise ValueError(f"part {j} of its new state is {new[1:]} for each sequence; expected the old one's {old[1:]}")
    return broadcast_shapes(new, old), KINDS[max(KINDS.index(kind), KINDS.index(update.kind))]


def _watching(tracer: Tracer) -> Any:
    if not hasattr(tracer.like, "requires_grad"):
        return contextlib.nullcontext()
    from .on_tensors import Watching

    if is_compiling():
        dynamo.prepare()
        compiled_side_effects.start_watching()
    return Watching(tracer)


@functools.lru_cache(REMEMBERED_STEPS)
def load(text: str) -> Step:
    """Its graph is shared, so add nothing to it."""
    nodes, initial_shapes, updates, outputs, inputs = from_text(text)
    graph = Graph(Node(*node) for node in nodes)
    states = sorted((node.value, i) for i, node in enumerate(graph.nodes) if node.operation == "state")
    return Step(graph, initial_shapes, tuple(i for _, i in states), updates, outputs, inputs)
