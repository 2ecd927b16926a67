"""From a kernel's Python source to machine code. None of this needs a GPU."""

import contextlib
import functools
import re
from typing import Any, NamedTuple

import numpy as np

from ..._core.stack import with_deep_stack
from .. import language
from ..language import WARP, Kernel, SharedArray, is_numba_code
from ..language.binding import is_kernel_code, is_namespace, rebound, rebound_namespace
from ..language.emulated import EmulatedCuda
from ..language.primitives import fresh_thread_index, thread_index
from ..language.tma import MAP_BYTES, MAPS
from . import numba_cuda
from .assembler import Capability, UnknownCardError, assemble


class _Target(NamedTuple):
    """What a device function is compiled for."""

    capability: Capability
    recomputes_indices: bool


def compile_image(kernel: Kernel, arguments: tuple[Any, ...], card: Capability) -> bytes:
    """What the driver loads: machine code, or PTX where only the driver can assemble it well."""
    target = target_for(card)
    ptx = compile_ptx(kernel, arguments, target)
    if "setmaxnreg" in ptx:  # nvJitLink would ignore it. Any driver for Hopper takes this version.
        return re.sub(r"\.version [\d.]+", ".version 8.0", ptx, count=1).encode() + b"\0"
    if target[0] == card[0]:
        with contextlib.suppress(UnknownCardError):
            return assemble(ptx, target).cubin
    return ptx.encode() + b"\0"


def target_for(card: Capability) -> Capability:
    """The card itself if the compiler knows it, and otherwise the first card of the newest family that it does know."""
    numba_cuda.load()
    from numba.cuda.cudadrv.nvrtc import get_supported_ccs

    known = get_supported_ccs()
    return card if card in known else max(each for each in known if each < card and each[1] == 0)


def compile_ptx(kernel: Kernel, arguments: tuple[Any, ...], capability: Capability) -> str:
    """The kernel's PTX for arguments of the same types as `arguments`."""
    with numba_cuda.targeting(capability):
        from .emitter import Emitter

        Emitter.capability = capability
        ptx, _ = with_deep_stack(
            numba_cuda.load().compile_ptx,
            _rebound(kernel.function, _Target(capability, False)),
            tuple(_numba_type(arguments)),
            cc=capability,
            launch_bounds=(kernel.max_warps * WARP, kernel.min_blocks),
        )
    # numba's name for the kernel spells out every argument's type; profilers read better with the function's own.
    [mangled] = re.findall(r"\.entry (\w+)", ptx)
    ptx = ptx.replace(mangled, entry_name(kernel))
    if kernel.mapped:  # numba has no type for such a parameter
        opening = f".entry {entry_name(kernel)}("
        ptx = ptx.replace(opening, f"{opening}.param .align 64 .b8 {MAPS}[{MAP_BYTES * len(kernel.mapped)}],")
    return ptx.replace(".target sm_90", ".target sm_90a") if "wgmma." in ptx else ptx


def entry_name(kernel: Kernel) -> str:
    return re.sub(r"[^A-Za-z0-9]", "_", kernel.function.__name__).strip("_") or "kernel"


def _scalar_type(dtype: np.dtype) -> Any:
    if dtype.names:
        from numba.cuda.np.numpy_support import from_dtype

        return from_dtype(dtype)
    return getattr(numba_cuda.load().types, "boolean" if dtype.kind == "b" else dtype.name)


def _numba_type(value: Any) -> Any:
    types = numba_cuda.load().types
    if value is None:
        return types.none
    if isinstance(value, np.generic):
        return _scalar_type(value.dtype)
    if isinstance(value, int):
        return types.int64
    if isinstance(value, float):
        return types.float64
    if isinstance(value, tuple):
        return types.BaseTuple.from_types([_numba_type(item) for item in value], type(value))
    return types.Array(_scalar_type(value.dtype), len(value.shape), "A")


def _rebound(function: Any, target: _Target) -> Any:
    """A copy of `function` in which each name has its meaning on the GPU."""
    from .loops import counted_range

    copy = rebound(function, functools.partial(_meaning, target))
    if not is_numba_code(function):
        copy.__globals__["counted_range"] = counted_range  # under another name: numba refuses a redefined `range`
        renamed = tuple("counted_range" if name == "range" else name for name in copy.__code__.co_names)
        copy.__code__ = copy.__code__.replace(co_names=renamed)
    return copy


def _meaning(target: _Target, value: Any) -> Any:
    from .loops import unrolled_range

    if value is language.unrolled:
        return unrolled_range
    if value is thread_index and target.recomputes_indices:
        return _callable(fresh_thread_index, target)
    if isinstance(value, EmulatedCuda):
        return numba_cuda.load()
    if is_kernel_code(value) and is_numba_code(value):  # not kept, since a notebook may change what it calls
        return numba_cuda.load().jit(_rebound(value, target), device=True)
    if isinstance(value, SharedArray) or is_kernel_code(value):
        return _callable(value, target)
    if is_namespace(value):
        return rebound_namespace(value, functools.partial(_meaning, target))
    return value


@functools.cache
def _callable(value: Any, target: _Target) -> Any:
    from . import (
        arithmetic_lowering,
        cluster_lowering,
        field_lowering,
        matrix_lowering,
        mbarrier_lowering,
        memory_lowering,
        patch_lowering,
        shared_lowering,
        sync_lowering,
        tma_lowering,
        warpgroup_lowering,
    )
    from .emitter import with_signature_of

    if isinstance(value, SharedArray):
        return numba_cuda.intrinsic(shared_lowering.shared_array(value, _scalar_type(value.dtype)))
    if value.kernel_role == "primitive":
        modules = (
            memory_lowering,
            patch_lowering,
            shared_lowering,
            sync_lowering,
            arithmetic_lowering,
            matrix_lowering,
            field_lowering,
            cluster_lowering,
            mbarrier_lowering,
            tma_lowering,
            warpgroup_lowering,
        )
        lowering = next(vars(module)[value.__name__] for module in modules if value.__name__ in vars(module))
        return numba_cuda.intrinsic(with_signature_of(value, lowering))
    target = target._replace(recomputes_indices=True) if hasattr(value, "recomputes_indices") else target
    inline = "always" if value.kernel_role == "viewing_function" else "never"
    return numba_cuda.load().jit(_rebound(value, target), device=True, forceinline=True, inline=inline)
