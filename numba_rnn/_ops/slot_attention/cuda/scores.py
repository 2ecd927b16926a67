"""The chunked form's slots: each step's scores, their softmax, and the operands that the outputs are products of.

Backward is the same kernel: v and the output's cotangent in the place of k and q give the probabilities' gradient.
"""

from typing import NamedTuple

from numpy import float32

from ...._core.sequences import Sequences
from ...._cuda.language import Array, Kernel, SharedMemory, cuda, unrolled
from ...._cuda.language.primitives import exp, reciprocal, store_patch
from ...._cuda.tiles.chunks import chunk_in_slot, quotient
from ...._cuda.tiles.lanes import QUAD_LEVELS, max_over_lanes, sum_over_lanes
from ...._cuda.tiles.squares import (
    PITCH,
    SIDE,
    SUMS,
    WARPS,
    Squares,
    block_of_rows,
    clear_sums,
    pipeline,
    put_square,
    row_products,
)
from .decays import RUN, decayed_summer, load_slots, own_column, own_run, own_step, read_step, write_mixing, write_step

LOWEST = float32(-3e38)  # stands for minus infinity, whose difference with itself is NaN


class Scoring(NamedTuple):
    squares: Squares
    backward: bool
    several: bool  # whether the slots fill more than one square, and so pass through global memory


class Operands(NamedTuple):
    """What reads a state through its slots, in the form that products take. Each is (batch, time, query heads, ·)."""

    weights: Array  # decayed to the chunk's start
    mixing: Array
    plain: Array  # as it is, in float32, for the gradients of s and g


def scores_kernel(variant: Scoring) -> Kernel:
    shared, (squares, backward, several) = SharedMemory(per_warp=False), variant
    line, decayed_sums = pipeline(squares, shared, squares.stages(1)), decayed_summer(from_state=True)
    work, add_row_products = shared.array((2, SIDE, PITCH), float32, over=line.tiles), row_products(line)
    weights, decays = shared.array((SIDE, SIDE), float32), shared.array((SIDE, SIDE), float32)

    def attention_scores(
        readers: Array, channels: Array, states: Array, s: Array, g: Array, found: Array, scores: Array,
        probabilities: Operands, d_scores: Operands, taken: Array, sequences: Sequences, scale: float,
    ) -> None:  # fmt: skip
        """A block owns one chunk of one query head. `found` gets the scores, or the probabilities' gradient.

        Backward, `scores` are given, and `taken` receives what each step's reading adds to the gates' gradient.
        """
        query_heads, slots, factor = readers.shape[2], s.shape[3], float32(scale)
        number = quotient(cuda.blockIdx.x, query_heads)
        query, chunk = cuda.blockIdx.x - number * query_heads, chunk_in_slot(sequences, number, SIDE)
        if chunk.steps == 0:
            return
        head, (spare, results) = quotient(query, quotient(query_heads, s.shape[2])), (work()[0], work()[1])
        logits = spare if backward else results
        pairs, sums = cuda.local.array(SUMS, float32), cuda.local.array(SUMS, float32)
        values, others, third = (
            cuda.local.array(RUN, float32),
            cuda.local.array(RUN, float32),
            cuda.local.array(RUN, float32),
        )
        clear_sums(pairs)
        add_row_products(pairs, channels, chunk, head, readers, chunk, query)

        running = cuda.local.array((2, 3), float32)  # for two steps: the largest score, the norm, and a weighted sum
        for turn in unrolled(2):
            running[turn, 0], running[turn, 1], running[turn, 2] = LOWEST, 0, 0
        for top in range(0, slots, SIDE):
            clear_sums(sums)
            add_row_products(sums, readers, chunk, query, states, block_of_rows(number, top, slots), head)
            load_slots(weights(), s, chunk, head, top, False)
            load_slots(decays(), g, chunk, head, top, True)
            cuda.syncthreads()
            put_square(spare, pairs)
            put_square(results, sums)
            cuda.syncthreads()
            for turn in range(2):
                slot, first = own_run(turn)
                decayed_sums(values, spare, weights(), decays(), results, slot, first)
                for i in range(RUN):
                    results[first + i, slot] = values[i] = values[i] if backward else values[i] * factor
                index = chunk.row, chunk.origin + chunk.direction * first, query, top + slot
                store_patch(found, index, chunk.direction, chunk.steps - first, slots - top - slot, RUN, 1, 1, values)
            cuda.syncthreads()
            if backward:
                load_slots(spare, scores, chunk, query, top, False)
                cuda.syncthreads()
            for turn in unrolled(2):
                read_step(values, logits, own_step(turn))
                read_step(others, results, own_step(turn))
                largest = running[turn, 0]
                for i in range(RUN):
                    values[i] = values[i] if top + own_column(i) < slots else LOWEST
                    largest = max(largest, values[i])
                largest = max_over_lanes(largest, QUAD_LEVELS)
                shrink, running[turn, 0] = exp(running[turn, 0] - largest), largest
                running[turn, 1] *= shrink
                running[turn, 2] *= shrink
                for i in range(RUN):
                    running[turn, 1] += exp(values[i] - largest)
                    running[turn, 2] += exp(values[i] - largest) * others[i]

        for top in range(0, slots, SIDE):
            if several:
                cuda.syncthreads()
                load_slots(weights(), s, chunk, head, top, False)
                load_slots(decays(), g, chunk, head, top, True)
                if backward:
                    load_slots(spare, scores, chunk, query, top, False)
                for turn in range(2):
                    slot, first = own_run(turn)
                    for step in range(first, first + RUN):  # not by `load`, which may miss this thread's own writes
                        time, valid = chunk.origin + chunk.direction * step, (step < chunk.steps) & (top + slot < slots)
                        results[step, slot] = found[chunk.row, time, query, top + slot] if valid else float32(0)
                cuda.syncthreads()
            for turn in range(2):
                step, largest = own_step(turn), running[1, 0] if turn else running[0, 0]
                inverse = reciprocal(sum_over_lanes(running[1, 1] if turn else running[0, 1], QUAD_LEVELS))
                read_step(others, logits, step)
                for i in range(RUN):
                    values[i] = exp(others[i] - largest) * inverse if top + own_column(i) < slots else float32(0)
                if backward:
                    mean = sum_over_lanes(running[1, 2] if turn else running[0, 2], QUAD_LEVELS) * inverse
                    read_step(third, results, step)
                    for i in range(RUN):
                        d_score = values[i] * (third[i] - mean)
                        others[i], third[i] = d_score * others[i] + values[i] * third[i], d_score * factor
                    write_step(taken, chunk, step, query, top, others)
                    write_step(probabilities.plain, chunk, step, query, top, values)
                    write_step(d_scores.plain, chunk, step, query, top, third)
                    write_mixing(d_scores.mixing, chunk, step, query, top, third, weights(), decays())
                    write_step(d_scores.weights, chunk, step, query, top, third)
                write_mixing(probabilities.mixing, chunk, step, query, top, values, weights(), decays())
                write_step(probabilities.weights, chunk, step, query, top, values)

    return Kernel(attention_scores, shared, WARPS, min_blocks=3)
