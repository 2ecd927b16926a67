"""The chunked form's forward pass over the slots: each step's scores, and their softmax."""

from numpy import float32

from ...._algorithms.chunked.decays import RUN, own_step
from ...._core.sequences import Sequences
from ...._cuda.language import Kernel, cuda, unrolled
from ...._cuda.language.primitives import reciprocal
from ...._cuda.tiles.accumulators import FRAGMENT, TILE
from ...._cuda.tiles.group import WARPS
from .reading import (
    NORM,
    Operands,
    Reading,
    Variant,
    add_to_softmax,
    find_work,
    reader_of,
    softmax,
    start_softmax,
    total_of,
)


def scores_kernel(variant: Variant) -> Kernel:
    reader = reader_of(variant.tile_type)
    several = variant.several

    def attention_scores(reading: Reading, probabilities: Operands, sequences: Sequences, scale: float) -> None:
        """A block owns one chunk of one query head. Its first round finds the softmax's norm; its second applies it."""
        work = find_work(reading, sequences)
        if work.chunk.steps == 0:
            return
        slots = reading.s.shape[3]
        pairs = cuda.local.array(FRAGMENT, float32)
        scores = cuda.local.array(RUN, float32)
        p = cuda.local.array(RUN, float32)
        running = cuda.local.array((2, 3), float32)

        reader.pair_steps(pairs, reading, work)
        start_softmax(running)
        for top in range(0, slots, TILE):
            reader.read_slots(reading, work, top, pairs, float32(scale))
            for late in unrolled(2):
                reader.found_at(scores, own_step(late))
                add_to_softmax(running[late], scores, slots - top)

        for top in range(0, slots, TILE):
            if several:
                reader.read_again(reading, work, top)
                cuda.syncthreads()
            for late in range(2):
                reader.found_at(scores, own_step(late))
                softmax(p, scores, running, late, reciprocal(total_of(running, late, NORM)), slots - top)
                reader.write_operands(probabilities, work, top, own_step(late), p)

    return Kernel(attention_scores, reader.shared, WARPS, min_blocks=3)
