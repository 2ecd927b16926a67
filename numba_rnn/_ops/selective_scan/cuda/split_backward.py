"""The backward kernel that splits the states over a block's warps; see `split_parts`.

For each tile, last to first, it runs the states from the checkpoint to the start of each quarter. Then, for each
quarter, it runs them again and their adjoints back. The gradients of B and C are sums over lanes. Each eight adjacent
lanes start at another of the four states, and hand their running sums on; the eight then add theirs up. Adjacent lanes
share a state because shared memory, which limits this kernel, then serves B and C twice as fast.
"""

from numpy import float32, int32

from ...._core.numerics import LN_2, LOG2_E
from ...._cuda.language import WARP, Array, Kernel, Scalar, SharedMemory, cuda, device_function, unrolled
from ...._cuda.language.activations import sigmoid, silu_slope, softplus_slope
from ...._cuda.language.primitives import (
    clear,
    exp2,
    load,
    prefetch,
    read_vector,
    shuffle,
    store,
    store_run,
    unpack,
    write_vector,
)
from ...._cuda.tiles.indices import lane_id, warp_id
from ...._cuda.tiles.lanes import halve_over_lanes
from ..contract import Inputs
from .parts import Grid, Variant, first_checkpoint
from .split_parts import (
    MATRIX_SHAPE,
    OWN_STATES,
    QUARTER,
    STEPS_SHAPE,
    TILE,
    WARPS,
    Work,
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

MIN_BLOCKS = 3
SHARED_BYTES = 150 * 1024  # of a card that holds two blocks on a multiprocessor
_BOTH = 2 * QUARTER


@device_function
def state_in_turn(turn: int) -> int:
    return warp_id() * OWN_STATES + ((turn + (cuda.threadIdx.x >> 3)) & (OWN_STATES - 1))


@device_function
def prefetch_tile(inputs: Inputs, d_y: Array, work: Work, step: int) -> None:
    """Warms the L2 cache, since no registers are left to hold a tile. A lane asks for one step."""
    chunk = work.strip.chunk
    position = chunk.origin + chunk.direction * (step + lane_id())
    index = chunk.row, position, min(work.strip.channel - lane_id() + (warp_id() & 1) * 16, work.strip.channel_end - 1)
    if step >= 0 and warp_id() < 2:
        prefetch(inputs.u, index, True)
        prefetch(inputs.delta, index, True)
        prefetch(inputs.B, (chunk.row, position, work.group_B, 0), warp_id() == 0)
    elif step >= 0:
        prefetch(inputs.z, index, True)
        prefetch(d_y, index, True)
        prefetch(inputs.C, (chunk.row, position, work.group_C, 0), warp_id() == 2)


@device_function
def store_matrix_sums(partials: Array, work: Work, step: int, d_bc: Array) -> None:
    """Sums a quarter's gradients of B, and then of C, over eight lanes, into `partials[B or C, block, row, time]`."""
    halve_over_lanes(d_bc, 8, 4)
    halve_over_lanes(d_bc, 4, 2)
    halve_over_lanes(d_bc, 2, 1)
    chunk = work.strip.chunk
    state = state_in_turn(OWN_STATES - 1)
    step += lane_id() % 4 * 2
    index = lane_id() // 4 % 2, work.block, chunk.row, chunk.origin + chunk.direction * step, state
    count = chunk.steps - step if state < partials.shape[4] else 0
    store_run(partials, index, d_bc, axis=3, count=count, size=2, direction=chunk.direction)


def split_backward_kernel(variant: Variant) -> Kernel:
    states = variant.states
    through_softplus = variant.softplus
    gated = variant.gated

    shared = SharedMemory(per_warp=False)
    shared_dt, shared_drive, shared_d_out = shared.array((3, *STEPS_SHAPE), float32).parts()
    shared_B, shared_C = shared.array((2, *MATRIX_SHAPE), float32).parts()
    shares_of_d_dt, shares_of_d_drive, shares_of_out = shared.array((3, WARPS, *STEPS_SHAPE), float32).parts()
    starts = shared.array((WARPS, WARPS * WARP, OWN_STATES), float32)  # each thread's states before each quarter

    @device_function
    def find_starts(h: Array, rate: Array, last: int) -> None:
        dt = cuda.local.array(QUARTER, float32)
        drive = cuda.local.array(QUARTER, float32)
        b = cuda.local.array(QUARTER, float32)
        write_vector(starts(), (0, cuda.threadIdx.x, 0), OWN_STATES, h)
        for first in range(0, last, QUARTER):
            get_quarter(dt, shared_dt(), first)
            get_quarter(drive, shared_drive(), first)
            for k in unrolled(OWN_STATES):
                read_vector(b, shared_B(), (state_in_turn(k), first), QUARTER)
                for i in unrolled(QUARTER):
                    h[k] = exp2(dt[i] * rate[k]) * h[k] + drive[i] * b[i]
            write_vector(starts(), (first // QUARTER + 1, cuda.threadIdx.x, 0), OWN_STATES, h)

    @device_function
    def run_quarter(d_h: Array, d_rate: Array, d_bc: Array, rate: Array, first: int) -> None:
        """Takes the adjoints `d_h` back through a quarter, and leaves this warp's shares in shared memory."""
        start = cuda.local.array(OWN_STATES, float32)
        dt = cuda.local.array(QUARTER, float32)
        drive = cuda.local.array(QUARTER, float32)
        d_out = cuda.local.array(QUARTER, float32)
        b = cuda.local.array(QUARTER, float32)
        c = cuda.local.array(QUARTER, float32)
        decay = cuda.local.array(QUARTER, float32)
        before = cuda.local.array(QUARTER, float32)
        out = cuda.local.array(QUARTER, float32)
        d_dt = cuda.local.array(QUARTER, float32)
        d_drive = cuda.local.array(QUARTER, float32)
        d_b, d_c = d_bc, d_bc[QUARTER:]
        giver = cuda.threadIdx.x + 8

        read_vector(start, starts(), (first // QUARTER, cuda.threadIdx.x, 0), OWN_STATES)
        get_quarter(dt, shared_dt(), first)
        get_quarter(drive, shared_drive(), first)
        get_quarter(d_out, shared_d_out(), first)
        clear(out, QUARTER)
        clear(d_dt, QUARTER)
        clear(d_drive, QUARTER)
        for k in unrolled(OWN_STATES):
            read_vector(b, shared_B(), (state_in_turn(k), first), QUARTER)
            read_vector(c, shared_C(), (state_in_turn(k), first), QUARTER)
            h = start[k]
            for i in unrolled(QUARTER):
                decay[i] = exp2(dt[i] * rate[k])
                before[i] = decay[i] * h
                h = before[i] + drive[i] * b[i]
                out[i] += c[i] * h
                d_c[i] = (shuffle(d_c[i], giver) if k else float32(0)) + d_out[i] * h
            for i in unrolled(QUARTER - 1, -1, -1):
                d_h[k] += d_out[i] * c[i]
                d_b[i] = (shuffle(d_b[i], giver) if k else float32(0)) + d_h[k] * drive[i]
                d_drive[i] += d_h[k] * b[i]
                d_exponent = d_h[k] * before[i]
                d_dt[i] += d_exponent * rate[k]
                d_rate[k] += d_exponent * dt[i]
                d_h[k] *= decay[i]

        put_quarter(shares_of_d_dt()[warp_id()], first, d_dt)
        put_quarter(shares_of_d_drive()[warp_id()], first, d_drive)
        if gated:
            put_quarter(shares_of_out()[warp_id()], first, out)

    @device_function
    def store_channel_sum(partials: Array, work: Work, column: int, value: Scalar) -> None:
        cuda.syncthreads()
        starts()[0, cuda.threadIdx.x, 0] = value
        cuda.syncthreads()
        total = float32(0)
        for warp in range(WARPS):
            total += starts()[0, warp * WARP + lane_id(), 0]
        store(partials, (0, work.chunk_id, work.strip.channel, column), total, work.active & (warp_id() == 0))

    def selective_scan_split_backward(
        grid: Grid,
        inputs: Inputs,
        entering: Array,
        leaving: Array,
        d_y: Array,
        checkpoints: Array,
        gradients: tuple[Array, Array, Array],
        step_partials: Array,
        channel_partials: Array,
    ) -> None:
        """A block takes the adjoint of 32 channels of a chunk from `entering` to `leaving`.

        It writes the gradients of u, delta and z whole, and its share of the others for `totals_kernel` to add up.
        """
        d_u, d_delta, d_z = gradients
        work = find_work(grid, inputs)
        channel = work.strip.channel
        steps = work.strip.chunk.steps
        checkpoint_base = first_checkpoint(grid, work.strip)

        rate = cuda.local.array(OWN_STATES, float32)
        h = cuda.local.array(OWN_STATES, float32)
        d_h = cuda.local.array(OWN_STATES, float32)
        d_rate = cuda.local.array(OWN_STATES, float32)
        u = cuda.local.array(QUARTER, float32)
        dt = cuda.local.array(QUARTER, float32)
        drive = cuda.local.array(QUARTER, float32)
        d_out = cuda.local.array(QUARTER, float32)
        gate_slope = cuda.local.array(QUARTER, float32)
        dt_slope = cuda.local.array(QUARTER, float32)
        out = cuda.local.array(QUARTER, float32)
        d_dt = cuda.local.array(QUARTER, float32)
        d_drive = cuda.local.array(QUARTER, float32)
        d_bc = cuda.local.array(_BOTH, float32)
        d_skip = float32(0)
        d_bias = float32(0)
        for k in unrolled(OWN_STATES):
            valid = work.active & (state_in_turn(k) < states)
            rate[k] = load(inputs.A, (channel, state_in_turn(k)), valid) * float32(LOG2_E)
            d_h[k] = load(entering, (work.chunk_id, channel, state_in_turn(k)), valid)
            d_rate[k] = 0

        for step in range((steps - 1) & -TILE, -1, -TILE):
            own_steps = int32(steps - step - own_quarter())
            fetched_u = fetch_quarter(inputs.u, work, step)
            fetched_delta = fetch_quarter(inputs.delta, work, step)
            fetched_d_y = fetch_quarter(d_y, work, step)
            fetched_z = fetch_quarter(inputs.z, work, step)
            fetched_B = fetch_matrix(inputs.B, work.group_B, work, step)
            fetched_C = fetch_matrix(inputs.C, work.group_C, work, step)
            checkpoint = checkpoint_base + step // TILE
            for k in unrolled(OWN_STATES):
                valid = work.active & (state_in_turn(k) < states)
                h[k] = load(checkpoints, (checkpoint, state_in_turn(k), channel), valid)
            valid = work.active & (state_in_turn(0) < states) & (step > 0)
            prefetch(checkpoints, (checkpoint - 1, state_in_turn(0), channel), valid)
            prefetch_tile(inputs, d_y, work, step - TILE)

            unpack(u, fetched_u)
            unpack(dt, fetched_delta)
            unpack(d_out, fetched_d_y)
            unpack(gate_slope, fetched_z)
            for i in unrolled(QUARTER):
                if gated:
                    gate = gate_slope[i]
                    gate_slope[i] = d_out[i] * silu_slope(gate)
                    d_out[i] *= gate * sigmoid(gate)
                dt_slope[i] = softplus_slope(dt[i] + work.bias) if through_softplus else float32(1)
                dt[i] = step_size(dt[i] + work.bias, through_softplus, i, own_steps)
                drive[i] = dt[i] * u[i]
                d_skip += d_out[i] * u[i]
            put_quarter(shared_dt(), own_quarter(), dt)
            put_quarter(shared_drive(), own_quarter(), drive)
            put_quarter(shared_d_out(), own_quarter(), d_out)
            share_matrix(shared_B(), fetched_B)
            share_matrix(shared_C(), fetched_C)
            cuda.syncthreads()

            last = (min(steps - step, TILE) - 1) & -QUARTER
            find_starts(h, rate, last)
            for first in range(last, -1, -QUARTER):
                run_quarter(d_h, d_rate, d_bc, rate, first)
                store_matrix_sums(step_partials, work, step + first, d_bc)
            fetched_u = fetch_quarter(inputs.u, work, step)  # again, since registers ran short
            cuda.syncthreads()

            clear(d_dt, QUARTER)
            clear(d_drive, QUARTER)
            add_shares(d_dt, shares_of_d_dt())
            add_shares(d_drive, shares_of_d_drive())
            unpack(u, fetched_u)
            get_quarter(dt, shared_dt(), own_quarter())
            get_quarter(d_out, shared_d_out(), own_quarter())
            for i in unrolled(QUARTER):
                d_dt[i] = (d_dt[i] * float32(LN_2) + d_drive[i] * u[i]) * dt_slope[i]
                d_bias += d_dt[i] if i < own_steps else float32(0)
                d_drive[i] = d_drive[i] * dt[i] + d_out[i] * work.skip
                out[i] = work.skip * u[i]
            store_quarter(d_u, work, step, d_drive)
            store_quarter(d_delta, work, step, d_dt)
            if gated:
                add_shares(out, shares_of_out())
                for i in unrolled(QUARTER):
                    out[i] *= gate_slope[i]
                store_quarter(d_z, work, step, out)

        for k in unrolled(OWN_STATES):
            valid = work.active & (state_in_turn(k) < states)
            store(leaving, (work.chunk_id, channel, state_in_turn(k)), d_h[k], valid)
            store(channel_partials, (0, work.chunk_id, channel, state_in_turn(k)), d_rate[k], valid)
        store_channel_sum(channel_partials, work, states, d_skip)
        store_channel_sum(channel_partials, work, states + 1, d_bias)

    return Kernel(selective_scan_split_backward, shared, WARPS, MIN_BLOCKS)
