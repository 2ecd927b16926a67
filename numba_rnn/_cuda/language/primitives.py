"""What kernels need beyond plain numba.cuda. These bodies run in the emulator; the lowerings have the instructions.

Global arrays are read and written through `load` and `store` and their kin, which convert between the array's type
and the working type (bfloat16 and float16 included) and take a condition in place of a branch. An array that is
None reads as zeros and ignores writes, so optional arguments cost nothing and need no code of their own.
"""

import math
from typing import Any, TypeAlias

import numpy as np

from . import VECTOR_BYTES, WARP, Array, Constant, Index, Scalar, cuda, device_function, emulation, primitive

Run: TypeAlias = Any  # values as they were stored, perhaps still on their way from memory


@primitive
def load(array: Array, index: Index, valid: bool) -> Scalar:
    """`array[index]`, or 0 unless `valid`. Half types come as float32. It may not see this kernel's writes."""
    if array is None:
        return np.float32(0)
    value = array[index] if valid else array.dtype.type(0)
    return np.float32(value) if array.dtype.itemsize == 2 else value


@primitive
def store(array: Array, index: Index, value: Scalar, valid: bool) -> None:
    """Sets `array[index]` if `valid`, rounding to nearest. A real array takes the real part."""
    if array is not None and valid:
        array[index] = value if array.dtype.kind == "c" else value.real


@primitive
def load_run(
    array: Array, index: Index, axis: Constant, count: int, size: Constant, direction: int = 1, width: Constant = 1
) -> Run:
    """Starts reading `size` places from `index` on along `axis`; those after the first `count` are 0.

    Nothing waits for memory until `unpack`, so work placed between the two hides the latency. `direction` is the signed
    distance from each place to the next. Each gives `width` values that are adjacent in memory; several must be real,
    and aligned to their joint size, of at most 16 bytes.
    """
    vectors = [_vector(array, _moved(index, axis, direction * i), width) for i in range(min(count, size))]
    found = [load(array, place, True) for vector in vectors for place in vector]
    return found + [load(array, index, False)] * (size * width - len(found))


@primitive
def clear(values: Array, count: Constant) -> None:
    """Sets the first `count` values of a local array, of any shape, to 0."""
    values.reshape(-1)[:count] = 0


@primitive
def unpack(values: Array, run: Run) -> None:
    """Converts a run to the type of the local array `values`, and puts it there."""
    values.reshape(-1)[: len(run)] = run


@primitive
def store_run(
    array: Array,
    index: Index,
    values: Array,
    axis: Constant,
    count: int,
    size: Constant,
    direction: int = 1,
    width: Constant = 1,
) -> None:
    """The reverse of `load_run`, from the local array `values`."""
    for i in range(min(count, size)):
        for w, place in enumerate(_vector(array, _moved(index, axis, direction * i), width)):
            store(array, place, values.flat[i * width + w], True)


@primitive
def load_patch(
    array: Array,
    index: Index,
    direction: int = 1,
    rows: int = 1,
    columns: int = 1,
    height: Constant = 1,
    width: Constant = 1,
    vector: Constant = 1,
) -> Run:
    """Starts reading `height` rows along axis 1, each `width` real values along the last axis.

    Those beyond `rows` or `columns` are 0. With `vector` above 1, that many values are adjacent in memory, aligned, and
    all within `columns` or all beyond.
    """
    values = np.zeros((height, width), np.float32 if array is None or array.dtype.itemsize == 2 else array.dtype)
    for i, line in enumerate(_patch(array, index, direction, min(rows, height), min(columns, width), vector)):
        values[i, : len(line)] = line
    return values.ravel()


@primitive
def store_patch(
    array: Array,
    index: Index,
    values: Array,
    direction: int = 1,
    rows: int = 1,
    columns: int = 1,
    height: Constant = 1,
    width: Constant = 1,
    vector: Constant = 1,
) -> None:
    """The reverse of `load_patch`."""
    for i, line in enumerate(_patch(array, index, direction, min(rows, height), min(columns, width), vector, True)):
        line[:] = values.reshape(-1)[i * width : i * width + len(line)]


@primitive
def store_words(
    array: Array, index: Index, direction: int, rows: int, columns: int, height: Constant, width: Constant, words: Array
) -> None:
    """Stores a patch like that of `cp_async` from the local array `words`, as it is."""
    for i, line in enumerate(_patch(array, index, direction, min(rows, height), min(columns, width), width, True)):
        line.view(np.uint32)[:] = words[i]


@primitive
def cp_async(
    array: Array, index: Index, direction: int, rows: int, columns: int, height: Constant, width: Constant,
    shared: Array, row: int, column: int, rows_apart: Constant, far: Constant = 0,
) -> None:  # fmt: skip
    """Starts copying a patch (see `load_patch`), 16 aligned bytes wide, to every `rows_apart`th row of shared memory.

    It needs compute capability 8.0, and unless `far`, a stride below 2 GiB along axis 1. Until `cp_async_wait`, the
    target holds nothing that can be relied on.
    """
    lines = _patch(array, index, direction, min(rows, height), min(columns, width), width)
    for i in range(height):
        target = shared.vector((row + i * rows_apart, column), VECTOR_BYTES // shared.dtype.itemsize, True).view(
            np.uint8
        )
        source = lines[i].view(np.uint8).copy() if i < len(lines) else 0
        emulation.thread.copies[-1].append((target, source))
        target[:] = 255


@primitive
def cp_async_commit() -> None:
    """Makes one group of the copies that this thread has started since the last."""
    emulation.thread.copies.append([])


@primitive
def cp_async_wait(pending: Constant) -> None:
    """Waits for all of this thread's groups but the last `pending`."""
    groups = emulation.thread.copies
    while len(groups) > pending + 1:
        for target, source in groups.pop(0):
            target[:] = source


@primitive
def load_fresh(values: Array, array: Array, index: Index) -> None:
    """Copies 16 aligned bytes, as they are, to a local array. Unlike `load`, it sees what other blocks have written."""
    raw = array.vector(index, VECTOR_BYTES // array.dtype.itemsize).view(values.dtype)
    values.reshape(-1)[: len(raw)] = raw


@primitive
def signal(counters: Array, index: Index) -> None:
    """Adds 1 to an int64 counter, after this thread's earlier writes, and those that it has met at a barrier."""
    counters[index] += 1


@primitive
def wait_for(counters: Array, index: Index, count: int) -> None:
    """Waits until the counter reaches `count`, and then sees what came before those signals."""
    emulation.thread.wait_until(lambda: counters[index] >= count)


@primitive
def wait_for_previous_kernel() -> None:
    """Programmatic dependent launch, from compute capability 9.0 on. It also lets the next kernel start.

    Before this call, a kernel that `overlaps` may only prefetch.
    """


@primitive
def with_last_strides(array: Array, strides: Index) -> Array:
    """The same array. The compiler now knows the strides of its last axes, and folds them into each address."""
    for size, own, stride in zip(array.shape[::-1], array.strides[::-1], strides[::-1], strict=False):
        if size > 1 and own != stride:
            raise IndexError(f"it takes an array's last strides for {strides}, but they are {array.strides}")
    return array


@primitive
def rebased(array: Array, index: Index) -> Array:
    """The part of the array from `index` on, which may be none. The compiler computes that address just once."""
    starts = [first if 0 <= first < size else size for first, size in zip(index, array.shape, strict=True)]
    return array[tuple([slice(first, None) for first in starts])]


@primitive
def prefetch(array: Array, index: Index, valid: bool) -> None:
    """If `valid`, asks for the memory around `array[index]` to be brought into the L2 cache."""
    load(array, index, valid)


@primitive
def read_vector(values: Array, shared: Array, index: Index, size: int) -> None:
    """Copies `size` (a constant) adjacent values from shared memory to a local array, in aligned accesses."""
    values.reshape(-1)[:size] = shared.vector(index, size)


@primitive
def write_vector(shared: Array, index: Index, size: int, values: Array) -> None:
    """The reverse of `read_vector`."""
    shared.vector(index, size, True)[:] = values.reshape(-1)[:size]


@device_function
def thread_index() -> int:
    """`cuda.threadIdx.x`. Within a function that is `recomputing_indices`, it means `fresh_thread_index`."""
    return cuda.threadIdx.x


@primitive
def fresh_thread_index() -> int:
    """The same, but the compiler moves nothing that follows from it out of a loop."""
    return cuda.threadIdx.x


@primitive
def shuffle(value: Scalar, lane: int) -> Scalar:
    """The `value` of lane `lane % 32` of this warp. All of its lanes must make the call."""
    return emulation.thread.meet("shuffle", value)[lane % WARP]


@primitive
def exp2(x: Scalar) -> Scalar:
    """2 ** x, real or complex. In float32 it is one instruction, good to 2 ulp, that flushes subnormals."""
    return np.exp2(x)


@primitive
def exp(x: Scalar) -> Scalar:
    """e ** x for real x, by way of `exp2`."""
    return np.exp(x)


@primitive
def log(x: Scalar) -> Scalar:
    """The natural logarithm. In float32 it is one instruction and a product, good to 3 ulp from 2 up."""
    return np.log(x)


@primitive
def log1p_unit(x: Scalar) -> Scalar:
    """log(1 + x) for x in [0, 1]. In float32 it is a polynomial: the hardware's logarithm is too coarse near 1."""
    return np.log1p(x)


@primitive
def tanh(x: Scalar) -> Scalar:
    """Good to 2 ulp."""
    return np.tanh(x)


@primitive
def rough_tanh(x: Scalar) -> Scalar:
    """In float32 alone. It is one instruction, with a relative error of 2 ** -11: enough before rounding to a half."""
    return np.tanh(x)


@primitive
def reciprocal(x: Scalar) -> Scalar:
    """1 / x for real x. In float32 it is one instruction, good to 1 ulp."""
    return 1 / x


@primitive
def rsqrt(x: Scalar) -> Scalar:
    """1 / sqrt(x), good to 2 ulp."""
    return 1 / np.sqrt(x)


@primitive
def conjugate(x: Scalar) -> Scalar:
    """The complex conjugate; a real number is left alone."""
    return x.conjugate() if isinstance(x, np.complexfloating) else x


@primitive
def split(x: Scalar) -> tuple[Scalar, Scalar]:
    """Returns a mantissa near 1 and a whole, real exponent, with `x == ldexp(mantissa, exponent)`."""
    limit = 126 if x.real.itemsize == 4 else 1022
    size = max(abs(x.real), abs(x.imag))
    exponent = min(max(math.frexp(size)[1] - 1, -limit), limit) if 0 < size < math.inf else limit if size else -limit
    return ldexp(x, -exponent), type(size)(exponent)


@primitive
def ldexp(x: Scalar, exponent: Scalar) -> Scalar:
    """x * 2 ** exponent for a whole, real exponent of any size. Zero stays zero, and infinity infinite."""
    whole = int(min(max(exponent, -4096), 4096))
    if isinstance(x, np.complexfloating):
        return type(x)(complex(np.ldexp(x.real, whole), np.ldexp(x.imag, whole)))
    return np.ldexp(x, whole)


def _vector(array: Array, index: Index, width: int) -> list[Index]:
    return array.adjacent(index, width) if array is not None and width > 1 else [index] * width


def _patch(
    array: Array, index: Index, direction: int, rows: int, columns: int, vector: int, writes: bool = False
) -> list[np.ndarray]:
    """The memory of each row that is reached."""
    if array is None or rows <= 0 or columns <= 0:
        return []
    access = min(vector, VECTOR_BYTES // array.dtype.itemsize)
    starts = [_moved(index, 1, direction * i) for i in range(rows)]
    for start in starts:
        _vector(array, start, access)  # for its check of the alignment
    return [array.line(start, -(-columns // access) * access, writes) for start in starts]


def _moved(index: Index, axis: int, distance: int) -> Index:
    return (*index[:axis], index[axis] + distance, *index[axis + 1 :])
