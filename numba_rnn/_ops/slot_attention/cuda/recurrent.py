"""The recurrent form: step by step, with the state in registers. One kernel makes every pass, forward and back."""

import math
from typing import Any, NamedTuple

import numpy as np

from ...._algorithms.sums import add_groups
from ...._core.sequences import Sequences
from ...._cuda.language import WARP, Array, Device, Kernel, cuda, unrolled
from ...._cuda.language.primitives import exp, load, load_patch, prefetch, store, store_patch, unpack
from ...._cuda.language.views import in_vectors, permuted
from ...._cuda.tiles.chunks import backwards, whole_sequence
from ...._cuda.tiles.indices import ceil_div, div32, divmod32, power_above
from ...._cuda.tiles.lanes import sum_over_lanes
from ...._cuda.tiles.steps import runs_of
from ...softmax import cuda as softmax
from ..contract import Inputs, Sweep
from .slots import STEPS, blocks_of_slots, own_slot

WARPS = 4
AHEAD = 16  # steps, at which the cache is warmed


class Rows(NamedTuple):
    acc_dtype: str
    back: bool  # whether this is the state's gradient
    by_slot: bool  # whether a row of the state is a slot, and its columns are channels, or the other way round
    lanes: int  # that share a row
    width: int  # of its columns that each holds
    aligned: bool


def sweep_kernel(variant: Rows) -> Kernel:
    acc_dtype, back, by_slot, lanes, width, aligned = variant
    real = np.dtype(variant.acc_dtype).type
    vector = 8 if aligned else 1
    levels = lanes.bit_length() - 1
    steps = 4 if aligned and acc_dtype == "float32" else 1
    steps = steps // 2 if steps > 1 and width > 16 else steps
    decays = 1 if by_slot else width
    gate_vector = 1 if by_slot else vector

    def attention_sweep(
        down: Array, across: Array, g: Array, start: Array, finish: Array, reader: Array, out: Array,
        sequences: Sequences, scale: float,
    ) -> None:  # fmt: skip
        """`state = state * exp(g) + outer(down, across)` and `out = state @ reader`, for one query head of a sequence.

        `lanes` adjacent lanes own a row. `scale` goes on `out`, or on the way back on what is added to the state.
        """
        _, _, heads, rows = out.shape
        columns = across.shape[3]
        factor = real(scale)
        block, part = divmod32(cuda.blockIdx.x, ceil_div(rows * lanes, WARPS * WARP))
        sequence, head = divmod32(block, heads)
        own = part * WARPS * WARP + cuda.threadIdx.x
        row = own // lanes
        column = own % lanes * width
        group = div32(heads, g.shape[2])
        chunk = whole_sequence(sequences, sequence)
        shared_head = div32(head, group)
        chunk = backwards(chunk) if back else chunk
        written_head, reader_head = (head, shared_head) if back else (shared_head, head)
        leads = head == shared_head * group
        direction = chunk.direction
        own_rows = rows - row
        own_columns = columns - column if row < rows else 0
        gate_column, own_gates = (row, own_rows) if by_slot else (column, own_columns)

        state = cuda.local.array(width, real)
        starts = own_columns if leads or not back else 0
        unpack(state, load_patch(start, (sequence, shared_head, row, column), columns=starts, width=width))
        added = cuda.local.array((steps, width), real)
        read = cuda.local.array((steps, width), real)
        amounts = cuda.local.array(steps, real)
        gates = cuda.local.array((steps, decays), real)
        for first in range(0, chunk.steps, steps):
            batch = chunk.row
            time = chunk.origin + direction * first
            left = chunk.steps - first
            # The four arrays share two bounds. With `runs_of` each would have its own, and cost registers.
            index = batch, time, written_head, row
            unpack(amounts, load_patch(down, index, direction, left, own_rows, steps))
            index = batch, time, written_head, column
            unpack(added, load_patch(across, index, direction, left, own_columns, steps, width, vector))
            index = batch, time, reader_head, column
            unpack(read, load_patch(reader, index, direction, left, own_columns, steps, width, vector))
            index = batch, time, shared_head, gate_column
            unpack(gates, load_patch(g, index, direction, left, own_gates, steps, decays, gate_vector))
            later = time + direction * (AHEAD + row % steps)
            soon = (AHEAD + row % steps < left) & (own_columns > 0)
            prefetch(down, (batch, later, written_head, row), soon)
            prefetch(across, (batch, later, written_head, column), soon)
            prefetch(reader, (batch, later, reader_head, column), soon)
            prefetch(g, (batch, later, shared_head, gate_column), soon)

            for step in unrolled(steps):  # one beyond the end adds nothing, and its decay is 1
                total = real(0)
                amount = amounts[step] * factor if back else amounts[step]
                for i in unrolled(width):
                    decay = exp(gates[step, i % decays])
                    value = (state[i] if back else state[i] * decay) + amount * added[step, i]
                    total += value * read[step, i]
                    state[i] = value * decay if back else value
                total = sum_over_lanes(total, levels)
                valid = (step < left) & (row < rows) & (column == 0)
                store(out, (batch, time + direction * step, head, row), total if back else total * factor, valid)
        ends = own_columns if leads or back else 0
        store_patch(finish, (sequence, written_head, row, column), state, columns=ends, width=width)

    return Kernel(attention_sweep, max_warps=WARPS)


class Terms(NamedTuple):
    """Each is (batch, time, query heads, slots)."""

    scores: Array
    d_scores: Array
    probabilities: Array
    d_probabilities: Array
    d_s_by_keys: Array
    d_s_by_values: Array


def gates_kernel(acc_dtype: str) -> Kernel:
    real = np.dtype(acc_dtype).type
    steps = runs_of(STEPS)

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
        chunk, head, slot = own_slot(s, sequences)
        group = div32(terms.scores.shape[2], s.shape[2])
        product = real(0)
        for member in range(head * group, (head + 1) * group if slot < s.shape[3] else 0):
            if hk is not None:
                for i in range(hk.shape[2]):
                    product += load(hk, (chunk.sequence, head, i, slot), True) * d_hk[chunk.sequence, member, i, slot]
            if hv is not None:
                for i in range(hv.shape[3]):
                    product += load(hv, (chunk.sequence, head, slot, i), True) * d_hv[chunk.sequence, member, slot, i]

        values = cuda.local.array((6, STEPS), real)
        taken = cuda.local.array(STEPS, real)
        added = cuda.local.array(STEPS, real)
        for first in range(0, chunk.steps, STEPS):
            for i in range(STEPS):
                taken[i], added[i] = 0, 0
            for member in range(head * group, (head + 1) * group):
                for j in unrolled(6):
                    steps.load(values[j], terms[j], chunk, first, member, slot)
                for i in range(STEPS):
                    taken[i] += values[0, i] * values[1, i] + values[2, i] * values[3, i]
                    added[i] += values[4, i] + values[5, i]
            steps.load(values, s, chunk, first, head, slot)
            for i in range(STEPS):
                values[1, i] = product
                product += values[0, i] * added[i] - taken[i]
            steps.store(d_s, chunk, first, head, slot, added)
            steps.store(d_g, chunk, first, head, slot, values[1])

    return Kernel(attention_gates_backward, max_warps=1)


def _sharing(columns: int) -> tuple[int, int]:
    """The lanes that share a row, and the columns of each, with the least padding."""
    ways = [(power_above(max(-(-columns // width), 1)), width) for width in ((8,) if columns <= 64 else (16, 24, 32))]
    return min((way for way in ways if way[0] <= WARP), key=math.prod)


class Passes(NamedTuple):
    device: Device
    sequences: Sequences
    acc_dtype: str

    def read(self, sweep: Sweep, reader: Array, out: Array, by_slot: bool, scale: float, back: bool = False) -> Array:
        """Multiplies the state of each step by `reader`, over channels if `by_slot`, and otherwise over slots."""
        down, across = (sweep.weights, sweep.channels) if by_slot else (sweep.channels, sweep.weights)
        states = (state if by_slot else self.turned(state) for state in (sweep.start, sweep.finish))
        lanes, width = _sharing(across.shape[3])
        aligned = in_vectors(self.device, 8, across, reader, None if by_slot else sweep.g)
        blocks = self.sequences.seqs * out.shape[2] * -(-out.shape[3] * lanes // (WARPS * WARP))
        variant = Rows(self.acc_dtype, back, by_slot, lanes, width, aligned)
        arrays = (down, across, sweep.g, *states, reader, out)
        self.device.launch(sweep_kernel, variant, blocks, WARPS, *arrays, self.sequences, scale)
        return out

    def turned(self, state: Array) -> Array:
        return None if state is None else permuted(self.device, state, 0, 1, 3, 2)

    def softmax(self, scores: Array) -> Array:
        probabilities = self.device.scratch(scores.shape, self.acc_dtype)
        softmax.run(scores, None, probabilities, -1, self.acc_dtype, self.device, backward=False)
        return probabilities


def forward(
    device: Device, inputs: Inputs, sequences: Sequences, scale: float, outputs: Any, scores: Array, acc_dtype: str
) -> None:
    q, k, v, s, g, initial_hk, initial_hv = inputs
    o, hk, hv = outputs
    passes = Passes(device, sequences, acc_dtype)
    scores = device.scratch((*q.shape[:3], s.shape[3]), acc_dtype) if scores is None else scores
    passes.read(Sweep(k, s, g, passes.turned(initial_hk), passes.turned(hk)), q, scores, True, scale)
    passes.read(Sweep(v, s, g, initial_hv, hv), passes.softmax(scores), o, False, 1.0)


def backward(
    device: Device,
    inputs: Inputs,
    sequences: Sequences,
    scale: float,
    scores: Array,
    cotangents: Any,
    gradients: Inputs,
    acc_dtype: str,
) -> None:
    q, k, v, s, g, hk, hv = inputs
    d_o, d_hk, d_hv = cotangents
    passes = Passes(device, sequences, acc_dtype)
    query_heads = q.shape[2]
    probabilities = passes.softmax(scores)
    d_scores, d_probabilities, *d_s = (device.scratch(scores.shape, acc_dtype) for _ in range(4))
    passes.read(Sweep(v, s, g, hv, None), d_o, d_probabilities, True, 1.0)
    softmax.run(probabilities, d_probabilities, d_scores, -1, acc_dtype, device, backward=True)
    passes.read(Sweep(k, s, g, passes.turned(hk), None), d_scores, gradients.q, False, scale)

    d_hk_parts, d_hv_parts = (
        None if state is None else device.scratch((sequences.seqs, query_heads, *state.shape[2:]), acc_dtype)
        for state in (hk, hv)
    )
    keys = Sweep(q, d_scores, g, passes.turned(d_hk), passes.turned(d_hk_parts)), k, gradients.k, d_s[0], scale
    values = Sweep(d_o, probabilities, g, d_hv, d_hv_parts), v, gradients.v, d_s[1], 1.0
    for sweep, channels, gradient, d_s_part, factor in (keys, values):
        passes.read(sweep, channels, d_s_part, True, factor, back=True)
        if query_heads == k.shape[2]:
            passes.read(sweep._replace(finish=None), s, gradient, False, factor, back=True)
        else:
            parts = device.scratch(sweep.channels.shape, acc_dtype, zeroed=sequences.lengths is not None)
            passes.read(sweep._replace(finish=None), s, parts, False, factor, back=True)
            add_groups(device, gradient, parts, 2, acc_dtype)

    terms = Terms(scores, d_scores, probabilities, d_probabilities, *d_s)
    arrays = terms, s, hk, d_hk_parts, hv, d_hv_parts, gradients.s, gradients.g
    device.launch(gates_kernel, acc_dtype, blocks_of_slots(s, sequences), 1, *arrays, sequences)
    for gradient, parts in ((gradients.initial_hk, d_hk_parts), (gradients.initial_hv, d_hv_parts)):
        if gradient is not None:
            add_groups(device, gradient, parts, 1, acc_dtype)
