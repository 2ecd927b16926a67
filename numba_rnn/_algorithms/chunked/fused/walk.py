"""The walk as a pipeline of groups. Two `preparers` work ahead on the chunks, and *carriers* follow with the state.

Each group waits for just what it needs. So a carrier reads the state while its chunk's inverse is still being finished.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from numpy import float32, uint32

from ...._core.sequences import Sequences
from ...._cuda.language import (
    Array,
    Kernel,
    SharedMemory,
    cuda,
    device_function,
    recomputing_indices,
    unrolled,
    viewing_function,
)
from ...._cuda.language.primitives import wait_for_previous_kernel
from ...._cuda.language.warpgroups import set_registers
from ...._cuda.tiles.accumulators import FRAGMENT, TILE, GlobalTile, tile_at
from ...._cuda.tiles.group import WARPS, uniform
from ...._cuda.tiles.operands import tiles_of
from ...._cuda.tiles.pipeline import Pipeline, Source
from ...._cuda.tiles.registers import registers_of
from ...._cuda.tiles.ring import stage_of
from ..delta_steps import Operands, Rests, delta_step
from ..plan import ALIKE
from ..segments import Walk, Work, ends_of, finders_of, place, result_of, with_arrays
from .preparers import preparing
from .roles import INVERSE, MIXING, PREPARERS, Chunks, FusedVariant, chunks_of, own_group, work_finder


class _Values(NamedTuple):
    values: Array
    out: Array


def _carrying(settings: FusedVariant, shared: SharedMemory, chunks: Chunks) -> tuple[Any, Any]:
    """What the block calls first, and a carrier's loop."""
    variant, back, reads, summarises, _, carriers = settings
    rows, made, _, begun, prepared, carried, ending = chunks
    tiles, registers = tiles_of(variant.tile_type), registers_of(variant.tile_type)
    factors, stages, made_stages = rows.vectors, rows.count, made.shape[0]
    keeps_states = settings.keeps_states
    all_staging = tiles.array(shared, carriers, 2 if keeps_states else 1)
    load_state, store_state = ends_of(variant, back, summarises)
    state_shape = 2, *FRAGMENT
    own_work, find_values = work_finder(settings), finders_of(back).values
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
        return all_staging()[uint32(own_group() & 1), uint32(i)]

    queries, keys = rows.readers
    matrices = made_reader(MIXING), made_reader(INVERSE)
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


def fused_walk_kernel(settings: FusedVariant) -> Kernel:
    variant, back, carriers = settings.variant, settings.back, settings.carriers
    shared = SharedMemory(per_warp=False)
    chunks = chunks_of(settings, shared)
    open_rows, (_, _, normalized, begun, prepared, carried, ending) = chunks.rows.open, chunks
    open_values, carry_state = _carrying(settings, shared, chunks)
    prepare_chunks = preparing(settings, shared, chunks)
    carrier_registers = settings.registers[2]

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
        if own_group() < PREPARERS:
            prepare_chunks(walk, sequences)
            if beside and cuda.blockIdx.x == cuda.gridDim.x - 1:
                wait_for_previous_kernel()
        else:
            set_registers(carrier_registers, more=1)
            carry_state(walk, sequences)

    fused_walk.__name__ = ("fused_summary" if settings.summarises else "fused_walk") + "_back" * back
    mapped = ("queries", "keys", "values", "states", "out") if variant.tile_type.tma else ()
    warps = (PREPARERS + carriers) * WARPS
    return Kernel(fused_walk, shared, warps, overlaps=True, paired=settings.keeps_states, mapped=mapped)
