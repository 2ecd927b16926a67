"""Fills arrays with nodes that have no state, in as few kernels as their shapes allow."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...._algorithms.sums import add_groups
from ...._core.sequences import Sequences
from ...._cuda.language import WARP
from ...._cuda.language.views import in_vectors
from ...._cuda.tiles.indices import ceil_div
from ...._steps.graph import VIEWS, Symbol, squeezed
from ..execution import Executor, Job
from ..lanes import Lanes
from ..program import STEPS
from ..schedule import Loop
from ..strided import NeedsCopy, Strided
from .kernels import general_kernel, writer_of
from .map_writer import VECTOR
from .team_writer import Variant

LANE_SIZES = WARP * VECTOR, WARP * VECTOR
SHORTEST_SPAN = 4  # steps of a team
RESIDENT_THREADS = 1024  # of a multiprocessor, at a guess
SUBTOTALS = 32  # a total is added up in two rounds, with this many between them


class _Piece(NamedTuple):
    source: Symbol
    target: Strided
    domain: int
    is_total: bool


def _pieces(piece: _Piece) -> list[_Piece]:
    """What only moves values moves the target instead. So the parts of a `concat` go straight to their places."""
    x, target = piece[:2]
    node = x.node
    if node.operation == "spread":
        return _pieces(piece._replace(source=x.operands[0]))
    if node.operation == "concat":
        ends = [sum(each.shape[node.value] for each in x.operands[:n]) for n in range(len(node.operands) + 1)]
        parts = zip(x.operands, ends, ends[1:], strict=False)
        return [
            each
            for part, *cut in parts
            for each in _pieces(piece._replace(source=part, target=target.slice(node.value, *cut)))
        ]
    if node.operation in ("reshape", "transpose"):
        try:
            return _pieces(piece._replace(source=x.operands[0], target=target.unviewed(node, x.operands[0].shape)))
        except NeedsCopy:
            pass
    return [piece]


def _given(executor: Executor, roots: Sequence[int]) -> dict[int, Strided]:
    """The nodes that are read from arrays. A broadcast is left to the kernel, which then loads each value once."""
    graph, found, seen, waiting = executor.graph, {}, set(), list(roots)
    while waiting:
        if (i := waiting.pop()) not in seen:
            seen.add(i)
            source = graph[i]
            while source.node.operation in VIEWS and source.node.operation != "broadcast":
                [source] = source.operands
            view = None if source.node.operation in ("broadcast", "spread") else executor.view_of(graph[i])
            if view:
                found[i] = view
            else:
                waiting += graph.nodes[i].operands
    return dict(sorted(found.items()))


def _together(executor: Executor, pieces: Sequence[_Piece]) -> list[list[_Piece]]:
    """Pieces share a kernel if they have the same shape, or share work."""
    graph = executor.graph
    groups: list[tuple[set[Any], list[_Piece]]] = []
    for piece in pieces:
        reached = graph.reached([piece.source.id], _given(executor, [piece.source.id]))
        shared = [i for i in reached if graph.domain(i) == piece.domain and graph.nodes[i].size > 1]
        marks = {(piece.domain, mark) for mark in (squeezed(piece.source.shape), *shared)}
        joined = [group for group in groups if group[0] & marks]
        groups = [group for group in groups if not group[0] & marks]
        groups.append(
            (marks.union(*(each for each, _ in joined)), [own for _, each in joined for own in each] + [piece])
        )
    return [group for _, group in groups]


def fill(executor: Executor, jobs: Sequence[Job]) -> None:
    pieces, totals = list[_Piece](), list[_Piece]()
    for y, target in jobs:
        is_total = y.node.operation == "total" and target is executor.target(y)  # any other array gets a copy
        source = y.operands[0] if is_total else y
        if y.node.size and (is_total or math.prod(target.sizes)):
            own = _Piece(source, target, executor.graph.domain(source.id), is_total)
            (totals if is_total else pieces).extend(_pieces(own))
    for group in _together(executor, pieces + totals):
        _launch(executor, sorted(group, key=lambda piece: piece.is_total))


def _launch(executor: Executor, pieces: list[_Piece]) -> None:
    device, graph, acc_dtype, domain = executor.device, executor.graph, executor.options.acc_dtype, pieces[0].domain
    roots = [piece.source.id for piece in pieces]
    given = _given(executor, roots)
    inside = [i for i in graph.reached(roots, given) if i not in given]
    by_shape = {squeezed(graph.nodes[i].shape): i for i in roots}
    alike = [(i, by_shape[squeezed(graph.nodes[i].shape)]) for i in roots]
    lanes = Lanes(graph, inside, roots, alike, list(given), LANE_SIZES)
    lane, ids = lanes.one_lane(list(given), roots)
    nodes = tuple(
        node._replace(operation="reshape", value=None) if node.operation == "spread" else node for node in lane.nodes
    )
    outputs, sums = (
        tuple(ids[piece.source.id] for piece in pieces if piece.is_total == each) for each in (False, True)
    )
    loop, _ = Loop(nodes, lanes.counts, (), (), tuple(range(len(given))), (), outputs, (), sums).in_sums()

    leading = executor.extent.of(domain)
    sequences = (
        executor.extent.sequences._replace(reverse=False) if domain == STEPS else Sequences(*leading, None, None)
    )
    writer = writer_of(Variant(loop, acc_dtype, device.shared_bytes // 2))
    count = math.prod(lanes.counts)
    # Each team leaves its own sums, and may need memory of its own. Then there are no more than fill the card.
    teams = max(device.multiprocessors * RESIDENT_THREADS // writer.threads // count, 1)
    span = max(ceil_div(math.prod(leading), teams), 1)
    span = span if sums or writer.ends["g"] else min(span, SHORTEST_SPAN)
    chunks = sequences.chunks(span)
    rows = chunks if not sums or 0 < chunks <= SUBTOTALS else max(ceil_div(chunks, SUBTOTALS), 1) * SUBTOTALS

    partials = {
        n: device.scratch((rows, piece.source.node.size), acc_dtype) for n, piece in enumerate(pieces) if piece.is_total
    }
    whole = [(view.over(leading), i) for i, view in given.items()]
    for n, piece in enumerate(pieces):
        target = Strided.of(partials[n], 1, piece.source.shape) if piece.is_total else piece.target
        whole.append((target, piece.source.id))
    views = [lanes.split(view, i).squeeze(len(lanes.counts)) for view, i in whole]
    arrays, strides = [*map(executor.plain, views)], tuple(view.fixed_strides for view in views)
    vectors = tuple(next((width for width in (VECTOR, 4, 2) if in_vectors(device, width, each)), 1) for each in arrays)
    blocks = ceil_div(rows * count, writer.teams)
    space = device.scratch((blocks * writer.teams, writer.ends["g"]), acc_dtype)
    variant = Variant(loop, acc_dtype, device.shared_bytes // 2, strides, vectors)
    device.launch(
        general_kernel, variant, blocks, writer.threads * writer.teams // WARP, sequences, space, span, chunks, *arrays
    )
    for n, parts in partials.items():
        _add_rows(executor, pieces[n].target, parts)


def _add_rows(executor: Executor, target: Strided, parts: Any) -> None:
    device, acc_dtype = executor.device, executor.options.acc_dtype
    if parts.shape[0] > SUBTOTALS:
        subtotals = device.scratch((SUBTOTALS, parts.shape[1]), acc_dtype)
        add_groups(device, subtotals, parts, 0, acc_dtype)
        parts = subtotals
    shape = squeezed(target.shape)
    by_entry = Strided.of(parts, 1, shape)
    for first in range(math.prod(shape[:-3])):  # the sums' kernel takes four axes
        views = [target.reshape(shape), by_entry]
        for axis, size in reversed(list(enumerate(shape[:-3]))):
            first, index = divmod(first, size)
            views = [each.slice(axis, index, index + 1) for each in views]
        totals, terms = (executor.plain(each.as_shape((each.sizes[0], *shape[-3:]))) for each in views)
        add_groups(device, totals, terms, 0, acc_dtype)
