"""The instructions behind the `primitives` that move patches of rows, at once or by `cp_async`."""

from collections.abc import Iterator
from typing import Any

from numba.cuda import cgutils, types

from ..language import VECTOR_BYTES
from .emitter import (
    F32,
    I32,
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
    registers,
    vector_part,
)


def _patch(code: Emitter, access: int) -> Iterator[tuple[Value, Value]]:
    """For a call that opens as `load_patch` does, the address of each access, and whether it is to be made."""
    builder = code.builder
    array = code.types[0]
    address = code.address()
    strides = code.array(0).strides
    down = builder.mul(builder.extract_value(strides, 1), code.argument(2, types.int64))
    across = I64(array.dtype.bitwidth // 8) if access > 1 else builder.extract_value(strides, array.ndim - 1)
    rows = code.argument(3, types.int32)
    columns = code.argument(4, types.int32)
    for i in range(code.types[5].literal_value):
        for j in range(0, code.types[6].literal_value, access):
            valid = builder.and_(builder.icmp_signed(">", rows, I32(i)), builder.icmp_signed(">", columns, I32(j)))
            yield builder.add(address, builder.mul(across, I64(j))), valid
        address = code.ptx("add.s64 $0, $1, $2;", I64, address, down)  # in PTX for the reason given in `Emitter.run`


def _rows(code: Emitter, far: bool = False) -> Iterator[tuple[Value, Value]]:
    """As `_patch`, for one access a row. With 32-bit positions and strides along axis 1, each takes one instruction."""
    builder = code.builder
    kind, array = code.types[0], code.array(0)
    first, position, *middle, column = cgutils.unpack_tuple(
        builder, code.argument(1, types.UniTuple(types.int64, kind.ndim))
    )
    strides = cgutils.unpack_tuple(builder, array.strides)

    def narrow(value: Value) -> Value:
        return builder.sext(builder.trunc(value, I32), I64)

    corner = builder.ptrtoint(array.data, I64)
    for index, stride in zip((*middle, first), (*strides[2:-1], strides[0]), strict=True):
        corner = builder.add(corner, builder.mul(narrow(index), stride))
    corner = builder.add(corner, builder.mul(narrow(column), I64(kind.dtype.bitwidth // 8)))
    down, rows, columns = (code.argument(i, types.int32) for i in (2, 3, 4))
    for i in range(code.types[5].literal_value):
        moved = builder.add(builder.trunc(position, I32), builder.mul(down, I32(i)))
        if far:
            row = builder.add(corner, builder.mul(builder.sext(moved, I64), strides[1]))
        else:
            row = code.ptx("mad.wide.s32 $0, $1, $2, $3;", I64, moved, builder.trunc(strides[1], I32), corner)
        valid = builder.and_(builder.icmp_signed(">", rows, I32(i)), builder.icmp_signed(">", columns, I32(0)))
        yield row, valid


def _access(array: Type, vector: Type) -> int:
    return min(vector.literal_value, 8 * VECTOR_BYTES // array.dtype.bitwidth)


def load_patch(
    typing: Any,
    array: Type,
    index: Type,
    direction: Type,
    rows: Type,
    columns: Type,
    height: Type,
    width: Type,
    vector: Type,
) -> Lowered:
    if not constants(height, width, vector):
        return None
    arguments = (array, index, direction, rows, columns, height, width, vector)
    count = height.literal_value * width.literal_value
    if array == types.none:
        zeros = types.UniTuple(types.float32, count)
        return lowered(zeros(*arguments), lambda code: code.context.make_tuple(code.builder, zeros, [F32(0)] * count))
    access = _access(array, vector)
    part = vector_part(array.dtype) if access > 1 else fetched_type(array.dtype)
    result = types.UniTuple(part, count * array.dtype.bitwidth // part.bitwidth if access > 1 else count)

    def emit(code: Emitter) -> Value:
        values = []
        for site in _patch(code, access):
            values += code.parts(
                code.read_vector(array.dtype, access, *site) if access > 1 else code.read(array.dtype, *site)
            )
        return code.context.make_tuple(code.builder, result, values)

    return lowered(result(*arguments), emit)


def store_patch(
    typing: Any,
    array: Type,
    index: Type,
    direction: Type,
    rows: Type,
    columns: Type,
    height: Type,
    width: Type,
    vector: Type,
    values: Type,
) -> Lowered:
    def emit(code: Emitter) -> None:
        access = _access(array, vector)
        for i, site in enumerate(_patch(code, access)):
            given = [code.builder.load(code.element(-1, i * access + j)) for j in range(access)]
            if access > 1:
                code.write_vector(array.dtype, *site, given, values.dtype)
            else:
                code.write(array.dtype, *site, given[0], values.dtype)

    signature = types.none(array, index, direction, rows, columns, height, width, vector, values)
    return lowered_if_given(array, signature, emit) if constants(height, width, vector) else None


def store_words(
    typing: Any, array: Type, index: Type, direction: Type, rows: Type, columns: Type, height: Type, width: Type,
    words: Type,
) -> Lowered:  # fmt: skip
    def emit(code: Emitter) -> None:
        for i, (address, valid) in enumerate(_rows(code)):
            given = [code.builder.load(code.element(-1, 4 * i + j)) for j in range(4)]
            code.guarded(f"st.global.v4.b32 [$0], {registers(1, 4)};", valid, VOID, address, *given)

    signature = types.none(array, index, direction, rows, columns, height, width, words)
    return lowered(signature, emit) if constants(height, width) else None


def cp_async(
    typing: Any, array: Type, index: Type, direction: Type, rows: Type, columns: Type, height: Type, width: Type,
    shared: Type, row: Type, column: Type, rows_apart: Type, far: Type,
) -> Lowered:  # fmt: skip
    def emit(code: Emitter) -> None:
        builder = code.builder
        target = code.array(7)
        site = [code.argument(8, types.int64), code.argument(9, types.int64)]
        first = code.shared_address(cgutils.get_item_pointer(code.context, builder, shared, target, site))
        down = builder.trunc(builder.extract_value(target.strides, 0), I32)
        for i, (address, valid) in enumerate(_rows(code, far.literal_value)):
            place = builder.add(first, builder.mul(down, I32(i * rows_apart.literal_value)))
            size = builder.select(valid, I32(VECTOR_BYTES), I32(0))  # the rest is filled with zeros
            text = "cp.async.cg.shared.global [$0], [$1], 16, $2;"
            code.ptx(text, VOID, place, address, size, ordered=True)

    signature = types.none(array, index, direction, rows, columns, height, width, shared, row, column, rows_apart, far)
    return lowered(signature, emit) if constants(height, width, rows_apart, far) else None


def cp_async_commit(typing: Any) -> Lowered:
    return lowered(types.none(), lambda code: code.ptx("cp.async.commit_group;", VOID, ordered=True))


def cp_async_wait(typing: Any, pending: Type) -> Lowered:
    def emit(code: Emitter) -> None:
        code.ptx(f"cp.async.wait_group {pending.literal_value};", VOID, ordered=True)

    return lowered(types.none(pending), emit) if constants(pending) else None
