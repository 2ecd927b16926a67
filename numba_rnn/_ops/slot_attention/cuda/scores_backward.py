"""The chunked form's backward pass over the slots: the probabilities' gradient, and from it the scores'."""

from numpy import float32

from ...._algorithms.chunked.decays import RUN, load_tile, own_step, read_step, write_step
from ...._core.sequences import Sequences
from ...._cuda.language import Array, Kernel, cuda, unrolled
from ...._cuda.language.primitives import reciprocal
from ...._cuda.tiles.accumulators import FRAGMENT, TILE
from ...._cuda.tiles.group import WARPS
from .reading import (
    MEAN,
    NORM,
    Operands,
    Reading,
    Variant,
    add_to_softmax,
    find_work,
    query_tile,
    reader_of,
    softmax,
    start_softmax,
    total_of,
)


def scores_backward_kernel(variant: Variant) -> Kernel:
    reader = reader_of(variant.tile_type)
    several = variant.several

    def attention_scores_backward(
        reading: Reading,
        saved_scores: Array,
        probabilities: Operands,
        d_scores: Operands,
        taken: Array,
        sequences: Sequences,
        scale: float,
    ) -> None:
        """A block owns one chunk of one query head. `taken` gets what each step's reading adds to g's gradient."""
        work = find_work(reading, sequences)
        if work.chunk.steps == 0:
            return
        slots = reading.s.shape[3]
        pairs = cuda.local.array(FRAGMENT, float32)
        scores = cuda.local.array(RUN, float32)
        p = cuda.local.array(RUN, float32)
        d_p = cuda.local.array(RUN, float32)
        d_score = cuda.local.array(RUN, float32)
        reads = cuda.local.array(RUN, float32)
        running = cuda.local.array((2, 3), float32)

        reader.pair_steps(pairs, reading, work)
        start_softmax(running)
        for top in range(0, slots, TILE):
            reader.read_slots(reading, work, top, pairs, float32(1))
            load_tile(reader.spare(), query_tile(saved_scores, work, top))
            cuda.syncthreads()
            for late in unrolled(2):
                read_step(p, reader.spare(), own_step(late))
                reader.found_at(d_p, own_step(late))
                add_to_softmax(running[late], p, slots - top)
                for i in range(RUN):
                    running[late, MEAN] += p[i] * d_p[i]

        for top in range(0, slots, TILE):
            if several:
                reader.read_again(reading, work, top)
                load_tile(reader.spare(), query_tile(saved_scores, work, top))
                cuda.syncthreads()
            for late in range(2):
                step = own_step(late)
                inverse_norm = reciprocal(total_of(running, late, NORM))
                mean = total_of(running, late, MEAN) * inverse_norm
                read_step(scores, reader.spare(), step)
                softmax(p, scores, running, late, inverse_norm, slots - top)
                reader.found_at(d_p, step)
                for i in range(RUN):
                    d_score[i] = p[i] * (d_p[i] - mean)
                    reads[i] = d_score[i] * scores[i] + p[i] * d_p[i]
                    d_score[i] *= float32(scale)
                write_step(query_tile(taken, work, top), step, reads)
                write_step(query_tile(probabilities.plain, work, top), step, p)
                write_step(query_tile(d_scores.plain, work, top), step, d_score)
                reader.write_operands(d_scores, work, top, step, d_score)
                reader.write_operands(probabilities, work, top, step, p)

    return Kernel(attention_scores_backward, reader.shared, WARPS, min_blocks=3)
