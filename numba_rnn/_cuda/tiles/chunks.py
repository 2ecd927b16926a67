"""Finds a block's work in dense, padded, packed or reversed sequences.

Cut into pieces of `steps` steps, all sequences together fill a row of slots. How many there are follows from shapes
alone (`Sequences.slots`), so the host never reads a length; a slot that its sequence does not need holds an empty
piece. With `steps` above `time`, slot i is all of sequence i.
"""

from typing import Any, NamedTuple

from numpy import int32, int64, uint32

from ..._core.sequences import Sequences
from ..language import Array, device_function
from ..language.primitives import load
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
def quotient(amount: int, size: int) -> Any:
    """`amount // size` below 2 ** 32. A 64-bit division is a subroutine, after which the assembler no longer knows
    that a warp's lanes agree, and spends instructions on every later branch and load."""
    return int32(uint32(amount) // uint32(size))


@device_function
def _clamped(boundaries: Array, index: int, time: int) -> Any:
    return min(max(int64(load(boundaries, (index,), True)), 0), time)


@device_function
def first_slot(sequences: Sequences, sequence: int, steps: int) -> int:
    """The slot of a sequence's first piece. For the sequence after the last, the number of slots."""
    if sequences.cu_seqlens is None:
        return sequence * max(quotient(sequences.time + steps - 1, steps), 1)
    return quotient(_clamped(sequences.cu_seqlens, sequence, sequences.time), steps) + sequence


@device_function
def whole_sequence(sequences: Sequences, sequence: int) -> Chunk:
    """Beyond the last sequence, an empty chunk."""
    time, known = sequences.time, min(sequence, sequences.seqs - 1)
    if sequences.cu_seqlens is None:
        row, start = known, 0
        end = time if sequences.lengths is None else _clamped(sequences.lengths, known, time)
    else:
        row, start = 0, _clamped(sequences.cu_seqlens, known, time)
        end = _clamped(sequences.cu_seqlens, known + 1, time)
    count: Any = int32(max(end - start, 0) if sequence == known else 0)
    return Chunk(sequence, 0, count, row, end - 1 if sequences.reverse else start, -1 if sequences.reverse else 1)


@device_function
def piece_of(whole: Chunk, number: int, steps: int) -> Chunk:
    first = number * steps
    count: Any = int32(min(whole.steps - first, steps))
    return Chunk(whole.sequence, first, count, whole.row, whole.origin + whole.direction * first, whole.direction)


@device_function
def backwards(chunk: Chunk) -> Chunk:
    """The same positions, from the last to the first."""
    last = chunk.origin + chunk.direction * (chunk.steps - 1)
    return Chunk(chunk.sequence, chunk.first_step, chunk.steps, chunk.row, last, -chunk.direction)


@device_function
def longest_in_warp(steps: int) -> int:
    return max_over_lanes(int32(steps), WARP_LEVELS)


@device_function
def chunk_in_slot(sequences: Sequences, slot: int, steps: int) -> Chunk:
    time = sequences.time
    if sequences.cu_seqlens is None:
        sequence = quotient(slot, first_slot(sequences, 1, steps))
        row, start = sequence, 0
        end = time if sequences.lengths is None else _clamped(sequences.lengths, sequence, time)
    else:
        sequence, beyond = 0, sequences.seqs
        while beyond - sequence > 1:
            middle = (sequence + beyond) >> 1
            if first_slot(sequences, middle, steps) <= slot:
                sequence = middle
            else:
                beyond = middle
        row, start = 0, _clamped(sequences.cu_seqlens, sequence, time)
        end = _clamped(sequences.cu_seqlens, sequence + 1, time)

    first_step = max(slot - first_slot(sequences, sequence, steps), 0) * steps
    count: Any = int32(min(max(end - start - first_step, 0), steps))
    if sequences.reverse:
        return Chunk(sequence, first_step, count, row, end - 1 - first_step, -1)
    return Chunk(sequence, first_step, count, row, start + first_step, 1)
