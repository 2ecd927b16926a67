"""The instructions behind `warpgroups`, as numba intrinsics."""

from typing import Any

from llvmlite import ir
from numba.cuda import types

from ..language.matrix import BFLOAT16
from .emitter import F32, I32, I64, VOID, Emitter, Lowered, Type, Value, constants, lowered, registers

_SUMS = 32  # of a thread
_DEPTH = 16  # of one instruction
_ROW_BYTES = 128
# A descriptor counts in units of 16 bytes. Beside the address it holds the distance between groups of eight rows, for
# either orientation, and the kind of swizzle.
_DESCRIPTOR = (8 * _ROW_BYTES // 16) * (1 << 16 | 1 << 32) | 1 << 62


def _descriptors(code: Emitter, position: int, depth_is_down: int) -> list[Value]:
    """Of each slice of the depth of a tile."""
    builder = code.builder
    address = code.shared_address(code.array(position).data)
    start = builder.zext(builder.lshr(builder.and_(address, I32(0x3FFFF)), I32(4)), I64)
    distance = _DEPTH * (_ROW_BYTES if depth_is_down else 2) // 16
    return [builder.add(start, I64(_DESCRIPTOR + i * distance)) for i in range(4)]


def _on_accumulator(code: Emitter, position: int, text: str, *others: Value) -> None:
    """A statement that changes the sums in place, so that the compiler moves no use of them across it."""
    builder = code.builder
    given = *(builder.load(code.element(position, i)) for i in range(_SUMS)), *others
    inputs = ["r" if value.type == I32 else "l" for value in others]
    constraints = ["=f"] * _SUMS + [*map(str, range(_SUMS)), *inputs, "~{memory}"]
    function = ir.FunctionType(ir.LiteralStructType([F32] * _SUMS), [value.type for value in given])
    for i, value in enumerate(code.parts(builder.asm(function, text, ",".join(constraints), given, True))):
        builder.store(value, code.element(position, i))


def wgmma(
    typing: Any, kind: Type, accumulator: Type, left: Type, right: Type, transpose_left: Type, transpose_right: Type
) -> Lowered:
    def emit(code: Emitter) -> None:
        builder = code.builder
        name = "bf16" if kind.literal_value == BFLOAT16 else "f16"
        left_is_down, right_is_down = transpose_left.literal_value, 1 - transpose_right.literal_value
        in_registers = left.ndim == 1
        rights = _descriptors(code, 3, right_is_down)
        if in_registers:
            lefts = [builder.load(code.element(2, i)) for i in range(16)]
        else:
            lefts = _descriptors(code, 2, left_is_down)

        first, share = 2 * _SUMS, len(lefts) // 4
        orientation = f"{right_is_down}" if in_registers else f"{left_is_down}, {right_is_down}"
        lines = ["{ .reg .pred adds; setp.eq.b32 adds, 0, 0; wgmma.fence.sync.aligned;"]
        for i in range(4):
            operands = f"{registers(0, _SUMS)}, {registers(first + 4 + share * i, share)}, ${first + i}"
            lines.append(
                f"wgmma.mma_async.sync.aligned.m64n64k16.f32.{name}.{name} {operands}, adds, 1, 1, {orientation};"
            )
        lines.append("wgmma.commit_group.sync.aligned; }")
        _on_accumulator(code, 1, "\n".join(lines), *rights, *lefts)

    signature = types.none(kind, accumulator, left, right, transpose_left, transpose_right)
    return lowered(signature, emit) if constants(kind, transpose_left, transpose_right) else None


def wgmma_wait(typing: Any, accumulator: Type) -> Lowered:
    return lowered(types.none(accumulator), lambda code: _on_accumulator(code, 0, "wgmma.wait_group.sync.aligned 0;"))


def wgmma_fence(typing: Any) -> Lowered:
    def emit(code: Emitter) -> None:
        code.builder.asm(ir.FunctionType(VOID, []), "fence.proxy.async.shared::cta;", "~{memory}", [], True)

    return lowered(types.none(), emit)


def stmatrix(typing: Any, shared: Type, index: Type, words: Type, transposed: Type) -> Lowered:
    def emit(code: Emitter) -> None:
        text = f"stmatrix.sync.aligned.m8n8.x4{'.trans' * transposed.literal_value}.shared.b16 [$0], {registers(1, 4)};"
        given = [code.builder.load(code.element(2, i)) for i in range(4)]
        code.ptx(text, VOID, code.shared_address(code.pointer(0)), *given, ordered=True)

    return lowered(types.none(shared, index, words, transposed), emit) if constants(transposed) else None
