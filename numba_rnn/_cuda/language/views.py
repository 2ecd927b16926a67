"""Views of an array on any device, and what the host asks of its memory before it chooses a kernel."""

import math

from . import VECTOR_BYTES, Array, Device


def permuted(device: Device, array: Array, *axes: int) -> Array:
    return device.view(array, tuple(array.shape[axis] for axis in axes), tuple(array.strides[axis] for axis in axes))


def sliced(device: Device, array: Array, axis: int, start: int, stop: int) -> Array:
    shape = tuple(min(stop, size) - start if each == axis else size for each, size in enumerate(array.shape))
    return device.view(array, shape, array.strides, start * array.strides[axis])


def indexed(device: Device, array: Array, axis: int, index: int) -> Array:
    """One entry of an axis, without that axis."""
    shape, strides = (each[:axis] + each[axis + 1 :] for each in (array.shape, array.strides))
    return device.view(array, shape, strides, index * array.strides[axis])


def unflattened(device: Device, array: Array, axis: int, *sizes: int) -> Array:
    """With one axis divided into several, whose sizes multiply to its own."""
    strides = [array.strides[axis] * math.prod(sizes[i + 1 :]) for i in range(len(sizes))]
    shape = *array.shape[:axis], *sizes, *array.shape[axis + 1 :]
    return device.view(array, shape, (*array.strides[:axis], *strides, *array.strides[axis + 1 :]))


def in_vectors(device: Device, width: int, *arrays: Array) -> bool:
    """Whether each array's last axis divides into aligned pieces of `width` adjacent values. None passes."""

    def passes(array: Array) -> bool:
        access = min(width * array.itemsize, VECTOR_BYTES)
        strides = [stride for stride, size in zip(array.strides[:-1], array.shape, strict=False) if size > 1]
        adjacent = array.strides[-1] == array.itemsize and array.shape[-1] % width == 0
        return adjacent and all(offset % access == 0 for offset in (device.address(array), *strides))

    return all(passes(array) for array in arrays if array is not None)
