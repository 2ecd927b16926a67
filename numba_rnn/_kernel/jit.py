"""`cuda.jit` for users' kernels, and the few host functions of `numba.cuda` that go with it."""

import functools
import importlib
import inspect
import math
import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from .._cuda.driver import why_no_gpu
from .._cuda.language import WARP, Index, Kernel, SharedMemory, numba_code
from .._cuda.language.binding import Launchable
from .._cuda.language.emulated import EmulatedCuda, as_dtype, emulation, poisoned
from .._runtime.libraries import is_from, whereabouts

_MOST_THREADS, _MOST_BLOCKS = (1024, 1024, 64), (2**31 - 1, 65535, 65535)
_TUNING = {"fastmath", "inline", "forceinline", "debug", "lineinfo", "opt", "cache", "max_registers", "launch_bounds"}


@functools.cache
def has_gpu() -> bool:
    return why_no_gpu() is None


def _load(name: str) -> Any:
    """Each needs an optional package."""
    return importlib.import_module(f"numba_rnn._cuda.{name}")


def _signatures() -> Any:
    """It imports numba, which takes long."""
    return importlib.import_module(f"{__package__}.signatures")


def _sizes(name: str, given: Any, limits: Index) -> Index:
    try:
        sizes = tuple(map(operator.index, given if isinstance(given, tuple | list) else (given,)))
    except TypeError:
        raise TypeError(f"{name} is {given!r}; expected an integer, or a tuple of up to three") from None
    if not 1 <= len(sizes) <= 3 or not all(1 <= size <= limit for size, limit in zip(sizes, limits, strict=False)):
        raise ValueError(f"{name} is {given!r}; expected up to three sizes, from 1 to {limits}")
    return sizes


class _Bracketed:
    """Takes `[blocks, threads, stream, dynamic shared bytes]`, of which the last two are optional."""

    def __init__(self, launch: Callable[..., Any]) -> None:
        self._launch = launch

    def __getitem__(self, configuration: Any) -> Callable[..., Any]:
        if not isinstance(configuration, tuple) or not 2 <= len(configuration) <= 4:
            raise TypeError(f"a launch has [{configuration!r}]; expected [blocks, threads]")
        blocks, threads, stream, dynamic_bytes = (*configuration, 0, 0)[:4]
        blocks = _sizes("blocks", blocks, _MOST_BLOCKS)
        threads = _sizes("threads", threads, _MOST_THREADS)
        if math.prod(threads) > _MOST_THREADS[0]:
            raise ValueError(f"threads is {threads}; expected at most {_MOST_THREADS[0]} in a block")
        return functools.partial(self._launch, blocks, threads, stream, operator.index(dynamic_bytes))


class JitKernel(_Bracketed, Launchable):
    def __init__(self, function: Callable[..., None], shared: SharedMemory, signature: Any = None) -> None:
        super().__init__(self._run)
        functools.update_wrapper(self, function, updated=())
        self.function = numba_code(function)
        self._shared = shared
        self._types = _signatures().parsed(signature) if signature else []
        self._signature = inspect.signature(function)
        self.trace = _Bracketed(self._trace)

    def __call__(self, *arguments: Any) -> None:
        raise TypeError(f"{self.function.__name__} is a kernel; expected a launch, as in kernel[blocks, threads](...)")

    def forall(self, tasks: int, tpb: int = 0) -> Callable[..., None]:
        """A launch with at least `tasks` threads."""
        threads = tpb or 256
        return self[-(-tasks // threads), threads] if tasks else lambda *_: None

    def type_check(self, *arguments: Any) -> None:
        """Has numba-cuda compile the kernel for arguments of these types, and raises its errors. It needs no GPU."""
        _load("compiler.ptx").compile_ptx(self._kernel((WARP,)), self._checked(arguments), (8, 0))

    def _kernel(self, threads: Index) -> Kernel:
        return Kernel(self.function, self._shared, max_warps=8 if math.prod(threads) <= 8 * WARP else 32)

    def _checked(self, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        try:
            bound = self._signature.bind(*arguments)
        except TypeError as error:
            raise TypeError(f"{self.function.__name__}: {error}") from None
        bound.apply_defaults()
        arguments = tuple(_as_argument(name, value) for name, value in bound.arguments.items())
        return _signatures().converted(self.function.__name__, self._types, arguments) if self._types else arguments

    def _run(self, blocks: Index, threads: Index, stream: Any, dynamic_bytes: int, *arguments: Any) -> None:
        if not has_gpu():
            self._emulate(blocks, threads, dynamic_bytes, arguments, shared_only=True)
            return
        cupy = sys.modules["cupy"]
        copies: dict[int, tuple[Any, Any]] = {}
        moved = _moved(self._checked(arguments), np.ndarray, cupy.asarray, copies)
        handle = getattr(stream, "ptr", stream) or cupy.cuda.get_current_stream().ptr
        if copies:
            cupy.cuda.Device().synchronize()
        gpu = _load("driver.launcher").Gpu(cupy.cuda.runtime.getDevice(), handle, None)
        gpu.launch_grid(self._kernel(threads), blocks, threads, dynamic_bytes, moved)
        if copies:
            cupy.cuda.Device().synchronize()
        for original, copy in copies.values():
            if original.flags.writeable:
                original[...] = copy.get()

    def _trace(self, blocks: Index, threads: Index, stream: Any, dynamic_bytes: int, *arguments: Any) -> Any:
        return self._emulate(blocks, threads, dynamic_bytes, arguments, shared_only=False)

    def _emulate(self, blocks: Index, threads: Index, dynamic_bytes: int, arguments: Any, shared_only: bool) -> Any:
        copies: dict[int, tuple[Any, Any]] = {}
        on_gpu = getattr(sys.modules.get("cupy"), "ndarray", ())
        moved = _moved(self._checked(arguments), on_gpu, lambda array: array.get(order="A"), copies)
        trace = _load("emulator.tracing").Trace(shared_only)
        kernel = self._kernel(threads)._replace(function=_load("emulator.numba_code").meaning(self.function))
        try:
            _load("emulator.device").Emulator(trace=trace).launch_grid(kernel, blocks, threads, dynamic_bytes, moved)
        finally:
            emulation.thread = None
        for original, copy in copies.values():
            original[...] = sys.modules["cupy"].asarray(copy)
        return trace


def _as_argument(name: str, value: Any) -> Any:
    """A Python number becomes the NumPy scalar that numba takes it for."""
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)([_as_argument(name, part) for part in value])
    if isinstance(value, bool | int | float | complex):
        return np.asarray(value)[()]
    is_array = whereabouts(value) == "a NumPy array" or is_from("cupy", "ndarray", value)
    if not (value is None or is_array or isinstance(value, np.generic)):
        raise TypeError(f"{name} is {whereabouts(value)}; expected a NumPy or CuPy array, a number, a tuple or None")
    return value


def _moved(value: Any, kind: Any, copy: Callable[[Any], Any], copies: dict[int, tuple[Any, Any]]) -> Any:
    """With one copy, noted in `copies`, in the place of each array of that kind."""
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)([_moved(part, kind, copy, copies) for part in value])
    if not isinstance(value, kind):
        return value.view(np.ndarray) if isinstance(value, np.ndarray) else value
    if id(value) not in copies:
        copies[id(value)] = value, copy(value)
    return copies[id(value)][1]


def _copy_to_host(self: Any, ary: np.ndarray | None = None, stream: Any = 0) -> np.ndarray:
    values = np.array(self) if isinstance(self, np.ndarray) else self.get()
    if ary is None:
        return values
    ary[...] = values
    return ary


@functools.cache
def _device_array_class() -> type:
    library = sys.modules["cupy"] if has_gpu() else np
    return type("DeviceArray", (library.ndarray,), dict(copy_to_host=_copy_to_host))


class Cuda(EmulatedCuda):
    """Stands in for `numba.cuda`. Kernels run on the GPU if there is one, and otherwise in the emulator."""

    def jit(
        self, function: Any = None, device: bool = False, *, shared: SharedMemory | None = None, **options: Any
    ) -> Any:
        """As numba's. A signature converts scalars and checks a kernel's arrays. Options for speed are not used."""
        if unknown := options.keys() - _TUNING:
            raise NotImplementedError(f"cuda.jit's option {min(unknown)} is not supported by numba_rnn.kernel")

        signature = None if inspect.isfunction(function) else function

        def decorate(function: Any) -> Any:
            if not device:
                return JitKernel(function, shared or SharedMemory(), signature)
            code = numba_code(function)
            return _signatures().converting(code, _signatures().parsed(signature)) if signature else code

        return decorate(function) if inspect.isfunction(function) else decorate

    def is_available(self) -> bool:
        """Whether kernels run on a GPU."""
        return has_gpu()

    def synchronize(self) -> None:
        if has_gpu():
            sys.modules["cupy"].cuda.Device().synchronize()

    def to_device(self, array: Any, stream: Any = 0) -> Any:
        """A CuPy copy, or with no GPU a NumPy one, that also has `copy_to_host`."""
        library = sys.modules["cupy"] if has_gpu() else np
        return library.array(array).view(type=_device_array_class())

    def device_array(self, shape: Any, dtype: Any = np.float64) -> Any:
        empty = sys.modules["cupy"].empty if has_gpu() else poisoned
        return empty(shape, as_dtype(dtype)).view(type=_device_array_class())

    def device_array_like(self, array: Any) -> Any:
        return self.device_array(array.shape, array.dtype)
