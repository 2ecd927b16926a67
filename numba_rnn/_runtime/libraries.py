"""An array library on one device. It allocates there, and shows its arrays to the back ends."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._core.checks import Spec
from .._core.dtypes import numpy_dtype

HOST = -1


class ArrayLibrary(ABC):
    device = HOST  # or a GPU's index

    @abstractmethod
    def empty(self, spec: Spec, zeroed: bool = False) -> Any:
        """A new array of this library."""

    def plain(self, array: Any) -> Any:
        """A NumPy or CuPy view."""
        return array

    def signature(self, array: Any) -> tuple[Any, ...]:
        """Shape, type and strides, in any form that is cheap to get and to hash."""
        return array.shape, array.dtype, array.strides

    def threads(self) -> int | None:
        """How many CPU threads the library was told to use, if it has such a setting."""
        return None

    def tf32(self) -> bool:
        """Whether the library was told to let float32 products run on tensor cores."""
        return False

    def on_host(self, array: Any) -> bool:
        return isinstance(array, np.ndarray)

    def to_host(self, array: Any) -> np.ndarray:
        return array


class GpuLibrary(ArrayLibrary):
    def replay(self, replay: Any, arrays: Sequence[Any]) -> None:
        """Makes a pass's launches again, on its arrays and then its scratch arrays."""
        address = self.address
        replay.run([0 if array is None else address(array) for array in arrays], self.stream())

    @abstractmethod
    def address(self, array: Any) -> int:
        """Of the array's first element."""

    @abstractmethod
    def stream(self) -> int:
        """The caller's current stream."""

    @abstractmethod
    def capturing(self) -> bool:
        """Whether that stream is being captured into a graph."""

    @abstractmethod
    def upload(self, array: Any) -> Any:
        """A copy, on this device, of an array on the host."""

    @abstractmethod
    def version(self, array: Any) -> Any:
        """A value that changes when the array does, as far as the library keeps track."""


def _allocate(library: Any, spec: Spec, zeroed: bool) -> Any:
    allocate = library.zeros if zeroed else library.empty
    dtype = numpy_dtype(spec.dtype)
    order = spec.order or range(len(spec.shape))
    return allocate([spec.shape[axis] for axis in order], dtype).transpose(tuple(map(order.index, sorted(order))))


class NumPyLibrary(ArrayLibrary):
    def empty(self, spec: Spec, zeroed: bool = False) -> Any:
        return _allocate(np, spec, zeroed)


class CuPyLibrary(GpuLibrary):
    def __init__(self, device: int) -> None:
        self.device, self._cupy = device, sys.modules["cupy"]

    def empty(self, spec: Spec, zeroed: bool = False) -> Any:
        with self._cupy.cuda.Device(self.device):
            return _allocate(self._cupy, spec, zeroed)

    def to_host(self, array: Any) -> np.ndarray:
        return self._cupy.asnumpy(array)

    def address(self, array: Any) -> int:
        return array.data.ptr

    def stream(self) -> int:
        return self._cupy.cuda.get_current_stream(self.device).ptr

    def capturing(self) -> bool:
        return self._cupy.cuda.get_current_stream(self.device).is_capturing()

    def upload(self, array: Any) -> Any:
        with self._cupy.cuda.Device(self.device):
            return self._cupy.asarray(array)

    def version(self, array: Any) -> int:
        return 0


def is_from(library: str, class_name: str, value: Any) -> bool:
    """`isinstance`, without importing a library that the caller has not."""
    return isinstance(value, getattr(sys.modules.get(library), class_name, ()))


def whereabouts(value: Any) -> str:
    """Words for an argument's kind and device. Two arrays can be used together if their words are the same."""
    if isinstance(value, np.ndarray):
        return "a masked array" if is_from("numpy.ma", "MaskedArray", value) else "a NumPy array"
    if is_from("cupy", "ndarray", value):
        return f"a CuPy array on cuda:{value.device.id}"
    if is_from("torch", "Tensor", value):
        return f"a torch tensor on {value.device}"
    return "None" if value is None else f"of type {type(value).__name__}"


def refuse_stranger(name: str, value: Any, first_name: str, first: Any) -> None:
    error = ValueError if is_from("torch", "Tensor", value) and is_from("torch", "Tensor", first) else TypeError
    error = ValueError if is_from("cupy", "ndarray", value) and is_from("cupy", "ndarray", first) else error
    raise error(f"{name} is {whereabouts(value)}; expected {whereabouts(first)}, as {first_name} is")
