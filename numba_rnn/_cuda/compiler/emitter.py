"""Helpers that build LLVM code and inline PTX for one call of a primitive."""

import inspect
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, TypeAlias

from llvmlite import ir
from numba.cuda import cgutils, types

Type: TypeAlias = Any  # a numba type
Value: TypeAlias = Any  # an LLVM value
Lowered: TypeAlias = tuple[Any, Callable[..., Value]] | None  # a signature and how to emit it; None refuses the call

VOID, BIT, BYTE, I16, I32, I64 = ir.VoidType(), *(ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F32 = ir.FloatType()
F64 = ir.DoubleType()
# A half is fetched into a whole register: the assembler packs 16-bit ones in pairs, and waits for memory to do so.
_HALF_BITS = {half: types.Integer(f"{half}_bits", 32, False) for half in (types.float16, types.bfloat16)}
_HALF_PAIRS = {half: types.Integer(f"{half}_pair", 32, False) for half in _HALF_BITS}
_ARRAY_FIELDS = "meminfo", "data", "shape", "strides"
_CONSTRAINTS = {I16: "h", I32: "r", I64: "l", F32: "f", F64: "d"}
_SUFFIXES = {I16: "b16", I32: "b32", I64: "b64", F32: "f32", F64: "f64"}


class Emitter:
    """Builds the code of one call. `arguments` are the call's values and `types` their numba types."""

    capability = (7, 5)  # of the card being compiled for; the compiler sets it while it holds its lock

    def __init__(self, context: Any, builder: ir.IRBuilder, signature: Any, arguments: Sequence[Value]) -> None:
        self.context = context
        self.builder = builder
        self.types = signature.args
        self.arguments = arguments
        given = zip(self.types, arguments, strict=True)
        self._arrays = [self._fields(*each) if isinstance(each[0], types.Array) else None for each in given]

    def _fields(self, kind: Type, array: Value) -> Any:
        """numba's own proxy would copy the whole structure to the stack at each use."""
        model = self.context.data_model_manager[kind]
        return SimpleNamespace(**{name: model.get(self.builder, array, name) for name in _ARRAY_FIELDS})

    def ptx(self, text: str, result: ir.Type, *operands: Value, ordered: bool = False, preset: bool = False) -> Value:
        """One instruction. With `preset`, the result register starts as the last operand."""
        constraints = [_CONSTRAINTS[operand.type] for operand in operands]
        if preset:
            constraints[-1] = "0"
        if result != VOID:
            constraints.insert(0, "=" + _CONSTRAINTS[result])
        kind = ir.FunctionType(result, [operand.type for operand in operands])
        return self.builder.call(ir.InlineAsm(kind, text, ",".join(constraints), side_effect=ordered), operands)

    def ptx_several(self, text: str, results: Sequence[ir.Type], *operands: Value) -> list[Value]:
        """One instruction with several results, which stays where it is: it reads memory, or involves other lanes."""
        constraints = ["=" + _CONSTRAINTS[result] for result in results] + [_CONSTRAINTS[o.type] for o in operands]
        kind = ir.FunctionType(ir.LiteralStructType(results), [operand.type for operand in operands])
        return self.parts(
            self.builder.call(ir.InlineAsm(kind, text, ",".join(constraints), side_effect=True), operands)
        )

    def fence(self, text: str, *operands: Value) -> None:
        """An instruction that no access to memory may be moved across."""
        kind = ir.FunctionType(VOID, [operand.type for operand in operands])
        constraints = [_CONSTRAINTS[operand.type] for operand in operands]
        self.builder.asm(kind, text, ",".join([*constraints, "~{memory}"]), operands, True)

    def guarded(self, text: str, valid: Value | None, result: ir.Type, *operands: Value) -> Value:
        """One memory instruction, skipped (and giving 0) if `valid` is false."""
        if valid is None:
            return self.ptx(text, result, *operands, ordered=True)
        flag = self.builder.zext(valid, I32)  # NVVM passes no predicates; the assembler folds this round trip
        text = f"{{ .reg .pred p; setp.ne.b32 p, ${len(operands) + (result != VOID)}, 0; @p {text} }}"
        if result == VOID:
            return self.ptx(text, VOID, *operands, flag, ordered=True)
        return self.ptx(text, result, *operands, flag, result(0), preset=True)

    def libdevice(self, name: str, x: Value, *others: Value) -> Value:
        symbol = f"__nv_{name}{'f' if x.type == F32 else ''}"
        kind = ir.FunctionType(x.type, [value.type for value in (x, *others)])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, kind, symbol), [x, *others])

    def argument(self, position: int, wanted: Type) -> Value:
        return self.context.cast(self.builder, self.arguments[position], self.types[position], wanted)

    def array(self, position: int) -> Any:
        return self._arrays[position]

    def element(self, position: int, i: int) -> Value:
        """A pointer to element `i` of a local array, counted as if it were flat."""
        return self.builder.gep(self.array(position).data, [I32(i)])

    def pointer(self, position: int) -> Value:
        """A pointer to the element of an array argument that the next argument indexes."""
        index = self.argument(position + 1, types.UniTuple(types.int64, self.types[position].ndim))
        array = self.array(position)
        indices = cgutils.unpack_tuple(self.builder, index)
        return cgutils.get_item_pointer(self.context, self.builder, self.types[position], array, indices)

    def address(self) -> Value:
        """The address of `array[index]`, for a call that opens with those two."""
        return self.builder.ptrtoint(self.pointer(0), I64)

    def shared_address(self, pointer: Value) -> Value:
        return self.builder.ptrtoint(self.builder.addrspacecast(pointer, pointer.type.pointee.as_pointer(3)), I32)

    def run(self, access: Callable[[int, Value, Value | None], Value]) -> list[Value]:
        """Calls `access(i, address, valid)` for each value, for a call that opens as `load_run` does.

        A whole run takes a shorter way: no conditions, and one instruction for each address.
        """
        builder, size = self.builder, self.types[5].literal_value
        stride = builder.extract_value(self.array(0).strides, self.types[2].literal_value)
        direction = self.argument(3, types.int32)
        count = self.argument(4, types.int32)
        first = self.address()
        short_stride = builder.trunc(stride, I32)
        fits = builder.icmp_signed("==", builder.sext(short_stride, I64), stride)
        is_whole = builder.and_(builder.icmp_signed(">=", count, I32(size)), fits)
        # The addresses are made in PTX, or LLVM would keep every multiple of the stride in registers across loops.
        with builder.if_else(is_whole, likely=True) as (whole, part):
            with whole:
                quick, address = [], first
                for i in range(size):
                    quick.append(access(i, address, None))
                    address = self.ptx("mad.wide.s32 $0, $1, $2, $3;", I64, short_stride, direction, address)
                after_whole = builder.block
            with part:
                careful = []
                address = first
                distance = builder.mul(stride, builder.sext(direction, I64))
                for i in range(size):
                    careful.append(access(i, address, builder.icmp_signed(">", count, I32(i))))
                    address = self.ptx("add.s64 $0, $1, $2;", I64, address, distance)
                after_part = builder.block
        merged = []
        for one, other in zip(quick, careful, strict=True):
            if one is not None:
                merged.append(builder.phi(one.type))
                merged[-1].add_incoming(one, after_whole)
                merged[-1].add_incoming(other, after_part)
        return merged

    def parts(self, value: Value) -> list[Value]:
        """The real and imaginary part of a complex value, the registers of a vector, or a real value alone."""
        if isinstance(value.type, ir.LiteralStructType):
            return [self.builder.extract_value(value, i) for i in range(len(value.type))]
        return [value]

    def joined(self, parts: Sequence[Value]) -> Value:
        return parts[0] if len(parts) == 1 else cgutils.make_anonymous_struct(self.builder, parts)

    def read(self, dtype: Type, address: Value, valid: Value | None) -> Value:
        """An element, of type `fetched_type(dtype)`."""
        is_complex = isinstance(dtype, types.Complex)
        kind = self.context.get_value_type(dtype.underlying_float if is_complex else fetched_type(dtype))
        suffix = "u16" if dtype in _HALF_BITS else _SUFFIXES[kind]
        texts = [f"ld.global.nc.{suffix} $0, [$1+{i * dtype.bitwidth // 16}];" for i in range(1 + is_complex)]
        return self.joined([self.guarded(text, valid, kind, address) for text in texts])

    def write(self, dtype: Type, address: Value, valid: Value | None, value: Value, source: Type) -> None:
        for i, part in enumerate(self.parts(self.narrowed(value, source, dtype))):
            text = f"st.global.{_SUFFIXES[part.type]} [$0+{i * dtype.bitwidth // 16}], $1;"
            self.guarded(text, valid, VOID, address, part)

    def read_vector(self, dtype: Type, width: int, address: Value, valid: Value | None) -> Value:
        """A structure of the registers, of type `vector_part(dtype)`, that hold `width` adjacent elements."""
        kind = self.context.get_value_type(vector_part(dtype))
        count = width // (2 if dtype in _HALF_PAIRS else 1)
        text = f"ld.global.nc{_vector_text(kind, count)} {registers(0, count)}, [${count}];"
        operands = [address]
        if valid is not None:
            zeros = "".join(f"mov.b{64 if kind == F64 else 32} ${i}, 0; " for i in range(count))
            text = f"{{ .reg .pred p; setp.ne.b32 p, ${count + 1}, 0; {zeros}@p {text} }}"
            operands.append(self.builder.zext(valid, I32))
        constraints = ["=&" + _CONSTRAINTS[kind]] * count + [_CONSTRAINTS[operand.type] for operand in operands]
        function = ir.FunctionType(
            ir.LiteralStructType([kind] * count) if count > 1 else kind, [o.type for o in operands]
        )
        return self.builder.call(ir.InlineAsm(function, text, ",".join(constraints), side_effect=True), operands)

    def write_vector(self, dtype: Type, address: Value, valid: Value | None, values: list[Value], source: Type) -> None:
        if dtype in _HALF_PAIRS:
            parts = [self.paired(values[i], values[i + 1], source, dtype) for i in range(0, len(values), 2)]
        else:
            parts = [self.narrowed(value, source, dtype) for value in values]
        text = f"st.global{_vector_text(parts[0].type, len(parts))} [$0], {registers(1, len(parts))};"
        self.guarded(text, valid, VOID, address, *parts)

    def paired(self, low: Value, high: Value, source: Type, half: Type) -> Value:
        """Two values, rounded, in one register."""
        if source == types.float32 and self.capability >= (8, 0):
            return self.ptx(f"cvt.rn.{'f16' if half == types.float16 else 'bf16'}x2.f32 $0, $2, $1;", I32, low, high)
        return self.ptx("mov.b32 $0, {$1, $2};", I32, *(self.narrowed(value, source, half) for value in (low, high)))

    def unpacked(self, value: Value, fetched: Type, wanted: Type) -> list[Value]:
        """The one or two elements in a fetched register."""
        if fetched == _HALF_PAIRS[types.bfloat16]:
            high = self.widened(self.ptx("and.b32 $0, $1, 0xffff0000;", F32, value), types.float32, wanted)
            return [self.widened(value, _HALF_BITS[types.bfloat16], wanted), high]
        if fetched == _HALF_PAIRS[types.float16]:
            halves = value, self.builder.lshr(value, I32(16))
            return [self.widened(bits, _HALF_BITS[types.float16], wanted) for bits in halves]
        return [self.widened(value, fetched, wanted)]

    def widened(self, value: Value, fetched: Type, wanted: Type) -> Value:
        if fetched == _HALF_BITS[types.float16]:
            value = self.ptx("cvt.f32.f16 $0, $1;", F32, self.builder.trunc(value, I16))
            fetched = types.float32
        elif fetched == _HALF_BITS[types.bfloat16]:
            value = self.ptx("shl.b32 $0, $1, 16;", F32, value)
            fetched = types.float32
        return self.context.cast(self.builder, value, fetched, wanted)

    def narrowed(self, value: Value, source: Type, wanted: Type) -> Value:
        builder = self.builder
        if isinstance(source, types.Complex) and not isinstance(wanted, types.Complex):
            value = self.parts(value)[0]
            source = source.underlying_float
        value = self.context.cast(builder, value, source, widened_type(wanted))
        if wanted == types.float16:
            return self.ptx("cvt.rn.f16.f32 $0, $1;", I16, value)
        if wanted != types.bfloat16:
            return value
        if self.capability >= (8, 0):
            return self.ptx("cvt.rn.bf16.f32 $0, $1;", I16, value)
        bits = builder.bitcast(value, I32)  # older cards lack the instruction: round to nearest even by hand
        rounded = builder.add(builder.add(bits, I32(0x7FFF)), builder.and_(builder.lshr(bits, I32(16)), I32(1)))
        half = builder.trunc(builder.lshr(rounded, I32(16)), I16)
        return builder.select(builder.fcmp_unordered("uno", value, value), I16(0x7FFF), half)

    def vectors(self, shared: int, local: int, size: int) -> list[tuple[Value, list[Value]]]:
        """For each access of a copy, of 16 bytes at most: pointers to the shared vector, and to its local scalars."""
        builder, dtype = self.builder, self.types[shared].dtype
        real = getattr(dtype, "underlying_float", dtype)
        scalar = self.context.get_value_type(real)
        width = min(128, size * dtype.bitwidth) // real.bitwidth
        first_vector = builder.bitcast(self.pointer(shared), ir.VectorType(scalar, width).as_pointer())
        first_scalar = builder.bitcast(self.element(local, 0), scalar.as_pointer())
        return [
            (
                builder.gep(first_vector, [I32(i)]),
                [builder.gep(first_scalar, [I32(i * width + j)]) for j in range(width)],
            )
            for i in range(max(size * dtype.bitwidth // 128, 1))
        ]

    def exp2(self, x: Value) -> Value:
        return self.ptx("ex2.approx.ftz.f32 $0, $1;", F32, x) if x.type == F32 else self.libdevice("exp2", x)


def constants(*arguments: Type) -> bool:
    return all(isinstance(argument, types.IntegerLiteral) for argument in arguments)


def lowered(signature: Any, emit: Callable[[Emitter], Value]) -> Lowered:
    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Sequence[Value]) -> Value:
        result = emit(Emitter(context, builder, signature, arguments))
        return context.get_dummy_value() if signature.return_type == types.none else result

    return signature, codegen


def lowered_if_given(array: Type, signature: Any, emit: Callable[[Emitter], Value]) -> Lowered:
    """As `lowered`, but emits nothing if the array is None."""
    return lowered(signature, (lambda code: None) if array == types.none else emit)


def with_signature_of(twin: Callable[..., Any], lowering: Callable[..., Lowered]) -> Callable[..., Lowered]:
    """Gives a lowering the order, the keywords and the defaults of its primitive. A default is an integer constant."""
    public = inspect.signature(twin)
    context_parameter, *own = inspect.signature(lowering).parameters.values()
    positions = [list(public.parameters).index(parameter.name) for parameter in own]

    def typer(typing: Any, *arguments: Type, **keywords: Type) -> Lowered:
        bound = public.bind(*arguments, **keywords)
        bound.apply_defaults()
        given = {name: types.literal(kind) if isinstance(kind, int) else kind for name, kind in bound.arguments.items()}
        result = lowering(typing, **given)
        if result is None:
            return None
        signature, codegen = result

        def reordered(context: Any, builder: ir.IRBuilder, _: Any, values: Sequence[Value]) -> Value:
            return codegen(context, builder, signature, [values[position] for position in positions])

        return signature.return_type(*(signature.args[positions.index(i)] for i in range(len(positions)))), reordered

    vars(typer)["__signature__"] = public.replace(parameters=[context_parameter, *public.parameters.values()])
    typer.__name__ = twin.__name__
    return typer


def widened_type(dtype: Type) -> Type:
    return types.float32 if dtype in _HALF_BITS else dtype


def fetched_type(dtype: Type) -> Type:
    return _HALF_BITS.get(dtype, dtype)


def vector_part(dtype: Type) -> Type:
    return _HALF_PAIRS.get(dtype, dtype)


def _vector_text(kind: ir.Type, count: int) -> str:
    return f"{f'.v{count}' if count > 1 else ''}.{_SUFFIXES[kind]}"


def registers(first: int, count: int) -> str:
    listed = ", ".join(f"${first + i}" for i in range(count))
    return f"{{{listed}}}" if count > 1 else listed
