"""Any step runs in a general loop, whose kernel is written for it. The backward pass is another such loop.

Backward reads the state before each step. A vector's is stored, with its products and sums. A matrix leaves a
checkpoint every `SPAN` steps, and the backward loop makes the states of one span again.
"""

import math
from collections.abc import Sequence
from typing import Any

from ...._core.checks import SPARE, Spec
from ...._steps.derivatives import Derivation, is_steep
from ...._steps.graph import REDUCTIONS, VIEWS, Graph, Node, Symbol
from ..lanes import Lanes
from ..program import CONSTANT, PRIVATE, SEQUENCES, STEPS, Extent, Options, Result, Stage, result, spread
from ..schedule import SPAN, Loop
from .recurrence import Form, Known, Recurrence

LANE_SIZES = 64, 2048  # see `Lanes`
CPU_LANE_SIZES = 256, 4096
# A weight's gradient is a library product after the loop, if the weight is this large and has no more heads.
LEAST_WEIGHT, MOST_HEADS = 1024, 16


class LoopStage(Stage):
    """Its operands are the initial state, the inputs, the constants and any checkpoints, each by lanes."""

    def __init__(self, loop: Loop, options: Options, leaves_checkpoints: bool = False) -> None:
        self.loop, self.options, self.leaves_checkpoints = loop, options, leaves_checkpoints

    def result(self, node: Symbol, kind: str, i: int) -> Symbol:
        """A node at each "step", the same as a product's "operand", its "sum" over a sequence, or a "final" state."""
        dtype = self.options.operand if kind == "operand" else self.options.acc_dtype
        found = Result((kind, i), STEPS if kind in ("step", "operand") else SEQUENCES, dtype, kind != "operand")
        return result(node, found, (*self.loop.lanes, *self.loop.nodes[i].shape))

    def private_spec(self, key: Any, extent: Extent) -> Spec:
        size = sum(self.loop.nodes[i].size for i in self.loop.states)
        return Spec((extent.sequences.chunks(SPAN) + SPARE, math.prod(self.loop.lanes), size), self.options.acc_dtype)

    def run(self, executor: Any, operands: list[Symbol], results: dict[Any, Symbol]) -> None:
        def wanted(kind: str) -> tuple[int, ...]:
            return tuple(key[1] for key in results if key[0] == kind)

        checkpoints = operands.pop() if self.loop.remade else results.get(("checkpoints",))
        loop = self.loop._replace(
            outputs=wanted("step") + wanted("operand"), finals=wanted("final"), sums=wanted("sum")
        )
        loop = loop._replace(keeps_checkpoints=("checkpoints",) in results)
        kinds = "step", "operand", "final", "sum"
        targets = [executor.target(results[kind, i]) for kind in kinds for i in wanted(kind)]
        executor.loop(loop, operands, targets, None if checkpoints is None else executor.private(checkpoints))

    def _live_states(self, graph: Graph, cotangents: dict[Any, Symbol]) -> list[tuple[int, int]]:
        """Each old part that some cotangent depends on, with its update."""
        updates = dict(zip(self.loop.states, self.loop.updates, strict=True))
        live = {i for kind, i in cotangents if kind == "final"}
        shown = [i for kind, i in cotangents if kind == "step"]
        while more := updates.keys() & set(graph.reached([*shown, *(updates[i] for i in live)])) - live:
            live |= more
        return [(i, updates[i]) for i in self.loop.states if i in live]

    def gradients(self, node: Symbol, cotangents: dict[Any, Symbol], wanted: list[bool]) -> Sequence[Symbol | None]:
        loop, program, graph = self.loop, node.graph, Graph(self.loop.nodes)
        operand_of = dict(zip((*loop.states, *loop.inputs, *loop.constants), node.operands, strict=True))
        active = [i for i, is_wanted in zip(operand_of, wanted, strict=True) if is_wanted or i in loop.states]
        derivation = Derivation(graph, active)

        def cotangent_of(i: int, kind: str) -> Symbol:
            return graph.add(Node("leaf", (), (kind, i), graph.nodes[i].shape))

        live = self._live_states(graph, cotangents)
        starts, timed = {}, {i: operand_of[i] for i in loop.inputs}
        for i, update in live:
            d_state = cotangent_of(i, "final")
            derivation.seed(update, d_state, d_state != 0 if is_steep(graph, update) else None)
            zeros = spread(program.real(0).broadcast(operand_of[i].shape), SEQUENCES)
            starts[d_state.id] = cotangents.get(("final", i), zeros)
        for kind, i in cotangents:
            if kind == "step":
                derivation.seed(i, cotangent_of(i, kind))
                timed[cotangent_of(i, kind).id] = cotangents[kind, i]
        derivation.run()
        found = {i: gradient for i in active if (gradient := derivation.gradient_of(i)) is not None}
        updates = [found.get(i, graph.real(0).broadcast(graph.nodes[i].shape)).id for i, _ in live]

        constants = {i: operand_of[i] for i in loop.constants}
        lanes = len(loop.lanes)
        for i, each in enumerate(graph.nodes[derivation.forward_nodes :], derivation.forward_nodes):
            if each.operation == "transpose" and each.operands[0] in loop.constants:  # a weight, for its own layout
                order = *range(lanes), *(lanes + axis for axis in each.value)
                constants[i] = constants[each.operands[0]].transpose(order)
        remade = loop.states if self.leaves_checkpoints else ()
        if not remade:
            stored = [i for i in range(derivation.forward_nodes) if self._is_worth_storing(i)]
            timed |= {i: self.result(node, "step", i) for i in (*loop.states, *stored)}
        terms = {i: self._terms(found[i]) for i in loop.constants if i in found}
        roots = [*updates, *(found[i].id for i in found if i in loop.inputs), *(loop.updates if remade else ())]
        roots += [i for own in terms.values() for term in own for i in term]
        read = set(graph.reached(roots, [*timed, *constants]))
        timed, constants = ({i: each[i] for i in each if i in read} for each in (timed, constants))

        back = Loop(tuple(graph.nodes), loop.lanes, tuple(starts), tuple(updates), tuple(timed), tuple(constants))
        stage = LoopStage(
            back._replace(backward=True, remade=remade, remaking=loop.updates if remade else ()), self.options
        )
        checkpoints = [result(node, Result(("checkpoints",), PRIVATE, ""))] if remade else []
        backward = stage.on([*starts.values(), *timed.values(), *constants.values(), *checkpoints])

        gradients = {i: stage.result(backward, "final", cotangent_of(i, "final").id) for i, _ in live}
        gradients |= {i: stage.result(backward, "step", found[i].id) for i in loop.inputs if i in found}
        for i, own in terms.items():
            totals = [stage.total(backward, term).reshape(operand_of[i].shape) for term in own]
            gradients[i] = sum(totals[1:], totals[0])
        return [gradients.get(i) for i in operand_of]

    def _is_worth_storing(self, i: int) -> bool:
        """Threads must wait for each other to make a product or a sum again."""
        node = self.loop.nodes[i]
        is_small = node.size <= sum(self.loop.nodes[state].size for state in self.loop.states)
        return node.operation == "product" or (node.operation in REDUCTIONS and is_small)

    def _terms(self, gradient: Symbol) -> list[tuple[int, ...]]:
        """Those of a constant's gradient: one node to add up, or the two of each `pairs` that can leave the loop."""
        node = gradient.node
        if node.operation == "pairs":
            heads, rows, _ = gradient.operands[0].shape
            is_worth_it = node.size >= heads * LEAST_WEIGHT and heads * math.prod(self.loop.lanes) <= MOST_HEADS
            return [node.operands if rows == 1 and is_worth_it else (gradient.id,)]
        if node.operation == "+" and all(each.node.operation in ("pairs", "+") for each in gradient.operands):
            terms = [term for each in gradient.operands for term in self._terms(each)]
            return terms if all(len(term) == 2 for term in terms) else [(gradient.id,)]
        return [(gradient.id,)]

    def total(self, node: Symbol, term: tuple[int, ...]) -> Symbol:
        if len(term) == 1:
            sums = self.result(node, "sum", term[0])
            return node.graph.add(Node("total", (sums.id,), None, sums.shape))
        factors = (self.result(node, "operand", i) for i in term)
        x, d = (each.reshape((math.prod(each.shape[:-1]), 1, each.shape[-1])) for each in factors)
        return x.pairs(d)


def _inside(recurrence: Recurrence, needed: Sequence[int], later: int) -> tuple[list[int], list[int]]:
    """The nodes that the loop computes, and those that it is given.

    On a GPU, small work leaves it, since it is quicker for all steps at once. But one token is best served by one
    kernel, and a CPU by one pass over its memory.
    """
    graph = recurrence.graph
    is_one_kernel = recurrence.options.target == "cpu" or (recurrence.options.is_token and recurrence.has_matrix)

    def joins(i: int) -> bool:
        node = graph.nodes[i]
        return any(map(graph.is_large, node.operands)) or (is_one_kernel and node.operation != "product")

    def is_computed(i: int) -> bool:
        node = graph.nodes[i]
        if graph.is_literal(i) or node.is_condition or node.operation == "broadcast":
            return True
        is_own = bool(node.operands) and graph.varies(i) and not graph.parts(i)
        source = graph[i]
        while source.node.operation in VIEWS:
            [source] = source.operands
        is_work = source.node.operation not in ("input", "product")
        return is_own and is_work and (graph.is_large(i) or is_one_kernel)

    inside, given = set(recurrence.with_rest(needed, later, joins)), set[int]()
    waiting = [*recurrence.updates, *(operand for i in inside for operand in graph.nodes[i].operands)]
    while waiting:
        if (i := waiting.pop()) not in inside and i not in given:
            (inside if is_computed(i) else given).add(i)
            waiting += graph.nodes[i].operands if i in inside else ()
    return sorted(inside), sorted(given)


def form_of(recurrence: Recurrence, needed: Sequence[int], later: int) -> Form:
    graph, options, states = recurrence.graph, recurrence.options, recurrence.states
    inside, given = _inside(recurrence, needed, later)
    shown = recurrence.shown([i for i in inside if recurrence.depends(i)], needed)
    inputs, constants = [i for i in given if graph.varies(i)], [i for i in given if not graph.varies(i)]
    sizes = CPU_LANE_SIZES if options.target == "cpu" else LANE_SIZES
    lanes = Lanes(graph, inside, states, zip(states, recurrence.updates, strict=True), inputs, sizes)
    lane, ids = lanes.one_lane([*states, *inputs, *constants], [*recurrence.updates, *shown])
    roles: Any = (tuple(ids[i] for i in each) for each in (states, recurrence.updates, inputs, constants))
    stage = LoopStage(Loop(tuple(lane.nodes), lanes.counts, *roles), options, recurrence.is_large)

    def build(program: Graph, known: Known, initial: list[Symbol]) -> list[Symbol]:
        timed = [spread(each, STEPS) for each in graph.copied(inputs, program, known)]
        operands = *initial, *timed, *(spread(each, CONSTANT) for each in graph.copied(constants, program, known))
        node = stage.on([lanes.split(x, i) for x, i in zip(operands, (*states, *inputs, *constants), strict=True)])
        known.update({i: lanes.joined(stage.result(node, "step", ids[i]), i) for i in shown})
        return [lanes.joined(stage.result(node, "final", ids[i]), i) for i in states]

    each = f" for each of {math.prod(lanes.counts)} independent pieces" if lanes.counts else ""
    kept = f" Backward starts from a checkpoint every {SPAN} steps." if recurrence.is_large else ""
    return Form(
        recurrence,
        "sequential",
        f"{recurrence.names.capitalize()} runs step by step, in a general loop{each}.{kept}",
        given,
        build,
    )
