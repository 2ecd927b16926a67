"""The instructions behind the `primitives` that move values. Each function types a call and says how to emit it."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import ir
from numba.cuda import cgutils, types

from ..language import VECTOR_BYTES, SharedArray
from .emitter import (
    BIT,
    BYTE,
    F32,
    F64,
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
    registers,
    vector_part,
    widened_type,
)


def _writing(array: Type, signature: Any, emit: Callable[[Emitter], Value]) -> Lowered:
    return lowered(signature, (lambda code: None) if array == types.none else emit)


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

    return _writing(array, types.none(array, index, value, types.boolean), emit)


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

    return _writing(array, types.none(*arguments), emit)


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
    return _writing(array, signature, emit) if constants(height, width, vector) else None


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


def load_fresh(typing: Any, values: Type, array: Type, index: Type) -> Lowered:
    def emit(code: Emitter) -> None:
        kind = code.context.get_value_type(values.dtype)
        count = 8 * VECTOR_BYTES // values.dtype.bitwidth
        text = f"ld.relaxed.gpu.global.v{count}.b{values.dtype.bitwidth} {registers(0, count)}, [${count}];"
        for i, value in enumerate(code.ptx_several(text, [kind] * count, code.builder.ptrtoint(code.pointer(1), I64))):
            code.builder.store(value, code.element(0, i))

    return lowered(types.none(values, array, index), emit)


def signal(typing: Any, counters: Type, index: Type) -> Lowered:
    text = "red.release.gpu.global.add.u64 [$0], 1;"
    return lowered(types.none(counters, index), lambda code: code.ptx(text, VOID, code.address(), ordered=True))


def wait_for(typing: Any, counters: Type, index: Type, count: Type) -> Lowered:
    def emit(code: Emitter) -> None:
        builder = code.builder
        address = code.address()
        wanted = code.argument(2, types.int64)
        poll = builder.append_basic_block("poll")
        done = builder.append_basic_block("done")
        builder.branch(poll)
        builder.position_at_end(poll)
        seen = code.ptx("ld.acquire.gpu.global.u64 $0, [$1];", I64, address, ordered=True)
        builder.cbranch(builder.icmp_signed("<", seen, wanted), poll, done)
        builder.position_at_end(done)

    return lowered(types.none(counters, index, count), emit)


def wait_for_previous_kernel(typing: Any) -> Lowered:
    def emit(code: Emitter) -> None:
        if code.capability >= (9, 0):
            code.ptx("griddepcontrol.wait; griddepcontrol.launch_dependents;", VOID, ordered=True)

    return lowered(types.none(), emit)


def prefetch(typing: Any, array: Type, index: Type, valid: Type) -> Lowered:
    def emit(code: Emitter) -> None:
        code.guarded("prefetch.global.L2 [$0];", code.arguments[2], VOID, code.address())

    return _writing(array, types.none(array, index, types.boolean), emit)


def read_vector(typing: Any, values: Type, shared: Type, index: Type, size: Type) -> Lowered:
    if not constants(size) or values.dtype != shared.dtype:
        return None

    def emit(code: Emitter) -> None:
        for source, targets in code.vectors(1, 0, size.literal_value):
            vector = code.builder.load(source, align=min(VECTOR_BYTES, size.literal_value * values.dtype.bitwidth // 8))
            for j, target in enumerate(targets):
                code.builder.store(code.builder.extract_element(vector, I32(j)), target)

    return lowered(types.none(values, shared, index, size), emit)


def write_vector(typing: Any, shared: Type, index: Type, size: Type, values: Type) -> Lowered:
    if not constants(size) or values.dtype != shared.dtype:
        return None

    def emit(code: Emitter) -> None:
        for target, sources in code.vectors(0, 3, size.literal_value):
            vector = target.type.pointee(ir.Undefined)
            for j, source in enumerate(sources):
                vector = code.builder.insert_element(vector, code.builder.load(source), I32(j))
            code.builder.store(vector, target, align=min(VECTOR_BYTES, size.literal_value * values.dtype.bitwidth // 8))

    return lowered(types.none(shared, index, size, values), emit)


def shuffle(typing: Any, value: Type, lane: Type) -> Lowered:
    def emit(code: Emitter) -> Value:
        builder = code.builder
        source = code.argument(1, types.int32)
        # LLVM's intrinsic rather than inline PTX, so that it knows that the lanes must stay together.
        kind = ir.FunctionType(ir.LiteralStructType([I32, BIT]), [I32] * 5)
        instruction = cgutils.get_or_insert_function(builder.module, kind, "llvm.nvvm.shfl.sync.i32")

        def moved(part: Value) -> Value:
            count = 2 if part.type in (F64, I64) else 1
            words = builder.bitcast(part, ir.VectorType(I32, count))
            for i in map(I32, range(count)):
                word = builder.call(instruction, [I32(-1), I32(0), builder.extract_element(words, i), source, I32(31)])
                words = builder.insert_element(words, builder.extract_value(word, 0), i)
            return builder.bitcast(words, part.type)

        return code.joined([moved(part) for part in code.parts(code.arguments[0])])

    return lowered(value(value, lane), emit)


def shared_array(array: SharedArray, dtype: Type) -> Callable[..., Lowered]:
    """The intrinsic that gives `array`, or a warp's copy of it: a window on the block's dynamic shared memory."""
    result = types.Array(dtype, len(array.shape), "C")

    def emit(code: Emitter) -> Value:
        builder, name = code.builder, "numba_rnn_shared"
        memory = builder.module.globals.get(name)
        if memory is None:
            memory = ir.GlobalVariable(builder.module, ir.ArrayType(BYTE, 0), name, addrspace=3)
            memory.linkage, memory.align = "external", array.memory.alignment
        warp = code.argument(0, types.int32) if array.memory.per_warp else I32(0)
        offset = builder.add(builder.mul(warp, I32(array.memory.bytes)), I32(array.offset))
        start = builder.gep(builder.addrspacecast(memory, BYTE.as_pointer()), [offset], inbounds=True)
        view = code.context.make_array(result)(code.context, builder)
        itemsize = array.dtype.itemsize
        code.context.populate_array(
            view,
            data=builder.bitcast(start, view.data.type),
            shape=[I64(extent) for extent in array.shape],
            strides=[I64(itemsize * math.prod(array.shape[axis + 1 :])) for axis in range(result.ndim)],
            itemsize=I64(itemsize),
            meminfo=None,
        )
        return view._getvalue()

    if array.memory.per_warp:
        return lambda typing, warp: lowered(result(warp), emit)
    return lambda typing: lowered(result(), emit)
