"""Finds the axes along which a graph's values never meet, such as heads, and shares them out as *lanes*.

A lane is a tile of each such axis. The graph with those axes cut down to their tiles then describes one lane.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from ..._steps.graph import REDUCTIONS, Graph, Node, Shape

_Axis = tuple[int, int]  # a node and one of its axes
_MET = -1, 0  # stands for every axis along which values meet


def _long(shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size != 1]


def _carried(node: Node, position: int, shape: Shape) -> dict[int, int]:
    """For each axis of an operand that the node carries over whole, its own."""
    if node.operation == "reshape":
        own = {(math.prod(node.shape[:axis]), node.shape[axis]): axis for axis in _long(node.shape)}
        places = {axis: (math.prod(shape[:axis]), shape[axis]) for axis in _long(shape)}
        return {axis: own[place] for axis, place in places.items() if place in own}
    if node.operation == "transpose":
        return {axis: node.value.index(axis) for axis in _long(shape)}
    if node.operation in ("product", "pairs"):
        return {axis: axis for axis in _long(shape[: 2 if (node.operation, position) == ("product", 0) else 1])}
    moved = (
        node.value if node.operation in REDUCTIONS else (node.value,) if node.operation in ("concat", "flip") else ()
    )
    moved = node.value[:1] if node.operation == "slice" else moved
    return {axis: axis + len(node.shape) - len(shape) for axis in _long(shape) if axis not in moved}


class Lanes:
    """Each of the `spanning` nodes has all the lanes' axes. `alike` nodes have the same ones, in the same order.

    A lane keeps about `sizes[0]` values of each, or `sizes[1]` if other lanes would have to read a `timed` node too.
    """

    def __init__(
        self, graph: Graph, inside: Iterable[int], spanning: Sequence[int], alike: Iterable[tuple[int, int]],
        timed: Sequence[int], sizes: tuple[int, int],
    ) -> None:  # fmt: skip
        self.graph = graph
        self._parents: dict[_Axis, _Axis] = {}
        inside = list(inside)
        for i in inside:
            self._connect(i)
        for pair in alike:
            for axes in zip(*([(i, axis) for axis in _long(graph.nodes[i].shape)] for i in pair), strict=True):
                self._join(*axes)
        operands = [operand for i in inside for operand in graph.nodes[i].operands]
        for i in {*inside, *timed, *operands}:
            classes = [self._class((i, axis)) for axis in _long(graph.nodes[i].shape)]
            for twice in {each for each in classes if classes.count(each) > 1}:
                self._join(twice, _MET)

        self._tiles: dict[_Axis, int] = {}
        self.counts: Shape = ()
        for own, axis in self._axes(spanning[0]).items():
            if own != self._class(_MET) and all(own in self._axes(i) for i in spanning):
                length = graph.nodes[spanning[0]].shape[axis]
                rest = max(math.prod(self.shape(i)) for i in (*spanning, *timed) if own in self._axes(i)) // max(
                    length, 1
                )
                wanted = sizes[0 if all(own in self._axes(i) for i in timed) else 1]
                tile = _tile(length, -(-wanted // max(rest, 1)), in_vectors=rest == 1)
                if tile < length:
                    self._tiles[own] = tile
                    self.counts += (length // tile,)

    def _class(self, axis: _Axis) -> _Axis:
        while (parent := self._parents.get(axis, axis)) != axis:
            self._parents[axis] = self._parents.get(parent, parent)
            axis = parent
        return axis

    def _join(self, one: _Axis, other: _Axis) -> None:
        self._parents[self._class(one)] = self._class(other)

    def _connect(self, i: int) -> None:
        node = self.graph.nodes[i]
        reached: set[int] = set()
        for position, operand in enumerate(node.operands):
            shape = self.graph.nodes[operand].shape
            carried = _carried(node, position, shape)
            reached.update(carried.values())
            for axis in _long(shape):
                self._join((operand, axis), (i, carried[axis]) if axis in carried else _MET)
        if node.operation not in ("broadcast", "state"):
            for axis in set(_long(node.shape)) - reached:
                self._join((i, axis), _MET)

    def _axes(self, i: int) -> dict[_Axis, int]:
        return {self._class((i, axis)): axis for axis in _long(self.graph.nodes[i].shape)}

    def _cuts(self, i: int) -> list[int | None]:
        """For each of the lanes' axes, the node's."""
        axes = self._axes(i)
        return [axes.get(own) for own in self._tiles]

    def shape(self, i: int) -> Shape:
        """In one lane."""
        tiles = dict(zip(self._cuts(i), self._tiles.values(), strict=True))
        return tuple(tiles.get(axis, size) for axis, size in enumerate(self.graph.nodes[i].shape))

    def _arrangement(self, i: int) -> tuple[Shape, Shape]:
        """The node's shape with each axis as two, and the order that puts the lanes' first."""
        pairs = zip(self.graph.nodes[i].shape, self.shape(i), strict=True)
        doubled = tuple(each for size, tile in pairs for each in (size // max(tile, 1) if size else 1, tile))
        first = [2 * axis for axis in self._cuts(i) if axis is not None]
        return doubled, (*first, *(axis for axis in range(len(doubled)) if axis not in first))

    def split(self, x: Any, i: int) -> Any:
        """An array of that node's shape as (*lanes, *one lane's shape). It repeats along those that it lacks."""
        doubled, order = self._arrangement(i)
        counts = [1 if axis is None else count for axis, count in zip(self._cuts(i), self.counts, strict=True)]
        by_lane = x.reshape(doubled).transpose(order).reshape((*counts, *self.shape(i)))
        return by_lane.broadcast((*self.counts, *self.shape(i)))

    def joined(self, x: Any, i: int) -> Any:
        """The reverse, for a node that has all the lanes' axes."""
        doubled, order = self._arrangement(i)
        back = tuple(order.index(axis) for axis in range(len(order)))
        return x.reshape(tuple(doubled[axis] for axis in order)).transpose(back).reshape(self.graph.nodes[i].shape)

    def one_lane(self, given: Sequence[int], roots: Sequence[int]) -> tuple[Graph, dict[int, int]]:
        """A graph whose first nodes are the `given` ones, and where each node went."""
        nodes = [Node("leaf", (), j, self.shape(i)) for j, i in enumerate(given)]
        ids = {i: j for j, i in enumerate(given)}
        for i in self.graph.reached(roots, given):
            if i not in ids:
                node, ids[i] = self.graph.nodes[i], len(nodes)
                nodes.append(node._replace(operands=tuple(ids[each] for each in node.operands), shape=self.shape(i)))
        return Graph(nodes), ids


def _tile(length: int, least: int, in_vectors: bool) -> int:
    """The smallest divisor from `least` up. Along the innermost axis it keeps a length's vectors of eight whole."""
    step = math.gcd(length, 8) if in_vectors and least > 1 else 1
    return next((tile for tile in range(step, length, step) if tile >= least and length % tile == 0), length)
