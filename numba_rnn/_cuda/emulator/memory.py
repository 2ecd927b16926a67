"""The arrays that an emulated kernel sees. They check each index, and when tracing, record each access."""

import operator
import sys
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from ..language import VECTOR_BYTES, Index, emulation


class CheckedArray:
    """An array that takes only integer indices within its bounds: a negative one does not wrap around."""

    def __init__(self, values: np.ndarray) -> None:
        self.values = values
        self.shape = values.shape
        self.strides = values.strides
        self.dtype = values.dtype
        self.ndim, self.size = values.ndim, values.size

    def _checked(self, index: int | Index) -> Index:
        index = index if isinstance(index, tuple) else (index,)
        if min(index) < 0 or any(map(operator.ge, index, self.shape)):
            raise IndexError(f"index {tuple(map(int, index))} is out of bounds for shape {self.shape}")
        return index

    def _at(self, index: int | Index) -> Any:
        """`values[_checked(index)]`, but faster: NumPy checks the upper bounds."""
        try:
            if (min(index) if isinstance(index, tuple) else index) >= 0:
                return self.values[index]
        except IndexError:
            pass
        return self.values[self._checked(index)]

    def _part(self, values: np.ndarray) -> "CheckedArray":
        return CheckedArray(values)

    def __getitem__(self, index: int | Index | slice) -> Any:
        if isinstance(index, slice):
            return self._part(self.values[self._checked(index.start)[0] :])
        item = self._at(index)
        return self._part(item) if type(item) is np.ndarray else item

    def __setitem__(self, index: int | Index, value: Any) -> None:
        self.values[self._checked(index)] = value

    def line(self, index: Index, size: int, writes: bool = False) -> np.ndarray:
        """`size` values from `index` on along the last axis."""
        self._at(index)
        first = int(index[-1])
        if first + size > self.shape[-1]:
            self._checked((*index[:-1], first + size - 1))
        return self.values[index[:-1]][first : first + size]

    def vector(self, index: Index, size: int, writes: bool = False) -> np.ndarray:
        """A `line` that is aligned within the array."""
        index = tuple(map(operator.index, index))
        values = self.line(index, size, writes)
        total = size * self.dtype.itemsize
        access = min(total, VECTOR_BYTES)
        if sum(map(operator.mul, index, self.strides)) % access or total % access:
            raise IndexError(f"{size} values at index {index} of shape {self.shape} are not aligned to {access} bytes")
        return values

    def adjacent(self, index: Index, width: int) -> list[Index]:
        """The indices of the `width` values in memory from `index` on, which must be aligned to their joint size."""
        itemsize = self.dtype.itemsize
        start = self.values.ctypes.data + sum(map(operator.mul, map(int, index), self.strides))
        axes = [axis for axis in range(self.ndim) if self.strides[axis] == itemsize and self.shape[axis] >= width]
        if not axes or start % (width * itemsize):
            raise IndexError(f"{width} values at index {index} of shape {self.shape} are not adjacent and aligned")
        return [tuple(i + w * (axis == axes[0]) for axis, i in enumerate(index)) for w in range(width)]


class TracedArray(CheckedArray):
    def __init__(self, values: np.ndarray, name: str, origin: int) -> None:
        """Offsets count from the address `origin`."""
        super().__init__(values)
        self.name, self.origin = name, origin

    def _part(self, values: np.ndarray) -> CheckedArray:
        return TracedArray(values, self.name, self.origin)

    def _record(self, index: int | Index, count: int, writes: bool) -> None:
        position = sum(map(operator.mul, map(int, self._checked(index)), self.strides))
        offset = self.values.ctypes.data - self.origin + position
        size = self.dtype.itemsize
        runs = (
            [(offset, count * size)]
            if self.strides[-1] == size
            else [(offset + i * self.strides[-1], size) for i in range(count)]
        )
        for run in runs:
            emulation.thread.record(sys._getframe(2), self.name, *run, writes)

    def __getitem__(self, index: int | Index | slice) -> Any:
        item = super().__getitem__(index)
        if not isinstance(item, CheckedArray) and not isinstance(index, slice):
            self._record(index, 1, writes=False)
        return item

    def __setitem__(self, index: int | Index, value: Any) -> None:
        super().__setitem__(index, value)
        self._record(index, 1, writes=True)

    def line(self, index: Index, size: int, writes: bool = False) -> np.ndarray:
        values = super().line(index, size)
        self._record(index, size, writes)
        return values


def guarded(value: Any, name: str | None) -> Any:
    """A kernel's argument as the kernel sees it. With a name, it is traced."""
    if isinstance(value, tuple):
        fields = getattr(value, "_fields", range(len(value)))
        parts = (guarded(part, name and f"{name}.{field}") for field, part in zip(fields, value, strict=True))
        return getattr(value, "_make", tuple)(parts)
    if not isinstance(value, np.ndarray):
        return value
    return TracedArray(value, name, byte_bounds(value)[0]) if name else CheckedArray(value)
