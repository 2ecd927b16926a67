"""Calls the body of a user's loop on traced arrays, and describes it as text."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from . import dynamo
from .errors import CAUGHT, explained, return_line
from .graph import Graph, Node, Shape, as_text, broadcast_shapes, from_text, is_compiling
from .traced import CUSTOM_GRADIENT, KINDS, StepError, Traced, Tracer, kind_of, mixes_sequences, tracer_of
from .units import REMEMBERED_STEPS

_rehearsed: set[tuple[Any, str]] = set()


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


Part = tuple[Shape, str]  # of the state: its shape for one sequence, and its kind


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
    found, new_parts = _traced(step, given, parts)
    while new_parts != parts:  # a state of zeros may start smaller than it goes on, or as integers
        parts = new_parts
        found, new_parts = _traced(step, given, parts)
    if is_compiling():
        return found
    key = getattr(step, "__code__", type(step)), found.text
    if key not in _rehearsed or _is_jit_tracing():
        _rehearse(step, given, parts, found)
        if len(_rehearsed) > REMEMBERED_STEPS:
            _rehearsed.clear()
        _rehearsed.add(key)
    return found


def _is_jit_tracing() -> bool:
    """`torch.jit.trace` calls a model twice, and fails unless both calls do the same, rehearsal included."""
    return "torch" in sys.modules and sys.modules["torch"].jit.is_tracing()


def _traced(step: Callable[..., Any], given: Given, parts: list[Part], copies: Any = None) -> tuple[Trace, list[Part]]:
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
    return Trace(text, states, inputs, tracer.closed_over, output, new_state, tracer.changed), new_parts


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
    return Watching(tracer)


def _rehearse(step: Callable[..., Any], given: Given, parts: list[Part], first: Trace) -> None:
    """One trace stands for every step, so a second must agree with it. This is done once for each new step."""
    # torch tells which tensors change in place. Of NumPy's and CuPy's arrays, any that the step uses may.
    is_torch = hasattr(given.like, "requires_grad")
    if is_torch:
        copies = [(each, each.detach().clone()) for each in first.changed]
    else:
        copies = [(each, each.copy()) for each in leaves(first[1:4]) if not _is_argument(each, given)]
    with _refusing_custom_gradients():
        second, _ = _traced(step, given, parts, None if is_torch else copies)
    if not all(_have_equal_values(*pair) for pair in copies):
        raise TypeError(
            f"{return_line(step)}: it changes in place an array that it closes over, or has already used. Write "
            "`a = a + b` for `a += b`, and keep what must last in the state"
        )
    arrays = zip(leaves(first[1:4]), leaves(second[1:4]), strict=False)
    if first.text != second.text or not all(_are_equal(*pair) for pair in arrays):
        raise TypeError(
            f"{return_line(step)}: it does something else when it is called again, so it counts steps or draws random "
            "numbers. Keep a counter in the state, and pass random numbers as an input"
        )


def _are_equal(one: Any, other: Any) -> bool:
    """Reading a tensor would make a GPU wait, and torch's random numbers are refused where they are drawn."""
    return one is other or hasattr(one, "requires_grad") or _have_equal_values(one, other)


def _have_equal_values(one: Any, other: Any) -> bool:
    return bool(((one == other) | (one != one)).all())


def _is_argument(array: Any, given: Given) -> bool:
    return any(array is each for each in leaves(given[:3]))


@contextlib.contextmanager
def _refusing_custom_gradients() -> Iterator[None]:
    """torch has no hook for an autograd function, and one that hands back its argument leaves no other trace."""

    def watch(frame: Any, event: str, _: Any) -> None:
        is_apply = event == "call" and frame.f_code.co_qualname == "Function.apply"
        if is_apply and tracer_of(frame.f_locals.get("args", ())) is not None:
            raise StepError(CUSTOM_GRADIENT)

    is_free = sys.getprofile() is None
    if is_free:
        sys.setprofile(watch)
    try:
        yield
    finally:
        if is_free:
            sys.setprofile(None)


@functools.lru_cache(REMEMBERED_STEPS)
def load(text: str) -> Step:
    """Its graph is shared, so add nothing to it."""
    nodes, initial_shapes, updates, outputs, inputs = from_text(text)
    graph = Graph(Node(*node) for node in nodes)
    states = sorted((node.value, i) for i, node in enumerate(graph.nodes) if node.operation == "state")
    return Step(graph, initial_shapes, tuple(i for _, i in states), updates, outputs, inputs)
