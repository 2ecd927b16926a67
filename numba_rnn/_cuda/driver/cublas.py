"""Matrix products by cuBLAS, on addresses, so that they replay as launches do.

CuPy's own binding refuses to run during graph capture, and allocates outside the caller's pool.
"""

import ctypes
import functools
import threading
from typing import Any, NamedTuple

from ..._core.optional import MissingDependencyError, cuda_install_command
from ..language import Array

_TYPES = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 14}
_ARITHMETIC = {"float64": 70, "tf32": 77}  # anything else is summed in float32, with its operands as they are
_FLOAT32 = 68
_ANY_ALGORITHM = -1
_NO_NARROW_SUMS = 16
_LOCK = threading.Lock()  # a handle holds its stream and workspace between calls
_INT = ctypes.c_int
_LONG = ctypes.c_int64
_POINTER = ctypes.c_void_p
_SIGNATURES: dict[str, list[Any]] = {
    "cublasCreate_v2": [_POINTER],
    "cublasSetMathMode": [_POINTER, _INT],
    "cublasSetStream_v2": [_POINTER, _POINTER],
    "cublasSetWorkspace_v2": [_POINTER, _POINTER, ctypes.c_size_t],
    "cublasGemmEx_64": [
        *(_POINTER, _INT, _INT, _LONG, _LONG, _LONG),
        *(_POINTER, _POINTER, _INT, _LONG, _POINTER, _INT, _LONG),
        *(_POINTER, _POINTER, _INT, _LONG, _INT, _INT),
    ],
}


@functools.cache
def _library() -> ctypes.CDLL:
    from cuda import pathfinder

    try:
        library = ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cublas").abs_path)
    except pathfinder.DynamicLibNotFoundError as error:
        raise MissingDependencyError(
            f"This op needs cuBLAS on a GPU. In the numba_rnn checkout, run: {cuda_install_command()}"
        ) from error
    for name, signature in _SIGNATURES.items():
        getattr(library, name).argtypes = signature
    return library


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), name)(*arguments):
        raise RuntimeError(f"cuBLAS reported status {status} from {name}")


@functools.cache
def _handle(device: int) -> ctypes.c_void_p:
    """That device's context is current."""
    handle = ctypes.c_void_p()
    _call("cublasCreate_v2", ctypes.byref(handle))
    _call("cublasSetMathMode", handle, _NO_NARROW_SUMS)
    return handle


class Matrix(NamedTuple):
    transposed: bool
    kind: int
    pitch: int

    @classmethod
    def of(cls, array: Array) -> "Matrix":
        transposed = array.strides[1] != array.itemsize
        # The stride of an axis with one entry may be anything, but cuBLAS wants a pitch of at least a line's length.
        pitch = max(array.strides[transposed] // array.itemsize, array.shape[not transposed])
        return cls(transposed, _TYPES[array.dtype.name], pitch)


class Product(NamedTuple):
    """`out = left @ right`, or `+=`. cuBLAS reads rows as columns, so it is asked for `right.T @ left.T`."""

    device: int
    sizes: tuple[int, int, int]  # columns, rows, depth
    matrices: tuple[Matrix, ...]
    operand: str
    adds: bool
    workspace_bytes: int
    words: list[int]  # the addresses of out, left, right and the workspace

    @classmethod
    def of(cls, device: int, arrays: tuple[Array, ...], operand: str, adds: bool) -> "Product":
        out, left, _, workspace = arrays
        sizes = (out.shape[1], *left.shape)
        matrices = tuple(map(Matrix.of, arrays[:3]))
        return cls(device, sizes, matrices, operand, adds, workspace.nbytes, [array.data.ptr for array in arrays])

    def send(self, words: list[int], stream: int) -> None:
        out, left, right = self.matrices
        scalar = ctypes.c_double if self.operand == "float64" else ctypes.c_float
        factors = ctypes.byref(scalar(1)), words[2], *right[1:], words[1], *left[1:]
        result = ctypes.byref(scalar(self.adds)), words[0], *out[1:]
        method = _ARITHMETIC.get(self.operand, _FLOAT32), _ANY_ALGORITHM
        with _LOCK:
            handle = _handle(self.device)
            _call("cublasSetStream_v2", handle, stream)
            _call("cublasSetWorkspace_v2", handle, words[3], self.workspace_bytes)
            _call("cublasGemmEx_64", handle, right.transposed, left.transposed, *self.sizes, *factors, *result, *method)
