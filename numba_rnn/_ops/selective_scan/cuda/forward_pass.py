"""The forward kernel. It is bound by the exponential unit: one exponential and four multiplies a state and step."""

from ...._core.numerics import LOG2_E
from ...._cuda.language import Array, Kernel, SharedMemory, cuda
from ...._cuda.language.activations import sigmoid
from ...._cuda.language.primitives import exp2, load, store
from ...._cuda.tiles.indices import lane_id, warp_in_grid
from ...._cuda.tiles.strips import SWAP_SHAPE, TILE, fetch_tile, unpack_tile, write_tile
from ..contract import CHECKPOINT_STEPS, Inputs
from .parts import (
    ABREAST,
    RING_SHAPE,
    Grid,
    Variant,
    fetch_ring,
    find_work,
    first_checkpoint,
    group_of,
    make_step_sizes,
    read_state,
    share_ring,
    start_table,
    write_states,
)

TABLE_KINDS = 2


def forward_kernel(variant: Variant) -> Kernel:
    states = variant.states
    ring = variant.ring
    through_softplus = variant.softplus
    gated = variant.gated
    real, scalar = variant.scalars
    twice = variant.twice
    padded_states = variant.padded_states
    abreast = min(ring, ABREAST)
    constant_B, constant_C = variant.constant
    u_time_last, delta_time_last, z_time_last, _ = variant.time_last

    shared = SharedMemory()
    shared_table = shared.array(variant.resident_shape(TABLE_KINDS), scalar)
    shared_B = shared.array(RING_SHAPE, scalar)
    shared_C = shared.array(RING_SHAPE, scalar)
    shared_swap = shared.array(SWAP_SHAPE, real)

    def selective_scan_forward(
        grid: Grid, spilled: Array, inputs: Inputs, entering: Array, leaving: Array, y: Array, checkpoints: Array
    ) -> None:
        """A block is one warp. It takes a chunk from its state in `entering` to that in `leaving`, and writes `y`."""
        u, delta, A, B, C, D, z, delta_bias, _ = inputs
        chunk_id, _block, strip = find_work(grid)
        lane = lane_id()
        channel = strip.channel
        active = strip.channel < strip.channel_end
        group_B = group_of(B, strip, u.shape[2])
        group_C = group_of(C, strip, u.shape[2])
        skip = real(load(D, (channel,), active))
        bias = real(load(delta_bias, (channel,), active))
        checkpoint = first_checkpoint(grid, strip)

        table = shared_table(0) if spilled is None else spilled[warp_in_grid()]
        ring_B = shared_B(0)
        ring_C = shared_C(0)
        swap = shared_swap(0)
        rates, hs = table[0], table[1]
        dt = cuda.local.array(TILE, real)
        drive = cuda.local.array(TILE, real)
        out = cuda.local.array(TILE, real)
        gate = cuda.local.array(TILE, real)
        b = cuda.local.array(TILE, scalar)
        c = cuda.local.array(TILE, scalar)
        h = cuda.local.array(abreast, scalar)

        # Everything is fetched one round ahead, so that memory and arithmetic overlap.
        next_u = fetch_tile(u, strip, 0, u_time_last)
        next_delta = fetch_tile(delta, strip, 0, delta_time_last)
        next_B = fetch_ring(B, group_B, strip, 0, 0, constant_B)
        next_C = fetch_ring(C, group_C, strip, 0, 0, constant_C)
        start_table(rates, hs, A, entering, chunk_id, strip, 0, ring, real(LOG2_E))

        for step in range(0, strip.chunk.steps, TILE):
            unpack_tile(drive, next_u, u_time_last, swap)
            unpack_tile(dt, next_delta, delta_time_last, swap)
            make_step_sizes(dt, bias, through_softplus, strip, step)
            for i in range(TILE):
                out[i] = skip * drive[i]
                drive[i] *= dt[i]
            if checkpoints is not None and step % CHECKPOINT_STEPS == 0:
                for state in range(states):
                    store(checkpoints, (checkpoint, state, channel), hs[state, lane], active)
                checkpoint += 1

            for first in range(0, padded_states, ring):
                share_ring(ring_B, next_B)
                share_ring(ring_C, next_C)
                if first + ring >= states:
                    next_u = fetch_tile(u, strip, step + TILE, u_time_last)
                    next_delta = fetch_tile(delta, strip, step + TILE, delta_time_last)
                    fetched_z = fetch_tile(z, strip, step, z_time_last)
                next_step, next_first = (step, first + ring) if first + ring < states else (step + TILE, 0)
                next_B = fetch_ring(B, group_B, strip, next_step, next_first, constant_B)
                next_C = fetch_ring(C, group_C, strip, next_step, next_first, constant_C)
                for turn in range(0, ring, abreast):
                    state = first + turn
                    for k in range(abreast):
                        h[k] = hs[state + k, lane]
                        rate = rates[state + k, lane]
                        read_state(b, ring_B, B, strip, first, turn + k, constant_B)
                        read_state(c, ring_C, C, strip, first, turn + k, constant_C)
                        for i in range(TILE):
                            h[k] = exp2(dt[i] * rate) * h[k] + drive[i] * b[i]
                            out[i] += twice * (c[i] * h[k]).real
                    for k in range(abreast):
                        hs[state + k, lane] = h[k]

            if gated:
                unpack_tile(gate, fetched_z, z_time_last, swap)
                for i in range(TILE):
                    out[i] *= gate[i] * sigmoid(gate[i])
            write_tile(y, strip, step, out, u_time_last, swap)

        write_states(leaving, chunk_id, strip, hs, 0, ring, states)

    return Kernel(selective_scan_forward, shared, max_warps=1, min_blocks=8)
