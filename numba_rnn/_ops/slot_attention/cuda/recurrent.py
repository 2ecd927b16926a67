"""The recurrent form: step by step, with the state in registers. One kernel makes every pass, forward and back."""

import math
from typing import Any, NamedTuple

import numpy as np

from ...._algorithms.sums import add_groups
from ...._core.sequences import Sequences
from ...._cuda.language import WARP, Array, Kernel, Machine, cuda, unrolled
from ...._cuda.language.primitives import exp, load, load_patch, prefetch, store, store_patch, unpack
from ...._cuda.language.views import in_vectors, permuted
from ...._cuda.tiles.chunks import backwards, quotient, whole_sequence
from ...._cuda.tiles.columns import power_above
from ...._cuda.tiles.lanes import sum_over_lanes
from ...softmax import cuda as softmax
from ..contract import Inputs, Sweep
from .slots import STEPS, blocks_of_slots, own_slot

WARPS = 4
AHEAD = 16  # steps, at which the cache is warmed


class Rows(NamedTuple):
    number: str
    back: bool  # whether this is the state's gradient
    by_slot: bool  # whether a row of the state is a slot, and its columns are channels, or the other way round
    lanes: int  # that share a row
    width: int  # of its columns that each holds
    aligned: bool


def sweep_kernel(variant: Rows) -> Kernel:
    (number, back, by_slot, lanes, width, aligned), real = variant, np.dtype(variant.number).type
    vector, levels, steps = 8 if aligned else 1, lanes.bit_length() - 1, 4 if aligned and number == "float32" else 1
    steps, decays = steps // 2 if steps > 1 and width > 16 else steps, 1 if by_slot else width

    def attention_sweep(
        down: Array, across: Array, g: Array, start: Array, finish: Array, reader: Array, out: Array,
        sequences: Sequences, scale: float,
    ) -> None:  # fmt: skip
        """`state = state * exp(g) + outer(down, across)` and `out = state @ reader`, for one query head of a sequence.

        `lanes` adjacent lanes own a row. `scale` goes on `out`, or on the way back on what is added to the state.
        """
        (_, _, heads, rows), columns, factor = out.shape, across.shape[3], real(scale)
        blocks = (rows * lanes + WARPS * WARP - 1) // (WARPS * WARP)
        both = quotient(cuda.blockIdx.x, blocks)
        sequence, seat = quotient(both, heads), (cuda.blockIdx.x - both * blocks) * WARPS * WARP + cuda.threadIdx.x
        head, row, column = both - sequence * heads, seat // lanes, seat % lanes * width
        group, chunk = quotient(heads, g.shape[2]), whole_sequence(sequences, sequence)
        shared_head, chunk = quotient(head, group), backwards(chunk) if back else chunk
        written_head, reader_head = (head, shared_head) if back else (shared_head, head)
        leads, direction = head == shared_head * group, chunk.direction
        own_rows, own_columns = rows - row, columns - column if row < rows else 0

        state, starts = cuda.local.array(width, real), own_columns if leads or not back else 0
        unpack(state, load_patch(start, (sequence, shared_head, row, column), 1, 1, starts, 1, width, 1))
        added, read = cuda.local.array((steps, width), real), cuda.local.array((steps, width), real)
        amounts, gates = cuda.local.array(steps, real), cuda.local.array((steps, decays), real)
        for first in range(0, chunk.steps, steps):
            batch, time, left = chunk.row, chunk.origin + direction * first, chunk.steps - first
            downs, acrosses = (batch, time, written_head, row), (batch, time, written_head, column)
            unpack(amounts, load_patch(down, downs, direction, left, own_rows, steps, 1, 1))
            unpack(added, load_patch(across, acrosses, direction, left, own_columns, steps, width, vector))
            unpack(
                read,
                load_patch(
                    reader, (batch, time, reader_head, column), direction, left, own_columns, steps, width, vector
                ),
            )
            if by_slot:
                unpack(gates, load_patch(g, (batch, time, shared_head, row), direction, left, own_rows, steps, 1, 1))
            else:
                unpack(
                    gates,
                    load_patch(
                        g, (batch, time, shared_head, column), direction, left, own_columns, steps, width, vector
                    ),
                )
            later = time + direction * (AHEAD + row % steps)
            soon = (AHEAD + row % steps < left) & (own_columns > 0)
            prefetch(down, (batch, later, written_head, row), soon)
            prefetch(across, (batch, later, written_head, column), soon)
            prefetch(reader, (batch, later, reader_head, column), soon)
            prefetch(g, (batch, later, shared_head, row if by_slot else column), soon)

            for step in unrolled(steps):  # one beyond the end adds nothing, and its decay is 1
                total, amount = real(0), amounts[step] * factor if back else amounts[step]
                for i in unrolled(width):
                    decay = exp(gates[step, i % decays])
                    value = (state[i] if back else state[i] * decay) + amount * added[step, i]
                    total += value * read[step, i]
                    state[i] = value * decay if back else value
                total = sum_over_lanes(total, levels)
                valid = (step < left) & (row < rows) & (column == 0)
                store(out, (batch, time + direction * step, head, row), total if back else total * factor, valid)
        ends = own_columns if leads or back else 0
        store_patch(finish, (sequence, written_head, row, column), 1, 1, ends, 1, width, 1, state)

    return Kernel(attention_sweep, max_warps=WARPS)


class Terms(NamedTuple):
    """Each is (batch, time, query heads, slots)."""

    scores: Array
    d_scores: Array
    probabilities: Array
    d_probabilities: Array
    d_s_by_keys: Array
    d_s_by_values: Array


def gates_kernel(number: str) -> Kernel:
    real = np.dtype(number).type

    def attention_gates_backward(
        terms: Terms,
        s: Array,
        hk: Array,
        d_hk: Array,
        hv: Array,
        d_hv: Array,
        d_s: Array,
        d_g: Array,
        sequences: Sequences,
    ) -> None:
        """A thread owns one slot of one sequence. A gate's gradient is the old state times that state's gradient.

        That product starts from the initial state's; each step's reading takes from it, and its writing adds to it.
        """
        chunk, head, slot, wanted = own_slot(s, sequences)
        group, product = quotient(terms.scores.shape[2], s.shape[2]), real(0)
        for member in range(head * group, (head + 1) * group if wanted > 0 else 0):
            if hk is not None:
                for i in range(hk.shape[2]):
                    product += load(hk, (chunk.sequence, head, i, slot), True) * d_hk[chunk.sequence, member, i, slot]
            if hv is not None:
                for i in range(hv.shape[3]):
                    product += load(hv, (chunk.sequence, head, slot, i), True) * d_hv[chunk.sequence, member, slot, i]

        values, taken, added = (
            cuda.local.array((6, STEPS), real),
            cuda.local.array(STEPS, real),
            cuda.local.array(STEPS, real),
        )
        for first in range(0, chunk.steps, STEPS):
            time, left = chunk.origin + chunk.direction * first, chunk.steps - first
            for i in range(STEPS):
                taken[i], added[i] = 0, 0
            for member in range(head * group, (head + 1) * group):
                for j in unrolled(6):
                    index = chunk.row, time, member, slot
                    unpack(values[j], load_patch(terms[j], index, chunk.direction, left, wanted, STEPS, 1, 1))
                for i in range(STEPS):
                    taken[i] += values[0, i] * values[1, i] + values[2, i] * values[3, i]
                    added[i] += values[4, i] + values[5, i]
            index = chunk.row, time, head, slot
            unpack(values, load_patch(s, index, chunk.direction, left, wanted, STEPS, 1, 1))
            for i in range(STEPS):
                values[1, i] = product
                product += values[0, i] * added[i] - taken[i]
            store_patch(d_s, index, chunk.direction, left, wanted, STEPS, 1, 1, added)
            store_patch(d_g, index, chunk.direction, left, wanted, STEPS, 1, 1, values[1])

    return Kernel(attention_gates_backward, max_warps=1)


def _sharing(columns: int) -> tuple[int, int]:
    """The lanes that share a row, and the columns of each, with the least padding."""
    ways = [(power_above(max(-(-columns // width), 1)), width) for width in ((8,) if columns <= 64 else (16, 24, 32))]
    return min((way for way in ways if way[0] <= WARP), key=math.prod)


class Passes(NamedTuple):
    machine: Machine
    sequences: Sequences
    number: str

    def read(self, sweep: Sweep, reader: Array, out: Array, by_slot: bool, scale: float, back: bool = False) -> Array:
        """Multiplies the state of each step by `reader`, over channels if `by_slot`, and otherwise over slots."""
        down, across = (sweep.weights, sweep.channels) if by_slot else (sweep.channels, sweep.weights)
        states = (state if by_slot else self.turned(state) for state in (sweep.start, sweep.finish))
        lanes, width = _sharing(across.shape[3])
        aligned = in_vectors(self.machine, 8, across, reader, None if by_slot else sweep.g)
        blocks = self.sequences.seqs * out.shape[2] * -(-out.shape[3] * lanes // (WARPS * WARP))
        variant, arrays = (
            Rows(self.number, back, by_slot, lanes, width, aligned),
            (down, across, sweep.g, *states, reader, out),
        )
        self.machine.launch(sweep_kernel, variant, blocks, WARPS, *arrays, self.sequences, scale)
        return out

    def turned(self, state: Array) -> Array:
        return None if state is None else permuted(self.machine, state, 0, 1, 3, 2)

    def softmax(self, scores: Array) -> Array:
        probabilities = self.machine.scratch(scores.shape, self.number)
        softmax.run(scores, None, probabilities, -1, self.number, self.machine, backward=False)
        return probabilities


def forward(
    machine: Machine, inputs: Inputs, sequences: Sequences, scale: float, outputs: Any, scores: Array, number: str
) -> None:
    (q, k, v, s, g, initial_hk, initial_hv), (o, hk, hv), passes = inputs, outputs, Passes(machine, sequences, number)
    scores = machine.scratch((*q.shape[:3], s.shape[3]), number) if scores is None else scores
    passes.read(Sweep(k, s, g, passes.turned(initial_hk), passes.turned(hk)), q, scores, True, scale)
    passes.read(Sweep(v, s, g, initial_hv, hv), passes.softmax(scores), o, False, 1.0)


def backward(
    machine: Machine,
    inputs: Inputs,
    sequences: Sequences,
    scale: float,
    scores: Array,
    cotangents: Any,
    gradients: Inputs,
    number: str,
) -> None:
    (q, k, v, s, g, hk, hv), (d_o, d_hk, d_hv), passes = inputs, cotangents, Passes(machine, sequences, number)
    query_heads, probabilities = q.shape[2], passes.softmax(scores)
    d_scores, d_probabilities, *d_s = (machine.scratch(scores.shape, number) for _ in range(4))
    passes.read(Sweep(v, s, g, hv, None), d_o, d_probabilities, True, 1.0)
    softmax.run(probabilities, d_probabilities, d_scores, -1, number, machine, backward=True)
    passes.read(Sweep(k, s, g, passes.turned(hk), None), d_scores, gradients.q, False, scale)

    d_hk_parts, d_hv_parts = (
        None if state is None else machine.scratch((sequences.seqs, query_heads, *state.shape[2:]), number)
        for state in (hk, hv)
    )
    keys = Sweep(q, d_scores, g, passes.turned(d_hk), passes.turned(d_hk_parts)), k, gradients.k, d_s[0], scale
    values = Sweep(d_o, probabilities, g, d_hv, d_hv_parts), v, gradients.v, d_s[1], 1.0
    for sweep, channels, gradient, d_s_part, factor in (keys, values):
        passes.read(sweep, channels, d_s_part, True, factor, back=True)
        if query_heads == k.shape[2]:
            passes.read(sweep._replace(finish=None), s, gradient, False, factor, back=True)
        else:
            parts = machine.scratch(sweep.channels.shape, number, zeroed=sequences.lengths is not None)
            passes.read(sweep._replace(finish=None), s, parts, False, factor, back=True)
            add_groups(machine, gradient, parts, 2, number)

    terms = Terms(scores, d_scores, probabilities, d_probabilities, *d_s)
    arrays = terms, s, hk, d_hk_parts, hv, d_hv_parts, gradients.s, gradients.g
    machine.launch(gates_kernel, number, blocks_of_slots(s, sequences), 1, *arrays, sequences)
    for gradient, parts in ((gradients.initial_hk, d_hk_parts), (gradients.initial_hv, d_hv_parts)):
        if gradient is not None:
            add_groups(machine, gradient, parts, 1, number)
