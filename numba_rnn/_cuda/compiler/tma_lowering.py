"""The instructions behind `tma`, as numba intrinsics. `driver.tensor_maps` explains the coordinates."""

from typing import Any

from numba.cuda import cgutils, types

from ..language import VECTOR_BYTES
from ..language.tma import CLIPPED, MAPS
from ..language.warpgroups import SIDE
from .emitter import I32, I64, Emitter, Lowered, Type, Value, constants, lowered
from .mbarrier_lowering import barrier_address, by_one_lane

_TILE_BYTES = 2 * SIDE * SIDE
_PLACE = "[map, {$2, $3, $4, $5, $6}]"
_COUNTED = "shared::cluster.global.mbarrier::complete_tx::bytes"


def _place(code: Emitter, position: int) -> list[Value]:
    """The map's offset and the coordinates, from the arguments `array, index, rows`."""
    builder, array = code.builder, code.array(position)
    index = code.argument(position + 1, types.UniTuple(types.int32, 4))
    outer, first, head, column = cgutils.unpack_tuple(builder, index)
    rows = code.argument(position + 2, types.int32)
    by_row, _, by_head, _ = cgutils.unpack_tuple(builder, array.strides)
    offset = builder.add(builder.mul(builder.zext(outer, I64), by_row), builder.mul(builder.zext(head, I64), by_head))
    start = builder.trunc(builder.udiv(offset, I64(VECTOR_BYTES)), I32)
    spare_word = builder.ptrtoint(array.meminfo, I64)
    return [spare_word, column, builder.sub(I32(CLIPPED), rows), builder.add(first, rows), I32(CLIPPED), start]


def _with_map(text: str) -> str:
    """Its address is made here, or LLVM would hold that of every map in registers across loops."""
    return f"{{ .reg .b64 map; cvta.param.u64 map, {MAPS}; add.s64 map, map, $1; {text} }}"


def tma_load(typing: Any, tile: Type, array: Type, index: Type, rows: Type, barriers: Type, which: Type) -> Lowered:
    def emit(code: Emitter) -> None:
        expect = f"mbarrier.expect_tx.shared.b64 [$7], {_TILE_BYTES};"
        text = by_one_lane(expect, f"cp.async.bulk.tensor.5d.{_COUNTED} [$0], {_PLACE}, [$7];")
        code.fence(_with_map(text), code.shared_address(code.array(0).data), *_place(code, 1), barrier_address(code, 4))

    return lowered(types.none(tile, array, index, rows, barriers, which), emit)


def tma_load_run(
    typing: Any, shared: Type, array: Type, index: Type, size: Type, barriers: Type, which: Type
) -> Lowered:
    def emit(code: Emitter) -> None:
        amount = size.literal_value * array.dtype.bitwidth // 8
        expect = f"mbarrier.expect_tx.shared.b64 [$2], {amount};"
        text = by_one_lane(expect, f"cp.async.bulk.{_COUNTED} [$0], [$1], {amount}, [$2];")
        source = code.builder.ptrtoint(code.pointer(1), I64)
        code.fence(text, code.shared_address(code.array(0).data), source, barrier_address(code, 4))

    return lowered(types.none(shared, array, index, size, barriers, which), emit) if constants(size) else None


def tma_store(typing: Any, array: Type, index: Type, rows: Type, tile: Type, adds: Type) -> Lowered:
    def emit(code: Emitter) -> None:
        copy = f"cp.async.bulk.tensor.5d.global.shared::cta.bulk_group {_PLACE}, [$0];"
        add = f"cp.reduce.async.bulk.tensor.5d.global.shared::cta.add.bulk_group {_PLACE}, [$0];"
        store = ("cp.async.bulk.wait_group 1;", add) if adds.literal_value else (copy,)
        text = by_one_lane(*store, "cp.async.bulk.commit_group;")
        code.fence(_with_map(text), code.shared_address(code.array(3).data), *_place(code, 0))

    return lowered(types.none(array, index, rows, tile, adds), emit) if constants(adds) else None


def tma_wait(typing: Any, pending: Type) -> Lowered:
    def emit(code: Emitter) -> None:
        code.fence(f"cp.async.bulk.wait_group.read {pending.literal_value};")

    return lowered(types.none(pending), emit) if constants(pending) else None
