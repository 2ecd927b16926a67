"""Runs kernels on the CPU. The blocks of a cluster, or of a cooperative kernel, take turns."""

import itertools
from collections.abc import Hashable
from typing import Any

import numpy as np

from ..._core.columns import host_view
from ..._core.dtypes import numpy_dtype
from ..language import WARP, Array, Index, Kernel, KernelFactory
from ..language.emulated import KernelError, poisoned
from ..language.matrix import to_tf32
from .memory import guarded
from .threads import Block, Dim3, Launch, greenlet
from .tracing import Trace


class Emulator:
    """A `Device` for NumPy arrays. By default it is an Ampere card with two multiprocessors."""

    def __init__(
        self,
        multiprocessors: int = 2,
        shared_bytes: int = 99 * 1024,
        capability: tuple[int, int] = (8, 0),
        tf32: bool = False,
        trace: Trace | None = None,
    ) -> None:
        self.multiprocessors, self.shared_bytes = multiprocessors, shared_bytes
        self.capability, self.tf32, self.trace = capability, tf32, trace

    def scratch(self, shape: Index, dtype: str, zeroed: bool = False) -> Array:
        return (np.zeros if zeroed else poisoned)(shape, numpy_dtype(dtype))

    def view(self, array: Array, shape: Index, strides: Index, offset: int = 0) -> Array:
        start = host_view(array, (2,), (offset,))[1:] if offset else array
        return host_view(start, shape, strides)

    @np.errstate(all="ignore")
    def multiply(self, out: Array, left: Array, right: Array, operand: str, adds: bool = False) -> None:
        for matrix in (out, left, right):
            if matrix.itemsize not in matrix.strides[matrix is out :]:
                raise KernelError(f"cuBLAS cannot take a matrix of shape {matrix.shape} and strides {matrix.strides}")
        left, right = ((to_tf32(factor) if operand == "tf32" else factor).astype(float) for factor in (left, right))
        out[...] = left @ right + (out if adds else 0)

    def address(self, array: Array) -> int:
        return array.ctypes.data

    def resident_clusters(self, members: int) -> int:
        return self.multiprocessors // members if members == 1 or self.capability >= (9, 0) else 0

    def launch(self, factory: KernelFactory, variant: Hashable, blocks: int, warps: int, *arguments: Any) -> None:
        kernel = factory(variant)
        name = kernel.function.__name__
        shared = kernel.shared_bytes(warps)
        if not 1 <= warps <= kernel.max_warps:
            raise KernelError(f"{name} takes 1 to {kernel.max_warps} warps a block, not {warps}")
        if shared > self.shared_bytes:
            raise KernelError(f"{name} needs {shared} bytes of shared memory, but the card has {self.shared_bytes}")
        if kernel.cooperative and blocks > self.multiprocessors:
            raise KernelError(f"{name} needs {blocks} blocks resident, but the card holds {self.multiprocessors}")
        if kernel.cluster > 1 and (blocks % kernel.cluster or not self.resident_clusters(kernel.cluster)):
            raise KernelError(f"{name} cannot run {blocks} blocks in clusters of {kernel.cluster} on this card")

        self.launch_grid(kernel, (blocks,), (warps * WARP,), 0, arguments)

    def launch_grid(self, kernel: Kernel, blocks: Index, threads: Index, dynamic_bytes: int, given: Any) -> None:
        """As `launch`, with up to three axes of any size."""
        names = kernel.function.__code__.co_varnames if self.trace and not self.trace.shared_only else ()
        arguments = tuple(guarded(value, names[i] if i < len(names) else None) for i, value in enumerate(given))
        for array in kernel.mapped_arrays(arguments):
            array.is_mapped = True
        launch = Launch(Dim3(*blocks), Dim3(*threads), kernel.shared, dynamic_bytes, self.trace)
        grid = (Block(index, position, launch) for index, position in enumerate(launch.grid.indices()))
        if kernel.cooperative:
            _take_turns(list(grid), kernel.function, arguments)
        elif kernel.cluster > 1:
            while cluster := list(itertools.islice(grid, kernel.cluster)):
                for block in cluster:
                    block.cluster = cluster
                _take_turns(cluster, kernel.function, arguments)
        else:
            for block in grid:
                block.run(kernel.function, arguments)
        if self.trace:
            self.trace.launches += 1


def _take_turns(blocks: list[Block], function: Any, arguments: tuple[Any, ...]) -> None:
    paused = {block: greenlet.greenlet(lambda block=block: block.run(function, arguments)) for block in blocks}
    for block in blocks:
        block.scheduler = greenlet.getcurrent()
    while paused:
        ready = [block for block in paused if block.may_go_on()]
        if not ready:
            raise KernelError(f"{function.__name__}: block {next(iter(paused)).index} waits for ever")
        block = ready[0]  # it runs ahead as far as it can, which shows a missing wait
        stopped_at = paused[block].switch()
        if stopped_at is None:
            del paused[block]
        else:
            paused[block] = stopped_at
