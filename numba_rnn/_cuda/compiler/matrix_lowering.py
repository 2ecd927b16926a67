"""The instructions behind `matrix`, as numba intrinsics."""

import itertools
from typing import Any

from numba.cuda import cgutils, types

from ..language.matrix import BFLOAT16, FLOAT16, TF32
from .emitter import F32, I32, I64, Emitter, Lowered, Type, Value, constants, lowered, registers, vector_part

_HALVES = {BFLOAT16: types.bfloat16, FLOAT16: types.float16}
_SHAPES = {BFLOAT16: ("k16", "bf16"), FLOAT16: ("k16", "f16"), TF32: ("k8", "tf32")}


def _values(code: Emitter, position: int, first: int, count: int) -> list[Value]:
    return [code.builder.load(code.element(position, first + i)) for i in range(count)]


def _assign(code: Emitter, position: int, first: int, values: list[Value]) -> None:
    for i, value in enumerate(values):
        code.builder.store(value, code.element(position, first + i))


def _tf32_word(code: Emitter, value: Value) -> Value:
    return code.ptx("cvt.rna.tf32.f32 $0, $1;", I32, value)


def to_tf32(typing: Any, x: Type) -> Lowered:
    return lowered(types.float32(x), lambda code: code.builder.bitcast(_tf32_word(code, *code.arguments), F32))


def pack(typing: Any, kind: Type, words: Type, values: Type, count: Type) -> Lowered:
    def emit(code: Emitter) -> None:
        given = _values(code, 2, 0, count.literal_value)
        if kind.literal_value == TF32:
            packed = [_tf32_word(code, value) for value in given]
        else:
            pairs = zip(given[::2], given[1::2], strict=True)
            packed = [code.paired(*pair, types.float32, _HALVES[kind.literal_value]) for pair in pairs]
        _assign(code, 1, 0, packed)

    return lowered(types.none(kind, words, values, count), emit) if constants(kind, count) else None


def split_tf32(typing: Any, high: Type, low: Type, values: Type, count: Type) -> Lowered:
    def emit(code: Emitter) -> None:
        builder = code.builder
        for i in range(count.literal_value):
            value = builder.load(code.element(2, i))
            bits = builder.and_(builder.add(builder.bitcast(value, I32), I32(2**12)), I32(-(2**13)))
            builder.store(bits, code.element(0, i))
            builder.store(builder.bitcast(builder.fsub(value, builder.bitcast(bits, F32)), I32), code.element(1, i))

    return lowered(types.none(high, low, values, count), emit) if constants(count) else None


def widen(typing: Any, kind: Type, values: Type, words: Type, count: Type) -> Lowered:
    def emit(code: Emitter) -> None:
        pair = vector_part(_HALVES[kind.literal_value])
        given = _values(code, 2, 0, count.literal_value // 2)
        _assign(code, 1, 0, [value for word in given for value in code.unpacked(word, pair, types.float32)])

    return lowered(types.none(kind, values, words, count), emit) if constants(kind, count) else None


def movmatrix(typing: Any, words: Type, count: Type) -> Lowered:
    def emit(code: Emitter) -> None:
        text = "movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;"
        given = _values(code, 0, 0, count.literal_value)
        _assign(code, 0, 0, [code.ptx(text, I32, word, ordered=True) for word in given])

    return lowered(types.none(words, count), emit) if constants(count) else None


def ldmatrix(typing: Any, words: Type, shared: Type, index: Type, transposed: Type) -> Lowered:
    def emit(code: Emitter) -> None:
        text = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed.literal_value}.shared.b16 {registers(0, 4)}, [$4];"
        _assign(code, 0, 0, code.ptx_several(text, [I32] * 4, code.shared_address(code.pointer(1))))

    return lowered(types.none(words, shared, index, transposed), emit) if constants(transposed) else None


def _multiplied(
    code: Emitter, kind: int, accumulator: list[Value], left: list[Value], right: list[Value]
) -> list[Value]:
    depth, name = _SHAPES[kind]
    if code.capability < (8, 0) and len(right) == 2:  # Turing's instruction is half as deep
        return _multiplied(code, kind, _multiplied(code, kind, accumulator, left[:2], right[:1]), left[2:], right[1:])
    words = len(left) + len(right)
    lists = registers(0, 4), registers(4, len(left)), registers(4 + len(left), len(right)), registers(4 + words, 4)
    operands = ", ".join(each if each.startswith("{") else f"{{{each}}}" for each in lists)
    text = f"mma.sync.aligned.m16n8{depth if len(right) == 2 else 'k8'}.row.col.f32.{name}.{name}.f32 {operands};"
    return code.ptx_several(text, [F32] * 4, *left, *right, *accumulator)


def mma(typing: Any, kind: Type, accumulator: Type, left: Type, right: Type, rows: Type, columns: Type) -> Lowered:
    def emit(code: Emitter) -> None:
        for row in range(rows.literal_value):
            for column in range(columns.literal_value):
                tile = 4 * (row * columns.literal_value + column)
                operands = _values(code, 1, tile, 4), _values(code, 2, 4 * row, 4), _values(code, 3, 2 * column, 2)
                _assign(code, 1, tile, _multiplied(code, kind.literal_value, *operands))

    return (
        lowered(types.none(kind, accumulator, left, right, rows, columns), emit)
        if constants(kind, rows, columns)
        else None
    )


def read_rows(
    typing: Any,
    values: Type,
    shared: Type,
    first: Type,
    apart: Type,
    depth: Type,
    rows: Type,
    count: Type,
    transposed: Type,
) -> Lowered:
    def emit(code: Emitter) -> None:
        builder = code.builder
        source = code.array(1)
        read = []
        for i, j in itertools.product(range(rows.literal_value), range(count.literal_value)):
            row = builder.add(code.argument(2, types.int64), I64(i * apart.literal_value))
            index = [row, builder.add(code.argument(4, types.int64), I64(j))][:: -1 if transposed.literal_value else 1]
            read.append(builder.load(cgutils.get_item_pointer(code.context, builder, shared, source, index)))
        _assign(code, 0, 0, read)

    signature = types.none(values, shared, first, apart, depth, rows, count, transposed)
    return lowered(signature, emit) if constants(apart, rows, count, transposed) else None


def multiply_add(
    typing: Any, accumulator: Type, left: Type, right: Type, rows: Type, columns: Type, depth: Type
) -> Lowered:
    def emit(code: Emitter) -> None:
        width, count = columns.literal_value, depth.literal_value
        for i, j in itertools.product(range(rows.literal_value), range(width)):
            [total] = _values(code, 0, i * width + j, 1)
            for one, other in zip(_values(code, 1, i * count, count), _values(code, 2, j * count, count), strict=True):
                total = code.builder.fadd(total, code.builder.fmul(one, other))
            _assign(code, 0, i * width + j, [total])

    return (
        lowered(types.none(accumulator, left, right, rows, columns, depth), emit)
        if constants(rows, columns, depth)
        else None
    )
