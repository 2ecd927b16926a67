"""For kernels in which a thread walks one slot of one sequence, and a block is one warp."""

from ...._core.sequences import Sequences
from ...._cuda.language import WARP, Array, cuda, device_function
from ...._cuda.tiles.chunks import Chunk, quotient, whole_sequence

STEPS = 8  # that a thread loads at once


def blocks_of_slots(s: Array, sequences: Sequences) -> int:
    return sequences.seqs * s.shape[2] * -(-s.shape[3] // WARP)


@device_function
def own_slot(s: Array, sequences: Sequences) -> tuple[Chunk, int, int, int]:
    """This thread's sequence, head and slot, and a count that is positive if there is such a slot."""
    across = (s.shape[3] + WARP - 1) // WARP
    both = quotient(cuda.blockIdx.x, across)
    sequence, slot = quotient(both, s.shape[2]), (cuda.blockIdx.x - both * across) * WARP + cuda.threadIdx.x
    return whole_sequence(sequences, sequence), both - sequence * s.shape[2], slot, s.shape[3] - slot
