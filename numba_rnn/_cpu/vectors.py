"""Vectors of `WIDTH` values that stay in registers, for loops too short for the compiler to vectorise well.

They take `+`, `-` and `*`, with each other and with scalars. Only compiled code can use them.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

WIDTH = 64
_FLAGS = "contract", "nsz"
_INDEX = ir.IntType(32)


class _Vector(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"vector({dtype})")


@register_model(_Vector)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _Vector) -> None:
        super().__init__(manager, kind, ir.VectorType(manager.lookup(kind.dtype).get_value_type(), WIDTH))


def _pointer(context: Any, builder: Any, kind: Any, rows: Any, row: Any) -> Any:
    data = context.make_array(kind)(context, builder, rows).data
    return builder.gep(builder.bitcast(data, context.get_value_type(_Vector(kind.dtype)).as_pointer()), [row])


def _picked(builder: Any, vector: Any, places: Any) -> Any:
    return builder.shuffle_vector(vector, vector, ir.Constant(ir.VectorType(_INDEX, len(places)), list(places)))


@intrinsic
def load(typing: Any, rows: Any, row: Any) -> Any:
    """A row of a contiguous array whose last axis has `WIDTH` values."""

    def emit(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        return builder.load(_pointer(context, builder, rows, *given), align=4)

    return _Vector(rows.dtype)(rows, types.intp), emit


@intrinsic
def store(typing: Any, rows: Any, row: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, given: Any) -> None:
        builder.store(given[2], _pointer(context, builder, rows, *given[:2]), align=4)

    return types.none(rows, types.intp, vector), emit


@intrinsic
def zeros_like(typing: Any, vector: Any) -> Any:
    return vector(vector), lambda context, builder, signature, given: cgutils.get_null_value(given[0].type)


@intrinsic
def total(typing: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        [sums] = given
        while half := sums.type.count // 2:
            halves = (_picked(builder, sums, range(first, first + half)) for first in (0, half))
            sums = builder.fadd(*halves, flags=_FLAGS)
        return builder.extract_element(sums, _INDEX(0))

    return vector.dtype(vector), emit


def _define(operation: Any, instruction: str) -> None:
    @intrinsic
    def apply(typing: Any, left: Any, right: Any) -> Any:
        result = left if isinstance(left, _Vector) else right

        def emit(context: Any, builder: Any, signature: Any, given: Any) -> Any:
            def spread(value: Any, kind: Any) -> Any:
                if kind == result:
                    return value
                scalar = context.cast(builder, value, kind, result.dtype)
                first = builder.insert_element(context.get_value_type(result)(ir.Undefined), scalar, _INDEX(0))
                return _picked(builder, first, [0] * WIDTH)

            return getattr(builder, instruction)(*map(spread, given, signature.args), flags=_FLAGS)

        return result(left, right), emit

    @overload(operation, jit_options=dict(forceinline=True), strict=False)
    def on_vectors(left: Any, right: Any) -> Any:
        if isinstance(left, _Vector) or isinstance(right, _Vector):
            return lambda left, right: apply(left, right)
        return None


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
