"""Adds up each chunk's sums of paths, which `plan` names, into the gradients of the log decay and of beta.

d_g[t]    = within[t] + sum over t' >= t of entering[t'] + sum over j < t of WRITE[j] * leaving[j] + decay * passing
d_beta[t] = within[t] + D[end, t] * leaving[t]
"""

from numpy import float32

from ..._core.sequences import Sequences
from ..._cuda.language import WARP, Array, Kernel, cuda, unrolled
from ..._cuda.language.primitives import clear, exp2, shuffle, store
from ..._cuda.tiles.accumulators import TILE
from ..._cuda.tiles.chunks import chunk_by_id
from ..._cuda.tiles.group import WARPS
from ..._cuda.tiles.indices import divmod32, lane_id, warp_id
from ..._cuda.tiles.lanes import WARP_LEVELS, sum_before_lane, sum_over_lanes
from .factors import STEPS, chunk_decay
from .plan import (
    D_BETA_WITHIN,
    D_GATE_WITHIN,
    ENTERING,
    HIGH,
    KEY_SCALE,
    LEAVING,
    LOW,
    PASSING,
    SUMS_A_TILE,
    WRITE,
    Variant,
)


def gate_gradients_kernel(variant: Variant) -> Kernel:
    key_tiles, delta, per_key = variant.key_tiles, variant.delta, variant.per_key

    def chunk_gate_gradients(
        all_sums: Array, all_factors: Array, d_g: Array, d_strength: Array, sequences: Sequences
    ) -> None:
        """A warp owns a chunk of one head, and a lane two adjacent steps."""
        chunk_id, head = divmod32(cuda.blockIdx.x * WARPS + warp_id(), all_sums.shape[2])
        if chunk_id >= all_sums.shape[0]:
            return
        chunk = chunk_by_id(sequences, chunk_id, TILE)
        if chunk.steps == 0:
            return
        sums, factors = all_sums[chunk_id, :, head], all_factors[chunk_id, :, head]
        lane = lane_id()
        first = lane * STEPS
        paths = cuda.local.array((2, STEPS), float32)
        entering, leaving = paths[0], paths[1]
        clear(paths, 4)
        passing = float32(0)
        for tile in unrolled(key_tiles):
            for i in unrolled(STEPS):
                leaving[i] += sums[tile * SUMS_A_TILE + LEAVING, first + i]
                if not per_key:
                    entering[i] += sums[tile * SUMS_A_TILE + ENTERING, first + i]
                    passing += sums[tile * SUMS_A_TILE + PASSING, first + i]

        for i in unrolled(STEPS):
            t = first + i
            to_end = exp2((factors[HIGH, TILE - 1] - factors[HIGH, t]) + (factors[LOW, TILE - 1] - factors[LOW, t]))
            total = sums[D_BETA_WITHIN, t] + leaving[i] * to_end * (factors[KEY_SCALE, t] if delta else float32(1))
            store(d_strength, (chunk.row, chunk.origin + chunk.direction * t, head), total, t < chunk.steps)
            leaving[i] *= factors[WRITE, t]
        if per_key:
            return

        earlier = sum_over_lanes(passing, WARP_LEVELS) * chunk_decay(factors) + sum_before_lane(leaving[0] + leaving[1])
        mirror = WARP - 1 - lane
        later = shuffle(sum_before_lane(shuffle(entering[0] + entering[1], mirror)), mirror)
        for i in unrolled(STEPS):
            t = first + i
            nearby = entering[1] + (leaving[0] if i else entering[0])
            total = sums[D_GATE_WITHIN, t] + earlier + nearby + later
            store(d_g, (chunk.row, chunk.origin + chunk.direction * t, head), total, t < chunk.steps)

    return Kernel(chunk_gate_gradients, max_warps=WARPS)
