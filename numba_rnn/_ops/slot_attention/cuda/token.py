"""One token: a single kernel that reads and writes each state once, however many query heads share it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ...._core.sequences import Sequences
from ...._cuda.language import WARP, Array, Device, Kernel, SharedMemory, cuda, device_function, unrolled
from ...._cuda.language.primitives import clear, exp, load, load_patch, store, store_patch, unpack, write_vector
from ...._cuda.language.views import in_vectors, permuted
from ...._cuda.tiles.chunks import whole_sequence
from ...._cuda.tiles.indices import div32, divmod32, lane_id, power_above
from ...._cuda.tiles.lanes import WARP_LEVELS, max_over_lanes, sum_over_lanes
from ..contract import Inputs

WARPS, WIDTH = 8, 4
THREADS = WARPS * WARP


class Token(NamedTuple):
    acc_dtype: str
    keys: int  # the three sizes are rounded up to powers of two
    values: int
    slots: int
    queries: int  # that a block serves
    aligned: bool


def token_kernel(variant: Token) -> Kernel:
    acc_dtype, keys, values, slots, queries, aligned = variant
    real = np.dtype(variant.acc_dtype).type
    vector = WIDTH if aligned else 1
    height = 8 if acc_dtype == "float32" else 4
    cells = queries * WIDTH
    shared = SharedMemory(per_warp=False)
    key, value, weight, decay = (shared.array((size,), real) for size in (keys, values, slots, slots))
    readers = shared.array((queries, max(keys, slots)), real)
    partials = shared.array((queries, THREADS * WIDTH), real)

    def updater(columns: int, slots_down: bool) -> Callable[..., None]:
        lanes = columns // WIDTH
        apart = THREADS // lanes
        down, across = (weight, value) if slots_down else (key, weight)

        @device_function
        def update(old: Array, new: Array, sequence: int, head: int, writes: bool) -> None:
            """Writes the token into a state, (seqs, rows, heads, columns), and leaves sums of `readers @ state`."""
            rows = new.shape[1]
            column = cuda.threadIdx.x % lanes * WIDTH
            state = cuda.local.array((height, WIDTH), real)
            sums = cuda.local.array((queries, WIDTH), real)
            clear(sums, cells)
            for first in range(cuda.threadIdx.x // lanes, rows, apart * height):
                index = (sequence, first, head, column)
                count = (rows - first + apart - 1) // apart
                own = new.shape[3] - column
                unpack(state, load_patch(old, index, apart, count, own, height=height, width=WIDTH, vector=vector))
                for i in unrolled(height):
                    row = min(first + i * apart, rows - 1)
                    for j in range(WIDTH):
                        state[i, j] = (
                            state[i, j] * decay()[row if slots_down else column + j]
                            + down()[row] * across()[column + j]
                        )
                    for query in unrolled(queries):
                        for j in range(WIDTH):
                            sums[query, j] += readers()[query, row] * state[i, j] if i < count else real(0)
                written = own if writes else 0
                store_patch(new, index, state, apart, count, written, height=height, width=WIDTH, vector=vector)
            for query in unrolled(queries):
                write_vector(partials(), (query, cuda.threadIdx.x * WIDTH), WIDTH, sums[query])
            cuda.syncthreads()

        return update

    update_keys = updater(slots, slots_down=False)
    update_values = updater(values, slots_down=True)

    @device_function
    def total(query: int, column: int, columns: int) -> Any:
        result = real(0)
        for first in range(0, THREADS * WIDTH, columns):
            result += partials()[query, first + column]
        return result

    @device_function
    def softmax(row: Array, count: int) -> None:
        """In place, by one warp."""
        lane = lane_id()
        largest = row[0]
        norm = real(0)
        for i in range(lane, count, WARP):
            largest = max(largest, row[i])
        largest = max_over_lanes(largest, WARP_LEVELS)
        for i in range(lane, count, WARP):
            norm += exp(row[i] - largest)
        norm = sum_over_lanes(norm, WARP_LEVELS)
        cuda.syncwarp()
        for i in range(lane, count, WARP):
            row[i] = exp(row[i] - largest) / norm

    def attention_token(
        inputs: Inputs, o: Array, hk: Array, hv: Array, scores: Array, sequences: Sequences, scale: float
    ) -> None:
        """A block owns one head of one sequence, for `queries` of its query heads. The first such block writes."""
        q, k, v, s, g, old_hk, old_hv = inputs
        thread = cuda.threadIdx.x
        heads = k.shape[2]
        group = div32(q.shape[2], k.shape[2])
        parts = (group + queries - 1) // queries
        block, part = divmod32(cuda.blockIdx.x, parts)
        sequence, head = divmod32(block, heads)
        chunk = whole_sequence(sequences, sequence)
        row = chunk.row
        live = chunk.steps > 0
        first = head * group + part * queries
        served = min(group - part * queries, queries) if live else 0

        for i in range(thread, keys, THREADS):
            key()[i] = load(k, (row, 0, head, i), live & (i < k.shape[3]))
            for query in range(queries):
                readers()[query, i] = load(q, (row, 0, first + query, i), (query < served) & (i < k.shape[3]))
        for i in range(thread, values, THREADS):
            value()[i] = load(v, (row, 0, head, i), live & (i < v.shape[3]))
        for i in range(thread, slots, THREADS):
            weight()[i] = load(s, (row, 0, head, i), live & (i < s.shape[3]))
            decay()[i] = exp(real(load(g, (row, 0, head, i), live & (i < s.shape[3]))))
        cuda.syncthreads()

        update_keys(old_hk, hk, sequence, head, part == 0)
        for i in range(thread, queries * slots, THREADS):
            query = i // slots
            slot = i % slots
            readers()[query, slot] = score = total(query, slot, slots) * real(scale)
            store(scores, (row, 0, first + query, slot), score, (query < served) & (slot < s.shape[3]))
        cuda.syncthreads()
        if thread // WARP < queries:
            softmax(readers()[thread // WARP], s.shape[3])
        cuda.syncthreads()

        update_values(old_hv, hv, sequence, head, part == 0)
        for i in range(thread, served * values, THREADS):
            query = i // values
            column = i % values
            store(o, (row, 0, first + query, column), total(query, column, values), column < v.shape[3])

    return Kernel(attention_token, shared, WARPS, min_blocks=2)


def forward(
    device: Device, inputs: Inputs, sequences: Sequences, scale: float, outputs: Any, scores: Array, acc_dtype: str
) -> None:
    o, heads = outputs[0], inputs.k.shape[2]
    group = inputs.q.shape[2] // heads
    states = (*inputs[5:], *outputs[1:])
    keys, values, slots = (power_above(max(array.shape[3], WIDTH)) for array in inputs[1:4])
    variant = Token(acc_dtype, keys, values, slots, min(power_above(group), WARPS), in_vectors(device, WIDTH, *states))
    while token_kernel(variant).shared_bytes(WARPS) > device.shared_bytes:
        variant = variant._replace(queries=variant.queries // 2)
    old_hk, old_hv, hk, hv = (None if state is None else permuted(device, state, 0, 2, 1, 3) for state in states)
    arrays = inputs._replace(initial_hk=old_hk, initial_hv=old_hv), o, hk, hv, scores
    device.launch(
        token_kernel, variant, sequences.seqs * heads * -(-group // variant.queries), WARPS, *arrays, sequences, scale
    )
