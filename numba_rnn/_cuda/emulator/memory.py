"""The arrays that an emulated kernel sees. They check each index, and when tracing, record each access."""

import dis
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from ..language import VECTOR_BYTES, Index, emulation

_ARRAY, _RECORD = np.ndarray, np.void


def _is_constant(value: int) -> bool:
    """Whether the subscript that a user's kernel is at spells out this number, as in `x[i, -1]`."""
    frame: Any = sys._getframe()
    while frame.f_globals is globals():
        frame = frame.f_back
    instructions: list[Any] = list(dis.get_instructions(frame.f_code))
    span = max((each for each in instructions if each.offset <= frame.f_lasti), key=lambda each: each.offset).positions

    def within(at: Any) -> bool:
        start, end = (at.lineno, at.col_offset), (at.end_lineno, at.end_col_offset)
        return (
            None not in at and (span.lineno, span.col_offset) <= start and end <= (span.end_lineno, span.end_col_offset)
        )

    constants = [each.argval for each in instructions if each.opname == "LOAD_CONST" and within(each.positions)]
    parts = [part for each in constants for part in (each if isinstance(each, tuple) else (each,))]
    return any(value == getattr(part, "start", part) for part in parts)


class Record:
    """One element of an array with fields. As in numba, it refers to the array, and its fields are attributes too."""

    _array: Any
    _index: Any

    def __init__(self, array: "CheckedArray", index: Any) -> None:
        vars(self).update(_array=array, _index=array._checked(index))

    def _field(self, name: Any) -> "CheckedArray":
        names = self._array.dtype.names
        if isinstance(name, str) and name not in names:
            raise AttributeError(f"a record has no field {name}; expected one of {names}")
        return self._array[name if isinstance(name, str) else names[name]]

    def __getitem__(self, name: Any) -> Any:
        return self._field(name)[self._index]

    def __setitem__(self, name: Any, value: Any) -> None:
        self._field(name)[self._index] = value

    __getattr__, __setattr__ = __getitem__, __setitem__


class CheckedArray:
    """An array whose indices must lie within its bounds. A negative one wraps around only if it is a constant."""

    def __init__(self, values: np.ndarray) -> None:
        self.values: Any = values

    shape, strides, dtype, ndim, size = (
        property(operator.attrgetter(f"values.{name}")) for name in ("shape", "strides", "dtype", "ndim", "size")
    )

    def __len__(self) -> int:
        return len(self.values)

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(len(self)))

    @property
    def T(self) -> "CheckedArray":
        return self._part(self.values.T)

    def _checked(self, index: Any) -> Index:
        index = index if isinstance(index, tuple) else (index,)
        checked = []
        for given, size in zip(index, self.shape, strict=False):
            position = given.start or 0 if isinstance(given, slice) else operator.index(given)
            wraps = position < 0 and _is_constant(position)
            if not (-size if wraps else 0) <= position < size + isinstance(given, slice):
                shown = tuple(each if isinstance(each, slice) else int(each) for each in index)
                raise IndexError(f"index {shown} is out of bounds for shape {self.shape}")
            checked.append(position + size if wraps and not isinstance(given, slice) else given)
        return (*checked, *index[self.ndim :])

    def _at(self, index: Any) -> Any:
        """`values[_checked(index)]`, but faster: NumPy checks the upper bounds."""
        try:
            if (min(index) if type(index) is tuple else index) >= 0:
                return self.values[index]
        except (IndexError, TypeError, ValueError):
            pass
        return self.values[self._checked(index)]

    def _part(self, values: np.ndarray) -> "CheckedArray":
        return CheckedArray(values)

    def __getitem__(self, index: Any) -> Any:
        try:  # `_at`, written out, since a kernel spends much of its time here
            item = self.values[index if (min(index) if type(index) is tuple else index) >= 0 else self._checked(index)]
        except (IndexError, TypeError, ValueError):
            item = self.values[index if type(index) is str else self._checked(index)]
        kind = type(item)
        return self._part(item) if kind is _ARRAY else Record(self, index) if kind is _RECORD else item

    def __getattr__(self, name: str) -> Any:
        if name not in (self.dtype.names or ()):
            raise AttributeError(f"an array has no attribute {name} in the emulator")
        return self[name]

    def __setitem__(self, index: Any, value: Any) -> None:
        self._at(index)
        if isinstance(value, CheckedArray):
            value = value.values
        elif isinstance(value, Record):
            value = value._array.values[value._index]
        self.values[index] = np.int64(value) if type(value) is int and self.dtype.kind in "iu" else value

    def update(self, index: Any, change: Callable[[Any], Any]) -> Any:
        """An atomic operation. Returns the old value."""
        old = self._at(index)
        self.values[index] = change(old)
        return old

    def line(self, index: Index, size: int, writes: bool = False) -> np.ndarray:
        """`size` values from `index` on along the last axis."""
        *leading, first = map(operator.index, index)
        try:
            values = self.values[(*leading, slice(first, first + size))]
            if min(index) >= 0 and len(values) == size > 0:
                return values
        except IndexError:
            pass
        *leading, first = self._checked(index)
        self._checked((*leading, first + max(size - 1, 0)))
        return self.values[(*leading, slice(first, first + size))]

    def vector(self, index: Index, size: int, writes: bool = False) -> np.ndarray:
        """A `line` that is aligned within the array."""
        values = self.line(index, size, writes)
        total = size * values.itemsize
        access = total if total < VECTOR_BYTES else VECTOR_BYTES
        if sum(map(operator.mul, map(int, index), self.values.strides)) % access or total % access:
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

    def _record(self, index: int | Index, count: int, writes: bool, atomic: bool = False) -> None:
        position = sum(map(operator.mul, map(int, self._checked(index)), self.strides))
        offset = self.values.ctypes.data - self.origin + position
        size = self.dtype.itemsize
        runs = (
            [(offset, count * size)]
            if count == 1 or self.strides[-1] == size
            else [(offset + i * self.strides[-1], size) for i in range(count)]
        )
        for run in runs:
            emulation.thread.record(sys._getframe(2), self.name, *run, writes, atomic)

    def __getitem__(self, index: Any) -> Any:
        item = super().__getitem__(index)
        if not isinstance(item, CheckedArray | Record):
            self._record(index, 1, writes=False)
        return item

    def __setitem__(self, index: int | Index, value: Any) -> None:
        super().__setitem__(index, value)
        target = self._at(index)
        if type(target) is not np.ndarray:
            self._record(index, 1, writes=True)
            return
        part = TracedArray(target, self.name, self.origin)
        for position in np.ndindex(target.shape):
            part._record(position, 1, writes=True)

    def update(self, index: Any, change: Callable[[Any], Any]) -> Any:
        self._record(index, 1, writes=True, atomic=True)
        return super().update(index, change)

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
    if isinstance(value, np.void):
        return CheckedArray(np.array([value]))[0]
    if not isinstance(value, np.ndarray):
        return value
    return TracedArray(value, name, byte_bounds(value)[0]) if name else CheckedArray(value)
