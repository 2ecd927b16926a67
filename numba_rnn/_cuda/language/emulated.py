"""What `cuda` means while the emulator runs a kernel."""

import functools
import operator
import sys
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

WARP = 32
ALL_LANES = 2**WARP - 1


class KernelError(RuntimeError):
    """A kernel did something that would fault, hang or be undefined on a GPU."""


class NotEmulatedError(NotImplementedError, AttributeError):
    pass


class _Emulation(threading.local):
    thread: Any = None  # the emulated thread that is running


emulation = _Emulation()


def as_dtype(kind: Any) -> np.dtype:
    """From NumPy's name for a type, or numba's."""
    return np.dtype(str(kind) if type(kind).__module__.startswith("numba.") else kind)


def poisoned(shape: Any, dtype: Any) -> np.ndarray:
    """Fresh emulated memory, all ones in binary (NaN, or -1), so that reading it before writing it shows."""
    array = np.empty(shape, as_dtype(dtype))
    array.reshape(-1).view(np.uint8).fill(255)
    return array


_poisoned_once = functools.lru_cache(maxsize=256)(poisoned)


class _Namespace:
    _name = "cuda"

    def __getattr__(self, name: str) -> Any:
        raise NotEmulatedError(f"{self._name}.{name} is not emulated by numba_rnn.kernel")


class _Local(_Namespace):
    _name = "cuda.local"

    @staticmethod
    def array(shape: Any, dtype: Any, alignment: int | None = None) -> np.ndarray:
        array = _poisoned_once(shape, dtype).copy()
        return array.view(np.recarray) if array.dtype.names else array


class _Shared(_Namespace):
    _name = "cuda.shared"

    @staticmethod
    def array(shape: Any, dtype: Any, alignment: int | None = None) -> Any:
        caller = sys._getframe(1)
        return emulation.thread.block.declared_array((caller.f_code, caller.f_lasti), shape, as_dtype(dtype))


class _Constant(_Namespace):
    _name = "cuda.const"
    array_like = staticmethod(np.asarray)


def _atomic(combine: Callable[..., Any]) -> Any:
    def operation(array: Any, index: Any, *values: Any) -> Any:
        return array.update(index, lambda old: combine(old, *map(array.dtype.type, values)))

    return staticmethod(operation)


class _Atomic(_Namespace):
    _name = "cuda.atomic"
    add = _atomic(operator.add)
    sub = _atomic(operator.sub)
    and_ = _atomic(operator.and_)
    or_ = _atomic(operator.or_)
    xor = _atomic(operator.xor)
    max = _atomic(max)
    min = _atomic(min)
    nanmax = _atomic(np.fmax)
    nanmin = _atomic(np.fmin)
    exch = _atomic(lambda old, new: new)
    inc = _atomic(lambda old, limit: 0 if old >= limit else old + 1)
    dec = _atomic(lambda old, limit: limit if old == 0 or old > limit else old - 1)
    cas = _atomic(lambda old, expected, new: new if old == expected else old)

    def compare_and_swap(self, array: Any, expected: Any, new: Any) -> Any:
        return self.cas(array, 0, expected, new)


def _shuffled(offers: list[Any], source: int) -> Any:
    """Beyond the warp, a lane gets its own value. From a lane that takes no part, it gets garbage."""
    own = offers[emulation.thread.lane]
    if not 0 <= source < WARP:
        return own
    taking_part = source < len(offers) and offers[source] is not None
    return offers[source] if taking_part else poisoned((), np.asarray(own).dtype)[()]


def _lanes_where(offers: list[Any], test: Callable[[Any], Any]) -> np.uint32:
    return np.uint32(sum(1 << lane for lane, offer in enumerate(offers) if offer is not None and test(offer)))


def _present(offers: list[Any]) -> list[Any]:
    return [offer for offer in offers if offer is not None]


def _bits(x: Any) -> str:
    """A Python integer has 64, as in numba."""
    count = 8 * np.asarray(x).itemsize
    return format(int(x) % 2**count, f"0{count}b")


def _per_axis(values: list[int], axes: int) -> Any:
    if axes not in (1, 2, 3):
        raise KernelError(f"a grid was asked for {axes} axes; expected 1, 2 or 3")
    return values[0] if axes == 1 else tuple(values[:axes])


class EmulatedCuda(_Namespace):
    """The names of `numba.cuda` that a kernel can use in the emulator."""

    local = _Local()
    shared = _Shared()
    const = _Constant()
    atomic = _Atomic()
    warpsize = WARP
    threadIdx = property(lambda self: emulation.thread.threadIdx)
    blockIdx = property(lambda self: emulation.thread.block.blockIdx)
    blockDim = property(lambda self: emulation.thread.block.blockDim)
    gridDim = property(lambda self: emulation.thread.block.gridDim)
    laneid = property(lambda self: emulation.thread.lane)

    def grid(self, axes: int) -> Any:
        sides = zip(self.blockIdx, self.blockDim, self.threadIdx, strict=True)
        return _per_axis([block * size + thread for block, size, thread in sides], axes)

    def gridsize(self, axes: int) -> Any:
        return _per_axis(list(map(operator.mul, self.gridDim, self.blockDim)), axes)

    def syncthreads(self) -> None:
        emulation.thread.meet("syncthreads")

    def syncthreads_count(self, predicate: Any) -> int:
        return sum(emulation.thread.vote(predicate))

    def syncthreads_and(self, predicate: Any) -> int:
        return int(all(emulation.thread.vote(predicate)))

    def syncthreads_or(self, predicate: Any) -> int:
        return int(any(emulation.thread.vote(predicate)))

    def syncwarp(self, mask: int = ALL_LANES) -> None:
        emulation.thread.meet("syncwarp", None, mask)

    def threadfence(self) -> None:
        """The emulator's memory is always in order."""

    threadfence_block = threadfence_system = threadfence

    def shfl_sync(self, mask: int, value: Any, src_lane: int) -> Any:
        return _shuffled(emulation.thread.meet("shuffle", value, mask), src_lane % WARP)

    def shfl_up_sync(self, mask: int, value: Any, delta: int) -> Any:
        return _shuffled(emulation.thread.meet("shuffle", value, mask), self.laneid - int(delta))

    def shfl_down_sync(self, mask: int, value: Any, delta: int) -> Any:
        return _shuffled(emulation.thread.meet("shuffle", value, mask), self.laneid + int(delta))

    def shfl_xor_sync(self, mask: int, value: Any, lane_mask: int) -> Any:
        return _shuffled(emulation.thread.meet("shuffle", value, mask), self.laneid ^ int(lane_mask))

    def ballot_sync(self, mask: int, predicate: Any) -> np.uint32:
        return _lanes_where(emulation.thread.meet("vote", predicate, mask), bool)

    def any_sync(self, mask: int, predicate: Any) -> bool:
        return any(_present(emulation.thread.meet("vote", predicate, mask)))

    def all_sync(self, mask: int, predicate: Any) -> bool:
        return all(_present(emulation.thread.meet("vote", predicate, mask)))

    def eq_sync(self, mask: int, predicate: Any) -> bool:
        return len(set(_present(emulation.thread.meet("vote", bool(predicate), mask)))) == 1

    def match_any_sync(self, mask: int, value: Any) -> np.uint32:
        return _lanes_where(emulation.thread.meet("match", value, mask), lambda offer: offer == value)

    def lanemask_lt(self) -> np.uint32:
        return np.uint32((1 << self.laneid) - 1)

    def popc(self, x: Any) -> int:
        return _bits(x).count("1")

    def clz(self, x: Any) -> int:
        return len(_bits(x).partition("1")[0])

    def ffs(self, x: Any) -> int:
        return _bits(x)[::-1].find("1") + 1

    def brev(self, x: Any) -> Any:
        return np.dtype(f"u{np.asarray(x).itemsize}").type(int(_bits(x)[::-1], 2))

    def fma(self, a: Any, b: Any, c: Any) -> Any:
        return np.result_type(a, b, c).type(np.longdouble(a) * b + c)

    def selp(self, condition: Any, a: Any, b: Any) -> Any:
        return a if condition else b
