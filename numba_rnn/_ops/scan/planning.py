"""Turns a step into a program: finds the parts of the state that feed each other, and gives each group a *form*.

Groups run one after another, each over the whole sequence. So a stacked cell is two loops with one large product
between them, and the stabiliser of an mLSTM is known before its matrix starts.
"""

import functools
import itertools
import operator
from collections.abc import Callable

from ..._steps.graph import Graph, Node, Symbol
from ..._steps.tracing import Step, load
from ..._steps.units import REMEMBERED_STEPS
from .forms import cell, linear, loop, matrix
from .forms.recurrence import Form, Obstacle, Recurrence, StepGraph
from .program import CONSTANT, SEQUENCES, STEPS, Options, Program, ProgramGraph, spread

ALGORITHMS = "auto", "sequential", "parallel", "chunked"


def _without_joined_operands(product: Symbol) -> Symbol:
    """`cat([x, h]) @ W` is `x @ W[:n] + h @ W[n:]`, of which the first can leave the loop."""
    x, weight = product.operands
    joined = x.operands[0] if x.node.operation == "reshape" else x
    heads, rows, depth = x.shape
    if joined.node.operation != "concat" or joined.shape[joined.node.value :] != (depth,):
        return product
    ends = list(itertools.accumulate((part.shape[-1] for part in joined.operands), initial=0))
    terms = [
        part.reshape((heads, rows, stop - start)).product(weight.slice(1, start, stop))
        for part, (start, stop) in zip(joined.operands, itertools.pairwise(ends), strict=True)
    ]
    return functools.reduce(operator.add, terms)


def _without_masked_operands(product: Symbol) -> Symbol:
    """`(h * mask) @ W` is `mask * (h @ W)` if the mask is one number. A reset then leaves the state as the operand."""
    x, weight = product.operands
    masked = x.operands[0] if x.node.operation == "reshape" else x
    operands = masked.operands
    states = [each for each in operands if each.node.operation == "state" and each.node.size == x.node.size]
    others = [each for each in operands if each.node.size == 1]
    if len(states) != 1 or len(others) != len(operands) - 1:
        return product
    is_zero = any(each.node.operation == "number" and each.node.value == 0 for each in others)
    if masked.node.operation != "*" and not (masked.node.operation == "where" and is_zero):
        return product
    plain = states[0].reshape(x.shape).product(weight)
    return x.graph.apply(
        masked.node.operation, *(plain if each is states[0] else each.reshape(()) for each in operands)
    )


def _rewritten(step: Step) -> tuple[StepGraph, Step]:
    graph = StepGraph()
    new: dict[int, Symbol] = {}
    for i, node in enumerate(step.graph.nodes):
        new[i] = graph.like(node, [new[each] for each in node.operands])
        for rewrite in (_without_joined_operands, _without_masked_operands):
            new[i] = rewrite(new[i]) if new[i].node.operation == "product" else new[i]
    states, updates, outputs = (tuple(new[i].id for i in ids) for ids in step[2:5])
    given = [node.size for node in graph.nodes if node.operation == "input"]
    graph.largest_row = max(given + [graph.nodes[i].size for i in outputs], default=0)
    return graph, step._replace(graph=graph, states=states, updates=updates, outputs=outputs)


def _groups(graph: StepGraph, step: Step) -> list[int]:
    """Sets of parts, as bits, that depend on each other. Each comes after those that feed it, and small ones first."""
    feeding = [graph.parts(update) | 1 << j for j, update in enumerate(step.updates)]
    for k in range(len(feeding)):
        feeding = [each | feeding[k] if each >> k & 1 else each for each in feeding]
    waiting = {sum(1 << k for k, other in enumerate(feeding) if other == each): each for each in feeding}
    order, done = [], 0
    while waiting:
        ready = [group for group, needed in waiting.items() if not needed & ~(done | group)]
        group = min(ready, key=lambda each: (graph.nodes[step.states[each.bit_length() - 1]].size, each))
        order.append(group)
        done |= group
        del waiting[group]
    return order


def _recurrence(graph: StepGraph, step: Step, group: int, options: Options) -> Recurrence:
    parts = [j for j in range(len(step.states)) if group >> j & 1]
    return Recurrence(graph, parts, [step.states[j] for j in parts], [step.updates[j] for j in parts], options)


def _attempt(find: Callable[..., Form], *arguments: object) -> Form | Obstacle:
    try:
        return find(*arguments)
    except Obstacle as obstacle:
        return obstacle.kept()


def _quick_forms(groups: list[Recurrence], step: Step, options: Options) -> tuple[list[Form | None], list[str]]:
    """For each group, a form that is not sequential if it gets one; and what stands in the way of the others."""
    algorithm = options.algorithm

    def in_chunks(group: Recurrence, as_column: bool = False) -> Form | Obstacle:
        others = [update for j, update in enumerate(step.updates) if j not in group.parts]
        return _attempt(matrix.form_of, group, [*step.outputs, *others], as_column)

    chunked = [in_chunks(group) for group in groups]
    parallel = [_attempt(linear.form_of, group) for group in groups]
    has_chunks = any(isinstance(each, Form) for each in chunked)
    if algorithm in ("chunked", "parallel"):
        tried = chunked if algorithm == "chunked" else parallel
        matrices = [i for i, group in enumerate(groups) if group.is_large or (group.has_matrix and not has_chunks)]
        needed = (
            (matrices or [-1] * (bool(groups) and not has_chunks)) if algorithm == "chunked" else range(len(groups))
        )
        for obstacle in (tried[i] for i in needed if isinstance(tried[i], Obstacle)):
            raise ValueError(f"algorithm is {algorithm!r}, but {obstacle}; expected 'sequential' or 'auto'")

    forms: list[Form | None] = []
    notes = []
    for group, by_chunks, by_time in zip(groups, chunked, parallel, strict=True):
        is_stepwise = algorithm == "sequential" or (algorithm == "auto" and options.is_token)
        is_narrow = group.size < options.few_units or (has_chunks and options.target != "cpu")
        if has_chunks and isinstance(by_chunks, Obstacle) and not group.has_matrix:  # such as a normaliser
            column = in_chunks(group, as_column=True)
            by_chunks = column if isinstance(column, Form) else by_chunks
        if is_stepwise:
            forms.append(None)
        elif isinstance(by_chunks, Form) and algorithm != "parallel" and not by_chunks.obstacle:
            forms.append(by_chunks)
        elif isinstance(by_time, Form) and (algorithm == "parallel" or (is_narrow and not group.is_large)):
            forms.append(by_time)
        else:
            forms.append(None)
            if group.has_matrix:
                notes.append(f"It does not run in chunks, since {getattr(by_chunks, 'obstacle', by_chunks)}.")
            elif isinstance(by_time, Obstacle):
                notes.append(f"It is not parallel over time, since {by_time}.")
    return forms, notes


def _merged(groups: list[Recurrence], forms: list[Form | None], step: Step) -> list[Recurrence | Form]:
    """Sequential groups share one loop, unless one multiplies a state by a weight and so may get a tuned one.

    Matrices share one stage where they can.
    """

    def needs_own_loop(group: Recurrence, last: Recurrence) -> bool:
        return last.has_weight or group.multiplies(last.mask)

    def both(one: Recurrence, other: Recurrence) -> Recurrence:
        return _recurrence(one.graph, step, one.mask | other.mask, one.options)

    merged: list[Recurrence | Form] = []
    for group, form in zip(groups, forms, strict=True):
        last = merged[-1] if merged else None
        joined = form and isinstance(last, Form) and matrix.side_by_side(last, form, both(last.recurrence, group))
        if form is None and isinstance(last, Recurrence) and not (group.has_weight and needs_own_loop(group, last)):
            merged[-1] = both(last, group)
        elif joined:
            merged[-1] = joined
        else:
            merged.append(form or group)
    return merged


@functools.lru_cache(REMEMBERED_STEPS)
def program_of(options: Options) -> Program:
    graph, step = _rewritten(load(options.step))
    groups = [_recurrence(graph, step, group, options) for group in _groups(graph, step)]
    forms, notes = _quick_forms(groups, step, options)
    merged = _merged(groups, forms, step)

    # From the last to the first, since a loop gives only what later ones need.
    chosen: list[Form] = []
    needed, later = list(step.outputs), 0
    for each in reversed(merged):
        if isinstance(each, Recurrence):
            tuned = _attempt(cell.form_of, each, needed, later)
            if isinstance(tuned, Obstacle) and each.has_weight:
                notes.append(f"It does not fit the quicker loop of a cell, since {tuned}.")
            each = tuned if isinstance(tuned, Form) else loop.form_of(each, needed, later)
        chosen.insert(0, each)
        needed += each.needs
        later |= each.recurrence.mask
    return _program(graph, step, chosen, tuple(dict.fromkeys([each.description for each in chosen] + notes)))


def _program(graph: Graph, step: Step, forms: list[Form], notes: tuple[str, ...]) -> Program:
    program = ProgramGraph()
    parts = len(step.states)

    def given(j: int, domain: int, shape: tuple[int, ...]) -> Symbol:
        return program.add(Node("given", (), (j, domain), shape))

    initial = [given(j, SEQUENCES, shape) for j, shape in enumerate(step.initial_shapes)]
    first = dict(input=(parts, STEPS), parameter=(parts + step.inputs, CONSTANT))
    known = {
        i: given(first[node.operation][0] + node.value, first[node.operation][1], node.shape)
        for i, node in enumerate(graph.nodes)
        if node.operation in first
    }

    finals: dict[int, Symbol] = {}
    for form in forms:
        own = form.recurrence
        starts = [initial[j].broadcast(graph.nodes[i].shape) for j, i in zip(own.parts, own.states, strict=True)]
        finals.update(zip(own.parts, form.build(program, known, starts), strict=True))
    outputs = [spread(each, STEPS) for each in graph.copied(step.outputs, program, known)]
    results = tuple(each.id for each in (*outputs, *(finals[j] for j in range(parts))))
    inputs = sorted((node.value[0], i) for i, node in enumerate(program.nodes) if node.operation == "given")
    algorithm = max((form.algorithm for form in forms), key=ALGORITHMS.index, default="parallel")
    return Program(program, tuple(i for _, i in inputs), results, algorithm, notes)
