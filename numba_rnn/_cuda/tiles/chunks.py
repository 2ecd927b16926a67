"""Finds a block's work in dense, padded, packed or reversed sequences.

Cut into chunks of `steps` steps, all sequences together fill a row of chunk ids. How many there are follows from
shapes alone (`Sequences.chunks`), so the host never reads a length; an id that its sequence does not need is an empty
chunk. With `steps` above `time`, chunk i is all of sequence i.
"""

from typing import Any, NamedTuple

from numpy import int32, int64

from ..._core.sequences import Sequences
from ..language import Array, device_function
from ..language.primitives import load
from .indices import div32
from .lanes import WARP_LEVELS, max_over_lanes


class Chunk(NamedTuple):
    """Steps `first_step` to `first_step + steps` of a sequence. Its step i is at `origin + direction * i` in time."""

    sequence: int
    first_step: int
    steps: int
    row: int
    origin: int
    direction: int


@device_function
def _clamped(boundaries: Array, index: int, time: int) -> Any:
    return min(max(int64(load(boundaries, (index,), True)), 0), time)


@device_function
def first_chunk_id(sequences: Sequences, sequence: int, steps: int) -> int:
    """The id of a sequence's first chunk. For the sequence after the last, the number of ids."""
    if sequences.cu_seqlens is None:
        return sequence * max(div32(sequences.time + steps - 1, steps), 1)
    return div32(_clamped(sequences.cu_seqlens, sequence, sequences.time), steps) + sequence


@device_function
def whole_sequence(sequences: Sequences, sequence: int) -> Chunk:
    """Beyond the last sequence, an empty chunk."""
    time = sequences.time
    known = min(sequence, sequences.seqs - 1)
    if sequences.cu_seqlens is None:
        row, start = known, 0
        end = time if sequences.lengths is None else _clamped(sequences.lengths, known, time)
    else:
        row = 0
        start = _clamped(sequences.cu_seqlens, known, time)
        end = _clamped(sequences.cu_seqlens, known + 1, time)
    count: Any = int32(max(end - start, 0) if sequence == known else 0)
    return Chunk(sequence, 0, count, row, end - 1 if sequences.reverse else start, -1 if sequences.reverse else 1)


@device_function
def nth_chunk(whole: Chunk, n: int, steps: int) -> Chunk:
    first = n * steps
    count: Any = int32(min(whole.steps - first, steps))
    return Chunk(whole.sequence, first, count, whole.row, whole.origin + whole.direction * first, whole.direction)


@device_function
def unless(skipped: bool, chunk: Chunk) -> Chunk:
    """The chunk, or if it is `skipped`, an empty one."""
    steps: Any = int32(0 if skipped else chunk.steps)
    return Chunk(chunk.sequence, chunk.first_step, steps, chunk.row, chunk.origin, chunk.direction)


@device_function
def backwards(chunk: Chunk) -> Chunk:
    """The same positions, from the last to the first."""
    last = chunk.origin + chunk.direction * (chunk.steps - 1)
    return Chunk(chunk.sequence, chunk.first_step, chunk.steps, chunk.row, last, -chunk.direction)


@device_function
def longest_in_warp(steps: int) -> int:
    return max_over_lanes(int32(steps), WARP_LEVELS)


@device_function
def chunk_by_id(sequences: Sequences, chunk_id: int, steps: int) -> Chunk:
    time = sequences.time
    if sequences.cu_seqlens is None:
        sequence = div32(chunk_id, first_chunk_id(sequences, 1, steps))
        row, start = sequence, 0
        end = time if sequences.lengths is None else _clamped(sequences.lengths, sequence, time)
    else:
        sequence, beyond = 0, sequences.seqs
        while beyond - sequence > 1:
            middle = (sequence + beyond) >> 1
            if first_chunk_id(sequences, middle, steps) <= chunk_id:
                sequence = middle
            else:
                beyond = middle
        row = 0
        start = _clamped(sequences.cu_seqlens, sequence, time)
        end = _clamped(sequences.cu_seqlens, sequence + 1, time)

    first_step = max(chunk_id - first_chunk_id(sequences, sequence, steps), 0) * steps
    count: Any = int32(min(max(end - start - first_step, 0), steps))
    if sequences.reverse:
        return Chunk(sequence, first_step, count, row, end - 1 - first_step, -1)
    return Chunk(sequence, first_step, count, row, start + first_step, 1)
