"""Views of a program's arrays, which follow a graph's own views without copying."""

import math
from typing import Any, NamedTuple

from ..._steps.graph import Node, Shape, squeezed


class NeedsCopy(Exception):
    """A reshape joins axes that do not lie evenly in memory."""


def _strides_for(new: Shape, shape: Shape, strides: Shape) -> Shape:
    """Each run of old axes that lies evenly can be cut anew."""
    if 0 in new:
        return (0,) * len(new)
    runs: list[list[int]] = []  # each one's size and stride
    for size, stride in zip(shape, strides, strict=True):
        if size != 1 and runs and runs[-1][1] == size * stride:
            runs[-1] = [runs[-1][0] * size, stride]
        elif size != 1:
            runs.append([size, stride])
    found: list[int] = []
    for size in new:
        if size != 1 and runs[0][0] % size:
            raise NeedsCopy
        if size != 1:
            runs[0][0] //= size
        found.append(runs[0][0] * runs[0][1] if runs else found[-1] if found else 0)
        runs = runs[1:] if runs and runs[0][0] == 1 else runs
    return tuple(found)


class Strided(NamedTuple):
    """Two axes of its domain, and then its node's."""

    array: Any
    sizes: Shape
    strides: Shape
    offset: int = 0

    @classmethod
    def of(cls, array: Any, leading: int, shape: Shape) -> "Strided":
        """From an array with that many of the domain's axes. It has the entries of `shape` after them."""
        added = (1,) * (2 - leading)
        sizes, strides = tuple(array.shape), tuple(array.strides)
        whole = cls(
            array, sizes[:leading] + added + sizes[leading:], strides[:leading] + (0,) * len(added) + strides[leading:]
        )
        return whole.reshape(shape)

    @property
    def shape(self) -> Shape:
        return self.sizes[2:]

    def _with(self, shape: Shape, strides: Shape, offset: int = 0) -> "Strided":
        return Strided(self.array, (*self.sizes[:2], *shape), (*self.strides[:2], *strides), self.offset + offset)

    def reshape(self, shape: Shape) -> "Strided":
        return self._with(shape, _strides_for(shape, self.shape, self.strides[2:]))

    def as_shape(self, sizes: Shape) -> "Strided":
        """The domain's axes may change too. An axis of a single entry gets the stride that a dense one has."""
        strides = list(_strides_for(sizes, self.sizes, self.strides))
        for axis in reversed(range(len(sizes))):
            if sizes[axis] == 1 or 0 in sizes:
                strides[axis] = strides[axis + 1] * sizes[axis + 1] if sizes[axis + 1 :] else self.array.itemsize
        return Strided(self.array, sizes, tuple(strides), self.offset)

    def squeeze(self, kept: int = 0) -> "Strided":
        """The axes of one entry, after the first `kept` of its node's."""
        return self.reshape(self.shape[:kept] + squeezed(self.shape[kept:]))

    def transpose(self, axes: Shape) -> "Strided":
        shape, strides = (tuple(each[axis + 2] for axis in axes) for each in (self.sizes, self.strides))
        return self._with(shape, strides)

    def slice(self, axis: int, start: int, stop: int) -> "Strided":
        shape = *self.shape[:axis], stop - start, *self.shape[axis + 1 :]
        return self._with(shape, self.strides[2:], start * self.strides[axis + 2])

    def broadcast(self, shape: Shape) -> "Strided":
        return self.over(self.sizes[:2], shape)

    def over(self, leading: Shape, shape: Shape | None = None) -> "Strided":
        """Broadcast along the domain's axes."""
        sizes = *leading, *(self.shape if shape is None else shape)
        pairs = zip(self.sizes, sizes, self.strides, strict=True)
        return self._replace(sizes=sizes, strides=tuple(stride if old == new else 0 for old, new, stride in pairs))

    def viewed(self, node: Node) -> "Strided":
        if node.operation == "transpose":
            return self.transpose(node.value)
        if node.operation == "slice":
            return self.slice(node.value[0], node.value[1], node.value[1] + node.shape[node.value[0]])
        if node.operation == "flip":
            strides = tuple(-stride if axis == node.value else stride for axis, stride in enumerate(self.strides[2:]))
            return self._with(self.shape, strides, (self.shape[node.value] - 1) * self.strides[node.value + 2])
        return self.reshape(node.shape) if node.operation == "reshape" else self.broadcast(node.shape)

    def unviewed(self, node: Node, shape: Shape) -> "Strided":
        """The reverse of a reshape or a transpose, of an operand of that shape."""
        if node.operation == "reshape":
            return self.reshape(shape)
        return self.transpose(tuple(node.value.index(axis) for axis in range(len(shape))))

    @property
    def has_dense_rows(self) -> bool:
        long = [stride for size, stride in zip(self.shape, self.strides[2:], strict=True) if size != 1]
        return long[-1:] in ([], [self.array.itemsize])

    @property
    def fixed_strides(self) -> Shape:
        """Those of its last axes that another batch or length leaves the same, so that a kernel may have them built in.

        They stay within one step's values, or are those of a dense array.
        """
        step = abs(self.strides[1]) if self.sizes[1] > 1 else 0
        fixed: Shape = ()
        for axis in reversed(range(len(self.shape))):
            size, stride = self.shape[axis], self.strides[axis + 2]
            is_dense = stride == math.prod(self.shape[axis + 1 :]) * self.array.itemsize
            if not (size == 1 or stride == 0 or is_dense or abs(stride) < step):
                break
            fixed = 0 if size == 1 else stride, *fixed
        return fixed

    @property
    def is_dense(self) -> bool:
        dense = (math.prod(self.sizes[axis + 1 :]) * self.array.itemsize for axis in range(len(self.sizes)))
        return all(
            size == 1 or own == stride for size, own, stride in zip(self.sizes, self.strides, dense, strict=True)
        )
