"""The instructions behind the `primitives` by which lanes, blocks and kernels wait for each other and trade values."""

from typing import Any

from llvmlite import ir
from numba.cuda import cgutils, types

from ..language import VECTOR_BYTES
from .emitter import BIT, F64, I32, I64, VOID, Emitter, Lowered, Type, Value, lowered, registers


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


def fresh_thread_index(typing: Any) -> Lowered:
    def emit(code: Emitter) -> Value:
        index = code.ptx("mov.u32 $0, %tid.x;", I32, ordered=True)
        return code.builder.and_(index, I32(1023))  # so that the compiler knows its range

    return lowered(types.int32(), emit)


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
