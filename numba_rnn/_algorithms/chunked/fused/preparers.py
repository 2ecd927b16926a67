"""The two groups of the fused `walk` that work ahead on the chunks, before any state is known.

Inverting a chunk's system takes longer than carrying the state through it, so the preparers share that. In a walk that
reads the state, the first begins each inverse and makes the mixing matrix, and the second finishes the inverse. In one
that does not, shared memory has room for more chunks, and they take turns.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from numpy import float32

from ...._core.sequences import Sequences
from ...._cuda.language import Array, SharedMemory, cuda, device_function
from ...._cuda.language.warpgroups import set_registers, wgmma_fence
from ...._cuda.tiles.accumulators import FRAGMENT
from ...._cuda.tiles.group import sync_own_group
from ...._cuda.tiles.ring import stage_of
from ..inverse import inverter
from ..segments import Walk, Work, with_arrays
from .intra_chunk import (
    find_system,
    mixing_maker,
    normalize_keys_by_system,
    normalizers,
    start_products,
    system_weigher,
)
from .roles import MIXING, PREPARERS, Chunks, FusedVariant, own_group, work_finder


class _Rows(NamedTuple):
    queries: Array
    keys: Array
    factors: Array


def _in_two_stages(settings: FusedVariant, shared: SharedMemory, chunks: Chunks) -> tuple[Any, Any]:
    """The first preparer's loop and the second's."""
    variant, normalizes = settings.variant, settings.normalizes
    rows, made, normalized, begun, prepared, carried, _ = chunks
    fetch, acquire, factors, (queries, keys) = rows.fetch, rows.acquire, rows.vectors, rows.readers
    stages, made_stages = rows.count, made.shape[0]
    begin_inverse, finish_inverse = inverter(variant.tile_type, shared)
    weigh_system = system_weigher(normalizes)
    mix = mixing_maker(variant.tile_type, normalizes, parts=made.shape[1] - MIXING)
    normalize_queries, _ = normalizers(variant.tile_type)

    @device_function
    def begin_chunks(work: Work) -> None:
        system = cuda.local.array(FRAGMENT, float32)
        scores = cuda.local.array(FRAGMENT, float32)
        for n in range(work.chunks):
            own_made, own_factors = made()[stage_of(n, made_stages)], factors()[stage_of(n, stages)]
            own_queries, own_keys = (queries(work, n, 0), queries(work, n, 1)), (keys(work, n, 0), keys(work, n, 1))
            acquire(n)
            find_system(system, own_keys)
            if normalizes:
                normalize_keys_by_system(own_factors, system)
                sync_own_group()
            weigh_system(system, own_factors)
            if n >= made_stages:
                carried.wait(n - made_stages)
            begin_inverse(own_made, system, own_factors)
            begun.arrive(n)

            start_products(scores, own_queries, own_keys)  # scores = queries @ keys.T
            if normalizes:
                normalized.wait(n)
            mix(own_made[MIXING:], scores, own_factors)
            wgmma_fence()
            prepared.arrive(n)

    @device_function
    def finish_chunks(work: Work) -> None:
        for n in range(-1, work.chunks):
            if n >= made_stages:
                carried.wait(n - made_stages)
            if n + 1 < work.chunks:
                fetch(work, n + 1)
            if n >= 0:
                if normalizes:
                    acquire(n)
                    normalize_queries(factors()[stage_of(n, stages)], (queries(work, n, 0), queries(work, n, 1)))
                    normalized.arrive(n)
                begun.wait(n)
                finish_inverse(made()[stage_of(n, made_stages)])
                wgmma_fence()
                prepared.arrive(n)

    return begin_chunks, finish_chunks


def _in_turns(settings: FusedVariant, shared: SharedMemory, chunks: Chunks) -> Callable[..., None]:
    variant, normalizes = settings.variant, settings.normalizes
    rows, made, _, begun, prepared, carried, ending = chunks
    fetch, acquire, factors, (_, keys) = rows.fetch, rows.acquire, rows.vectors, rows.readers
    stages, made_stages = rows.count, made.shape[0]
    begin_inverse, finish_inverse = inverter(variant.tile_type, shared, PREPARERS)
    weigh_system = system_weigher(normalizes)

    @device_function
    def invert_chunks(work: Work) -> None:
        system = cuda.local.array(FRAGMENT, float32)
        for n in range(own_group() - PREPARERS, work.chunks, PREPARERS):
            if n >= made_stages:
                carried.wait(n - made_stages)
            end = ending.steps(work.chunks, n)
            if n >= end:
                break
            if n + PREPARERS < end:
                fetch(work, n + PREPARERS)
            if n >= 0:
                own_made, own_factors = made()[stage_of(n, made_stages)], factors()[stage_of(n, stages)]
                acquire(n)
                find_system(system, (keys(work, n, 0), keys(work, n, 1)))
                if normalizes:
                    normalize_keys_by_system(own_factors, system)
                    sync_own_group()
                weigh_system(system, own_factors)
                begin_inverse(own_made, system, own_factors)
                begun.arrive(n)
                begun.wait(n)
                finish_inverse(own_made)
                wgmma_fence()
                prepared.arrive(n)

    return invert_chunks


def preparing(settings: FusedVariant, shared: SharedMemory, chunks: Chunks) -> Callable[..., None]:
    back, reads, carriers = settings.back, settings.reads, settings.carriers
    loops: Any = _in_two_stages(settings, shared, chunks) if reads else (None, _in_turns(settings, shared, chunks))
    first_loop, second_loop = loops
    own_work = work_finder(settings)
    first_registers, second_registers, _ = settings.registers

    @device_function
    def rows_of(walk: Walk, sequences: Sequences) -> Work:
        return with_arrays(own_work(walk, sequences, back, carriers), _Rows(walk.queries, walk.keys, walk.factors))

    @device_function
    def finishing(walk: Walk, sequences: Sequences) -> None:
        set_registers(second_registers, more=0)
        second_loop(rows_of(walk, sequences))

    @device_function
    def beginning_or_finishing(walk: Walk, sequences: Sequences) -> None:
        if own_group() == 0:
            set_registers(first_registers, more=0)
            first_loop(rows_of(walk, sequences))
        else:
            finishing(walk, sequences)

    return beginning_or_finishing if reads else finishing
