"""The walk through the chunks as a pipeline. One group loads and prepares each chunk, and two *carriers* follow it.

The queries, the keys and the factors have three stages: one arrives, one is prepared, and the carriers use one. What is
made of them has two. A named barrier tells each carrier that a chunk is ready, and another says that both are done.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from numpy import float32, int32, uint32

from ...._core.sequences import Sequences
from ...._cuda.language import (
    Array,
    Kernel,
    SharedArray,
    SharedMemory,
    cuda,
    device_function,
    unrolled,
    viewing_function,
)
from ...._cuda.language.primitives import cp_async_commit, cp_async_wait, wait_for_previous_kernel
from ...._cuda.language.warpgroups import barrier_arrive, barrier_sync, set_registers, wgmma_fence
from ...._cuda.tiles.accumulators import FRAGMENT, TILE, GlobalTile, tile_at
from ...._cuda.tiles.group import FIRST_FREE_BARRIER, THREADS, WARPS, group_id, uniform
from ...._cuda.tiles.operands import tiles_of
from ...._cuda.tiles.registers import registers_of
from ...._cuda.tiles.stages import fetch_vectors, stage_of
from ..delta_steps import Operands, delta_step
from ..plan import Variant
from ..segments import Walk, Work, ends_of, find_work, place, result_of
from .intra_chunk import INVERSE, KEYS, MIXING, QUERIES, preparer

CARRIERS = 2
GROUPS = CARRIERS + 1
_PREPARER_REGISTERS, _CARRIER_REGISTERS = 88, 208
# Each has a barrier for the even steps and one for the odd, and the second has them for each carrier.
_DONE, _READY = FIRST_FREE_BARRIER, FIRST_FREE_BARRIER + 2


class FusedVariant(NamedTuple):
    variant: Variant
    back: bool
    reads: bool
    normalizes: bool


class _Stages(NamedTuple):
    rows: SharedArray
    made: SharedArray
    factors: SharedArray


@device_function
def _own_work(walk: Walk, sequences: Sequences, back: bool) -> Work:
    """The preparer's is that of the first carrier."""
    return find_work(walk, sequences, CARRIERS * cuda.blockIdx.x + (uniform(int32(group_id())) >> 1), back)


@device_function
def _carrier_of(work: Work) -> Any:
    return uint32(work.top >> 6 & 1)


def _preparing(settings: FusedVariant, shared: SharedMemory, stages: _Stages) -> Callable[..., None]:
    variant, back, reads, normalizes = settings
    rows, made, factors = stages
    load, barrier = tiles_of(variant.tile_type).load, registers_of(variant.tile_type).barrier
    prepare = preparer(variant.tile_type, shared, reads, normalizes)
    vectors = variant.step_factors

    @device_function
    def fetch(work: Work, step: int) -> None:
        chunk, chunk_id = place(work, step, back)
        stage = stage_of(step, 3)
        for i in unrolled(2):
            load(rows()[stage, KEYS + i], GlobalTile(work.walk.keys, chunk, work.key_head, i * TILE))
            if reads:
                load(rows()[stage, QUERIES + i], GlobalTile(work.walk.queries, chunk, work.key_head, i * TILE))
        fetch_vectors(factors()[stage], work.walk.factors, chunk_id, work.head, vectors)
        cp_async_commit()

    @device_function
    def prepare_chunks(walk: Walk, sequences: Sequences) -> None:
        work = _own_work(walk, sequences, back)
        for step in range(-1, work.chunks):
            if step >= 2:
                barrier_sync(_DONE + (step & 1), GROUPS * THREADS)
            cp_async_wait(0)
            barrier()
            if step + 1 < work.chunks:
                fetch(work, step + 1)
            if step >= 0:
                prepare(made()[stage_of(step, 2)], rows()[stage_of(step, 3)], factors()[stage_of(step, 3)])
                wgmma_fence()
                for carrier in unrolled(CARRIERS):
                    barrier_arrive(_READY + 2 * carrier + (step & 1), 2 * THREADS)

    return prepare_chunks


def _carrying(settings: FusedVariant, shared: SharedMemory, stages: _Stages) -> Callable[..., None]:
    variant, back, reads, _ = settings
    rows, made, factors = stages
    tiles, registers = tiles_of(variant.tile_type), registers_of(variant.tile_type)
    all_values = tiles.array(shared, CARRIERS, 2)
    all_staging = tiles.array(shared, CARRIERS)
    load_state, store_state = ends_of(variant, back)
    state_shape = 2, *FRAGMENT
    keeps_states = back or not reads

    def reader(array: SharedArray, count: int, first: int) -> Callable[..., Array]:
        @viewing_function
        def tile(work: Work, step: int, i: int) -> Array:
            return array()[stage_of(step, count), uint32(first + i)]

        return tile

    @viewing_function
    def values_at(work: Work, step: int, _: int) -> Array:
        return all_values()[_carrier_of(work), stage_of(step, 2)]

    @viewing_function
    def staging() -> Array:
        return all_staging()[uint32(group_id() - 1)]

    @device_function
    def store_result(work: Work, step: int, result: Array) -> None:
        """By way of the values' tile, where each warp overwrites just what it has read."""
        if work.walk.out.shape[0]:
            registers.write(values_at(work, step, 0), result, True)
            registers.sync()
            registers.save(result_of(work, step, back), values_at(work, step, 0))

    keys = reader(rows, 3, KEYS)
    matrices = reader(made, 2, MIXING), reader(made, 2, INVERSE)
    operands = Operands(reader(rows, 3, QUERIES), keys, keys, values_at, *matrices, staging, store_result, False)
    take_step: Any = delta_step(variant, operands, back, reads)

    @device_function
    def carry_state(walk: Walk, sequences: Sequences) -> None:
        work = _own_work(walk, sequences, back)
        state = cuda.local.array(state_shape, float32)
        load_state(state, work)
        for step in range(-1, work.chunks):
            cp_async_wait(0)
            registers.sync()
            if step + 1 < work.chunks:
                coming = place(work, step + 1, back)[0]
                tiles.load(values_at(work, step + 1, 0), GlobalTile(walk.values, coming, work.head, work.top))
                cp_async_commit()
            if step < 0:
                continue
            if keeps_states and walk.states.shape[0]:
                for i in unrolled(2):
                    target = tile_at(walk.states, place(work, step, back)[1], work.top, work.head, i * TILE)
                    registers.store(target, state[i], staging(), False)
            barrier_sync(_READY + 2 * _carrier_of(work) + (step & 1), 2 * THREADS)
            take_step(state, work, step, factors()[stage_of(step, 3)])
            if step + 2 < work.chunks:
                barrier_arrive(_DONE + (step & 1), GROUPS * THREADS)
        store_state(_own_work(walk, sequences, back), state, staging())  # found again, to spare the loop registers

    return carry_state


def fused_walk_kernel(settings: FusedVariant) -> Kernel:
    variant, back, _, _ = settings
    tiles = tiles_of(variant.tile_type)
    shared = SharedMemory(per_warp=False)
    factors = 3, variant.step_factors, TILE
    stages = _Stages(tiles.array(shared, 3, 4), tiles.array(shared, 2, 3), shared.array(factors, float32))
    carry_state = _carrying(settings, shared, stages)
    prepare_chunks = _preparing(settings, shared, stages)

    def fused_walk(walk: Walk, sequences: Sequences, beside: bool) -> None:
        """A block owns 128 values of one head's state, through one segment. `beside` is as for `chunk_walk`."""
        if not beside:
            wait_for_previous_kernel()
        if uniform(int32(group_id())) == 0:
            set_registers(_PREPARER_REGISTERS, more=0)
            prepare_chunks(walk, sequences)
            if beside and cuda.blockIdx.x == cuda.gridDim.x - 1:
                wait_for_previous_kernel()
        else:
            set_registers(_CARRIER_REGISTERS, more=1)
            carry_state(walk, sequences)

    fused_walk.__name__ += "_back" * back
    return Kernel(fused_walk, shared, GROUPS * WARPS, overlaps=True)
