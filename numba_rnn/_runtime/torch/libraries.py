"""torch's devices as array libraries. CUDA tensors reach the kernels as CuPy arrays, by DLPack, with no copy."""

import functools
from typing import Any

import numpy as np
import torch
from torch.utils.dlpack import to_dlpack

from ..._core.checks import Spec
from ..._core.dtypes import name_of, numpy_dtype
from ..._core.optional import require
from ..libraries import ArrayLibrary, GpuLibrary
from . import private


@functools.lru_cache(maxsize=4096)
def strided(spec: Spec) -> tuple[tuple[int, ...], tuple[int, ...], torch.dtype]:
    return spec.shape, spec.strides, getattr(torch, spec.dtype)


@functools.lru_cache(maxsize=4096)
def _as_numpy_sees(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> tuple[dict[str, Any], Any]:
    """The array interface of a tensor's entries as bytes, but for their address; and their type."""
    in_bytes = tuple(dtype.itemsize * stride for stride in strides)
    interface = dict(version=3, typestr=f"|V{dtype.itemsize}", shape=tuple(shape), strides=in_bytes)
    return interface, numpy_dtype(name_of(dtype))


class _Memory:
    """Shows a CPU tensor to NumPy. `Tensor.numpy` would forbid resizing its storage for ever, as FSDP must."""

    def __init__(self, tensor: torch.Tensor, interface: dict[str, Any]) -> None:
        self.tensor = tensor
        self.__array_interface__ = dict(interface, data=(tensor.data_ptr(), False))


class TorchLibrary(ArrayLibrary):
    def __init__(self, device: torch.device) -> None:
        self._device = device

    def empty(self, spec: Spec, zeroed: bool = False) -> torch.Tensor:
        order = spec.order or tuple(range(len(spec.shape)))
        tensor = torch.empty_permuted(spec.shape, order, dtype=getattr(torch, spec.dtype), device=self._device)
        return tensor.zero_() if zeroed else tensor

    def plain(self, array: torch.Tensor) -> Any:
        if not array.data_ptr():
            return self.to_host(array)
        interface, dtype = _as_numpy_sees(array.shape, array.stride(), array.dtype)
        return np.asarray(_Memory(array, interface)).view(dtype)

    def signature(self, array: torch.Tensor) -> tuple[Any, ...]:
        return array.shape, array.dtype, array.stride()

    def threads(self) -> int:
        return torch.get_num_threads()

    def tf32(self) -> bool:
        return private.matmul_precision() == "tf32"

    def on_host(self, array: torch.Tensor) -> bool:
        return array.is_cpu

    def to_host(self, array: torch.Tensor) -> np.ndarray:
        if array.dtype is torch.bfloat16:
            return array.view(torch.int16).numpy(force=True).view(numpy_dtype("bfloat16"))
        return array.numpy(force=True)


class TorchGpuLibrary(TorchLibrary, GpuLibrary):
    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.device = device.index
        self._from_dlpack = require("cupy", "Running on a GPU").from_dlpack
        require("ml_dtypes", "Running on a GPU")

    def empty(self, spec: Spec, zeroed: bool = False) -> torch.Tensor:
        if zeroed or private.current_device() != self.device:
            return super().empty(spec, zeroed)
        return private.empty_on_current_device(*strided(spec))

    def plain(self, array: torch.Tensor) -> Any:
        return self._from_dlpack(to_dlpack(array))  # a capsule, since the __dlpack__ protocol costs seven times more

    def address(self, array: torch.Tensor) -> int:
        return array.data_ptr()

    def stream(self) -> int:
        return private.current_stream(self.device)

    def capturing(self) -> bool:
        with torch.cuda.device(self.device):
            return torch.cuda.is_current_stream_capturing()

    def upload(self, array: torch.Tensor) -> torch.Tensor:
        return array.to(self._device, non_blocking=not array.is_pinned())  # pageable memory is read before this returns

    def version(self, array: torch.Tensor) -> Any:
        return private.version(array)


@functools.cache
def library_of(device: torch.device) -> TorchLibrary:
    return TorchGpuLibrary(device) if device.type == "cuda" else TorchLibrary(device)
