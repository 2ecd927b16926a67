"""For kernels in which a thread walks one slot of one sequence, and a block is one warp."""

from ...._core.sequences import Sequences
from ...._cuda.language import WARP, Array, cuda, device_function
from ...._cuda.tiles.chunks import Chunk, whole_sequence
from ...._cuda.tiles.indices import ceil_div, divmod32

STEPS = 8  # that a thread loads at once


def blocks_of_slots(s: Array, sequences: Sequences) -> int:
    return sequences.seqs * s.shape[2] * -(-s.shape[3] // WARP)


@device_function
def own_slot(s: Array, sequences: Sequences) -> tuple[Chunk, int, int]:
    """This thread's sequence, head and slot. The slot may lie beyond the last."""
    block, part = divmod32(cuda.blockIdx.x, ceil_div(s.shape[3], WARP))
    sequence, head = divmod32(block, s.shape[2])
    return whole_sequence(sequences, sequence), head, part * WARP + cuda.threadIdx.x
