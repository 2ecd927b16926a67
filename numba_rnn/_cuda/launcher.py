"""Launches kernels on CuPy arrays.

`kernel[grid, block](...)` spends about 200 microseconds on the host. Here each variant is compiled once, and a launch
is a dictionary look-up, a list of integers in numba's calling convention, and one call to the driver.
"""

import array
import functools
import importlib.metadata
import inspect
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

from .. import _cache
from .._optional import require
from . import compiler
from .language import WARP, Array, Index, KernelFactory

driver = require("cuda.bindings.driver", 'backend="cuda"')

OLDEST_CAPABILITY = (7, 5)
_COMMON_SOURCES = (Path(__file__).parent, Path(__file__).parents[1] / "_numerics.py")
_PARAMETER_BUFFER, _PARAMETER_SIZE, _HEADER_WORDS = 1, 2, 6  # of cuLaunchKernel's `extra` list


class Device:
    """One GPU, and the kernels loaded on it."""

    def __init__(self, index: int) -> None:
        _checked(driver.cuInit(0))
        handle = _checked(driver.cuDeviceGet(index))

        def attribute(name: str) -> int:
            code = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return _checked(driver.cuDeviceGetAttribute(code, handle))

        self.name = _checked(driver.cuDeviceGetName(256, handle)).split(b"\0")[0].decode()
        self.capability = attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")
        if self.capability < OLDEST_CAPABILITY:
            found = "{}.{}".format(*self.capability)
            raise ValueError(f'backend="cuda" needs compute capability 7.5 or later, but {self.name} has {found}')
        self.multiprocessors = attribute("MULTIPROCESSOR_COUNT")
        self.shared_bytes = attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        self.context = _checked(driver.cuDevicePrimaryCtxRetain(handle))
        self.kernels: dict[Hashable, tuple[Any, int]] = {}

    def load(self, factory: KernelFactory, variant: Hashable, arguments: tuple[Any, ...]) -> tuple[Any, int]:
        """The driver's handle on a kernel, and its shared memory for each warp. This device's context is current."""
        kernel = factory(variant)
        module = _checked(driver.cuModuleLoadData(cubin(factory, variant, arguments, self.capability)))
        function = _checked(driver.cuModuleGetFunction(module, kernel.function.__name__.encode()))
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        most = min(kernel.shared_bytes_per_warp * kernel.max_warps, self.shared_bytes)
        _checked(driver.cuFuncSetAttribute(function, limit, most))
        return function, kernel.shared_bytes_per_warp


device = functools.cache(Device)


class Gpu:
    """A `Machine`: the caller's device, stream and allocator, for the length of one op."""

    def __init__(self, index: int, stream: int, scratch: Callable[[Index, str, bool], Array]) -> None:
        self._device, self._stream, self._scratch = device(index), stream, scratch
        self.multiprocessors, self.shared_bytes = self._device.multiprocessors, self._device.shared_bytes

    def scratch(self, shape: Index, dtype: str, zeroed: bool = False) -> Array:
        return self._scratch(shape, dtype, zeroed)

    def launch(self, factory: KernelFactory, variant: Hashable, blocks: int, warps: int, *arguments: Any) -> None:
        if blocks == 0:
            return
        context = self._device.context
        if int(driver.cuCtxGetCurrent()[1]) != int(context):  # another device's, or none yet in this thread
            _checked(driver.cuCtxPushCurrent(context))
            try:
                return self.launch(factory, variant, blocks, warps, *arguments)
            finally:
                driver.cuCtxPopCurrent()

        words, kinds = [_PARAMETER_BUFFER, 0, _PARAMETER_SIZE, 0, 0, 0], [factory, variant]
        flatten(arguments, words, kinds)
        key = tuple(kinds)
        loaded = self._device.kernels.get(key)
        if loaded is None:
            loaded = self._device.kernels[key] = self._device.load(factory, variant, arguments)
        function, shared = loaded

        extra = array.array("q", words)
        address, count = extra.buffer_info()
        extra[1], extra[3], extra[5] = address + 8 * _HEADER_WORDS, address + 8 * 5, 8 * (count - _HEADER_WORDS)
        _checked(
            driver.cuLaunchKernel(function, blocks, 1, 1, warps * WARP, 1, 1, warps * shared, self._stream, 0, address)
        )


def flatten(arguments: tuple[Any, ...], words: list[int], kinds: list[Any]) -> None:
    """Appends the arguments to `words` as a numba kernel takes them, and to `kinds` what decides their types."""
    for value in arguments:
        if value is None:
            words.append(0)
            kinds.append(None)
        elif isinstance(value, int):
            words.append(value)
            kinds.append(int)
        elif isinstance(value, tuple):
            flatten(value, words, kinds)
        else:
            shape = value.shape
            words += (0, 0, value.size, value.itemsize, value.data.ptr, *shape, *value.strides)
            kinds += (value.dtype, len(shape))


def cubin(factory: KernelFactory, variant: Hashable, arguments: tuple[Any, ...], capability: tuple[int, int]) -> bytes:
    """Machine code, from the disk cache unless the kernel's package, the primitives or the compiler have changed."""
    kinds: list[Any] = []
    flatten(arguments, [], kinds)
    sources = _cache.source_digest(Path(inspect.getfile(factory)).parent, *_COMMON_SOURCES)
    key = repr((factory.__module__, factory.__name__, variant, kinds, capability, sources, _compiler_versions()))

    def build() -> bytes:
        return compiler.assemble(compiler.compile_ptx(factory(variant), arguments, capability), capability).cubin

    return _cache.fetch(key, build)


@functools.cache
def _compiler_versions() -> tuple[Any, ...]:
    require("numba_cuda", 'backend="cuda"')
    from cuda.bindings import nvjitlink

    return importlib.metadata.version("numba-cuda"), nvjitlink.version()


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RuntimeError(f"The CUDA driver reported {result[0].name}")
    return result[-1]
