"""The instructions behind `primitives`, as numba intrinsics. Each function types a call and says how to emit it."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from llvmlite import ir
from numba.cuda import cgutils, types

from .._numerics import LN_2, LOG1P_SERIES, LOG2_E
from .emitter import BIT, BYTE, F32, F64, I32, I64, VOID, Emitter, Type, Value, fetched_type, vector_part, widened_type
from .language import SharedArray

Lowered: TypeAlias = tuple[Any, Callable[..., Value]] | None


def _constants(*arguments: Type) -> bool:
    return all(isinstance(argument, types.IntegerLiteral) for argument in arguments)


def _lowered(signature: Any, emit: Callable[[Emitter], Value]) -> Lowered:
    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Sequence[Value]) -> Value:
        result = emit(Emitter(context, builder, signature, arguments))
        return context.get_dummy_value() if signature.return_type == types.none else result

    return signature, codegen


def _writing(array: Type, signature: Any, emit: Callable[[Emitter], Value]) -> Lowered:
    return _lowered(signature, (lambda code: None) if array == types.none else emit)


def load(typing: Any, array: Type, index: Type, valid: Type) -> Lowered:
    if array == types.none:
        return _lowered(types.float32(array, index, valid), lambda code: F32(0))
    result = widened_type(array.dtype)

    def emit(code: Emitter) -> Value:
        return code.widened(
            code.read(array.dtype, code.address(), code.arguments[2]), fetched_type(array.dtype), result
        )

    return _lowered(result(array, index, types.boolean), emit)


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
            values = code.run(lambda _, *place: code.read(array.dtype, *place))
        else:
            vectors = code.run(lambda _, *place: code.read_vector(array.dtype, width, *place))
            values = [part for vector in vectors for part in code.parts(vector)]
        return code.context.make_tuple(code.builder, result, values)

    return _lowered(result(*arguments), emit)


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


def load_run(typing: Any, array: Type, index: Type, axis: Type, direction: Type, count: Type, size: Type) -> Lowered:
    return _loading((array, index, axis, direction, count, size), 1) if _constants(axis, size) else None


def load_vectors(
    typing: Any, array: Type, index: Type, axis: Type, direction: Type, count: Type, size: Type, width: Type
) -> Lowered:
    arguments = array, index, axis, direction, count, size, width
    return _loading(arguments, width.literal_value) if _constants(axis, size, width) else None


def unpack(typing: Any, values: Type, run: Type) -> Lowered:
    def emit(code: Emitter) -> None:
        registers = cgutils.unpack_tuple(code.builder, code.arguments[1])
        for i, value in enumerate([v for each in registers for v in code.unpacked(each, run.dtype, values.dtype)]):
            code.builder.store(value, code.element(0, i))

    return _lowered(types.none(values, run), emit)


def store_run(
    typing: Any, array: Type, index: Type, axis: Type, direction: Type, count: Type, size: Type, values: Type
) -> Lowered:
    return _storing((array, index, axis, direction, count, size, values), 1) if _constants(axis, size) else None


def store_vectors(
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
    return _storing(arguments, width.literal_value) if _constants(axis, size, width) else None


def prefetch(typing: Any, array: Type, index: Type, valid: Type) -> Lowered:
    def emit(code: Emitter) -> None:
        code.guarded("prefetch.global.L2 [$0];", code.arguments[2], VOID, code.address())

    return _writing(array, types.none(array, index, types.boolean), emit)


def read_vector(typing: Any, values: Type, shared: Type, index: Type, size: Type) -> Lowered:
    if not _constants(size) or values.dtype != shared.dtype:
        return None

    def emit(code: Emitter) -> None:
        for source, targets in code.vectors(1, 0, size.literal_value):
            vector = code.builder.load(source, align=16)
            for j, target in enumerate(targets):
                code.builder.store(code.builder.extract_element(vector, I32(j)), target)

    return _lowered(types.none(values, shared, index, size), emit)


def write_vector(typing: Any, shared: Type, index: Type, size: Type, values: Type) -> Lowered:
    if not _constants(size) or values.dtype != shared.dtype:
        return None

    def emit(code: Emitter) -> None:
        for target, sources in code.vectors(0, 3, size.literal_value):
            vector = target.type.pointee(ir.Undefined)
            for j, source in enumerate(sources):
                vector = code.builder.insert_element(vector, code.builder.load(source), I32(j))
            code.builder.store(vector, target, align=16)

    return _lowered(types.none(shared, index, size, values), emit)


def shuffle(typing: Any, value: Type, lane: Type) -> Lowered:
    def emit(code: Emitter) -> Value:
        builder, source = code.builder, code.argument(1, types.int32)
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

    return _lowered(value(value, lane), emit)


def exp2(typing: Any, x: Type) -> Lowered:
    def emit(code: Emitter) -> Value:
        real, *imaginary = code.parts(code.arguments[0])
        size = code.exp2(real)
        if not imaginary:
            return size
        half_turns = code.builder.fmul(imaginary[0], real.type(math.log(2) / math.pi))
        return code.joined([code.builder.fmul(size, code.libdevice(name, half_turns)) for name in ("cospi", "sinpi")])

    return _lowered(x(x), emit)


def exp(typing: Any, x: Type) -> Lowered:
    def emit(code: Emitter) -> Value:
        [value] = code.arguments
        return code.exp2(code.builder.fmul(value, value.type(LOG2_E)))

    return _lowered(x(x), emit)


def log(typing: Any, x: Type) -> Lowered:
    def emit(code: Emitter) -> Value:
        if x == types.float64:
            return code.libdevice("log", *code.arguments)
        return code.builder.fmul(code.ptx("lg2.approx.ftz.f32 $0, $1;", F32, *code.arguments), F32(LN_2))

    return _lowered(x(x), emit)


def log1p_unit(typing: Any, x: Type) -> Lowered:
    def emit(code: Emitter) -> Value:
        [value] = code.arguments
        if x == types.float64:
            return code.libdevice("log1p", value)
        total = F32(LOG1P_SERIES[-1])
        for coefficient in reversed(LOG1P_SERIES[:-1]):
            total = code.builder.fadd(code.builder.fmul(total, value), F32(coefficient))
        return code.builder.fmul(total, value)

    return _lowered(x(x), emit)


def reciprocal(typing: Any, x: Type) -> Lowered:
    text, kind = ("rcp.rn.f64 $0, $1;", F64) if x == types.float64 else ("rcp.approx.ftz.f32 $0, $1;", F32)
    return _lowered(x(x), lambda code: code.ptx(text, kind, *code.arguments))


def conjugate(typing: Any, x: Type) -> Lowered:
    def emit(code: Emitter) -> Value:
        real, *imaginary = code.parts(code.arguments[0])
        return code.joined([real, *(code.builder.fsub(part.type(-0.0), part) for part in imaginary)])

    return _lowered(x(x), emit)


def split(typing: Any, x: Type) -> Lowered:
    real = getattr(x, "underlying_float", x)
    word, fraction_bits, bias = (I32, 23, 127) if real == types.float32 else (I64, 52, 1023)
    result = types.BaseTuple.from_types([x, real])

    def emit(code: Emitter) -> Value:
        builder, parts = code.builder, code.parts(code.arguments[0])
        field = word(1)  # the largest biased exponent, kept where its reciprocal is a normal number too
        for part in parts:
            own = builder.and_(builder.lshr(builder.bitcast(part, word), word(fraction_bits)), word(2 * bias + 1))
            field = builder.select(builder.icmp_signed(">", own, field), own, field)
        field = builder.select(builder.icmp_signed("<", field, word(2 * bias)), field, word(2 * bias - 1))
        factor = builder.bitcast(builder.shl(builder.sub(word(2 * bias), field), word(fraction_bits)), parts[0].type)
        exponent = builder.sitofp(builder.sub(field, word(bias)), parts[0].type)
        return code.context.make_tuple(
            builder, result, [code.joined([builder.fmul(p, factor) for p in parts]), exponent]
        )

    return _lowered(result(x), emit)


def ldexp(typing: Any, x: Type, exponent: Type) -> Lowered:
    def emit(code: Emitter) -> Value:
        value, power = code.arguments
        whole = code.ptx(f"cvt.rni.s32.f{exponent.bitwidth} $0, $1;", I32, power)  # saturates
        whole = code.ptx("max.s32 $0, $1, -4096; min.s32 $0, $0, 4096;", I32, whole)
        return code.joined([code.libdevice("ldexp", part, whole) for part in code.parts(value)])

    return _lowered(x(x, exponent), emit)


def shared_array(array: SharedArray, dtype: Type) -> Callable[..., Lowered]:
    """The intrinsic that gives a warp's copy of `array`, a window on the block's dynamic shared memory."""
    result = types.Array(dtype, len(array.shape), "C")

    def emit(code: Emitter) -> Value:
        builder, name = code.builder, "numba_rnn_shared"
        memory = builder.module.globals.get(name)
        if memory is None:
            memory = ir.GlobalVariable(builder.module, ir.ArrayType(BYTE, 0), name, addrspace=3)
            memory.linkage, memory.align = "external", 16
        offset = builder.add(
            builder.mul(code.argument(0, types.int32), I32(array.memory.bytes_per_warp)), I32(array.offset)
        )
        start = builder.gep(builder.addrspacecast(memory, BYTE.as_pointer()), [offset], inbounds=True)
        view, itemsize = code.context.make_array(result)(code.context, builder), array.dtype.itemsize
        code.context.populate_array(
            view,
            data=builder.bitcast(start, view.data.type),
            shape=[I64(extent) for extent in array.shape],
            strides=[I64(itemsize * math.prod(array.shape[axis + 1 :])) for axis in range(result.ndim)],
            itemsize=I64(itemsize),
            meminfo=None,
        )
        return view._getvalue()

    return lambda typing, warp: _lowered(result(warp), emit)
