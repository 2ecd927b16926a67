"""The instructions behind `clusters`, as numba intrinsics."""

from typing import Any

from numba.cuda import types

from .emitter import I32, VOID, Emitter, Lowered, Type, constants, lowered, registers
from .mbarrier_lowering import barrier_address


def cluster_sync(typing: Any) -> Lowered:
    text = "fence.mbarrier_init.release.cluster; barrier.cluster.arrive; barrier.cluster.wait;"
    return lowered(types.none(), lambda code: code.fence(text))


def st_async(
    typing: Any, shared: Type, index: Type, size: Type, values: Type, member: Type, barriers: Type, which: Type
) -> Lowered:
    def emit(code: Emitter) -> None:
        builder = code.builder
        rank = code.argument(4, types.int32)
        own = code.shared_address(code.pointer(0)), barrier_address(code, 5)
        theirs = [code.ptx("mapa.shared::cluster.u32 $0, $1, $2;", I32, address, rank) for address in own]
        words = [builder.bitcast(builder.load(code.element(3, i)), I32) for i in range(size.literal_value)]
        kind = "v4.b32" if len(words) == 4 else "b32"
        text = (
            f"st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.{kind} [$0], {registers(2, len(words))}, [$1];"
        )
        code.ptx(text, VOID, *theirs, *words, ordered=True)

    return lowered(types.none(shared, index, size, values, member, barriers, which), emit) if constants(size) else None
