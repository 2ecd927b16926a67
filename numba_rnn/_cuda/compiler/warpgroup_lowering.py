"""The instructions behind `warpgroups`, as numba intrinsics."""

from typing import Any

from llvmlite import ir
from numba.cuda import types

from ..language.matrix import BFLOAT16
from ..language.warpgroups import SIDE
from .emitter import F32, I32, I64, VOID, Emitter, Lowered, Type, Value, constants, lowered, registers

_SUMS = 32  # of a thread
_DEPTH = 16  # of one instruction
_ROW_BYTES = 128
_TILE_BYTES = SIDE * _ROW_BYTES
# A descriptor counts in units of 16 bytes. Beside the address it holds the distance between tiles, that between groups
# of eight rows, and the kind of swizzle.
_DESCRIPTOR = _TILE_BYTES // 16 << 16 | 8 * _ROW_BYTES // 16 << 32 | 1 << 62


def _descriptors(code: Emitter, position: int, depth_is_down: int) -> list[Value]:
    """Of each slice of the depth of a tile. Their upper halves are constants, so the sums have 32 bits."""
    builder = code.builder
    address = code.shared_address(code.array(position).data)
    start = builder.lshr(builder.and_(address, I32(0x3FFFF)), I32(4))
    distance = _DEPTH * (_ROW_BYTES if depth_is_down else 2) // 16
    lows = [builder.add(start, I32(_DESCRIPTOR % 2**32 + i * distance)) for i in range(4)]
    return [builder.or_(builder.zext(low, I64), I64(_DESCRIPTOR >> 32 << 32)) for low in lows]


def _on_accumulator(code: Emitter, text: str, *others: Value, position: int, sums: int, reads: bool = True) -> None:
    """A statement that changes the sums in place, so that the compiler moves no use of them across it."""
    builder = code.builder
    tied = range(sums * reads)
    given = *(builder.load(code.element(position, i)) for i in tied), *others
    inputs = ["r" if value.type == I32 else "l" for value in others]
    constraints = ["=f"] * sums + [*map(str, tied), *inputs, "~{memory}"]
    function = ir.FunctionType(ir.LiteralStructType([F32] * sums), [value.type for value in given])
    for i, value in enumerate(code.parts(builder.asm(function, text, ",".join(constraints), given, True))):
        builder.store(value, code.element(position, i))


def wgmma(
    typing: Any, kind: Type, accumulator: Type, left: Type, right: Type,
    transpose_left: Type, transpose_right: Type, adds: Type, width: Type,
) -> Lowered:  # fmt: skip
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

        sums, shape = _SUMS * width.literal_value, f"m64n{SIDE * width.literal_value}k{_DEPTH}"
        first, share = (1 + adds.literal_value) * sums, len(lefts) // 4
        orientation = f"{right_is_down}" if in_registers else f"{left_is_down}, {right_is_down}"
        lines = ["{ .reg .pred yes, no; setp.eq.b32 yes, 0, 0; setp.eq.b32 no, 0, 1; wgmma.fence.sync.aligned;"]
        for i in range(4):
            operands = f"{registers(0, sums)}, {registers(first + 4 + share * i, share)}, ${first + i}"
            keeps = "yes" if i or adds.literal_value else "no"
            lines.append(
                f"wgmma.mma_async.sync.aligned.{shape}.f32.{name}.{name} {operands}, {keeps}, 1, 1, {orientation};"
            )
        lines.append("wgmma.commit_group.sync.aligned; }")
        _on_accumulator(code, "\n".join(lines), *rights, *lefts, position=1, sums=sums, reads=bool(adds.literal_value))

    signature = types.none(kind, accumulator, left, right, transpose_left, transpose_right, adds, width)
    return lowered(signature, emit) if constants(kind, transpose_left, transpose_right, adds, width) else None


def wgmma_wait(typing: Any, accumulator: Type, pending: Type) -> Lowered:
    def emit(code: Emitter) -> None:
        _on_accumulator(code, f"wgmma.wait_group.sync.aligned {pending.literal_value};", position=0, sums=_SUMS)

    return lowered(types.none(accumulator, pending), emit) if constants(pending) else None


def _named_barrier(instruction: str, barrier: Type, threads: Type) -> Lowered:
    def emit(code: Emitter) -> None:
        code.fence(f"{instruction} $0, $1;", code.argument(0, types.int32), code.argument(1, types.int32))

    return lowered(types.none(barrier, threads), emit)


def barrier_arrive(typing: Any, barrier: Type, threads: Type) -> Lowered:
    return _named_barrier("bar.arrive", barrier, threads)


def barrier_sync(typing: Any, barrier: Type, threads: Type) -> Lowered:
    return _named_barrier("bar.sync", barrier, threads)


def set_registers(typing: Any, count: Type, more: Type) -> Lowered:
    def emit(code: Emitter) -> None:
        code.fence(f"setmaxnreg.{'inc' if more.literal_value else 'dec'}.sync.aligned.u32 {count.literal_value};")

    return lowered(types.none(count, more), emit) if constants(count, more) else None


def wgmma_fence(typing: Any) -> Lowered:
    return lowered(types.none(), lambda code: code.fence("fence.proxy.async.shared::cta;"))


def stmatrix(typing: Any, shared: Type, index: Type, words: Type, transposed: Type) -> Lowered:
    def emit(code: Emitter) -> None:
        text = f"stmatrix.sync.aligned.m8n8.x4{'.trans' * transposed.literal_value}.shared.b16 [$0], {registers(1, 4)};"
        given = [code.builder.load(code.element(2, i)) for i in range(4)]
        code.ptx(text, VOID, code.shared_address(code.pointer(0)), *given, ordered=True)

    return lowered(types.none(shared, index, words, transposed), emit) if constants(transposed) else None
