"""Building blocks that LLVM can vectorise. `np.exp` is a library call, which it cannot."""

import cmath
import math
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, overload
from numba.np.arrayobj import populate_array

from .._numerics import EXP2_SERIES, LN_2, LOG1P_SERIES, LOG2_E
from .jit import OPTIONS, helper

_EXP2, _LOG1P = tuple(map(np.float32, EXP2_SERIES)), tuple(map(np.float32, LOG1P_SERIES))
_INLINE = dict(jit_options=OPTIONS | dict(forceinline=True), strict=False)
_ONE, _ZERO = np.float32(1), np.float32(0)


@intrinsic(prefer_literal=True)
def _stack_array(typing: Any, rows: Any, columns: Any, dtype: Any) -> Any:
    if not (isinstance(rows, types.IntegerLiteral) and isinstance(columns, types.IntegerLiteral)):
        return None
    result = types.Array(dtype.dtype, 2, "C")

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        element, shape = context.get_data_type(result.dtype), (rows.literal_value, columns.literal_value)
        size, view = context.get_abi_sizeof(element), context.make_array(result)(context, builder)
        data = cgutils.alloca_once(builder, element, size=math.prod(shape))
        data.align = 64
        extents, strides = ([cgutils.intp_t(n) for n in pair] for pair in (shape, (size * shape[1], size)))
        populate_array(view, data=data, shape=extents, strides=strides, itemsize=size, meminfo=None)
        return view._getvalue()

    return result(rows, columns, dtype), codegen


# `stack_array(rows, columns, dtype)`, with constant sizes, is an uninitialised array that lives until the function
# returns. LLVM knows that it overlaps no other, so loops over it vectorise with no checks at run time.
stack_array: Any = _stack_array


def exp2(x: Any) -> Any:
    """2 ** x, real or complex. In float32 it is good to 2 ulp, and flushes subnormals."""
    return np.exp2(x)


def log1p_unit(x: Any) -> Any:
    """log(1 + x) for x in [0, 1]."""
    return np.log1p(x)


@overload(exp2, **_INLINE)
def _exp2(x: Any) -> Any:
    def single(x: Any) -> Any:
        x = np.float32(-127) if x < np.float32(-127) else x
        x = np.float32(128) if x > np.float32(128) else x
        whole = np.rint(x)
        f, c = x - whole, _EXP2
        series = c[0] + f * (c[1] + f * (c[2] + f * (c[3] + f * (c[4] + f * (c[5] + f * c[6])))))
        # Adding 2 ** 23 leaves the biased exponent in the low bits, with no conversion that NaN would upset.
        biased = np.float32(whole + np.float32(2**23 + 127)).view(np.int32)
        return series * np.int32(biased << 23).view(np.float32)

    if isinstance(x, types.Complex):
        number = x
        return lambda x: number(cmath.exp(x * LN_2))
    return single if x == types.float32 else lambda x: np.exp2(x)


@overload(log1p_unit, **_INLINE)
def _log1p_unit(x: Any) -> Any:
    def single(x: Any) -> Any:
        c = _LOG1P
        tail = c[4] + x * (c[5] + x * (c[6] + x * (c[7] + x * c[8])))
        return x * (c[0] + x * (c[1] + x * (c[2] + x * (c[3] + x * tail))))

    return single if x == types.float32 else lambda x: np.log1p(x)


@helper
def sigmoid(x: Any) -> Any:
    return _ONE / (_ONE + exp2(x * type(x)(-LOG2_E)))


@helper
def softplus(x: Any) -> Any:
    return (x if x > _ZERO else _ZERO) + log1p_unit(exp2(abs(x) * type(x)(-LOG2_E)))
