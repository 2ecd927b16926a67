"""The instructions behind `mbarriers`, as numba intrinsics."""

from typing import Any

from numba.cuda import types

from .emitter import I32, Emitter, Lowered, Type, Value, constants, lowered


def barrier_address(code: Emitter, position: int) -> Value:
    """That of `barriers[which]`, for those two arguments."""
    offset = code.builder.mul(code.argument(position + 1, types.int32), I32(8))
    return code.builder.add(code.shared_address(code.array(position).data), offset)


def by_one_lane(*instructions: str) -> str:
    """Of a whole warp, and always the same one. The assembler then knows that the operands need no loop over lanes."""
    return "{ .reg .pred one; elect.sync _|one, 0xffffffff; " + " ".join(f"@one {each}" for each in instructions) + " }"


def mbarrier_init(typing: Any, barriers: Type, which: Type, arrivals: Type) -> Lowered:
    def emit(code: Emitter) -> None:
        code.fence(f"mbarrier.init.shared.b64 [$0], {arrivals.literal_value};", barrier_address(code, 0))

    return lowered(types.none(barriers, which, arrivals), emit) if constants(arrivals) else None


def mbarrier_expect(typing: Any, barriers: Type, which: Type, amount: Type) -> Lowered:
    def emit(code: Emitter) -> None:
        text = "mbarrier.arrive.expect_tx.shared.b64 _, [$0], $1;"
        code.fence(text, barrier_address(code, 0), code.argument(2, types.int32))

    return lowered(types.none(barriers, which, amount), emit)


def mbarrier_arrive(typing: Any, barriers: Type, which: Type) -> Lowered:
    text = "mbarrier.arrive.shared.b64 _, [$0];"
    return lowered(types.none(barriers, which), lambda code: code.fence(text, barrier_address(code, 0)))


def mbarrier_track_copies(typing: Any, barriers: Type, which: Type) -> Lowered:
    text = "cp.async.mbarrier.arrive.shared.b64 [$0];"
    return lowered(types.none(barriers, which), lambda code: code.fence(text, barrier_address(code, 0)))


def mbarrier_wait(typing: Any, barriers: Type, which: Type, parity: Type, remote: Type) -> Lowered:
    def emit(code: Emitter) -> None:
        wait = f"mbarrier.try_wait.parity.acquire.{'cluster' if remote.literal_value else 'cta'}.shared::cta.b64"
        text = f"{{ .reg .pred p; again: {wait} p, [$0], $1; @!p bra again; }}"
        code.fence(text, barrier_address(code, 0), code.argument(2, types.int32))

    return lowered(types.none(barriers, which, parity, remote), emit) if constants(remote) else None
