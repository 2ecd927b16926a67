"""The kernel that keeps the state in registers, and walks through the chunks: forward, or back with its gradient.

It holds the state transposed, with the values down and the keys across. Then the state, the values and the output are
always the left operand of a product, and go from one product to the next without leaving the registers.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from numpy import float32

from ..._core.sequences import Sequences
from ..._cuda.language import Array, Kernel, SharedMemory, cuda, device_function, unrolled
from ..._cuda.language.activations import sigmoid
from ..._cuda.language.primitives import clear, wait_for_previous_kernel
from ..._cuda.tiles.accumulators import (
    FRAGMENT,
    TILE,
    WARPS,
    GlobalTile,
    add_scaled_rows,
    copy,
    load_accumulator,
    load_row_factors,
    scale_columns_by_shared,
    scale_rows,
    store_accumulator,
    tile_at,
    zero,
)
from ..._cuda.tiles.chunks import Chunk, chunk_by_id, first_chunk_id, nth_chunk
from ..._cuda.tiles.indices import ceil_div, div32, divmod32
from ..._cuda.tiles.operands import tiles_of
from ..._cuda.tiles.registers import registers_of
from ..._cuda.tiles.stages import Source, Stages
from .factors import chunk_decay, pair_decayer
from .plan import PREDICT, READ, STRENGTH, WRITE, Variant, unless

STAGES = 2
_MINUS = float32(-1), float32(-1)


class Walk(NamedTuple):
    """An array that is not wanted has an empty first axis, so that one compiled kernel serves every pass."""

    queries: Array  # with a decay for each key, these three are `key_scores.Decayed`
    keys: Array
    predictors: Array  # None where they are the keys
    values: Array  # on the way back, the output's cotangent
    z: Array  # or None
    skip: Array  # or None
    factors: Array
    mixings: Array  # or the scores, unless the variant is `premixed`
    inverses: Array
    start: Array  # this and the next two are (segments or chunks, values, heads, keys)
    states: Array  # before each chunk, or their gradients after each
    finish: Array
    out: Array  # on the way back, the values' gradient
    reads: bool  # the state. If not, `out` takes the errors.


class Work(NamedTuple):
    """A block's 64 values of one head's state, through one segment of a sequence."""

    walk: Walk
    segment: Chunk
    first_id: int
    chunks: int
    head: int
    key_head: int
    top: int


class WalkVariant(NamedTuple):
    variant: Variant
    back: bool
    gated: bool
    blocks: int  # that should share a multiprocessor, where each hides the others' waits


def walk_kernel(settings: WalkVariant) -> Kernel:
    variant, back, gated, blocks = settings
    tile_type, _, key_tiles, value_tiles, delta, per_key, skips = variant
    step_factors, premixed = variant.step_factors, variant.premixed
    registers = registers_of(tile_type)
    decay_pairs = pair_decayer(tile_type, per_key)
    state_shape = key_tiles, *FRAGMENT
    state_size = 32 * key_tiles
    shared = SharedMemory(per_warp=False)
    staging = tiles_of(tile_type).array(shared)
    place, stages = _staged(settings, shared)
    advance = stages.advance
    queries, keys, predictors, values_at, z_at, mixing_at, inverse_at = stages.readers
    predictors = predictors if per_key else keys

    # A tile that is loaded on demand gives way to the next one at once.
    start_mma, finish_mma = registers.start_mma if stages.count else registers.mma, registers.finish_mma

    def reader(tile_of: Callable[..., Array]) -> Callable[..., None]:
        @device_function
        def start_reading(found: Array, state: Array, work: Work, step: int) -> None:
            zero(found)
            for i in unrolled(key_tiles):
                start_mma(found, state[i], tile_of(work, step, i), staging(), True)

        return start_reading

    def writer(tile_of: Callable[..., Array]) -> Callable[..., None]:
        @device_function
        def start_writing(state: Array, values: Array, work: Work, step: int, factors: Array) -> None:
            scaled = cuda.local.array(FRAGMENT, float32)
            copy(scaled, values)
            scale_columns_by_shared(scaled, factors)
            for i in unrolled(key_tiles):
                start_mma(state[i], scaled, tile_of(work, step, i), staging(), False)

        return start_writing

    # Going back, the queries write and the keys read.
    start_reading = reader(keys if back else queries)
    start_writing = writer(queries if back else keys)
    start_predicting = (writer if back else reader)(predictors)

    @device_function
    def finish_writing(state: Array) -> None:
        for i in unrolled(key_tiles):
            finish_mma(state[i])

    @device_function
    def decay(state: Array, factors: Array) -> None:
        whole = chunk_decay(factors)
        for i in unrolled(key_tiles):
            if per_key:
                scale_columns_by_shared(state[i], factors[step_factors + i])
            else:
                scale_rows(state[i], (whole, whole))

    @device_function
    def make_mixing(tile: Array, factors: Array) -> None:
        """From the scores, where they lie."""
        mixing = cuda.local.array(FRAGMENT, float32)
        registers.read(mixing, tile, False)
        decay_pairs(mixing, factors, True)
        scale_columns_by_shared(mixing, factors[STRENGTH])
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
        target = GlobalTile(work.walk.out, place(work, step)[0], work.head, work.top)
        registers.store(target, steps_across, staging(), True)

    @device_function
    def step_forward(state: Array, values: Array, work: Work, step: int, factors: Array, skip: Any) -> None:
        out = cuda.local.array(FRAGMENT, float32)
        if delta:
            start_predicting(out, state, work, step)
            finish_mma(out)
            scale_columns_by_shared(out, factors[PREDICT])
            add_scaled_rows(values, out, _MINUS)  # values -= keys @ state
            zero(out)
            registers.mma(out, values, inverse_at(work, step, 0), staging(), True)  # errors = inverse @ values
            copy(values, out)
        if work.walk.reads:
            read_and_mix(out, state, values, work, step, factors)  # out = queries @ state + mixing @ values
            if skips:
                add_scaled_rows(out, values, skip)
            if gated:
                z = cuda.local.array(FRAGMENT, float32)
                registers.read(z, z_at(work, step, 0), True)
                _gate(out, z)
        decay(state, factors)  # state *= decay
        start_writing(state, values, work, step, factors[WRITE])  # state += keys.T @ values
        if delta or work.walk.reads:
            store_steps(work, step, out)
        finish_writing(state)

    @device_function
    def step_back(d_state: Array, d_out: Array, work: Work, step: int, factors: Array, skip: Any) -> None:
        d_errors = cuda.local.array(FRAGMENT, float32)
        d_values = cuda.local.array(FRAGMENT, float32)
        if delta or work.walk.reads:
            read_and_mix(d_errors, d_state, d_out, work, step, factors)  # keys @ d_state + mixing.T @ d_out
            if delta:
                zero(d_values)
                registers.mma(d_values, d_errors, inverse_at(work, step, 0), staging(), False)  # inverse.T @ d_errors
            else:
                copy(d_values, d_errors)
            if skips:
                add_scaled_rows(d_values, d_out, skip)
        decay(d_state, factors)  # d_state *= decay
        start_writing(d_state, d_out, work, step, factors[READ])  # d_state += queries.T @ d_out
        if delta:
            copy(d_errors, d_values)
            scale_rows(d_errors, _MINUS)
            start_predicting(d_state, d_errors, work, step, factors[PREDICT])  # d_state -= keys.T @ d_values
        if delta or work.walk.reads:
            store_steps(work, step, d_values)
        finish_writing(d_state)

    take_step = step_back if back else step_forward

    def chunk_walk(walk: Walk, sequences: Sequences, span: int, beside: bool) -> None:
        """A block owns 64 values of one head's state, through a segment of `span` steps or a whole sequence.

        The walk back needs nothing from the walk forward, and may run `beside` it. It then must not end first.
        """
        if not beside:
            wait_for_previous_kernel()
        heads = walk.values.shape[2]
        block, down = divmod32(cuda.blockIdx.x, value_tiles)
        segment_id, head = divmod32(block, heads)
        segment = chunk_by_id(sequences, segment_id, span)
        first_id = first_chunk_id(sequences, segment.sequence, TILE) + div32(segment.first_step, TILE)
        key_head = div32(head, div32(heads, walk.keys.shape[2]))
        work = Work(walk, segment, first_id, ceil_div(segment.steps, TILE), head, key_head, down * TILE)
        skip = _skip_of(walk.skip, head, work.top)

        state = cuda.local.array(state_shape, float32)
        values = cuda.local.array(FRAGMENT, float32)
        clear(state, state_size)
        if walk.start.shape[0]:
            for i in unrolled(key_tiles):
                load_accumulator(state[i], tile_at(walk.start, segment_id, work.top, head, i * TILE))
        for step in range(work.chunks):
            factors = advance(work, step, work.chunks)
            if walk.states.shape[0]:
                for i in unrolled(key_tiles):
                    target = tile_at(walk.states, place(work, step)[1], work.top, head, i * TILE)
                    registers.store(target, state[i], staging(), False)
            registers.read(values, values_at(work, step, 0), True)
            take_step(state, values, work, step, factors, skip)
        for i in unrolled(key_tiles):
            store_accumulator(tile_at(walk.finish, segment_id, work.top, head, i * TILE), state[i])
        if beside and cuda.blockIdx.x == cuda.gridDim.x - 1:
            wait_for_previous_kernel()

    chunk_walk.__name__ += "_back" * back
    return Kernel(chunk_walk, shared, WARPS, min_blocks=blocks, overlaps=back)


def _staged(settings: WalkVariant, shared: SharedMemory) -> tuple[Callable[..., Any], Stages]:
    """Which chunk a step is at, and what it loads."""
    variant, back, gated, blocks = settings
    tile_type, room, key_tiles, _, delta, per_key, _ = variant
    premixed = variant.premixed

    @device_function
    def place(work: Work, step: int) -> tuple[Chunk, int]:
        n = work.chunks - 1 - step if back else step
        return nth_chunk(work.segment, n, TILE), work.first_id + n

    @device_function
    def queries(work: Work, step: int, i: int) -> GlobalTile:
        chunk = unless(not (back or work.walk.reads), place(work, step)[0])
        return GlobalTile(work.walk.queries, chunk, work.key_head, i * TILE)

    @device_function
    def keys(work: Work, step: int, i: int) -> GlobalTile:
        return GlobalTile(work.walk.keys, place(work, step)[0], work.key_head, i * TILE)

    @device_function
    def predictors(work: Work, step: int, i: int) -> GlobalTile:
        return GlobalTile(work.walk.predictors, place(work, step)[0], work.key_head, i * TILE)

    @device_function
    def values(work: Work, step: int, _: int) -> GlobalTile:
        return GlobalTile(work.walk.values, place(work, step)[0], work.head, work.top)

    @device_function
    def z(work: Work, step: int, _: int) -> GlobalTile:
        return GlobalTile(work.walk.z, place(work, step)[0], work.head, work.top)

    @device_function
    def mixing(work: Work, step: int, _: int) -> GlobalTile:
        chunk = unless(not work.walk.reads, place(work, step)[0])
        return GlobalTile(work.walk.mixings, chunk, work.head if premixed else work.key_head, 0)

    @device_function
    def inverse(work: Work, step: int, _: int) -> GlobalTile:
        return GlobalTile(work.walk.inverses, place(work, step)[0], work.head, 0)

    @device_function
    def factors(work: Work, step: int) -> tuple[Array, int, int]:
        return work.walk.factors, place(work, step)[1], work.head

    sources = [
        Source(queries, key_tiles, optional=not back),
        Source(keys, key_tiles),
        Source(predictors, key_tiles * (delta and per_key)),
        Source(values),
        Source(z, int(gated)),
        Source(mixing, optional=True),
        Source(inverse, int(delta)),
    ]
    return place, Stages(tile_type, shared, sources, Source(factors, variant.factors), room, STAGES, blocks)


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
