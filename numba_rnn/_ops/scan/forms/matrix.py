"""A step that is linear in a matrix runs on the chunked kernels of the delta rule and of linear attention.

    h = decay * h + sum over r of outer(write[r], value[r] - erase[r] @ h);    output = f(query @ h, ...)

Those kernels decay, write and read once a step. So a step with more becomes several *sub-steps*. The cheapest rule that
serves them all is chosen: one that erases nothing, the delta rule, or one with erase keys of their own.
"""

import itertools
from collections.abc import Sequence

from ...._algorithms.chunked.problem import MOST_VALUES
from ...._cuda.tiles.indices import ceil_div
from ...._cuda.tiles.operands import VECTOR
from ...._steps.graph import Graph, Symbol, squeezed
from ...linear_attention import contract
from .algebra import VALUE
from .ops import OpStage
from .recurrence import Form, Known, Obstacle, Recurrence
from .rule import Rule
from .substeps import Analysis, analyses


def form_of(recurrence: Recurrence, needed: Sequence[int], as_column: bool = False) -> Form:
    """`as_column` takes a vector for a matrix with one column."""
    shape = squeezed(recurrence.graph.nodes[recurrence.states[0]].shape)
    if len(shape) < (1 if as_column else 2) or 0 in shape:
        raise Obstacle("its state is no matrix")
    if len(recurrence.states) > 1:
        raise Obstacle("the matrix and other parts of the state feed each other")
    attempts = list(analyses(recurrence, needed, as_column))
    found = [each for each in attempts if isinstance(each, Analysis) and any(s.key is not None for s in each.substeps)]
    obstacles = [each for each in attempts if isinstance(each, Obstacle)]
    if not found:
        telling = [each for each in obstacles if "columns" not in str(each)]
        raise (telling or obstacles or [Obstacle("nothing is written to the matrix")])[0]
    analysis = min(found, key=lambda each: len(each.substeps))
    if not (as_column or recurrence.has_matrix or analysis.reads):
        raise Obstacle("its state is no matrix")
    return _form(recurrence, [Rule(recurrence, analysis)])


def side_by_side(one: Form, other: Form, both: Recurrence) -> Form | None:
    """Matrices that differ only in their values, as one and its normaliser do, run as the columns of one matrix."""
    if not (one.rules and other.rules) or any(map(one.recurrence.depends, other.needs)):
        return None
    rules = sorted([*one.rules, *other.rules], key=lambda rule: rule.recurrence.parts)
    is_alike = len({rule.all_but_values() for rule in rules}) == 1
    return _form(both, rules) if is_alike and _in_vectors(sum(rule.values for rule in rules)) <= MOST_VALUES else None


def _in_vectors(values: int) -> int:
    return ceil_div(values, VECTOR) * VECTOR


def _form(recurrence: Recurrence, rules: list[Rule]) -> Form:
    """The widest matrix comes first among the columns, so that its rows stay aligned."""
    graph, first = recurrence.graph, rules[0]
    order = sorted(rules, key=lambda rule: -rule.values)
    starts = list(itertools.accumulate((rule.values for rule in order), initial=0))
    spare = _in_vectors(starts[-1]) - starts[-1] if rules[1:] else 0

    def joined(parts: list[Symbol]) -> Symbol:
        zeros = parts[0].graph.real(0).broadcast((*parts[0].shape[:2], spare))
        return parts[0].graph.concat([*parts, zeros], 2)

    def columns(x: Symbol, rule: Rule) -> Symbol:
        start = starts[order.index(rule)]
        return x.slice(2, start, start + rule.values)

    arguments = first.arguments | dict(v=joined([rule.arguments["v"] for rule in order]))

    def build(program: Graph, known: Known, initial: list[Symbol]) -> list[Symbol]:
        given = dict(zip(arguments, graph.copied([x.id for x in arguments.values()], program, known), strict=True))
        given["initial_state"] = joined([rule.keys_down(initial[rules.index(rule)]) for rule in order])
        slots = {name: first.slot(name, x.shape) for name, x in given.items()}
        outputs = first.slot("v", given["v"].shape), slots["initial_state"]._replace(any_dtype=False)
        names, substeps = contract.Inputs._fields, len(first.analysis.substeps)
        stage = OpStage(contract.LINEAR_ATTENTION, first.settings, [*map(slots.get, names)], outputs, substeps)
        found, final = stage.results([*map(given.get, names)])
        for rule in order[::-1]:
            for read in rule.analysis.reads:
                known[read.id] = rule.value_of(read, columns(found, rule), known)
        return [rule.as_given(columns(final, rule)) for rule in rules]

    factors = [factor.id for rule in rules for term in rule.terms for factor in term.on(None, VALUE)]
    description = first.description(recurrence.names, starts[-1])
    needs = [x.id for x in arguments.values()] + factors
    return Form(recurrence, "chunked", description, needs, build, first.obstacle, tuple(rules))
