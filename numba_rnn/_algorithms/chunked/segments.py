"""What a walk is given, and which part of it a group owns: 64 values of one head's state, through one *segment*.

A segment is a whole sequence, unless time is split. Then a first walk *summarises* the segments, `transitions` joins
the summaries into the state that each segment starts from, and a second walk does the real work.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from numpy import float32

from ..._core.sequences import Sequences
from ..._cuda.language import Array, cuda, device_function, unrolled
from ..._cuda.language.primitives import clear
from ..._cuda.tiles.accumulators import (
    FRAGMENT,
    TILE,
    GlobalTile,
    fragment_column,
    fragment_row,
    load_accumulator,
    load_whole_rows,
    store_accumulator,
    store_whole_rows,
    tile_at,
)
from ..._cuda.tiles.chunks import Chunk, chunk_by_id, first_chunk_id, nth_chunk, unless, whole_sequence
from ..._cuda.tiles.indices import ceil_div, div32, divmod32
from ..._cuda.tiles.registers import registers_of
from .plan import Variant


class Undecayed(NamedTuple):
    """The caller's arrays, where each key has its own decay."""

    q: Array
    k: Array
    erase: Array  # None where it is k
    g: Array


class Walk(NamedTuple):
    """An array that is not wanted has an empty first axis, so that one compiled kernel serves several passes."""

    queries: Array  # with a decay for each key, these three are `key_scores.Decayed`
    keys: Array
    erase_keys: Array  # None where they are the keys
    undecayed: Undecayed | None  # for a delta rule with a decay for each key
    values: Array  # on the way back, the output's cotangent
    z: Array  # or None
    skip: Array  # or None
    factors: Array
    mixings: Array  # or the scores, unless the variant is `premixed`. None if the walk makes its own, as for the next.
    inverses: Array
    start: Array  # this and the next three are (sequences, segments or chunks; values, heads, keys)
    finish: Array
    carried: Array  # into each segment from the one before it. Its keys fill whole tiles.
    states: Array  # before each chunk, or their gradients after each
    transitions: Array  # (segments, keys, heads, parts * tiles of keys * 64), or None
    out: Array  # on the way back, the values' gradient
    reads: bool  # the state. If not, the delta rule's `out` takes the new values.
    summarises: bool
    span: int  # of a segment, in steps
    bands: int  # of 64 values. Those beyond the state's start from the identity, and so find the transition.


class Work(NamedTuple):
    walk: Walk
    segment: Chunk
    segment_id: int
    first_id: int  # of its chunks
    chunks: int
    head: int
    key_head: int
    top: int  # its first value
    opens: bool  # whether it is the first of its sequence, in the order of the walk
    closes: bool


@device_function
def find_work(walk: Walk, sequences: Sequences, index: int, back: bool) -> Work:
    """Nobody starts from the last segment's summary, or needs the first one's transition. Those get no chunks."""
    heads, span = walk.values.shape[2], walk.span
    index, band = divmod32(index, walk.bands)
    segment_id, head = divmod32(index, heads)
    segment = chunk_by_id(sequences, segment_id, span)
    is_first = segment.first_step == 0
    exists = is_first or segment.steps > 0
    is_last = exists and segment.first_step + span >= whole_sequence(sequences, segment.sequence).steps
    opens, closes = (is_last, is_first) if back else (is_first, is_last)
    top = band * TILE
    is_idle = walk.summarises and (closes or (opens and top >= walk.values.shape[3]))
    chunks = 0 if is_idle else ceil_div(segment.steps, TILE)
    first_id = first_chunk_id(sequences, segment.sequence, TILE) + div32(segment.first_step, TILE)
    key_head = div32(head, div32(heads, walk.keys.shape[2]))
    return Work(walk, segment, segment_id, first_id, chunks, head, key_head, top, opens, closes)


@device_function
def with_arrays(work: Work, arrays: Any) -> Work:
    """With just some of the walk's arrays. What takes fewer compiles faster."""
    _, segment, segment_id, first_id, chunks, head, key_head, top, opens, closes = work
    return Work(arrays, segment, segment_id, first_id, chunks, head, key_head, top, opens, closes)


@device_function
def place(work: Work, step: int, back: bool) -> tuple[Chunk, int]:
    """The chunk that a step is at, and its id."""
    n = work.chunks - 1 - step if back else step
    return nth_chunk(work.segment, n, TILE), work.first_id + n


@device_function
def result_of(work: Work, step: int, back: bool) -> GlobalTile:
    chunk = unless(work.walk.out.shape[0] == 0, place(work, step, back)[0])
    return GlobalTile(work.walk.out, chunk, work.head, work.top)


class Finders(NamedTuple):
    """Each gives a step's part of one of the walk's arrays, as a `pipeline.Source` does."""

    queries: Callable[..., GlobalTile]
    keys: Callable[..., GlobalTile]
    values: Callable[..., GlobalTile]
    factors: Callable[..., tuple[Array, int, int]]


@functools.cache
def finders_of(back: bool) -> Finders:
    @device_function
    def queries(work: Work, step: int, i: int) -> GlobalTile:
        return GlobalTile(work.walk.queries, place(work, step, back)[0], work.key_head, i * TILE)

    @device_function
    def keys(work: Work, step: int, i: int) -> GlobalTile:
        return GlobalTile(work.walk.keys, place(work, step, back)[0], work.key_head, i * TILE)

    @device_function
    def values(work: Work, step: int, _: int) -> GlobalTile:
        return GlobalTile(work.walk.values, place(work, step, back)[0], work.head, work.top)

    @device_function
    def factors(work: Work, step: int) -> tuple[Array, int, int]:
        return work.walk.factors, place(work, step, back)[1], work.head

    return Finders(queries, keys, values, factors)


def ends_of(variant: Variant, back: bool, summarises: bool | None = None) -> tuple[Callable[..., None], ...]:
    """`load_state(state, work)` and `store_state(work, state, staging)`. None leaves `summarises` to the walk."""
    key_tiles, value_tiles, parts = variant.key_tiles, variant.value_tiles, variant.parts
    finds_transitions = variant.delta and not back and summarises is not False
    registers, size = registers_of(variant.tile_type), 32 * key_tiles
    store, rest_of = registers.store, registers.rest_of

    @device_function
    def load_state(state: Array, work: Work) -> None:
        walk = work.walk
        clear(state, size)
        for i in unrolled(key_tiles):
            if work.opens and walk.start.shape[0]:
                load_accumulator(state[i], tile_at(walk.start, work.segment.sequence, work.top, work.head, i * TILE))
            elif not work.opens and work.chunks > 0 and not walk.summarises:
                load_whole_rows(state[i], tile_at(walk.carried, work.segment_id, work.top, work.head, i * TILE))
        if finds_transitions:
            for i in unrolled(key_tiles):
                if work.top == (value_tiles + i) * TILE:
                    for j in unrolled(32):
                        state[i, j // 4, j % 4] = float32(fragment_row(j % 4) == fragment_column(j // 4, j % 4))

    @device_function
    def store_transition(work: Work, state: Array, staging: Array) -> None:
        """In a half type it is split, since a state may pass through many that are near the identity."""
        rest = cuda.local.array(FRAGMENT, float32)
        array, top = work.walk.transitions, work.top - value_tiles * TILE
        for i in unrolled(key_tiles):
            store(tile_at(array, work.segment_id, top, work.head, i * TILE), state[i], staging, False)
            if parts == 2:
                rest_of(rest, state[i])
                store(tile_at(array, work.segment_id, top, work.head, (key_tiles + i) * TILE), rest, staging, False)

    @device_function
    def store_nothing(work: Work, state: Array, staging: Array) -> None:
        pass

    keep_transition: Any = store_transition if finds_transitions else store_nothing

    @device_function
    def store_summary(work: Work, state: Array, staging: Array) -> None:
        carried, following = work.walk.carried, work.segment_id + (-1 if back else 1)
        if work.chunks > 0 and work.top >= value_tiles * TILE:
            keep_transition(work, state, staging)
        elif work.chunks > 0:
            for i in unrolled(key_tiles):
                store_whole_rows(tile_at(carried, following, work.top, work.head, i * TILE), state[i])

    @device_function
    def store_last(work: Work, state: Array, staging: Array) -> None:
        finish = work.walk.finish
        if work.closes:
            for i in unrolled(key_tiles):
                store_accumulator(tile_at(finish, work.segment.sequence, work.top, work.head, i * TILE), state[i])

    @device_function
    def store_either(work: Work, state: Array, staging: Array) -> None:
        if work.walk.summarises:
            store_summary(work, state, staging)
        else:
            store_last(work, state, staging)

    return load_state, store_either if summarises is None else store_summary if summarises else store_last
