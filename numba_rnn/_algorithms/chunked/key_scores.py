"""The scores where each key has its own decay, and the queries and keys as decayed to the chunk's ends.

`q[t] * D[t, j] * k[j]` is a matrix product only if the decay divides into a factor for t and one for j. Where the gates
are mild, `key_decays` has such factors for the whole chunk. Elsewhere they would overflow. There each pair is divided
at a point between its two steps, where neither factor exceeds 1: at the middle of the smallest aligned block of steps
that holds both. All pairs whose block has the same size make one product, and there are six such *levels*.

A chunk whose keys turn out to be alike is scored again, with what rounding the decayed rows loses; see `delta_steps`.
"""

from collections.abc import Callable
from typing import NamedTuple

from numpy import float32, int32, uint32

from ..._core.sequences import Sequences
from ..._cuda.language import Array, Kernel, SharedMemory, cuda, device_function, unrolled
from ..._cuda.language.matrix import KINDS, QUADS, pack, widen
from ..._cuda.language.primitives import clear, exp, exp2, prefetch, read_vector, reciprocal, shuffle, write_vector
from ..._cuda.tiles.accumulators import (
    FRAGMENT,
    TILE,
    copy,
    fragment_column,
    fragment_row,
    is_above_diagonal,
    zero,
)
from ..._cuda.tiles.chunks import Chunk, chunk_by_id
from ..._cuda.tiles.group import WARPS
from ..._cuda.tiles.indices import div32, divmod32, lane_id, warp_id
from ..._cuda.tiles.lanes import sum_over_lanes
from ..._cuda.tiles.operands import TileType, add_rest_of_tf32, tiles_of
from ..._cuda.tiles.registers import registers_of
from ..._cuda.tiles.steps import PATCH, own_patch, patches_of
from .key_decays import KEYS, LOGS, STEPS, key_decays
from .plan import Variant
from .scores import Scoring, finisher
from .segments import Undecayed

LEVELS = 6
_QUERIES, _KEYS, _ERASE_KEYS = range(3)  # a thread's patches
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


@device_function
def _add_squares(squares: Array, patch: Array) -> None:
    """To those of this lane's two rows of an accumulator. The same warp owns them in either layout."""
    quad = lane_id() // 4
    for i in unrolled(STEPS):
        total = float32(0)
        for key in unrolled(KEYS):
            total += patch[i, key] * patch[i, key]
        total = sum_over_lanes(total, 3)
        for half in unrolled(2):
            found = shuffle(total, (2 * half + quad // STEPS) * 8)
            squares[half] += found if quad % STEPS == i else float32(0)


def _products(tile_type: TileType, refines: bool) -> tuple[Callable[..., None], Callable[..., None]]:
    """Of the first two of four tiles. If they are `refined`, the other two hold what rounding those loses."""
    tiles, registers = tiles_of(tile_type), registers_of(tile_type)
    splits, kind = refines and tile_type.operand == "bfloat16", KINDS["bfloat16"]
    in_tf32 = refines and tile_type.operand == "tf32"

    @device_function
    def write(four: Array, which: int, i: int, piece: Array, refined: bool) -> None:
        first, column = own_patch()
        registers.write_piece(four[which], first + i, column, piece)
        if splits and refined:
            words = cuda.local.array(4, uint32)
            rest = cuda.local.array(KEYS, float32)
            pack(kind, words, piece, KEYS)
            widen(kind, rest, words, KEYS)
            for key in unrolled(KEYS):
                rest[key] = piece[key] - rest[key]
            registers.write_piece(four[2 + which], first + i, column, rest)

    @device_function
    def multiply(sums: Array, four: Array, left: int, right: int, refined: bool) -> None:
        tiles.mma(sums, four[left], four[right], transpose_right=True)
        if splits and refined:
            tiles.mma(sums, four[2 + left], four[right], transpose_right=True)
            tiles.mma(sums, four[left], four[2 + right], transpose_right=True)
        if in_tf32 and refined:
            add_rest_of_tf32(sums, four[left], four[right], True)

    return write, multiply


def key_scores_kernel(settings: tuple[Variant, bool]) -> Kernel:
    variant, gates_aligned = settings
    tiles, registers = tiles_of(variant.tile_type), registers_of(variant.tile_type)
    delta, key_tiles, step_factors = variant.delta, variant.key_tiles, variant.step_factors
    own_erase, erase_first, halves = variant.own_erase, variant.erase_first, variant.parts == 2
    refines = delta and variant.tile_type.operand != "float32"
    write, multiply = _products(variant.tile_type, refines)
    patches, gate_patches = patches_of(variant.tile_type.aligned), patches_of(gates_aligned)
    shared = SharedMemory(per_warp=False)
    of_warps = shared.array((WARPS, TILE), float32)  # the decay over each warp's steps
    centre = key_decays(shared).centre
    start, finish, free = finisher(variant, shared)
    operands = tiles.array(shared, 4, over=free)

    @device_function
    def multiply_level(scores: Array, rows: Array, level: int, refined: bool) -> None:
        """`rows` holds the patches of `Decayed`, so far decayed to the ends of this level's half blocks.

        An early step takes part as a key and a late one as a query, so one tile holds both. Under the delta rule, a
        second has the late steps' erase keys, which give the products above the diagonal. Levels take turns at two
        pairs of tiles, so that each needs one barrier, unless they are `refined`.
        """
        four = operands()[uint32(0 if refined else 2 * (level & 1)) :]
        second = 1 if delta or level < 0 else 0
        piece = cuda.local.array(KEYS, float32)
        if refined:
            cuda.syncthreads()
        for which in unrolled(2):
            for i in unrolled(STEPS):
                late = which == 0 if level < 0 else _is_late(i, level)
                for key in unrolled(KEYS):
                    piece[key] = rows[2 * which, i, key] if late else rows[_KEYS, i, key]
                if which <= second:
                    write(four, which, i, piece, refined)
        registers.barrier()
        sums = cuda.local.array(FRAGMENT, float32)
        copy(sums, scores)
        multiply(sums, four, 0, second, refined)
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
                rows[_QUERIES, i, key] *= decay if late else float32(1)
                rows[_KEYS, i, key] *= float32(1) if late else decay
                rows[_ERASE_KEYS, i, key] *= decay if late else float32(1)
                decays[i, key] *= decay
        if level == _IN_WARP - 1 and lane_id() < 8:
            write_vector(of_warps(), (warp_id(), column), KEYS, decays)

    @device_function
    def by_levels(scores: Array, rows: Array, decays: Array, refined: bool) -> None:
        """Turns the gates in `decays` into the whole chunk's decay."""
        multiply_level(scores, rows, -1, refined)
        for i in unrolled(STEPS):
            for key in unrolled(KEYS):
                decays[i, key] = exp(decays[i, key])
                rows[_QUERIES, i, key] *= decays[i, key]
                rows[_ERASE_KEYS, i, key] *= float32(1) if erase_first else decays[i, key]
        for level in unrolled(LEVELS):
            multiply_level(scores, rows, level, refined)
            double_blocks(rows, decays, level)

    @device_function
    def at_once(scores: Array, rows: Array, decays: Array, logs: Array, half: Array, refined: bool) -> None:
        """As `by_levels`, for a mild tile."""
        for key in unrolled(KEYS):
            for i in unrolled(STEPS + 1):
                logs[i, key] = exp2(logs[i, key])
            for i in unrolled(STEPS):
                rows[_QUERIES, i, key] *= logs[i + 1, key]
                rows[_KEYS, i, key] *= reciprocal(logs[i + 1, key])
                rows[_ERASE_KEYS, i, key] *= logs[i if erase_first else i + 1, key]
        sums = cuda.local.array(FRAGMENT, float32)
        for above in unrolled(2 if delta else 1):
            if above:
                cuda.syncthreads()
            for i in unrolled(STEPS):
                write(operands(), 0, i, rows[_ERASE_KEYS if above else _QUERIES, i], refined)
                if not above:
                    write(operands(), 1, i, rows[_KEYS, i], refined)
            registers.barrier()
            copy(sums, scores)
            multiply(sums, operands(), above, 1 - above, refined)
            for i in unrolled(FRAGMENT[0]):
                for j in unrolled(4):
                    scores[i, j] = sums[i, j] if is_above_diagonal(i, j) == (above == 1) else scores[i, j]
        for key in unrolled(KEYS):
            root = exp2(half[key])
            decays[0, key] = root * root
            for which in unrolled(3):
                for i in unrolled(STEPS):
                    rows[which, i, key] *= root

    @device_function
    def prefetch_chunk(given: Undecayed, chunk: Chunk, head: int, key_head: int) -> None:
        """Too few blocks share a multiprocessor to hide each other's loads, so each asks for all of its own at once."""
        step, half = divmod32(cuda.threadIdx.x, 2)
        time = chunk.origin + chunk.direction * step
        for tile in unrolled(key_tiles):
            column = tile * TILE + half * (TILE // 2)
            exists = (step < chunk.steps) & (column < given.q.shape[3])
            prefetch(given.g, (chunk.row, time, head, column), exists)
            prefetch(given.q, (chunk.row, time, key_head, column), exists)
            prefetch(given.k, (chunk.row, time, key_head, column), exists)
            prefetch(given.erase, (chunk.row, time, key_head, column), exists)

    def chunk_key_scores(scoring: Scoring, given: Undecayed, decayed: Decayed, sequences: Sequences) -> None:
        """A block owns a chunk of one head, and in each tile of keys, a thread owns 4 steps of 8 keys."""
        heads = given.g.shape[2]
        chunk_id, head = divmod32(cuda.blockIdx.x, heads)
        chunk = chunk_by_id(sequences, chunk_id, TILE)
        if chunk.steps == 0:
            return
        key_head = div32(head, div32(heads, scoring.q.shape[2]))
        prefetch_chunk(given, chunk, head, key_head)
        start(scoring, chunk_id, head)
        first, column = own_patch()
        rows = cuda.local.array((3, STEPS, KEYS), float32)
        decays = cuda.local.array(PATCH, float32)
        logs = cuda.local.array(LOGS, float32)
        half = cuda.local.array(KEYS, float32)
        scores = cuda.local.array(FRAGMENT, float32)
        squares = cuda.local.array((2, 2), float32)

        refined = False
        while True:
            zero(scores)
            clear(squares, 4)
            for tile in range(key_tiles):
                left = tile * TILE + column
                gate_patches.load(decays, given.g, chunk, first, head, left)
                patches.load(rows[_QUERIES], given.q, chunk, first, key_head, left)
                patches.load(rows[_KEYS], given.k, chunk, first, key_head, left)
                if own_erase:
                    patches.load(rows[_ERASE_KEYS], given.erase, chunk, first, key_head, left)
                else:
                    for i in unrolled(32):
                        rows[_ERASE_KEYS, i // KEYS, i % KEYS] = rows[_KEYS, i // KEYS, i % KEYS]
                is_mild = halves and centre(logs, half, decays)
                if delta and scoring.normalize:
                    _add_squares(squares[0], rows[_QUERIES])
                    _add_squares(squares[1], rows[_KEYS])
                if is_mild:
                    at_once(scores, rows, decays, logs, half, refined)
                else:
                    cuda.syncthreads()
                    by_levels(scores, rows, decays, refined)
                patches.store(decayed.queries, chunk, first, head, left, rows[_QUERIES])
                patches.store(decayed.keys, chunk, first, head, left, rows[_KEYS])
                patches.store(decayed.erase_keys, chunk, first, head, left, rows[_ERASE_KEYS])
                if first == 0:
                    for key in unrolled(KEYS):
                        scoring.factors[chunk_id, step_factors + tile, head, column + key] = decays[0, key]
            is_alike = finish(scoring, chunk, chunk_id, head, scores, squares, not refined)
            if refined or not (refines and is_alike):
                return
            cuda.syncthreads()
            refined = True

    return Kernel(chunk_key_scores, shared, WARPS, min_blocks=2)
