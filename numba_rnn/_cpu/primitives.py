"""Building blocks that LLVM can vectorise. `np.exp` is a library call, which it cannot."""

import cmath
import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.imputils import impl_ret_borrowed
from numba.extending import intrinsic, overload
from numba.np.arrayobj import populate_array

from .._core.numerics import EXP2_SERIES, LN_2, LOG1P_SERIES, LOG2_E
from .jit import OPTIONS, allocating_helper, helper
from .memory import CACHE_LINE

_LOG1P = tuple(map(np.float32, LOG1P_SERIES))
_TANH = tuple(map(np.float32, (-1 / 3, 2 / 15, -17 / 315, 62 / 2835, -1382 / 155925)))  # Taylor's, from x ** 3 on
_INLINE = dict(jit_options=OPTIONS | dict(forceinline=True), strict=False)
_ONE = np.float32(1)
_ZERO = np.float32(0)


@intrinsic(prefer_literal=True)
def _stack_array(typing: Any, rows: Any, columns: Any, dtype: Any) -> Any:
    if not (isinstance(rows, types.IntegerLiteral) and isinstance(columns, types.IntegerLiteral)):
        return None
    result = types.Array(dtype.dtype, 2, "C")

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        element = context.get_data_type(result.dtype)
        shape = (rows.literal_value, columns.literal_value)
        size = context.get_abi_sizeof(element)
        view = context.make_array(result)(context, builder)
        data = cgutils.alloca_once(builder, element, size=math.prod(shape))
        data.align = 64
        extents, strides = ([cgutils.intp_t(n) for n in pair] for pair in (shape, (size * shape[1], size)))
        populate_array(view, data=data, shape=extents, strides=strides, itemsize=size, meminfo=None)
        return view._getvalue()

    return result(rows, columns, dtype), codegen


# `stack_array(rows, columns, dtype)`, with constant sizes, is an uninitialised array that lives until the function
# returns. LLVM knows that it overlaps no other, so loops over it vectorise with no checks at run time.
stack_array: Any = _stack_array


@allocating_helper
def aligned_rows(rows: int, columns: int, dtype: Any) -> Any:
    """As `memory.aligned`, but within a kernel, and not cleared."""
    room = np.empty(rows * columns + CACHE_LINE, dtype)
    first = -np.int64(room.ctypes.data) % CACHE_LINE // room.itemsize
    return room[first : first + rows * columns].reshape(rows, columns)


@intrinsic
def _as_contiguous(typing: Any, array: Any) -> Any:
    result = array.copy(layout="C")
    return result(array), lambda context, builder, _, arguments: impl_ret_borrowed(context, builder, result, *arguments)


# `as_contiguous(array)` promises the compiler that it is.
as_contiguous: Any = _as_contiguous


@intrinsic
def _copy_row(typing: Any, target: Any, source: Any) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        rows = [
            context.make_array(kind)(context, builder, row) for kind, row in zip(signature.args, arguments, strict=True)
        ]
        count = builder.extract_value(rows[1].shape, 0)
        size = cgutils.intp_t(context.get_abi_sizeof(context.get_data_type(source.dtype)))
        is_dense = cgutils.bool_t(target.dtype == source.dtype)
        for row in rows:
            is_dense = builder.and_(is_dense, builder.icmp_signed("==", builder.extract_value(row.strides, 0), size))
        with builder.if_else(is_dense) as (dense, strided):
            with dense:
                cgutils.raw_memmove(builder, rows[0].data, rows[1].data, count, size)
            with strided, cgutils.for_range(builder, count) as loop:
                to, at = (
                    cgutils.get_item_pointer(context, builder, kind, row, [loop.index])
                    for kind, row in zip(signature.args, rows, strict=True)
                )
                builder.store(context.cast(builder, builder.load(at), source.dtype, target.dtype), to)

    return types.void(target, source), codegen


# `copy_row(target, source)` is `target[:len(source)] = source` for one-dimensional arrays. Kernels have dozens of
# these, and one `memmove` compiles much faster than a loop that LLVM vectorises.
copy_row: Any = _copy_row


@helper
def dot(one: Any, other: Any) -> Any:
    total = one.dtype.type(0)
    for j in range(len(one)):
        total += one[j] * other[j]
    return total


@intrinsic
def _prefetch(typing: Any, address: Any) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        word = cgutils.int32_t
        pointer = builder.inttoptr(arguments[0], cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [pointer.type, word, word, word])
        builder.call(
            builder.module.declare_intrinsic("llvm.prefetch", [pointer.type], kind),
            [pointer, word(0), word(2), word(1)],
        )

    return types.void(types.int64), codegen


@helper
def prefetch_row(row: Any, distance: int) -> None:
    """Warms the cache with the memory `distance` bytes from the start of a row. That need not exist."""
    for offset in range(0, min(len(row) * row.itemsize, 512), 64):  # the processor follows a longer row by itself
        _prefetch(np.int64(row.ctypes.data) + distance + offset)


def exp2(x: Any) -> Any:
    """2 ** x, real or complex. In float32 it is good to 2 ulp, and flushes subnormals."""
    return np.exp2(x)


def log1p_unit(x: Any) -> Any:
    """log(1 + x) for x in [0, 1]."""
    return np.log1p(x)


def log1p(x: Any) -> Any:
    """log(1 + x) for finite x from 0 up, or NaN."""
    return np.log1p(x)


@intrinsic
def _maximum(typing: Any, one: Any, other: Any) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = arguments[0].type
        function = builder.module.declare_intrinsic("llvm.maximum", [kind], ir.FunctionType(kind, [kind, kind]))
        return builder.call(function, arguments, fastmath=("nsz",))

    return one(one, one), codegen


# `maximum(one, other)` is NaN if either is. Unlike `max`, it lets a loop that searches for the largest vectorise.
maximum: Any = _maximum


@intrinsic
def _exp2_single(typing: Any, x: Any) -> Any:
    """In LLVM's own terms, since the kernels' licence to reorder sums must not reach these."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        [x] = arguments
        single = ir.FloatType()
        word = ir.IntType(32)
        exact = ("contract",)

        def multiply_add(a: Any, b: Any, c: Any) -> Any:
            return builder.fadd(builder.fmul(a, b, flags=exact), c, flags=exact)

        for comparison, limit in (("<", single(-127)), (">", single(128))):
            x = builder.select(builder.fcmp_ordered(comparison, x, limit), limit, x)
        # Adding 2 ** 23 rounds x, and leaves the biased exponent of 2 ** x in the low bits.
        shifted = builder.fadd(x, single(2**23 + 127), flags=exact)
        f = builder.fsub(x, builder.fsub(shifted, single(2**23 + 127), flags=exact), flags=exact)
        scale = builder.bitcast(builder.shl(builder.bitcast(shifted, word), word(23)), single)
        # Odd and even terms apart: the loops that use this are bound by the length of the chain.
        c = [single(value) for value in EXP2_SERIES]
        square = builder.fmul(f, f, flags=exact)
        high = multiply_add(multiply_add(f, c[6], c[5]), square, multiply_add(f, c[4], c[3]))
        series = multiply_add(high, square, multiply_add(f, c[2], c[1]))
        return builder.fmul(multiply_add(series, f, c[0]), scale, flags=exact)

    return types.float32(types.float32), codegen


@overload(exp2, **_INLINE)
def _exp2(x: Any) -> Any:
    if isinstance(x, types.Complex):
        scalar = x
        return lambda x: scalar(cmath.exp(x * LN_2))
    return (lambda x: _exp2_single(x)) if x == types.float32 else lambda x: np.exp2(x)


@overload(log1p_unit, **_INLINE)
def _log1p_unit(x: Any) -> Any:
    def single(x: Any) -> Any:
        c = _LOG1P
        tail = c[4] + x * (c[5] + x * (c[6] + x * (c[7] + x * c[8])))
        return x * (c[0] + x * (c[1] + x * (c[2] + x * (c[3] + x * tail))))

    return single if x == types.float32 else lambda x: np.log1p(x)


@overload(log1p, **_INLINE)
def _log1p(x: Any) -> Any:
    def single(x: Any) -> Any:
        bits = np.float32(_ONE + x).view(np.int32)
        fraction = np.int32(bits & 0x7FFFFF | 0x3F800000).view(np.float32) - _ONE
        octaves = np.float32(np.int32((bits >> 23) - 127))
        return log1p_unit(fraction if x >= _ONE else x) + (octaves if x >= _ONE else _ZERO) * np.float32(LN_2)

    return single if x == types.float32 else lambda x: np.log1p(x)


@helper
def sigmoid(x: Any) -> Any:
    return _ONE / (_ONE + exp2(x * type(x)(-LOG2_E)))


def tanh(x: Any) -> Any:
    """In float32 it is good to 4 ulp."""
    return np.tanh(x)


@overload(tanh, **_INLINE)
def _tanh(x: Any) -> Any:
    def single(x: Any) -> Any:
        c = _TANH
        square = x * x
        near_zero = x + x * square * (c[0] + square * (c[1] + square * (c[2] + square * (c[3] + square * c[4]))))
        decay = exp2(abs(x) * np.float32(-2 * LOG2_E))
        return near_zero if square < np.float32(0.1) else math.copysign((_ONE - decay) / (_ONE + decay), x)

    return single if x == types.float32 else lambda x: np.tanh(x)


@helper
def softplus(x: Any) -> Any:
    return (x if x > _ZERO else _ZERO) + log1p_unit(exp2(abs(x) * type(x)(-LOG2_E)))
