"""Splits time among blocks, where the sequences and heads alone cannot fill the card. Nothing is dropped.

A segment takes a state h to `h @ transition + added`. Its walk from zeros finds `added`. Without the delta rule the
transition is a decay. With it, it is a matrix, which a walk finds from the identity and values of zero. The kernels
here go through the segments of a sequence, and add each state's image to the next one's `added`:

    carried[s + 1] += carried[s] @ transition[s];    on the way back, carried[s - 1] += carried[s] @ transition[s].T
"""

import sys
from typing import Any, NamedTuple

from numpy import float32

from ..._core.sequences import Sequences
from ..._cuda.language import WARP, Array, Kernel, SharedMemory, cuda, device_function, unrolled
from ..._cuda.language.primitives import load_run, shuffle, store_run, unpack
from ..._cuda.tiles.accumulators import (
    FRAGMENT,
    TILE,
    GlobalTile,
    copy,
    load_whole_rows,
    store_whole_rows,
    tile_at,
)
from ..._cuda.tiles.chunks import first_chunk_id, whole_sequence
from ..._cuda.tiles.group import WARPS
from ..._cuda.tiles.indices import ceil_div, div32, divmod32, lane_id, warp_id
from ..._cuda.tiles.lanes import WARP_LEVELS
from ..._cuda.tiles.operands import tiles_of
from ..._cuda.tiles.pipeline import Pipeline, Source
from ..._cuda.tiles.registers import registers_of
from .factors import chunk_decay
from .plan import Variant

FEWEST = 4  # segments: summarising costs half as much as the real walk, and under the delta rule more
MOST = 32
SHORTEST = 4  # chunks of a segment
MOST_KEYS = 256  # of a transition that is a matrix
_MOST_SPARE = 4  # times as many blocks as fill the card, which a row of many short sequences would leave idle
_OWN = TILE // WARP


def _least(a: Any, b: Any) -> Any:
    """A size may be one of torch's symbols, on which `min` would branch."""
    if isinstance(a, int) and isinstance(b, int):
        return min(a, b)
    return sys.modules["torch"].sym_min(a, b)


def _segments_of_a_row(multiprocessors: int, sequences: Sequences, batch: int, bands: int) -> int:
    """0 if splitting would not pay. The host does not know packed lengths, so it plans for one that fills the row."""
    room = 2 * multiprocessors
    in_all_rows, in_all_sequences = (count * bands + 1 - _least(count * bands, 1) for count in (batch, sequences.seqs))
    segments = _least(_least(room // in_all_rows, MOST), ceil_div(sequences.time, TILE) // SHORTEST)
    return segments * _least(segments // FEWEST, 1) * _least(_MOST_SPARE * room // in_all_sequences, 1)


def most_segments(multiprocessors: int, sequences: Sequences, batch: int, bands: int) -> int:
    """In all rows, on any card up to that size."""
    segments = _segments_of_a_row(multiprocessors, sequences, batch, bands)
    return batch * segments + (0 if sequences.cu_seqlens is None else sequences.seqs * _least(segments, 1))


def span_of(multiprocessors: int, sequences: Sequences, batch: int, bands: int) -> int | None:
    """The steps of a segment, for so many `bands` of 64 values in all heads; None if time is not split."""
    segments = _segments_of_a_row(multiprocessors, sequences, batch, bands)
    return TILE * ceil_div(ceil_div(sequences.time, TILE), segments) if segments else None


def decays_kernel(variant: Variant) -> Kernel:
    per_key, step_factors = variant.per_key, variant.step_factors

    def join_by_decays(carried: Array, factors: Array, sequences: Sequences, span: int, back: bool) -> None:
        """A warp owns 64 values of one key of one head's state."""
        _, size, heads, keys = carried.shape
        item, down = divmod32(cuda.blockIdx.x * WARPS + warp_id(), ceil_div(size, TILE))
        item, key = divmod32(item, keys)
        sequence, head = divmod32(item, heads)
        if sequence >= sequences.seqs:
            return
        chunks = ceil_div(whole_sequence(sequences, sequence).steps, TILE)
        first_id = first_chunk_id(sequences, sequence, TILE)
        first_segment = first_chunk_id(sequences, sequence, span)
        length = div32(span, TILE)
        count = div32(chunks + length - 1, length)
        value = down * TILE + lane_id() * _OWN
        left = size - value

        state = cuda.local.array(_OWN, float32)
        added = cuda.local.array(_OWN, float32)
        decay = float32(0)
        for done in range(1, count):
            n = count - 1 - done if back else done
            index = first_segment + n, value, head, key
            unpack(added, load_run(carried, index, axis=1, count=left, size=_OWN))
            for i in unrolled(_OWN):
                state[i] = added[i] if done == 1 else decay * state[i] + added[i]
            store_run(carried, index, state, axis=1, count=left, size=_OWN)
            decay = float32(1)
            for chunk in range(n * length + lane_id(), min((n + 1) * length, chunks), WARP):
                own = factors[first_id + chunk, :, head]
                decay *= own[step_factors + key // TILE, key % TILE] if per_key else chunk_decay(own)
            for level in range(WARP_LEVELS):
                decay *= shuffle(decay, lane_id() ^ 1 << level)

    return Kernel(join_by_decays, max_warps=WARPS)


class Joining(NamedTuple):
    carried: Array
    transitions: Array


class _Work(NamedTuple):
    transitions: Array
    first_segment: int  # that has a transition, in the order of the walk
    head: int


def matrices_kernel(settings: tuple[Variant, bool]) -> Kernel:
    variant, back = settings
    key_tiles, value_tiles, parts = variant.key_tiles, variant.value_tiles, variant.parts
    registers = registers_of(variant.tile_type)
    direction = -1 if back else 1
    state_shape = key_tiles, *FRAGMENT
    shared = SharedMemory(per_warp=False)
    staging = tiles_of(variant.tile_type).array(shared)

    @device_function
    def find_tile(work: _Work, step: int, i: int) -> GlobalTile:
        top, column = i // (parts * key_tiles) * TILE, i % (parts * key_tiles) * TILE
        return tile_at(work.transitions, work.first_segment + direction * step, top, work.head, column)

    sources = [Source(find_tile, parts * key_tiles**2)]
    pipeline = Pipeline(variant.tile_type, shared, sources, most=3, room=variant.room)
    advance, [tile_of] = pipeline.advance, pipeline.readers
    start_mma = registers.start_mma if pipeline.count else registers.mma

    @device_function
    def start_product(image: Array, state: Array, work: _Work, step: int) -> None:
        """Adds the product of split factors, less the product of the two small parts."""
        rest = cuda.local.array(FRAGMENT, float32)
        for source in unrolled(key_tiles):
            if parts == 2:
                registers.rest_of(rest, state[source])
            for target in unrolled(key_tiles):
                down, across = (target, source) if back else (source, target)
                for part in unrolled(parts):
                    tile = tile_of(work, step, (down * parts + part) * key_tiles + across)
                    start_mma(image[target], state[source], tile, staging(), back)
                    if part + 1 < parts:
                        start_mma(image[target], rest, tile, staging(), back)

    def join_by_matrices(arrays: Joining, sequences: Sequences, span: int) -> None:
        """A block owns 64 values of one head's state."""
        carried, transitions = arrays
        index, down = divmod32(cuda.blockIdx.x, value_tiles)
        sequence, head = divmod32(index, carried.shape[2])
        steps = div32(whole_sequence(sequences, sequence).steps + span - 1, span) - 2
        if steps <= 0:
            return
        work = _Work(transitions, first_chunk_id(sequences, sequence, span) + (steps if back else 1), head)
        state = cuda.local.array(state_shape, float32)
        image = cuda.local.array(state_shape, float32)
        for i in unrolled(key_tiles):
            load_whole_rows(state[i], tile_at(carried, work.first_segment, down * TILE, head, i * TILE))
        for step in range(steps):
            following = work.first_segment + direction * (step + 1)
            for i in unrolled(key_tiles):
                load_whole_rows(image[i], tile_at(carried, following, down * TILE, head, i * TILE))
            advance(work, step, steps)
            start_product(image, state, work, step)
            for i in unrolled(key_tiles):
                registers.finish_mma(image[i])
            for i in unrolled(key_tiles):
                copy(state[i], image[i])
                store_whole_rows(tile_at(carried, following, down * TILE, head, i * TILE), state[i])

    return Kernel(join_by_matrices, shared, WARPS, mapped=("transitions",) * variant.tile_type.tma)
