"""The weights of each chunk as decayed to its end, where each row of the state has a log decay of its own."""

from numpy import float32

from ...._core.sequences import Sequences
from ...._cuda.language import WARP, Array, Kernel, cuda, unrolled
from ...._cuda.language.primitives import exp, store
from ...._cuda.tiles.accumulators import TILE
from ...._cuda.tiles.chunks import backwards, chunk_by_id
from ...._cuda.tiles.indices import ceil_div, divmod32
from ...._cuda.tiles.steps import runs_of

WARPS = TILE // WARP
RUN = 32


def weights_kernel(_: None) -> Kernel:
    steps = runs_of(RUN)

    def chunk_weights(weights: Array, g: Array, decayed: Array, decays: Array, sequences: Sequences) -> None:
        """A thread owns one row of the state in one chunk. It also writes the whole chunk's decay."""
        _, _, heads, rows = weights.shape
        block, down = divmod32(cuda.blockIdx.x, ceil_div(rows, TILE))
        chunk_id, head = divmod32(block, heads)
        row = down * TILE + cuda.threadIdx.x
        chunk = backwards(chunk_by_id(sequences, chunk_id, TILE))

        values = cuda.local.array(RUN, float32)
        gates = cuda.local.array(RUN, float32)
        decay = float32(1)
        for first in range(0, chunk.steps, RUN):
            steps.load(values, weights, chunk, first, head, row)
            steps.load(gates, g, chunk, first, head, row)
            for i in unrolled(RUN):
                values[i] *= decay
                decay *= exp(gates[i])
            steps.store(decayed, chunk, first, head, row, values)
        store(decays, (chunk_id, head, row), decay, row < rows)

    return Kernel(chunk_weights, max_warps=WARPS)
