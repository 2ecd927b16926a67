"""What the two directions of the chunked form share: a chunk's reading of a state, and the softmax over its slots.

Forward, q reads hk, which k wrote: that gives the scores. Backward, the output's cotangent reads hv, which v wrote:
that gives the probabilities' gradient. A block owns one chunk of one query head, and takes 64 slots at a time.
"""

from collections.abc import Callable
from typing import NamedTuple

from numpy import float32

from ...._algorithms.chunked.decays import (
    RUN,
    decayed_summer,
    load_tile,
    own_column,
    own_run,
    read_step,
    write_mixing,
    write_step,
)
from ...._core.sequences import Sequences
from ...._cuda.language import Array, Scalar, SharedArray, SharedMemory, cuda, device_function
from ...._cuda.language.primitives import exp
from ...._cuda.tiles.accumulators import FRAGMENT, PITCH, TILE, GlobalTile, store_shared, tile_at, zero
from ...._cuda.tiles.chunks import Chunk, chunk_by_id
from ...._cuda.tiles.indices import div32, divmod32
from ...._cuda.tiles.lanes import QUAD_LEVELS, max_over_lanes, sum_over_lanes
from ...._cuda.tiles.operands import TileType
from ...._cuda.tiles.steps import runs_of
from .row_products import row_multiplier

LOWEST = float32(-3e38)  # stands for minus infinity, whose difference with itself is NaN
LARGEST, NORM, MEAN = range(3)  # of a step's running softmax. The mean is of the probabilities' gradient.


class Variant(NamedTuple):
    tile_type: TileType
    several: bool  # whether the slots fill more than one tile, and so pass through global memory


class Reading(NamedTuple):
    readers: Array
    channels: Array
    states: Array
    s: Array
    g: Array
    found: Array  # receives what is read; None will do for one tile of slots


class Operands(NamedTuple):
    """What reads the other state through its slots, as products take it. Each is (batch, time, query heads, ·)."""

    weights: Array  # decayed to the chunk's start
    mixing: Array
    plain: Array  # as it is, in float32, for the gradients of s and g


class Work(NamedTuple):
    chunk: Chunk
    chunk_id: int
    query: int
    head: int


@device_function
def find_work(reading: Reading, sequences: Sequences) -> Work:
    query_heads = reading.readers.shape[2]
    chunk_id, query = divmod32(cuda.blockIdx.x, query_heads)
    head = div32(query, div32(query_heads, reading.s.shape[2]))
    return Work(chunk_by_id(sequences, chunk_id, TILE), chunk_id, query, head)


@device_function
def query_tile(array: Array, work: Work, top: int) -> GlobalTile:
    return GlobalTile(array, work.chunk, work.query, top)


@device_function
def start_softmax(running: Array) -> None:
    """`running` is (2, 3): a row for each of the quad's two steps."""
    for late in range(2):
        running[late, LARGEST] = LOWEST
        running[late, NORM] = 0
        running[late, MEAN] = 0


@device_function
def add_to_softmax(running: Array, scores: Array, slots: int) -> None:
    """Takes the first `slots` scores of a step into its row, and leaves their unnormalised weights in `scores`."""
    largest = running[LARGEST]
    for i in range(RUN):
        scores[i] = scores[i] if own_column(i) < slots else LOWEST
        largest = max(largest, scores[i])
    largest = max_over_lanes(largest, QUAD_LEVELS)
    shrink = exp(running[LARGEST] - largest)
    running[LARGEST] = largest
    running[NORM] *= shrink
    running[MEAN] *= shrink
    for i in range(RUN):
        scores[i] = exp(scores[i] - largest)
        running[NORM] += scores[i]


@device_function
def total_of(running: Array, late: int, field: int) -> Scalar:
    """Indexing by `late` would move the array out of the registers."""
    return sum_over_lanes(running[1, field] if late else running[0, field], QUAD_LEVELS)


@device_function
def softmax(probabilities: Array, scores: Array, running: Array, late: int, inverse_norm: Scalar, slots: int) -> None:
    largest = running[1, LARGEST] if late else running[0, LARGEST]
    for i in range(RUN):
        probabilities[i] = exp(scores[i] - largest) * inverse_norm if own_column(i) < slots else float32(0)


class Reader(NamedTuple):
    shared: SharedMemory
    spare: SharedArray  # a tile that is free between the calls below
    pair_steps: Callable[..., None]
    read_slots: Callable[..., None]
    read_again: Callable[..., None]
    found_at: Callable[..., None]
    write_operands: Callable[..., None]


def reader_of(tile_type: TileType) -> Reader:
    shared = SharedMemory(per_warp=False)
    add_row_products, free = row_multiplier(tile_type, shared)
    spare, found = shared.array((2, TILE, PITCH), float32, over=free).parts()
    weights = shared.array((TILE, TILE), float32)
    decays = shared.array((TILE, TILE), float32)
    decayed_sums = decayed_summer(from_state=True)
    steps = runs_of(RUN)

    @device_function
    def pair_steps(pairs: Array, reading: Reading, work: Work) -> None:
        """pairs[j, t] = channels[j] @ readers[t]"""
        zero(pairs)
        channels = GlobalTile(reading.channels, work.chunk, work.head, 0)
        add_row_products(pairs, channels, query_tile(reading.readers, work, 0))

    @device_function
    def load_gates(reading: Reading, work: Work, top: int) -> None:
        load_tile(weights(), GlobalTile(reading.s, work.chunk, work.head, top))
        load_tile(decays(), GlobalTile(reading.g, work.chunk, work.head, top), exponentiate=True)

    @device_function
    def read_slots(reading: Reading, work: Work, top: int, pairs: Array, scale: Scalar) -> None:
        """found[t] = scale * (readers[t] @ state * D[t, start] + the sum over j of pairs[j, t] * s[j] * D[t, j])"""
        from_state = cuda.local.array(FRAGMENT, float32)
        zero(from_state)
        state = tile_at(reading.states, work.chunk_id, top, work.head, 0)
        add_row_products(from_state, query_tile(reading.readers, work, 0), state)
        load_gates(reading, work, top)
        cuda.syncthreads()
        store_shared(spare(), pairs)
        store_shared(found(), from_state)
        cuda.syncthreads()

        sums = cuda.local.array(RUN, float32)
        for late in range(2):
            slot, first = own_run(late)
            decayed_sums(sums, spare(), weights(), decays(), found(), slot, first)
            for i in range(RUN):
                sums[i] *= scale
                found()[first + i, slot] = sums[i]
            steps.store(reading.found, work.chunk, first, work.query, top + slot, sums)
        cuda.syncthreads()

    @device_function
    def read_again(reading: Reading, work: Work, top: int) -> None:
        """Brings back what `read_slots` left in shared memory. A barrier must follow."""
        cuda.syncthreads()
        load_gates(reading, work, top)
        chunk = work.chunk
        for late in range(2):
            slot, first = own_run(late)
            for step in range(first, first + RUN):  # not by `load`, which may miss this thread's own writes
                valid = (step < chunk.steps) & (top + slot < reading.s.shape[3])
                index = chunk.row, chunk.origin + chunk.direction * step, work.query, top + slot
                found()[step, slot] = reading.found[index] if valid else float32(0)

    @device_function
    def found_at(values: Array, step: int) -> None:
        read_step(values, found(), step)

    @device_function
    def write_operands(operands: Operands, work: Work, top: int, step: int, values: Array) -> None:
        """It leaves `values` undefined."""
        write_mixing(query_tile(operands.mixing, work, top), step, values, weights(), decays())
        write_step(query_tile(operands.weights, work, top), step, values)

    return Reader(shared, spare, pair_steps, read_slots, read_again, found_at, write_operands)
