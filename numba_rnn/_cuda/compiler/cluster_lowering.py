"""The instructions behind `clusters`, as numba intrinsics."""

from typing import Any

from numba.cuda import types

from .emitter import I32, VOID, Emitter, Lowered, Type, Value, constants, lowered, registers


def _barrier(code: Emitter, position: int) -> Value:
    """The address of `barriers[which]`, for those two arguments."""
    offset = code.builder.mul(code.argument(position + 1, types.int32), I32(8))
    return code.builder.add(code.shared_address(code.array(position).data), offset)


def cluster_sync(typing: Any) -> Lowered:
    text = "fence.mbarrier_init.release.cluster; barrier.cluster.arrive; barrier.cluster.wait;"
    return lowered(types.none(), lambda code: code.fence(text))


def mbarrier_init(typing: Any, barriers: Type, which: Type) -> Lowered:
    text = "mbarrier.init.shared.b64 [$0], 1;"
    return lowered(types.none(barriers, which), lambda code: code.fence(text, _barrier(code, 0)))


def mbarrier_expect(typing: Any, barriers: Type, which: Type, amount: Type) -> Lowered:
    def emit(code: Emitter) -> None:
        text = "mbarrier.arrive.expect_tx.shared.b64 _, [$0], $1;"
        code.fence(text, _barrier(code, 0), code.argument(2, types.int32))

    return lowered(types.none(barriers, which, amount), emit)


def mbarrier_wait(typing: Any, barriers: Type, which: Type, parity: Type) -> Lowered:
    def emit(code: Emitter) -> None:
        wait = "mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64"  # other blocks have written the bytes
        text = f"{{ .reg .pred p; again: {wait} p, [$0], $1; @!p bra again; }}"
        code.fence(text, _barrier(code, 0), code.argument(2, types.int32))

    return lowered(types.none(barriers, which, parity), emit)


def st_async(
    typing: Any, shared: Type, index: Type, size: Type, values: Type, member: Type, barriers: Type, which: Type
) -> Lowered:
    def emit(code: Emitter) -> None:
        builder = code.builder
        rank = code.argument(4, types.int32)
        own = code.shared_address(code.pointer(0)), _barrier(code, 5)
        theirs = [code.ptx("mapa.shared::cluster.u32 $0, $1, $2;", I32, address, rank) for address in own]
        words = [builder.bitcast(builder.load(code.element(3, i)), I32) for i in range(size.literal_value)]
        kind = "v4.b32" if len(words) == 4 else "b32"
        text = (
            f"st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.{kind} [$0], {registers(2, len(words))}, [$1];"
        )
        code.ptx(text, VOID, *theirs, *words, ordered=True)

    return lowered(types.none(shared, index, size, values, member, barriers, which), emit) if constants(size) else None
