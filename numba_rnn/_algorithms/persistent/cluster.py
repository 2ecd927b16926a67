"""Multiplies by a weight that fits in the registers and the shared memory of one cluster of blocks, or of one block.

Each member keeps the columns of the weight that give its own units' gates. Forward, it sends its units of the state to
every member, and multiplies the whole state: an all-gather. Backward, it multiplies the gradients of its own gates, and
sends each member its share of the partial sums: a reduce-scatter. Either way the data goes by `st_async` straight into
the receiver's shared memory, and an mbarrier there counts it. Two buffers take turns, so no other wait is needed.
"""

from typing import Any

from numpy import float32, int32, uint16, uint32

from ..._cuda.language import Array, Scalar, SharedMemory, cuda, device_function, unrolled
from ..._cuda.language.clusters import cluster_sync, st_async
from ..._cuda.language.matrix import KINDS, QUAD, QUADS, pack, per_word
from ..._cuda.language.mbarriers import mbarrier_expect, mbarrier_init, mbarrier_wait
from ..._cuda.language.primitives import clear, read_vector, shuffle, write_vector
from ..._cuda.tiles.indices import ceil_div, div32, divmod32, lane_id, warp_id
from .cluster_plan import Cluster
from .product import THREADS, Product, Shard, Workspace, per_vector
from .shard import STRIP, shard_functions


@device_function
def _slot(row: int) -> int:
    """Where a row's operands lie. In this order, the first sums of a quad's four lanes are those of rows 0 to 3."""
    return (row & -QUADS) | (row & 3) << 1 | (row >> 2 & 1)


def cluster_product(cluster: Cluster) -> Product:
    operand, backward, members, rows, units, splits, strips, pieces, _ = cluster
    kind = KINDS[operand]
    per = per_word(operand)
    vector = per_vector(operand)
    piece_values = QUAD * vector
    octets = cluster.octets
    gathers = members > 1 and not backward
    scatters = members > 1 and backward
    together = 1 if scatters else strips  # sums that have far to go are sent as soon as their strip is done
    chains = 2 if together * octets == 1 else 1  # of `mma`s, that need not wait for each other
    sum_count = together * chains * 2 * octets * 4
    rows_a_lane = ceil_div(rows, QUAD)
    row_bytes = cluster.row_bytes
    _, all_pieces, slots, piece_words = cluster.operands_shape
    operand_words = 2 * all_pieces * slots * piece_words
    terms = cluster.partials_shape[1]
    alternates = cluster.partials_shape[0] == 2

    shared = SharedMemory(per_warp=False)
    barriers = shared.array((2, 2), int32)
    operands = shared.array(cluster.operands_shape, uint32)
    every_word = shared.array((operand_words,), uint32, over=operands)
    operand_bits: Any = uint16 if per == 2 else uint32
    operand_values = shared.array((2, all_pieces, slots, piece_values), operand_bits, over=operands)
    partials = shared.array(cluster.partials_shape, float32)
    load_tiles, add_tile = shard_functions(cluster.tiling, shared, octets, chains)

    @device_function
    def start() -> None:
        for word in range(cuda.threadIdx.x, operand_words, THREADS):
            every_word()[word] = 0
        if members > 1:
            if cuda.threadIdx.x < 2:
                mbarrier_init(barriers(), cuda.threadIdx.x)
            cluster_sync()

    @device_function
    def stop() -> None:
        if members > 1:
            cluster_sync()

    @device_function
    def load_shard(weights: Array, space: Workspace, shard: Shard) -> None:
        load_tiles(weights, space.weights[shard.head, shard.rank])

    @device_function
    def post(
        space: Workspace, shard: Shard, size: int, phase: int, row: int, gate: int, unit: int, value: Scalar
    ) -> None:
        """All lanes must make the call."""
        values = cuda.local.array(2, float32)
        word = cuda.local.array(1, uint32)
        position = unit + (gate - div32(unit, units)) * units if backward else unit
        piece, within = divmod32(position, piece_values)
        if gathers:  # the lanes whose values share a word send it to different members
            rank = lane_id() % per
            for i in unrolled(per):
                values[i] = shuffle(value, lane_id() - rank + i) if per > 1 else value
            pack(kind, word, values, per)
            index = phase & 1, piece, _slot(row), div32(within, per)
            for i in unrolled(0, members, per):
                if (row >= 0) & (i + rank < members):
                    st_async(operands(), index, 1, word, i + rank, barriers(), phase & 1)
        elif row >= 0:
            values[0] = value
            values[1] = value
            pack(kind, word, values, per)
            operand_values()[phase & 1, piece, _slot(row), within] = operand_bits(word[0])

    @device_function
    def wait_for_cluster(space: Workspace, phase: int) -> None:
        """For all that is sent to this block in that phase. The first phase is 1."""
        if cuda.threadIdx.x == 0:
            mbarrier_expect(barriers(), phase & 1, space.batch * row_bytes)
        mbarrier_wait(barriers(), phase & 1, (phase - 1) >> 1 & 1, remote=1)

    @device_function
    def send_sums(sums: Array, space: Workspace, phase: int, member: int, split: int, strip: int) -> None:
        """A lane has four adjacent columns of every fourth row."""
        lane = lane_id()
        column = strip * STRIP + lane // QUAD * QUAD
        owner, within = divmod32(column, units)
        values = cuda.local.array(4, float32)
        for j in unrolled(rows_a_lane):
            row = j * QUAD + lane % QUAD
            for i in unrolled(4):
                values[i] = sums[0, i // 2, j // 2, i % 2 * 2 + j % 2]
                if chains == 2:
                    values[i] += sums[chains - 1, i // 2, j // 2, i % 2 * 2 + j % 2]
            is_owned = (owner < members) | (not backward)
            if scatters:
                if is_owned & (row < space.batch):
                    index = phase & 1, member * splits + split, row, within
                    st_async(partials(), index, 4, values, owner, barriers(), phase & 1)
            elif is_owned & (row < rows):  # writing a row with no sequence costs less than a branch
                write_vector(partials(), (phase & 1 if alternates else 0, split, row, column), 4, values)

    @device_function
    def multiply(weights: Array, space: Workspace, member: int, phase: int) -> None:
        lane = lane_id()
        warp_group, split = divmod32(warp_id(), splits)
        state = cuda.local.array((octets, 4), uint32)
        sums = cuda.local.array((together, chains, 2, octets, 4), float32)
        for first in unrolled(0, strips, together):
            clear(sums, sum_count)
            for piece in unrolled(pieces):
                for n in unrolled(octets):
                    index = phase & 1, split * pieces + piece, n * QUADS + lane // QUAD, lane % QUAD * 4
                    read_vector(state[n], operands(), index, 4)
                for i in unrolled(together):
                    add_tile(sums[i], weights, (first + i) * pieces + piece, state)
            for i in unrolled(together):
                send_sums(sums[i], space, phase, member, split, warp_group * strips + first + i)

    @device_function
    def arrive(weights: Array, space: Workspace, shard: Shard, phase: int) -> None:
        if not gathers:
            cuda.syncthreads()
            multiply(weights, space, shard.rank, phase)

    @device_function
    def wait(weights: Array, space: Workspace, shard: Shard, phase: int) -> None:
        if members > 1:
            wait_for_cluster(space, phase)
        if gathers:
            multiply(weights, space, shard.rank, phase)
        if not scatters:
            cuda.syncthreads()

    @device_function
    def result(phase: int, row: int, column: int) -> Scalar:
        """A shard's columns are its units for the first gate, then for the second, and so on."""
        own = partials()[phase & 1 if alternates else 0]
        totals = cuda.local.array(4, float32)
        for term in unrolled(terms):
            totals[term % 4] = own[term, row, column] + totals[term % 4] if term >= 4 else own[term, row, column]
        for term in unrolled(1, min(terms, 4)):
            totals[0] += totals[term]
        return totals[0]

    return Product(shared, cluster.tiling.words, start, load_shard, post, arrive, wait, result, stop)
