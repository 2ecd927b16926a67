"""Divides time among blocks, where the sequences and heads alone cannot fill the card.

A first walk finds the state that each *segment* of a sequence makes from nothing. The kernel here turns those into the
state that each segment starts from, and a second walk then does the real work.
"""

from numpy import float32

from ..._core.sequences import Sequences
from ..._cuda.language import WARP, Array, Device, Kernel, cuda, unrolled
from ..._cuda.language.primitives import load_run, shuffle, store_run, unpack
from ..._cuda.tiles.accumulators import TILE, WARPS
from ..._cuda.tiles.chunks import first_chunk_id, whole_sequence
from ..._cuda.tiles.indices import ceil_div, div32, divmod32, lane_id, warp_id
from ..._cuda.tiles.lanes import WARP_LEVELS
from .factors import chunk_decay
from .plan import Variant

FEWEST = 4  # segments: the first walk costs about half as much as the second
MOST = 32
SHORTEST = 4  # chunks of a segment
_OWN = TILE // WARP


def span_of(device: Device, sequences: Sequences, batch: int, blocks: int) -> int | None:
    """The steps of a segment, given the `blocks` of whole sequences; None if dividing would not pay."""
    chunks = ceil_div(batch * sequences.time, sequences.seqs * TILE)
    segments = min(2 * device.multiprocessors // blocks, chunks // SHORTEST, MOST)
    return TILE * ceil_div(chunks, segments) if segments >= FEWEST else None


def segments_kernel(variant: Variant) -> Kernel:
    per_key, step_factors = variant.per_key, variant.step_factors

    def chunk_segments(
        segments: Array, starts: Array, start: Array, finish: Array,
        factors: Array, sequences: Sequences, span: int, back: bool,
    ) -> None:  # fmt: skip
        """A warp owns 64 values of one key of one head's state. States are (segments or seqs, values, heads, keys)."""
        _, size, heads, keys = segments.shape
        item, down = divmod32(cuda.blockIdx.x * WARPS + warp_id(), ceil_div(size, TILE))
        item, key = divmod32(item, keys)
        sequence, head = divmod32(item, heads)
        if sequence >= sequences.seqs:
            return
        chunks = ceil_div(whole_sequence(sequences, sequence).steps, TILE)
        first_id = first_chunk_id(sequences, sequence, TILE)
        first_segment = first_chunk_id(sequences, sequence, span)
        length = div32(span, TILE)
        count = div32(chunks + length - 1, length)
        value = down * TILE + lane_id() * _OWN
        left = size - value

        state = cuda.local.array(_OWN, float32)
        added = cuda.local.array(_OWN, float32)
        given = left if start.shape[0] else 0
        unpack(state, load_run(start, (sequence, value, head, key), axis=1, count=given, size=_OWN))
        for done in range(count):
            n = count - 1 - done if back else done
            index = first_segment + n, value, head, key
            unpack(added, load_run(segments, index, axis=1, count=left, size=_OWN))
            decay = float32(1)
            for chunk in range(n * length + lane_id(), min((n + 1) * length, chunks), WARP):
                own = factors[first_id + chunk, :, head]
                decay *= own[step_factors + key // TILE, key % TILE] if per_key else chunk_decay(own)
            for level in range(WARP_LEVELS):
                decay *= shuffle(decay, lane_id() ^ 1 << level)
            store_run(starts, index, state, axis=1, count=left, size=_OWN)
            for i in unrolled(_OWN):
                state[i] = decay * state[i] + added[i]
        wanted = left if finish.shape[0] else 0
        store_run(finish, (sequence, value, head, key), state, axis=1, count=wanted, size=_OWN)

    return Kernel(chunk_segments, max_warps=WARPS)
