"""What the host asks of an array's memory before it chooses a kernel."""

from .language import VECTOR_BYTES, Array, Machine


def permuted(machine: Machine, array: Array, *axes: int) -> Array:
    return machine.view(array, tuple(array.shape[axis] for axis in axes), tuple(array.strides[axis] for axis in axes))


def in_vectors(machine: Machine, width: int, *arrays: Array) -> bool:
    """Whether each array's last axis divides into aligned pieces of `width` adjacent values. None passes."""

    def passes(array: Array) -> bool:
        access = min(width * array.itemsize, VECTOR_BYTES)
        strides = [stride for stride, size in zip(array.strides[:-1], array.shape, strict=False) if size > 1]
        adjacent = array.strides[-1] == array.itemsize and array.shape[-1] % width == 0
        return adjacent and all(offset % access == 0 for offset in (machine.address(array), *strides))

    return all(passes(array) for array in arrays if array is not None)
