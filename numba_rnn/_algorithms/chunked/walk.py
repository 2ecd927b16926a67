"""The kernel that keeps the state in registers, and walks through the chunks: forward, or back with its gradient.

It holds the state transposed, with the values down and the keys across. Then the state, the values and the output are
always the left operand of a product, and go from one product to the next without leaving the registers.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from numpy import float32

from ..._core.sequences import Sequences
from ..._cuda.language import Array, Kernel, SharedArray, SharedMemory, cuda, device_function, unrolled
from ..._cuda.language.activations import sigmoid
from ..._cuda.language.primitives import cp_async_commit, cp_async_wait, wait_for_previous_kernel
from ..._cuda.tiles.accumulators import (
    FRAGMENT,
    TILE,
    GlobalTile,
    add_scaled_rows,
    copy,
    load_row_factors,
    scale_columns_by_shared,
    tile_at,
    zero,
)
from ..._cuda.tiles.chunks import unless
from ..._cuda.tiles.group import WARPS
from ..._cuda.tiles.indices import div32
from ..._cuda.tiles.operands import tiles_of
from ..._cuda.tiles.pipeline import Pipeline, Source
from ..._cuda.tiles.registers import registers_of
from .delta_steps import Operands, Rests, delta_step
from .factors import pair_decayer, state_decayer
from .key_decays import key_decays, rest_filler
from .plan import BETA, READ, WRITE, Variant
from .segments import Walk, Work, ends_of, find_work, finders_of, place, result_of

STAGES = 2
_ROUNDED_TILES = 2  # of the state, that registers hold beside it. A wider one is read a tile at a time.
_MAPPED = "queries", "keys", "erase_keys", "values", "z", "mixings", "inverses"


class WalkVariant(NamedTuple):
    variant: Variant
    back: bool
    gated: bool
    reads: bool  # under the delta rule. Other rules decide that as they run.
    blocks: int  # that should share a multiprocessor, where each hides the others' waits
    gates_aligned: bool


def walk_kernel(settings: WalkVariant) -> Kernel:
    variant, back, gated, reads, blocks, _ = settings
    tile_type, _, key_tiles, _, delta, per_key, skips, *_ = variant
    premixed = variant.premixed
    registers = registers_of(tile_type)
    decay_pairs = pair_decayer(tile_type, per_key)
    state_shape = key_tiles, *FRAGMENT
    decay = state_decayer(variant)
    load_state, store_state = ends_of(variant, back)
    shared = SharedMemory(per_warp=False)
    staging, rests, pipeline, borrows = _memory_of(settings, shared)
    advance = pipeline.advance
    queries, keys, erase_keys, values_at, z_at, mixing_at, inverse_at = pipeline.readers
    erase_keys = erase_keys if per_key else keys

    # A tile that is loaded on demand gives way to the next one at once.
    start_mma, finish_mma = registers.start_mma if pipeline.count else registers.mma, registers.finish_mma

    # Going back, the queries write and the keys read.
    readers, writers = (keys, queries) if back else (queries, keys)

    wide: Any = registers.widening(key_tiles) if pipeline.count else None

    @device_function
    def add_by_tiles(state: Array, values: Array, work: Work, step: int) -> None:
        for i in unrolled(key_tiles):
            start_mma(state[i], values, writers(work, step, i), staging(), False)

    @device_function
    def add_at_once(state: Array, values: Array, work: Work, step: int) -> None:
        wide.start(state, values, writers(work, step, 0))

    start_adding = add_at_once if wide else add_by_tiles

    @device_function
    def start_reading(found: Array, state: Array, work: Work, step: int) -> None:
        zero(found)
        for i in unrolled(key_tiles):
            if i and key_tiles > _ROUNDED_TILES:
                finish_mma(found)
            start_mma(found, state[i], readers(work, step, i), staging(), True)

    @device_function
    def start_writing(state: Array, values: Array, work: Work, step: int, factors: Array) -> None:
        scaled = cuda.local.array(FRAGMENT, float32)
        copy(scaled, values)
        scale_columns_by_shared(scaled, factors)
        start_adding(state, scaled, work, step)

    @device_function
    def finish_writing(state: Array) -> None:
        for i in unrolled(key_tiles):
            finish_mma(state[i])

    @device_function
    def make_mixing(tile: Array, factors: Array) -> None:
        """From the scores, where they lie."""
        mixing = cuda.local.array(FRAGMENT, float32)
        registers.read(mixing, tile, False)
        decay_pairs(mixing, factors, True)
        scale_columns_by_shared(mixing, factors[BETA])
        cuda.syncwarp()
        registers.write(tile, mixing, False)
        registers.barrier()

    @device_function
    def read_and_mix(found: Array, state: Array, values: Array, work: Work, step: int, factors: Array) -> None:
        start_reading(found, state, work, step)
        mixing = mixing_at(work, step, 0)
        if not premixed:
            make_mixing(mixing, factors)
        finish_mma(found)
        scale_columns_by_shared(found, factors[WRITE if back else READ])
        registers.mma(found, values, mixing, staging(), not back)

    @device_function
    def store_steps(work: Work, step: int, steps_across: Array) -> None:
        registers.store(result_of(work, step, back), steps_across, staging(), True)

    @device_function
    def keep_state(state: Array, work: Work, step: int) -> None:
        states = work.walk.states
        if states.shape[0]:
            for i in unrolled(key_tiles):
                target = tile_at(states, place(work, step, back)[1], work.top, work.head, i * TILE)
                registers.store(target, state[i], staging(), False)

    @device_function
    def plain_step(state: Array, work: Work, step: int, factors: Array, skip: Any) -> None:
        values = cuda.local.array(FRAGMENT, float32)
        out = cuda.local.array(FRAGMENT, float32)
        finish_writing(state)  # it has ended, but the assembler cannot see that from within the loop
        registers.read(values, values_at(work, step, 0), True)
        if borrows:
            cuda.syncthreads()
            keep_state(state, work, step)
        if work.walk.reads:
            read_and_mix(out, state, values, work, step, factors)  # out = state @ readers.T + values @ mixing.T
            if skips:
                add_scaled_rows(out, values, skip)
            if gated:
                z = cuda.local.array(FRAGMENT, float32)
                registers.read(z, z_at(work, step, 0), True)
                _gate(out, z)
        for i in unrolled(key_tiles):
            decay(state[i], factors, i)
        start_writing(state, values, work, step, factors[READ if back else WRITE])  # state += values @ writers
        if work.walk.reads:
            store_steps(work, step, out)
        finish_writing(state)

    tiles = queries, keys, erase_keys, values_at, mixing_at, inverse_at, staging
    operands = Operands(*tiles, store_steps, rests, on_demand=not pipeline.count)
    erasing_step = delta_step(variant, operands, back, reads) if delta else _no_step

    def chunk_walk(walk: Walk, sequences: Sequences, beside: bool) -> None:
        """A block owns 64 values of one head's state, through one segment.

        The walk back needs nothing from the walk forward, and may run `beside` it. It then must not end first.
        """
        if not beside:
            wait_for_previous_kernel()
        work = find_work(walk, sequences, cuda.blockIdx.x, back)
        skip = _skip_of(walk.skip, work.head, work.top)
        state = cuda.local.array(state_shape, float32)
        load_state(state, work)
        for step in range(work.chunks):
            factors = advance(work, step, work.chunks)
            if not borrows:
                keep_state(state, work, step)
            if delta:
                erasing_step(state, work, step, factors)
            else:
                plain_step(state, work, step, factors, skip)
        store_state(work, state, staging())
        if beside and cuda.blockIdx.x == cuda.gridDim.x - 1:
            wait_for_previous_kernel()

    chunk_walk.__name__ += "_back" * back
    return Kernel(chunk_walk, shared, WARPS, min_blocks=blocks, overlaps=back, mapped=_MAPPED if tile_type.tma else ())


def _memory_of(settings: WalkVariant, shared: SharedMemory) -> tuple[SharedArray, Rests, Pipeline, bool]:
    """Lays out the staging tile, the rests and the pipeline, and says whether staging *borrows* the values' tile.

    In float32, that lets two blocks share a multiprocessor. A step then reads its values before it stages anything.
    """
    variant = settings.variant
    tiles = tiles_of(variant.tile_type)
    if variant.parts == 1 and not variant.delta and settings.blocks > 1:
        pipeline = _pipeline_of(settings, shared, stages=1)
        after_rows = 2 * variant.key_tiles  # the queries and the keys
        staging = pipeline.buffer.parts()[after_rows] if pipeline.count else tiles.array(shared)
        return staging, Rests(), pipeline, pipeline.count > 0
    staging = tiles.array(shared)
    rests = _rests(settings, shared) if variant.delta and variant.parts == 2 else Rests()
    return staging, rests, _pipeline_of(settings, shared, STAGES), False


def _rests(settings: WalkVariant, shared: SharedMemory) -> Rests:
    """That of the mixing matrix was stored. Those of the decayed rows are found again, since few chunks need them."""
    variant, back = settings.variant, settings.back
    load = tiles_of(variant.tile_type).load

    @device_function
    def of_mixing(target: Array, rounded: Array, work: Work, step: int, i: int) -> None:
        load(target, GlobalTile(work.walk.mixings, place(work, step, back)[0], work.head, TILE))
        cp_async_commit()
        cp_async_wait(0)

    if not variant.per_key:
        return Rests(mixing=of_mixing)
    decays = key_decays(shared)

    def of_rows(which: int, to_end: bool, own_step: bool) -> Callable[..., None]:
        fill = rest_filler(variant.tile_type, settings.gates_aligned, decays, to_end, own_step)

        @device_function
        def fill_rest(target: Array, rounded: Array, work: Work, step: int, i: int) -> None:
            given: Any = work.walk.undecayed
            chunk = place(work, step, back)[0]
            key_head = div32(work.head, div32(given.g.shape[2], given.k.shape[2]))
            gates = GlobalTile(given.g, chunk, work.head, i * TILE)
            fill(target, rounded, GlobalTile(given[which], chunk, key_head, i * TILE), gates)

        return fill_rest

    erase_keys = of_rows(2 if variant.own_erase else 1, to_end=False, own_step=not variant.erase_first)
    return Rests(
        of_rows(0, to_end=False, own_step=True), of_rows(1, to_end=True, own_step=False), erase_keys, of_mixing
    )


def _pipeline_of(settings: WalkVariant, shared: SharedMemory, stages: int) -> Pipeline:
    """What a step loads."""
    variant, back, gated, _, blocks, _ = settings
    tile_type, room, key_tiles, _, delta, per_key, *_ = variant
    premixed, find = variant.premixed, finders_of(back)

    @device_function
    def queries(work: Work, step: int, i: int) -> GlobalTile:
        chunk = unless(not (back or work.walk.reads), place(work, step, back)[0])
        return GlobalTile(work.walk.queries, chunk, work.key_head, i * TILE)

    @device_function
    def erase_keys(work: Work, step: int, i: int) -> GlobalTile:
        return GlobalTile(work.walk.erase_keys, place(work, step, back)[0], work.key_head, i * TILE)

    @device_function
    def z(work: Work, step: int, _: int) -> GlobalTile:
        return GlobalTile(work.walk.z, place(work, step, back)[0], work.head, work.top)

    @device_function
    def mixing(work: Work, step: int, _: int) -> GlobalTile:
        chunk = unless(not work.walk.reads, place(work, step, back)[0])
        return GlobalTile(work.walk.mixings, chunk, work.head if premixed else work.key_head, 0)

    @device_function
    def inverse(work: Work, step: int, part: int) -> GlobalTile:
        return GlobalTile(work.walk.inverses, place(work, step, back)[0], work.head, part * TILE)

    sources = [
        Source(queries, key_tiles, optional=not back),
        Source(find.keys, key_tiles),
        Source(erase_keys, key_tiles * (delta and per_key)),
        Source(find.values),
        Source(z, int(gated)),
        Source(mixing, optional=True),
        Source(inverse, variant.parts * delta),
    ]
    vectors = Source(find.factors, variant.factors)
    return Pipeline(tile_type, shared, sources, vectors, most=stages, room=room, blocks=blocks)


@device_function
def _no_step(state: Array, work: Work, step: int, factors: Array) -> None:
    """numba types the branch that is not taken too."""


@device_function
def _skip_of(skip: Array, head: int, top: int) -> Any:
    if skip is None:
        return float32(0), float32(0)
    return load_row_factors(skip[head], top, True)


@device_function
def _gate(out: Array, z: Array) -> None:
    for i in unrolled(FRAGMENT[0]):
        for j in unrolled(4):
            out[i, j] *= z[i, j] * sigmoid(z[i, j])
