"""The forward kernel that splits the states over a block's warps; see `split_parts`."""

from numpy import float32, int32

from ...._core.numerics import LOG2_E
from ...._cuda.language import Array, Kernel, SharedMemory, cuda, unrolled
from ...._cuda.language.activations import sigmoid
from ...._cuda.language.primitives import clear, exp2, load, read_vector, store, unpack
from ...._cuda.tiles.indices import warp_id
from ..contract import Inputs
from .parts import Grid, Variant, first_checkpoint
from .split_parts import (
    MATRIX_SHAPE,
    OWN_STATES,
    QUARTER,
    STEPS_SHAPE,
    TILE,
    WARPS,
    add_shares,
    fetch_matrix,
    fetch_quarter,
    find_work,
    get_quarter,
    own_quarter,
    put_quarter,
    share_matrix,
    step_size,
    store_quarter,
)

MIN_BLOCKS = 4


def split_forward_kernel(variant: Variant) -> Kernel:
    states = variant.states
    through_softplus = variant.softplus
    gated = variant.gated

    shared = SharedMemory(per_warp=False)
    shared_dt, shared_drive = shared.array((2, *STEPS_SHAPE), float32).parts()
    shared_B, shared_C = shared.array((2, *MATRIX_SHAPE), float32).parts()
    shares = shared.array((WARPS, *STEPS_SHAPE), float32)

    def selective_scan_split_forward(
        grid: Grid, inputs: Inputs, entering: Array, leaving: Array, y: Array, checkpoints: Array
    ) -> None:
        """A block takes 32 channels of a chunk from their state in `entering` to that in `leaving`, and writes `y`."""
        work = find_work(grid, inputs)
        channel = work.strip.channel
        steps = work.strip.chunk.steps
        first_state = warp_id() * OWN_STATES
        checkpoint = first_checkpoint(grid, work.strip)

        h = cuda.local.array(OWN_STATES, float32)
        rate = cuda.local.array(OWN_STATES, float32)
        dt = cuda.local.array(QUARTER, float32)
        drive = cuda.local.array(QUARTER, float32)
        b = cuda.local.array(QUARTER, float32)
        c = cuda.local.array(QUARTER, float32)
        share = cuda.local.array(QUARTER, float32)
        out = cuda.local.array(QUARTER, float32)
        gate = cuda.local.array(QUARTER, float32)

        # Everything is fetched one tile ahead, so that memory and arithmetic overlap.
        next_u = fetch_quarter(inputs.u, work, 0)
        next_delta = fetch_quarter(inputs.delta, work, 0)
        next_B = fetch_matrix(inputs.B, work.group_B, work, 0)
        next_C = fetch_matrix(inputs.C, work.group_C, work, 0)
        for k in unrolled(OWN_STATES):
            valid = work.active & (first_state + k < states)
            rate[k] = load(inputs.A, (channel, first_state + k), valid) * float32(LOG2_E)
            h[k] = load(entering, (work.chunk_id, channel, first_state + k), valid)

        for step in range(0, steps, TILE):
            unpack(drive, next_u)
            unpack(dt, next_delta)
            share_matrix(shared_B(), next_B)
            share_matrix(shared_C(), next_C)
            for i in unrolled(QUARTER):
                dt[i] = step_size(dt[i] + work.bias, through_softplus, i, int32(steps - step - own_quarter()))
                out[i] = work.skip * drive[i]
                drive[i] *= dt[i]
            put_quarter(shared_dt(), own_quarter(), dt)
            put_quarter(shared_drive(), own_quarter(), drive)

            fetched_z = fetch_quarter(inputs.z, work, step)
            next_u = fetch_quarter(inputs.u, work, step + TILE)
            next_delta = fetch_quarter(inputs.delta, work, step + TILE)
            next_B = fetch_matrix(inputs.B, work.group_B, work, step + TILE)
            next_C = fetch_matrix(inputs.C, work.group_C, work, step + TILE)
            for k in unrolled(OWN_STATES):
                store(
                    checkpoints, (checkpoint, first_state + k, channel), h[k], work.active & (first_state + k < states)
                )
            checkpoint += 1
            cuda.syncthreads()

            for first in range(0, min(steps - step, TILE), QUARTER):
                get_quarter(dt, shared_dt(), first)
                get_quarter(drive, shared_drive(), first)
                clear(share, QUARTER)
                for k in unrolled(OWN_STATES):
                    read_vector(b, shared_B(), (first_state + k, first), QUARTER)
                    read_vector(c, shared_C(), (first_state + k, first), QUARTER)
                    for i in unrolled(QUARTER):
                        h[k] = exp2(dt[i] * rate[k]) * h[k] + drive[i] * b[i]
                        share[i] += c[i] * h[k]
                put_quarter(shares()[warp_id()], first, share)
            cuda.syncthreads()

            add_shares(out, shares())
            if gated:
                unpack(gate, fetched_z)
                for i in unrolled(QUARTER):
                    out[i] *= gate[i] * sigmoid(gate[i])
            store_quarter(y, work, step, out)

        for k in unrolled(OWN_STATES):
            store(leaving, (work.chunk_id, channel, first_state + k), h[k], work.active & (first_state + k < states))

    return Kernel(selective_scan_split_forward, shared, WARPS, MIN_BLOCKS)
