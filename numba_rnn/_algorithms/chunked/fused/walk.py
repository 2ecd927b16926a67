"""The walk as a pipeline of groups. Two *preparers* work ahead on the chunks, and *carriers* follow with the state.

Inverting a chunk's system takes longer than carrying the state through it, so the preparers share that. In a walk that
reads the state, the first begins each inverse and makes the mixing matrix, and the second finishes the inverse. In one
that does not, shared memory has room for more chunks, and they take turns. Each group waits for just what it needs.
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
from ...._cuda.language.primitives import wait_for_previous_kernel
from ...._cuda.language.warpgroups import set_registers, wgmma_fence
from ...._cuda.tiles.accumulators import FRAGMENT, TILE, GlobalTile, tile_at
from ...._cuda.tiles.group import WARPS, group_id, sync_own_group, uniform
from ...._cuda.tiles.indices import divmod32
from ...._cuda.tiles.operands import tiles_of
from ...._cuda.tiles.pipeline import Pipeline, Source
from ...._cuda.tiles.registers import registers_of
from ...._cuda.tiles.ring import Ring, ring_of, stage_of
from ..delta_steps import Operands, Rests, delta_step
from ..inverse import inverter
from ..plan import ALIKE, Variant
from ..segments import Walk, Work, ends_of, find_work, finders_of, place, result_of, with_arrays
from .ending import NEVER_EARLY, Ending, ending_at_zero
from .intra_chunk import (
    find_system,
    mixing_maker,
    normalize_keys_by_system,
    normalizers,
    start_products,
    system_weigher,
)

PREPARERS = BANDS = 2
_ALL_REGISTERS = 512  # of one thread in each group
_REGISTERS, _FINISHING_REGISTERS = 88, 72  # of a preparer's thread, and of one that only finishes inverses
_INVERSE, _MIXING = 0, 2  # where the parts of each lie among the tiles that are made of a chunk


class FusedVariant(NamedTuple):
    variant: Variant
    back: bool
    reads: bool
    summarises: bool
    normalizes: bool
    carriers: int  # one for each band of a head; or a lone one, where that fills more of the card


class _Chunks(NamedTuple):
    """What the groups hand each other."""

    rows: Pipeline  # the queries, keys and factors
    made: SharedArray
    normalized: Ring  # the queries
    begun: Ring  # the inverse. The rows have then arrived, and the keys' factors are final.
    prepared: Ring  # all that is `made`
    carried: Ring  # after which a chunk's stages are free
    ending: Ending


class _Rows(NamedTuple):
    queries: Array
    keys: Array
    factors: Array


class _Values(NamedTuple):
    values: Array
    out: Array


@device_function
def _own_group() -> Any:
    return uniform(int32(group_id()))


@device_function
def _own_work(walk: Walk, sequences: Sequences, back: bool, carriers: int) -> Work:
    """A preparer's is that of a carrier."""
    return find_work(walk, sequences, carriers * cuda.blockIdx.x + (_own_group() & carriers - 1), back)


@device_function
def _own_summary(walk: Walk, sequences: Sequences, back: bool, carriers: int) -> Work:
    """The transitions come last. They may end early, and so fit into the gaps that the states leave on the card."""
    is_transition, item = divmod32(cuda.blockIdx.x, cuda.gridDim.x >> 1)
    return find_work(walk, sequences, BANDS * (2 * item + is_transition) + (_own_group() & 1), back)


def _work_finder(settings: FusedVariant) -> Callable[..., Work]:
    return _own_summary if settings.summarises and not settings.back else _own_work


def _in_two_stages(settings: FusedVariant, shared: SharedMemory, chunks: _Chunks) -> tuple[Any, Any]:
    """The first preparer's loop and the second's."""
    variant, normalizes = settings.variant, settings.normalizes
    rows, made, normalized, begun, prepared, carried, _ = chunks
    fetch, acquire, factors, (queries, keys) = rows.fetch, rows.acquire, rows.vectors, rows.readers
    stages, made_stages = rows.count, made.shape[0]
    begin_inverse, finish_inverse = inverter(variant.tile_type, shared)
    weigh_system = system_weigher(normalizes)
    mix = mixing_maker(variant.tile_type, normalizes, parts=made.shape[1] - _MIXING)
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
            mix(own_made[_MIXING:], scores, own_factors)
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


def _in_turns(settings: FusedVariant, shared: SharedMemory, chunks: _Chunks) -> Callable[..., None]:
    variant, normalizes = settings.variant, settings.normalizes
    rows, made, _, begun, prepared, carried, ending = chunks
    fetch, acquire, factors, (_, keys) = rows.fetch, rows.acquire, rows.vectors, rows.readers
    stages, made_stages = rows.count, made.shape[0]
    begin_inverse, finish_inverse = inverter(variant.tile_type, shared, PREPARERS)
    weigh_system = system_weigher(normalizes)

    @device_function
    def invert_chunks(work: Work) -> None:
        system = cuda.local.array(FRAGMENT, float32)
        for n in range(_own_group() - PREPARERS, work.chunks, PREPARERS):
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


def _preparing(settings: FusedVariant, shared: SharedMemory, chunks: _Chunks) -> Callable[..., None]:
    back, reads, carriers = settings.back, settings.reads, settings.carriers
    loops: Any = _in_two_stages(settings, shared, chunks) if reads else (None, _in_turns(settings, shared, chunks))
    first_loop, second_loop = loops
    own_work = _work_finder(settings)
    second_registers = _FINISHING_REGISTERS if reads else _REGISTERS

    @device_function
    def rows_of(walk: Walk, sequences: Sequences) -> Work:
        return with_arrays(own_work(walk, sequences, back, carriers), _Rows(walk.queries, walk.keys, walk.factors))

    @device_function
    def finishing(walk: Walk, sequences: Sequences) -> None:
        set_registers(second_registers, more=0)
        second_loop(rows_of(walk, sequences))

    @device_function
    def beginning_or_finishing(walk: Walk, sequences: Sequences) -> None:
        if _own_group() == 0:
            set_registers(_REGISTERS, more=0)
            first_loop(rows_of(walk, sequences))
        else:
            finishing(walk, sequences)

    return beginning_or_finishing if reads else finishing


def _carrying(settings: FusedVariant, shared: SharedMemory, chunks: _Chunks) -> tuple[Any, Any]:
    """What the block calls first, and a carrier's loop."""
    variant, back, reads, summarises, _, carriers = settings
    rows, made, _, begun, prepared, carried, ending = chunks
    tiles, registers = tiles_of(variant.tile_type), registers_of(variant.tile_type)
    factors, stages, made_stages = rows.vectors, rows.count, made.shape[0]
    keeps_states = (back or not reads) and not summarises
    all_staging = tiles.array(shared, carriers, 2 if keeps_states else 1)
    load_state, store_state = ends_of(variant, back, summarises)
    state_shape = 2, *FRAGMENT
    own_work, find_values = _work_finder(settings), finders_of(back).values
    finish_sending_result = registers.finishing_sends(2 if keeps_states else 0)

    @device_function
    def find_own_values(work: Work, turn: int, i: int) -> GlobalTile:
        return find_values(work, turn >> carriers - 1, i)

    # The carriers' steps take turns in one pipeline, so that each has two of its stages.
    values = Pipeline(variant.tile_type, shared, [Source(find_own_values)], most=2 * carriers)
    fetch, acquire, [values_at] = values.fetch, values.acquire, values.readers

    @device_function
    def turn_of(work: Work, step: int) -> int:
        return carriers * step + (work.top >> 6 & carriers - 1)

    @viewing_function
    def take_values(work: Work, step: int, _: int) -> Array:
        """By now the last result has left the other stage. Only from here on does a step need what is `made`."""
        finish_sending_result()
        if step + 1 < ending.steps(work.chunks, step):
            fetch(work, turn_of(work, step + 1))
        acquire(turn_of(work, step))
        prepared.wait(step)
        return values_at(work, turn_of(work, step), 0)

    @device_function
    def store_result(work: Work, step: int, result: Array) -> None:
        """By way of the values' tile, where each warp overwrites just what it has read."""
        tile = values_at(work, turn_of(work, step), 0)
        registers.write(tile, result, True)
        if keeps_states:
            registers.finish_sending()
        registers.barrier()
        registers.send(result_of(work, step, back), tile)

    @device_function
    def drop_result(work: Work, step: int, result: Array) -> None:
        """The barrier frees the values' tile."""
        registers.barrier()

    def made_reader(first: int) -> Callable[..., Array]:
        @viewing_function
        def tile(work: Work, step: int, i: int) -> Array:
            return made()[stage_of(step, made_stages), uint32(first + i)]

        return tile

    @viewing_function
    def staging(i: int = 0) -> Array:
        return all_staging()[uint32(_own_group() & 1), uint32(i)]

    queries, keys = rows.readers
    matrices = made_reader(_MIXING), made_reader(_INVERSE)
    store = drop_result if summarises else store_result
    operands = Operands(queries, keys, keys, take_values, *matrices, staging, store, Rests(), on_demand=False)
    take_step: Any = delta_step(variant, operands, back, reads)

    @device_function
    def keep_state(states: Array, work: Work, step: int, state: Array) -> None:
        for i in unrolled(2):
            registers.write(staging(i), state[i], False)
        registers.barrier()
        for i in unrolled(2):
            registers.send(tile_at(states, place(work, step, back)[1], work.top, work.head, i * TILE), staging(i))

    @device_function
    def free_staging() -> None:
        registers.finish_sending()
        registers.sync()

    @device_function
    def carry_state(walk: Walk, sequences: Sequences) -> None:
        state = cuda.local.array(state_shape, float32)
        whole = own_work(walk, sequences, back, carriers)
        work = with_arrays(whole, _Values(walk.values, walk.out))
        if work.chunks:
            fetch(work, turn_of(work, 0))
        load_state(state, whole)
        for step in range(work.chunks):
            if step >= ending.steps(work.chunks, step):
                break
            if keeps_states:
                keep_state(walk.states, work, step, state)
            begun.wait(step)
            own_factors = factors()[stage_of(step, stages)]
            if keeps_states and uniform(own_factors[ALIKE, 0]) > 0:  # such a step needs the staging tile
                free_staging()
            take_step(state, work, step, own_factors)
            ending.note(state, step, work.top >= walk.values.shape[3])
            carried.arrive(step)
        free_staging()
        # The work is found again, which spares the loop the registers to keep it in.
        store_state(own_work(walk, sequences, back, carriers), state, staging())

    return values.open, recomputing_indices(carry_state) if reads else carry_state


def _chunks_of(settings: FusedVariant, shared: SharedMemory) -> _Chunks:
    """A preparer loads its next chunk when it starts on one, so the rows need that many more stages."""
    variant, back, reads, summarises, _, carriers = settings
    find = finders_of(back)
    made_stages, ahead = (2, 1) if reads else (3, PREPARERS)
    mixing_parts = 1 if back else 2 * reads
    made = tiles_of(variant.tile_type).array(shared, made_stages, _MIXING + mixing_parts)
    sources = Source(find.queries, 2 * reads), Source(find.keys, 2)
    vectors = Source(find.factors, variant.step_factors)
    rows = Pipeline(variant.tile_type, shared, sources, vectors, most=made_stages + ahead)
    normalized, begun = ring_of(shared, rows.count, WARPS), ring_of(shared, made_stages, WARPS)
    prepared = ring_of(shared, made_stages, WARPS * (PREPARERS if reads else 1))
    carried = ring_of(shared, made_stages, WARPS * carriers)
    finds_transitions = summarises and not back
    ending = ending_at_zero(shared, WARPS * carriers, made_stages + 1, ahead) if finds_transitions else NEVER_EARLY
    return _Chunks(rows, made, normalized, begun, prepared, carried, ending)


def fused_walk_kernel(settings: FusedVariant) -> Kernel:
    variant, back, reads, _, _, carriers = settings
    shared = SharedMemory(per_warp=False)
    chunks = _chunks_of(settings, shared)
    open_rows, (_, _, normalized, begun, prepared, carried, ending) = chunks.rows.open, chunks
    open_values, carry_state = _carrying(settings, shared, chunks)
    prepare_chunks = _preparing(settings, shared, chunks)
    taken = _REGISTERS + (_FINISHING_REGISTERS if reads else _REGISTERS)
    carrier_registers = (_ALL_REGISTERS - taken) // BANDS

    def fused_walk(walk: Walk, sequences: Sequences, beside: bool) -> None:
        """A carrier owns 64 values of one head's state, through one segment. `beside` is as for `chunk_walk`."""
        open_rows()
        open_values()
        normalized.open()
        begun.open()
        prepared.open()
        carried.open()
        ending.open()
        cuda.syncthreads()
        if not beside:
            wait_for_previous_kernel()
        if _own_group() < PREPARERS:
            prepare_chunks(walk, sequences)
            if beside and cuda.blockIdx.x == cuda.gridDim.x - 1:
                wait_for_previous_kernel()
        else:
            set_registers(carrier_registers, more=1)
            carry_state(walk, sequences)

    fused_walk.__name__ = ("fused_summary" if settings.summarises else "fused_walk") + "_back" * back
    mapped = ("queries", "keys", "values", "states", "out") if variant.tile_type.tma else ()
    return Kernel(fused_walk, shared, (PREPARERS + carriers) * WARPS, overlaps=True, paired=True, mapped=mapped)
