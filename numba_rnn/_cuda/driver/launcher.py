"""Launches kernels on CuPy arrays.

`kernel[grid, block](...)` spends about 200 microseconds on the host. Here each variant is compiled once, and a launch
is a dictionary look-up, a list of integers in numba's calling convention, and one call to the driver. A
call whose shapes were seen before does not even build the lists: it writes its addresses into those of a `Replay`.
"""

import array
import contextlib
import functools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..._core.checks import Spec
from ..._core.dtypes import numpy_dtype
from ..compiler import ptx as compiler
from ..language import WARP, Array, Index, Kernel, KernelFactory
from .arguments import flatten
from .bindings import checked, driver
from .cublas import Product
from .images import Job, images_of
from .tensor_maps import TensorMaps

OLDEST_CAPABILITY = (7, 5)
_HEADER = (1, 0, 2, 0, 0, 0)  # "buffer", its address, "size", the address of that, "end"; and the size
_SHARED_LIMIT = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
_LARGE_CLUSTERS = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
_LARGEST_CLUSTER = 16
_ALREADY_CURRENT = contextlib.nullcontext()
# cuBLAS divides a deep product among blocks only if it has room for their partial sums.
_DEEP = 2**14
_WORKSPACE_BYTES = 2**22
_DEEP_WORKSPACE_BYTES = 2**24
_HOPPER_WORKSPACE_BYTES = 2**25  # as NVIDIA advises


class Context:
    """One GPU, and the kernels loaded on it."""

    def __init__(self, index: int) -> None:
        checked(driver.cuInit(0))
        handle = checked(driver.cuDeviceGet(index))

        def attribute(name: str) -> int:
            code = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return checked(driver.cuDeviceGetAttribute(code, handle))

        self.name = checked(driver.cuDeviceGetName(256, handle)).split(b"\0")[0].decode()
        self.capability = attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")
        if self.capability < OLDEST_CAPABILITY:
            found = "{}.{}".format(*self.capability)
            raise ValueError(f'backend="cuda" needs compute capability 7.5 or later, but {self.name} has {found}')
        self.multiprocessors = attribute("MULTIPROCESSOR_COUNT")
        self.shared_bytes = attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        self.handle = checked(driver.cuDevicePrimaryCtxRetain(handle))
        self.kernels: dict[Hashable, tuple[Any, Kernel]] = {}

    def current(self) -> contextlib.AbstractContextManager[None]:
        """Makes this device's context current, if another's is, or none yet in this thread."""
        return _ALREADY_CURRENT if int(driver.cuCtxGetCurrent()[1]) == int(self.handle) else self._pushed()

    @contextlib.contextmanager
    def _pushed(self) -> Iterator[None]:
        checked(driver.cuCtxPushCurrent(self.handle))
        try:
            yield
        finally:
            driver.cuCtxPopCurrent()

    def multiprocessors_of(self, stream: int) -> int:
        """A stream of a green context has only some of the card's. Under MPS the card itself reports fewer."""
        with self.current(), contextlib.suppress(RuntimeError):  # drivers before CUDA 12.4 have no such contexts
            refused, green = driver.cuStreamGetGreenCtx(stream)
            if not refused and int(green):
                kind = driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
                return checked(driver.cuGreenCtxGetDevResource(green, kind)).sm.smCount
        return self.multiprocessors

    def load(self, factory: KernelFactory, variant: Hashable, arguments: tuple[Any, ...]) -> tuple[Any, Kernel]:
        """The driver's handle on a kernel, and its description. This device's context is current."""
        [(_, kernel, image)] = images_of({None: Job(factory, variant, arguments, self.capability)})
        return self._load_image(kernel, image)

    def load_all(self, images: Iterable[tuple[Hashable, Kernel, bytes]]) -> None:
        for key, kernel, image in images:
            with self.current():
                self.kernels.setdefault(key, self._load_image(kernel, image))

    def _load_image(self, kernel: Kernel, image: bytes) -> tuple[Any, Kernel]:
        module = checked(driver.cuModuleLoadData(image))
        function = checked(driver.cuModuleGetFunction(module, compiler.entry_name(kernel).encode()))
        most = min(kernel.shared_bytes(kernel.max_warps), self.shared_bytes)
        checked(driver.cuFuncSetAttribute(function, _SHARED_LIMIT, most))
        if kernel.cluster > 1:
            checked(driver.cuFuncSetAttribute(function, _LARGE_CLUSTERS, 1))
        return function, kernel


def _idle_kernel(_: None) -> Kernel:
    def idle() -> None:
        """The driver says how many clusters fit only when it is asked about a kernel."""

    return Kernel(idle, cluster=2)


@functools.cache
def _resident_clusters(context: Context) -> dict[int, int]:
    """By their size. It depends on how the multiprocessors that work are spread over the chip."""
    found = {1: context.multiprocessors}
    if context.capability >= (9, 0):
        with context.current():
            function, _ = context.load(_idle_kernel, None, ())
            checked(driver.cuFuncSetAttribute(function, _SHARED_LIMIT, context.shared_bytes))
            for members in range(2, _LARGEST_CLUSTER + 1):
                config = _configuration(members, WARP, context.shared_bytes, 0, members, False)
                refused, count = driver.cuOccupancyMaxActiveClusters(function, config)
                found[members] = 0 if refused else count
    return found


context_of = functools.cache(Context)


class Launch(NamedTuple):
    """A kernel with its arguments in numba's calling convention."""

    function: Any
    blocks: int
    threads: int
    shared_bytes: int
    cooperative: bool
    overlaps: bool
    cluster: int
    maps: TensorMaps | None
    words: "array.array[int]"  # the header of cuLaunchKernel's `extra` list, then the arguments

    def send(self, words: "array.array[int]", stream: int) -> None:
        address, count = words.buffer_info()
        function, blocks, threads, shared_bytes, cooperative, overlaps, cluster, maps, _ = self
        first = address + 8 * len(_HEADER)
        if cooperative or maps:  # the driver then wants a pointer to each argument
            encoded = maps.encoded(words) if maps else None
            pointers = np.arange(first - 8 * bool(maps), address + 8 * count, 8)
            if encoded is not None:
                pointers[0] = encoded.buffer_info()[0]
            arguments = pointers.ctypes.data, 0
        else:
            words[1], words[3], words[5] = first, address + 8 * 5, 8 * (count - len(_HEADER))
            arguments = 0, address
        if cooperative:
            shape = blocks, 1, 1, threads, 1, 1
            checked(driver.cuLaunchCooperativeKernel(function, *shape, shared_bytes, stream, arguments[0]))
        elif overlaps or cluster > 1:
            config = _configuration(blocks, threads, shared_bytes, stream, cluster, overlaps)
            checked(driver.cuLaunchKernelEx(config, function, *arguments))
        else:
            checked(driver.cuLaunchKernel(function, blocks, 1, 1, threads, 1, 1, shared_bytes, stream, *arguments))


@functools.lru_cache(maxsize=256)
def _configuration(blocks: int, threads: int, shared_bytes: int, stream: int, cluster: int, overlaps: bool) -> Any:
    """Of a launch in clusters, or one that overlaps the kernel ahead of it."""
    in_clusters, overlapping = driver.CUlaunchAttribute(), driver.CUlaunchAttribute()
    in_clusters.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    sides = in_clusters.value.clusterDim
    sides.x, sides.y, sides.z = cluster, 1, 1
    overlapping.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    overlapping.value.programmaticStreamSerializationAllowed = 1
    attributes = [in_clusters] * (cluster > 1) + [overlapping] * overlaps
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes = shared_bytes
    config.hStream = stream
    config.attrs = attributes
    config.numAttrs = len(attributes)
    return config


class Replay(NamedTuple):
    """The launches of one call, to be made again on other arrays of the same shapes, types and strides."""

    context: Context
    scratch: list[tuple[Spec, bool]]
    launches: list[tuple[Any, list[tuple[int, int, int]]]]  # or products; with each pointer's word, array and offset

    def run(self, addresses: list[int], stream: int) -> None:
        """`addresses` are those of the call's arrays, and then of new scratch arrays."""
        with self.context.current():
            for launch, pointers in self.launches:
                words = launch.words[:]
                for word, source, offset in pointers:
                    words[word] = addresses[source] + offset
                launch.send(words, stream)

    def sources(self) -> set[int]:
        return {source for _, pointers in self.launches for _, source, _ in pointers}

    def with_sources(self, place_of: Callable[[int], tuple[int, int]]) -> "Replay":
        """For other `addresses`. `place_of` gives, for each of its arrays, one of those and an offset from it."""
        places = {source: place_of(source) for source in self.sources()}
        launches = [
            (launch, [(word, places[source][0], places[source][1] + offset) for word, source, offset in pointers])
            for launch, pointers in self.launches
        ]
        return Replay(self.context, [], launches)


@dataclass(frozen=True)
class View:
    """As much of a CuPy array as a launch needs. CuPy's own `reshape` may copy without saying so."""

    data: Any
    dtype: Any
    itemsize: int
    size: int
    shape: Index
    strides: Index

    @classmethod
    def standing_in(cls, spec: Spec, data: Any) -> "View":
        """For a new array, in launches that are only planned. `data` is that of any aligned array."""
        dtype = numpy_dtype(spec.dtype)
        strides = tuple(dtype.itemsize * stride for stride in spec.strides)
        return cls(data, dtype, dtype.itemsize, math.prod(spec.shape), spec.shape, strides)


class _Queued(NamedTuple):
    key: Hashable
    job: Job
    blocks: int
    warps: int
    words: list[int]


class Gpu:
    """A `Device`: the caller's device, stream and allocator, for the length of one call. `run` ends the call."""

    def __init__(self, index: int, stream: int, allocate: Callable[[Spec, bool], Array], tf32: bool = False) -> None:
        self.index = index
        self._context = context_of(index)
        self.stream = stream
        self._allocate = allocate
        self.multiprocessors = self._context.multiprocessors_of(stream)
        self.shared_bytes = self._context.shared_bytes
        self.capability, self.tf32 = self._context.capability, tf32
        self._scratch: list[tuple[tuple[Spec, bool], Array]] = []
        self._launches: list[tuple[Launch | Product, dict[int, Array]]] = []
        self._queue: list[tuple[_Queued | Product, dict[int, Array]]] = []
        self._workspace: Array = None

    def scratch(self, shape: Index, dtype: str, zeroed: bool = False) -> Array:
        request = Spec(shape, dtype), zeroed
        self._scratch.append((request, self._allocate(*request)))
        return self._scratch[-1][1]

    def view(self, array: Array, shape: Index, strides: Index, offset: int = 0) -> Array:
        data = array.data + offset if offset and array.size else array.data
        return View(data, array.dtype, array.itemsize, math.prod(shape), shape, strides)

    def address(self, array: Array) -> int:
        return array.data.ptr

    def resident_clusters(self, members: int) -> int:
        if self.capability < (9, 0) or self.multiprocessors < self._context.multiprocessors:
            return self.multiprocessors if members == 1 else 0
        return _resident_clusters(self._context).get(members, 0)

    def launch(self, factory: KernelFactory, variant: Hashable, blocks: int, warps: int, *arguments: Any) -> None:
        if blocks == 0:
            return
        words = list(_HEADER)
        kinds = [factory, variant]
        arrays: dict[int, Array] = {}
        flatten(arguments, words, kinds, arrays)
        job = Job(factory, variant, arguments, self._context.capability)
        self._queue.append((_Queued(tuple(kinds), job, blocks, warps, words), arrays))

    def missing(self) -> dict[Hashable, Job]:
        """The kernels that were asked for, and have yet to be loaded."""
        queued = [each for each, _ in self._queue if isinstance(each, _Queued)]
        return {each.key: each.job for each in queued if each.key not in self._context.kernels}

    def run(self, foresee: Callable[[], dict[Hashable, Job]] = dict) -> None:
        """Sends all that was asked for. Its kernels are then known, and so can be compiled side by side.

        While it has to compile, spare cores take the kernels that `foresee` expects of a later call.
        """
        if missing := self.missing():
            self._context.load_all(images_of(missing, foresee))
        with self._context.current():
            for each, arrays in self._queue:
                launch: Any = self._launch_of(each, arrays) if isinstance(each, _Queued) else each
                launch.send(launch.words, self.stream)
                self._launches.append((launch, arrays))
        self._queue.clear()

    def _launch_of(self, queued: _Queued, arrays: dict[int, Array]) -> Launch:
        key, job, blocks, warps, words = queued
        function, kernel = self._context.kernels[key]
        shape = blocks, warps * WARP, kernel.shared_bytes(warps)
        if kernel.cooperative:
            each = checked(driver.cuOccupancyMaxActiveBlocksPerMultiprocessor(function, *shape[1:]))
            if blocks > (room := each * self.multiprocessors):
                raise RuntimeError(f"a cooperative kernel needs {blocks} blocks at once, but the GPU holds {room}")
        overlaps = kernel.overlaps and self._context.capability >= (9, 0)
        has_pairs = self._context.capability == (9, 0) and self.multiprocessors == self._context.multiprocessors
        is_paired = kernel.paired and has_pairs and blocks % 2 == 0 and 2 * blocks <= self.multiprocessors
        cluster = 2 if is_paired else kernel.cluster
        maps = TensorMaps.of(kernel, job.arguments, arrays, words) if kernel.mapped else None
        return Launch(function, *shape, kernel.cooperative, overlaps, cluster, maps, array.array("q", words))

    def launch_grid(self, kernel: Kernel, blocks: Index, threads: Index, dynamic_bytes: int, arguments: Any) -> None:
        """A user's kernel: up to three axes of any size, and scalars of any width. It is not replayed."""
        words: list[int] = []
        kinds: list[Any] = [kernel]
        flatten(arguments, words, kinds, {})
        values = array.array("q", words or [0])
        first, count = values.buffer_info()
        pointers = array.array("q", range(first, first + 8 * count, 8))
        shape = *(*blocks, 1, 1)[:3], *(*threads, 1, 1)[:3]
        shared_bytes = dynamic_bytes + kernel.shared_bytes(-(-math.prod(threads) // WARP))
        key = tuple(kinds)
        kernels = self._context.kernels
        with self._context.current():
            if key not in kernels:
                kernels[key] = self._context.load(lambda _: kernel, None, arguments)
            function, _ = kernels[key]
            checked(driver.cuFuncSetAttribute(function, _SHARED_LIMIT, shared_bytes))
            checked(driver.cuLaunchKernel(function, *shape, shared_bytes, self.stream, pointers.buffer_info()[0], 0))

    def multiply(self, out: Array, left: Array, right: Array, operand: str, adds: bool = False) -> None:
        needed = _DEEP_WORKSPACE_BYTES if left.shape[1] > _DEEP else _WORKSPACE_BYTES
        needed = _HOPPER_WORKSPACE_BYTES if self.capability >= (9, 0) else needed
        if self._workspace is None or 4 * self._workspace.size < needed:
            self._workspace = self.scratch((needed // 4,), "float32")
        arrays = out, left, right, self._workspace
        self._queue.append((Product.of(self.index, arrays, operand, adds), dict(enumerate(arrays))))

    def replay(self, arrays: list[Array]) -> Replay | None:
        """What was launched on views of `arrays` and of scratch; None if their memory does not tell them apart."""
        owners = {}
        for i, source in enumerate(arrays + [scratch for _, scratch in self._scratch]):
            if source is not None and source.size:
                data = source.data
                if id(data.mem) in owners:
                    return None
                owners[id(data.mem)] = i, data.ptr
        launches = []
        for launch, views in self._launches:
            pointers = []
            for word, view in views.items():
                if view.size:
                    i, start = owners[id(view.data.mem)]
                    pointers.append((word, i, launch.words[word] - start))
            launches.append((launch, pointers))
        return Replay(self._context, [request for request, _ in self._scratch], launches)
