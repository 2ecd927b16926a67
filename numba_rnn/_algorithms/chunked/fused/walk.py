"""The walk as a pipeline. One group prepares each chunk, and two *carriers* follow it with the state.

All three meet once a step. In step n the carriers start loading chunk n + 2 and then use chunk n, while the other group
prepares chunk n + 1. That one is the slowest, which is why the carriers do the loading and find the norms.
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
    recomputing_indices,
    unrolled,
    viewing_function,
)
from ...._cuda.language.primitives import cp_async_commit, cp_async_wait, wait_for_previous_kernel
from ...._cuda.language.warpgroups import barrier_sync, set_registers, wgmma_fence
from ...._cuda.tiles.accumulators import FRAGMENT, TILE, GlobalTile, tile_at
from ...._cuda.tiles.group import FIRST_FREE_BARRIER, THREADS, WARPS, group_id, uniform
from ...._cuda.tiles.operands import tiles_of
from ...._cuda.tiles.registers import registers_of
from ...._cuda.tiles.stages import fetch_vectors, stage_of
from ..delta_steps import Operands, Rests, delta_step
from ..plan import Variant
from ..segments import Walk, Work, ends_of, find_work, place, result_of
from .intra_chunk import INVERSE, KEYS, MIXING, QUERIES, normalizers, preparer

CARRIERS = 2
GROUPS = CARRIERS + 1
_PREPARER_REGISTERS, _CARRIER_REGISTERS = 88, 208
_ROW_STAGES, _MADE_STAGES = 3, 2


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


@device_function
def _meet() -> None:
    barrier_sync(FIRST_FREE_BARRIER, GROUPS * THREADS)


def _preparing(settings: FusedVariant, shared: SharedMemory, stages: _Stages) -> Callable[..., None]:
    variant, back, reads, normalizes = settings
    rows, made, factors = stages
    prepare = preparer(variant.tile_type, shared, 1 if back else 2 * reads, normalizes)

    @device_function
    def prepare_chunks(walk: Walk, sequences: Sequences) -> None:
        chunks = _own_work(walk, sequences, back).chunks
        for step in range(-2, chunks):
            _meet()
            n = step + 1
            if 0 <= n < chunks:
                wgmma_fence()
                own = rows()[stage_of(n, _ROW_STAGES)], factors()[stage_of(n, _ROW_STAGES)]
                prepare(made()[stage_of(n, _MADE_STAGES)], own[0], own[1])
                wgmma_fence()

    return prepare_chunks


def _carrying(settings: FusedVariant, shared: SharedMemory, stages: _Stages) -> Callable[..., None]:
    variant, back, reads, normalizes = settings
    rows, made, factors = stages
    tiles, registers = tiles_of(variant.tile_type), registers_of(variant.tile_type)
    all_values = tiles.array(shared, CARRIERS, 2)
    all_staging = tiles.array(shared, CARRIERS)
    load_state, store_state = ends_of(variant, back)
    state_shape = 2, *FRAGMENT
    keeps_states, vectors = back or not reads, variant.step_factors
    normalize_queries, normalize_keys = normalizers(variant.tile_type)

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
        return all_staging()[uint32(uniform(int32(group_id())) - 1)]

    @device_function
    def store_result(work: Work, step: int, result: Array) -> None:
        """By way of the values' tile, where each warp overwrites just what it has read."""
        if work.walk.out.shape[0]:
            registers.write(values_at(work, step, 0), result, True)
            registers.sync()
            registers.save(result_of(work, step, back), values_at(work, step, 0))

    queries, keys = reader(rows, _ROW_STAGES, QUERIES), reader(rows, _ROW_STAGES, KEYS)
    matrices = reader(made, _MADE_STAGES, MIXING), reader(made, _MADE_STAGES, INVERSE)
    operands = Operands(queries, keys, keys, values_at, *matrices, staging, store_result, Rests(), on_demand=False)
    take_step: Any = delta_step(variant, operands, back, reads)

    @device_function
    def fetch(work: Work, step: int) -> None:
        """Each carrier loads its own values, and one tile of the keys and of the queries."""
        walk, carrier = work.walk, _carrier_of(work)
        if 0 <= step + 1 < work.chunks:
            chunk = place(work, step + 1, back)[0]
            tiles.load(values_at(work, step + 1, 0), GlobalTile(walk.values, chunk, work.head, work.top))
        if step + 2 < work.chunks:
            chunk, column = place(work, step + 2, back)[0], work.top & TILE
            tiles.load(keys(work, step + 2, carrier), GlobalTile(walk.keys, chunk, work.key_head, column))
            if reads:
                tiles.load(queries(work, step + 2, carrier), GlobalTile(walk.queries, chunk, work.key_head, column))
            if carrier == 0:
                target = factors()[stage_of(step + 2, _ROW_STAGES)]
                fetch_vectors(target, walk.factors, place(work, step + 2, back)[1], work.head, vectors)
        cp_async_commit()

    @device_function
    def normalize(work: Work, n: int) -> None:
        barrier_sync(FIRST_FREE_BARRIER + 1, CARRIERS * THREADS)
        own = factors()[stage_of(n, _ROW_STAGES)], rows()[stage_of(n, _ROW_STAGES)]
        if _carrier_of(work):
            normalize_keys(own[0], own[1])
        elif reads:
            normalize_queries(own[0], own[1])

    @device_function
    def carry_state(walk: Walk, sequences: Sequences) -> None:
        work = _own_work(walk, sequences, back)
        state = cuda.local.array(state_shape, float32)
        load_state(state, work)
        for step in range(-2, work.chunks):
            _meet()
            fetch(work, step)
            if step >= 0:
                if keeps_states and walk.states.shape[0]:
                    for i in unrolled(2):
                        target = tile_at(walk.states, place(work, step, back)[1], work.top, work.head, i * TILE)
                        registers.store(target, state[i], staging(), False)
                take_step(state, work, step, factors()[stage_of(step, _ROW_STAGES)])
            cp_async_wait(0)
            if normalizes and step + 2 < work.chunks:
                normalize(work, step + 2)
        store_state(_own_work(walk, sequences, back), state, staging())  # found again, to spare the loop registers

    return recomputing_indices(carry_state) if reads else carry_state


def fused_walk_kernel(settings: FusedVariant) -> Kernel:
    variant, back, _, _ = settings
    tiles = tiles_of(variant.tile_type)
    shared = SharedMemory(per_warp=False)
    factors = _ROW_STAGES, variant.step_factors, TILE
    rows, made = tiles.array(shared, _ROW_STAGES, 4), tiles.array(shared, _MADE_STAGES, 4)
    stages = _Stages(rows, made, shared.array(factors, float32))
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
