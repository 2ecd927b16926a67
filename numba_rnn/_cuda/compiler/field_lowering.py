"""The instructions behind `fields`, as numba intrinsics."""

from collections.abc import Iterator
from typing import Any

from numba.cuda import cgutils, types

from .emitter import F32, I32, I64, VOID, Emitter, Lowered, Type, Value, constants, fetched_type, lowered


def _accesses(code: Emitter) -> Iterator[tuple[Type, tuple[int, int], Value, Value]]:
    """For a call that opens as `load_fields` does, each value's array type, position and field, address and condition.

    The accesses to one field follow each other, since they are the ones that may share a cache line.
    """
    builder = code.builder
    kinds, counts, index, axis, _, size, apart, *_ = code.types
    position = cgutils.unpack_tuple(builder, code.argument(2, types.UniTuple(types.int64, len(index))))
    limit = code.argument(4, types.int32)
    distance = builder.mul(code.argument(7, types.int64), I64(apart.literal_value))
    first = 0
    for kind, count, value in zip(kinds, counts, cgutils.unpack_tuple(builder, code.arguments[0]), strict=True):
        for field in range(0 if kind == types.none else count.literal_value):
            array = code.context.make_array(kind)(code.context, builder, value)
            stride = builder.mul(builder.extract_value(array.strides, axis.literal_value + 1), distance)
            pointer = cgutils.get_item_pointer(code.context, builder, kind, array, [I64(field), *position])
            address = builder.ptrtoint(pointer, I64)
            for i in range(size.literal_value):
                valid = builder.icmp_signed(">", limit, I32(i * apart.literal_value))
                yield kind, (i, first + field), address, valid
                address = code.ptx("add.s64 $0, $1, $2;", I64, address, stride)  # in PTX: see `Emitter.run`
        first += count.literal_value


def load_fields(
    typing: Any, arrays: Type, counts: Type, index: Type, axis: Type, limit: Type, size: Type, apart: Type,
    direction: Type,
) -> Lowered:  # fmt: skip
    if not constants(*counts, axis, size, apart):
        return None
    fetched = [
        types.float32 if array == types.none else fetched_type(array.dtype)
        for array, count in zip(arrays, counts, strict=True)
        for _ in range(count.literal_value)
    ]
    result = types.BaseTuple.from_types(fetched * size.literal_value)

    def emit(code: Emitter) -> Value:
        values = [F32(0)] * len(result)
        for array, (i, field), *site in _accesses(code):
            values[i * len(fetched) + field] = code.read(array.dtype, *site)
        return code.context.make_tuple(code.builder, result, values)

    return lowered(result(arrays, counts, index, axis, limit, size, apart, direction), emit)


def prefetch_fields(
    typing: Any, arrays: Type, counts: Type, index: Type, axis: Type, limit: Type, size: Type, apart: Type,
    direction: Type,
) -> Lowered:  # fmt: skip
    def emit(code: Emitter) -> None:
        for *_, address, valid in _accesses(code):
            code.guarded("prefetch.global.L2 [$0];", valid, VOID, address)

    signature = types.none(arrays, counts, index, axis, limit, size, apart, direction)
    return lowered(signature, emit) if constants(*counts, axis, size, apart) else None


def store_fields(
    typing: Any, arrays: Type, counts: Type, index: Type, axis: Type, limit: Type, size: Type, apart: Type,
    direction: Type, values: Type,
) -> Lowered:  # fmt: skip
    def emit(code: Emitter) -> None:
        source = code.array(-1)
        for array, entry, address, valid in _accesses(code):
            pointer = cgutils.get_item_pointer(code.context, code.builder, values, source, [*map(I64, entry)])
            code.write(array.dtype, address, valid, code.builder.load(pointer), values.dtype)

    signature = types.none(arrays, counts, index, axis, limit, size, apart, direction, values)
    return lowered(signature, emit) if constants(*counts, axis, size, apart) else None
