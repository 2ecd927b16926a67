"""The scores where each key has its own decay, and the queries and keys as decayed to the chunk's ends.

`q[t] * D[t, j] * k[j]` is a matrix product only if the decay divides into a factor for t and one for j. Dividing it at
the chunk's start would overflow. So each pair is divided at a point between its two steps, where neither factor exceeds
1: at the middle of the smallest aligned block of steps that holds both. All pairs whose block has the same size make
one product, and there are six such *levels*.
"""

from typing import NamedTuple

from numpy import float32, int32

from ..._core.sequences import Sequences
from ..._cuda.language import Array, Kernel, SharedMemory, cuda, device_function, unrolled
from ..._cuda.language.matrix import QUADS
from ..._cuda.language.primitives import clear, exp, read_vector, shuffle, write_vector
from ..._cuda.tiles.accumulators import FRAGMENT, TILE, copy, fragment_column, fragment_row, zero
from ..._cuda.tiles.chunks import chunk_by_id
from ..._cuda.tiles.group import WARPS
from ..._cuda.tiles.indices import div32, divmod32, lane_id, warp_id
from ..._cuda.tiles.operands import tiles_of
from ..._cuda.tiles.registers import registers_of
from ..._cuda.tiles.steps import PATCH, own_patch, patches_of
from .plan import Variant
from .scores import Scoring, add_squares, finisher

LEVELS = 6
STEPS, KEYS = PATCH
_IN_THREAD, _IN_WARP = 2, 4  # the levels whose blocks lie there


class Decayed(NamedTuple):
    """Each is (batch, time, heads, keys)."""

    queries: Array  # from the chunk's start
    keys: Array  # to its end
    erase_keys: Array  # the keys from its start, for the delta rule


@device_function
def _take_level(scores: Array, sums: Array, level: int) -> None:
    """Takes the pairs whose steps first differ in that bit. Level -1 is the diagonal."""
    lane_bits = int32(fragment_row(0) ^ fragment_column(0, 0))
    for i in unrolled(FRAGMENT[0]):
        for j in unrolled(4):
            own_bits = (i ^ j // 2) * QUADS ^ j % 2
            taken = lane_bits == own_bits if level < 0 else lane_bits >> level == (own_bits >> level) ^ 1
            scores[i, j] = sums[i, j] if taken else scores[i, j]


@device_function
def _is_late(i: int, level: int) -> bool:
    """Whether step i of this thread's patch is in the second half of its block."""
    return (i if level < _IN_THREAD else own_patch()[0]) >> level & 1 == 1


@device_function
def _other_half(other: Array, decays: Array, of_warps: Array, i: int, level: int) -> None:
    """The decay over the half of step i's block that does not hold it, given that over each step's own half."""
    column = own_patch()[1]
    if level >= _IN_WARP:
        read_vector(other, of_warps, (warp_id() ^ 1 << level - _IN_WARP, column), KEYS)
    for key in unrolled(KEYS):
        if level < _IN_THREAD:
            other[key] = decays[i ^ 1 << level, key]
        elif level < _IN_WARP:
            other[key] = shuffle(decays[0, key], lane_id() ^ 2 << level)
        elif level > _IN_WARP:
            other[key] *= of_warps[warp_id() ^ 3, column + key]


def key_scores_kernel(settings: tuple[Variant, bool]) -> Kernel:
    variant, gates_aligned = settings
    tiles, registers = tiles_of(variant.tile_type), registers_of(variant.tile_type)
    delta, key_tiles, step_factors = variant.delta, variant.key_tiles, variant.step_factors
    patches, gate_patches = patches_of(variant.tile_type.aligned), patches_of(gates_aligned)
    shared = SharedMemory(per_warp=False)
    of_warps = shared.array((WARPS, TILE), float32)  # the decay over each warp's steps
    start, finish, free = finisher(variant, shared)
    operands = tiles.array(shared, 2, 2, over=free)  # levels take turns, so that each needs one barrier

    @device_function
    def multiply(scores: Array, rows: Array, level: int) -> None:
        """`rows` holds the patches of `Decayed`, so far decayed to the ends of this level's half blocks.

        An early step takes part as a key and a late one as a query, so one tile holds both. Under the delta rule, a
        second has the late steps' keys, which give the products above the diagonal.
        """
        first, column = own_patch()
        pair = operands()[level & 1]
        second = 1 if delta or level < 0 else 0
        piece = cuda.local.array(KEYS, float32)
        for which in unrolled(2):
            for i in unrolled(STEPS):
                late = which == 0 if level < 0 else _is_late(i, level)
                for key in unrolled(KEYS):
                    piece[key] = rows[2 * which, i, key] if late else rows[1, i, key]
                if which <= second:
                    registers.write_piece(pair[which], first + i, column, piece)
        registers.barrier()
        sums = cuda.local.array(FRAGMENT, float32)
        copy(sums, scores)
        tiles.mma(sums, pair[0], pair[second], transpose_right=True)
        _take_level(scores, sums, level)

    @device_function
    def double_blocks(rows: Array, decays: Array, level: int) -> None:
        """Decays each row over the other half of its block: a late query from its start, an early key to its end."""
        column = own_patch()[1]
        other = cuda.local.array(PATCH, float32)
        for i in unrolled(STEPS):
            if level < _IN_THREAD or i == 0:
                _other_half(other[i], decays, of_warps(), i, level)
        for i in unrolled(STEPS):
            late = _is_late(i, level)
            for key in unrolled(KEYS):
                decay = other[i if level < _IN_THREAD else 0, key]
                rows[0, i, key] *= decay if late else float32(1)
                rows[1, i, key] *= float32(1) if late else decay
                rows[2, i, key] *= decay if late else float32(1)
                decays[i, key] *= decay
        if level == _IN_WARP - 1 and lane_id() < 8:
            write_vector(of_warps(), (warp_id(), column), KEYS, decays)

    def chunk_key_scores(scoring: Scoring, g: Array, decayed: Decayed, sequences: Sequences) -> None:
        """A block owns a chunk of one head, and in each tile of keys, a thread owns 4 steps of 8 keys."""
        heads = g.shape[2]
        chunk_id, head = divmod32(cuda.blockIdx.x, heads)
        chunk = chunk_by_id(sequences, chunk_id, TILE)
        if chunk.steps == 0:
            return
        start(scoring, chunk_id, head)
        key_head = div32(head, div32(heads, scoring.q.shape[2]))
        first, column = own_patch()
        rows = cuda.local.array((3, STEPS, KEYS), float32)
        decays = cuda.local.array(PATCH, float32)
        scores = cuda.local.array(FRAGMENT, float32)
        undecayed = cuda.local.array(FRAGMENT, float32)
        squares = cuda.local.array((2, 2), float32)
        zero(scores)
        clear(squares, 4)

        for tile in range(key_tiles):
            left = tile * TILE + column
            patches.load(rows[0], scoring.q, chunk, first, key_head, left)
            patches.load(rows[1], scoring.k, chunk, first, key_head, left)
            gate_patches.load(decays, g, chunk, first, head, left)
            cuda.syncthreads()
            multiply(scores, rows, -1)
            if delta:
                for which in unrolled(2):
                    registers.read(undecayed, operands()[1, which], False)
                    add_squares(squares, which, undecayed)
            for i in unrolled(STEPS):
                for key in unrolled(KEYS):
                    decays[i, key] = exp(decays[i, key])
                    rows[0, i, key] *= decays[i, key]
                    rows[2, i, key] = rows[1, i, key] * decays[i, key]
            for level in unrolled(LEVELS):
                multiply(scores, rows, level)
                double_blocks(rows, decays, level)
            patches.store(decayed.queries, chunk, first, head, left, rows[0])
            patches.store(decayed.keys, chunk, first, head, left, rows[1])
            patches.store(decayed.erase_keys, chunk, first, head, left, rows[2])
            if first == 0:
                for key in unrolled(KEYS):
                    scoring.factors[chunk_id, step_factors + tile, head, column + key] = decays[0, key]
        finish(scoring, chunk, chunk_id, head, scores, squares)

    return Kernel(chunk_key_scores, shared, WARPS, min_blocks=2)
