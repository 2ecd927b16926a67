"""The instructions behind the `primitives` that move single values and runs.

Each function types a call and says how to emit it.
"""

from typing import Any

from numba.cuda import cgutils, types

from .emitter import (
    F32,
    I64,
    VOID,
    Emitter,
    Lowered,
    Type,
    Value,
    constants,
    fetched_type,
    lowered,
    lowered_if_given,
    vector_part,
    widened_type,
)


def load(typing: Any, array: Type, index: Type, valid: Type) -> Lowered:
    if array == types.none:
        return lowered(types.float32(array, index, valid), lambda code: F32(0))
    result = widened_type(array.dtype)

    def emit(code: Emitter) -> Value:
        return code.widened(
            code.read(array.dtype, code.address(), code.arguments[2]), fetched_type(array.dtype), result
        )

    return lowered(result(array, index, types.boolean), emit)


def store(typing: Any, array: Type, index: Type, value: Type, valid: Type) -> Lowered:
    def emit(code: Emitter) -> None:
        code.write(array.dtype, code.address(), code.arguments[3], code.arguments[2], value)

    return lowered_if_given(array, types.none(array, index, value, types.boolean), emit)


def _loading(arguments: tuple[Type, ...], width: int) -> Lowered:
    """For a call that opens as `load_run` does."""
    array, size = arguments[0], arguments[5].literal_value
    if array == types.none:
        result = types.UniTuple(types.float32, size * width)
    elif width == 1:
        result = types.UniTuple(fetched_type(array.dtype), size)
    else:
        part = vector_part(array.dtype)
        result = types.UniTuple(part, size * width * array.dtype.bitwidth // part.bitwidth)

    def emit(code: Emitter) -> Value:
        if array == types.none:
            values = [F32(0)] * len(result)
        elif width == 1:
            values = code.run(lambda _, *site: code.read(array.dtype, *site))
        else:
            vectors = code.run(lambda _, *site: code.read_vector(array.dtype, width, *site))
            values = [part for vector in vectors for part in code.parts(vector)]
        return code.context.make_tuple(code.builder, result, values)

    return lowered(result(*arguments), emit)


def _storing(arguments: tuple[Type, ...], width: int) -> Lowered:
    """For a call that opens as `load_run` does, and ends with a local array."""
    array, source = arguments[0], arguments[-1].dtype

    def emit(code: Emitter) -> None:
        def write(i: int, address: Value, valid: Value) -> None:
            values = [code.builder.load(code.element(-1, i * width + w)) for w in range(width)]
            if width == 1:
                code.write(array.dtype, address, valid, values[0], source)
            else:
                code.write_vector(array.dtype, address, valid, values, source)

        code.run(write)

    return lowered_if_given(array, types.none(*arguments), emit)


def load_run(
    typing: Any, array: Type, index: Type, axis: Type, direction: Type, count: Type, size: Type, width: Type
) -> Lowered:
    arguments = array, index, axis, direction, count, size, width
    return _loading(arguments, width.literal_value) if constants(axis, size, width) else None


def clear(typing: Any, values: Type, count: Type) -> Lowered:
    def emit(code: Emitter) -> None:
        for i in range(count.literal_value):
            code.builder.store(code.context.get_constant_null(values.dtype), code.element(0, i))

    return lowered(types.none(values, count), emit) if constants(count) else None


def unpack(typing: Any, values: Type, run: Type) -> Lowered:
    def emit(code: Emitter) -> None:
        registers = zip(cgutils.unpack_tuple(code.builder, code.arguments[1]), run, strict=True)
        for i, value in enumerate([v for each in registers for v in code.unpacked(*each, values.dtype)]):
            code.builder.store(value, code.element(0, i))

    return lowered(types.none(values, run), emit)


def store_run(
    typing: Any,
    array: Type,
    index: Type,
    axis: Type,
    direction: Type,
    count: Type,
    size: Type,
    width: Type,
    values: Type,
) -> Lowered:
    arguments = array, index, axis, direction, count, size, width, values
    return _storing(arguments, width.literal_value) if constants(axis, size, width) else None


def with_last_strides(typing: Any, array: Type, strides: Type) -> Lowered:
    def emit(code: Emitter) -> Value:
        result, field = code.arguments[0], code.context.data_model_manager[array].get_field_position("strides")
        known = cgutils.unpack_tuple(code.builder, code.argument(1, types.UniTuple(types.int64, len(strides))))
        for axis, stride in enumerate(known, array.ndim - len(strides)):
            result = code.builder.insert_value(result, stride, [field, axis])
        return result

    return lowered(array(array, strides), emit)


def rebased(typing: Any, array: Type, index: Type) -> Lowered:
    def emit(code: Emitter) -> Value:
        # In PTX, or LLVM would take the sum apart again, and make each later address from its terms.
        data = code.builder.inttoptr(code.ptx("mov.b64 $0, $1;", I64, code.address()), code.array(0).data.type)
        field = code.context.data_model_manager[array].get_field_position("data")
        return code.builder.insert_value(code.arguments[0], data, field)

    return lowered(array(array, index), emit)


def prefetch(typing: Any, array: Type, index: Type, valid: Type) -> Lowered:
    def emit(code: Emitter) -> None:
        code.guarded("prefetch.global.L2 [$0];", code.arguments[2], VOID, code.address())

    return lowered_if_given(array, types.none(array, index, types.boolean), emit)
