"""The backward kernel: for each tile, last to first, it recomputes the states and runs their adjoints back.

The gradients of B and C are sums over channels, that is over lanes. To take them without atomics the lanes start
each ring at different states, and between turns hand their running sums to the lane that takes that state next.
After a full ring every sum has visited 16 lanes, for one shuffle each; the block adds up what is left.
"""

from ...._core.numerics import LN_2, LOG2_E
from ...._cuda.language import WARP, Array, Kernel, Scalar, SharedMemory, cuda, device_function
from ...._cuda.language.activations import sigmoid
from ...._cuda.language.primitives import (
    conjugate,
    exp2,
    load,
    load_run,
    prefetch,
    read_vector,
    shuffle,
    store,
    store_run,
    unpack,
)
from ...._cuda.tiles.indices import lane_id, warp_id, warp_in_grid
from ...._cuda.tiles.strips import SWAP_SHAPE, TILE, Strip, fetch_tile, prefetch_tile, unpack_tile, write_tile
from ..contract import CHECKPOINT_STEPS, Inputs
from .parts import (
    RING_SHAPE,
    Grid,
    Variant,
    advance_ring,
    clear_past_end,
    fetch_ring,
    find_work,
    first_checkpoint,
    group_of,
    make_step_sizes,
    prefetch_matrix,
    read_state,
    share_ring,
    start_table,
    state_at,
    write_states,
)

MAX_WARPS = 4
RATE, STATE, ADJOINT, D_A, D_B, D_C = range(6)  # what the table holds of each state
U, SOFTPLUS_SLOPE, GATE_SLOPE = range(3)  # what is parked of each step
_QUAD = 4  # states that a thread adds up across the block at a time


def summed_kinds(variant: Variant) -> int:
    """How many (channels, states) gradients a lane sums over time: of A, and of B and C if either is constant."""
    return 3 if any(variant.constant) else 1


def table_kinds(variant: Variant) -> int:
    return D_A + summed_kinds(variant)


def backward_kernel(variant: Variant) -> Kernel:
    states = variant.states
    ring = variant.ring
    through_softplus = variant.softplus
    gated = variant.gated
    real, scalar = variant.scalars
    twice = variant.twice
    sums = summed_kinds(variant)
    constant_B, constant_C = variant.constant
    u_time_last, delta_time_last, z_time_last, d_y_time_last = variant.time_last
    quads = ring // _QUAD
    copies = WARP // ring  # adjacent lanes that are at the same state

    shared = SharedMemory()
    shared_table = shared.array(variant.resident_shape(table_kinds(variant)), scalar)
    shared_B = shared.array(RING_SHAPE, scalar)
    shared_C = shared.array(RING_SHAPE, scalar)
    shared_swap = shared.array(SWAP_SHAPE, real)
    shared_parked = shared.array((3, TILE, WARP), real)  # values that wait out the rings, to spare registers
    shared_sums = shared.array((2, TILE, WARP), scalar)

    @device_function
    def add_up_block(partials: Array, block: int, strip: Strip, step: int, first: int, d_b: Array, d_c: Array) -> None:
        """Sums a finished ring over the block, into `partials[B or C, block, row, time, state]`."""
        lane = lane_id()
        chunk = strip.chunk
        mine = shared_sums(warp_id())
        column = lane % copies * ring + state_at(ring - 1, lane // copies, ring)
        cuda.syncthreads()
        for i in range(TILE):
            mine[0, i, column], mine[1, i, column] = d_b[i], d_c[i]
        cuda.syncthreads()

        total = cuda.local.array(_QUAD, scalar)
        part = cuda.local.array(_QUAD, scalar)
        for item in range(cuda.threadIdx.x, 2 * TILE * quads, cuda.blockDim.x):
            offset = item % quads * _QUAD
            i = item // quads % TILE
            which = item // (quads * TILE)
            for k in range(_QUAD):
                total[k] = 0
            for warp in range(MAX_WARPS):
                if warp * WARP < cuda.blockDim.x:
                    for copy in range(copies):
                        read_vector(part, shared_sums(warp), (which, i, copy * ring + offset), _QUAD)
                        for k in range(_QUAD):
                            total[k] += part[k]
            index = (which, block, chunk.row, chunk.origin + chunk.direction * (step + i), first + offset)
            store_run(
                partials,
                index,
                total,
                axis=4,
                count=states - first - offset if step + i < chunk.steps else 0,
                size=_QUAD,
            )

    @device_function
    def recover_states(
        hs: Array,
        rates: Array,
        inputs: Inputs,
        checkpoints: Array,
        checkpoint: int,
        strip: Strip,
        step: int,
        group: int,
        bias: Scalar,
    ) -> None:
        """Sets `hs` to the states before `step`: a checkpoint, advanced by a tile if `step` is not on one."""
        lane = lane_id()
        warp = warp_id()
        active = strip.channel < strip.channel_end
        skew = lane // copies
        between = step % CHECKPOINT_STEPS > 0
        dt = cuda.local.array(TILE, real)
        drive = cuda.local.array(TILE, real)
        saved = cuda.local.array(ring, scalar)
        next_saved = load_run(
            checkpoints, (checkpoint, 0, strip.channel), axis=1, count=states if active else 0, size=ring
        )
        if between:
            fetched_u = fetch_tile(inputs.u, strip, step - TILE, u_time_last)
            fetched_delta = fetch_tile(inputs.delta, strip, step - TILE, delta_time_last)
            next_B = fetch_ring(inputs.B, group, strip, step - TILE, 0, constant_B)
            unpack_tile(drive, fetched_u, u_time_last, shared_swap(warp))
            unpack_tile(dt, fetched_delta, delta_time_last, shared_swap(warp))
            make_step_sizes(dt, bias, through_softplus, strip, step - TILE)
            for i in range(TILE):
                drive[i] *= dt[i]

        for first in range(0, states, ring):
            unpack(saved, next_saved)
            for turn in range(ring):
                hs[first + state_at(turn, -skew, ring), lane] = saved[turn]
            if states > ring:
                count = states - first - ring if active else 0
                next_saved = load_run(
                    checkpoints, (checkpoint, first + ring, strip.channel), axis=1, count=count, size=ring
                )
            if between:
                share_ring(shared_B(warp), next_B)
                if states > ring:
                    next_B = fetch_ring(inputs.B, group, strip, step - TILE, first + ring, constant_B)
                advance_ring(
                    hs, rates, dt, drive, shared_B(warp), inputs.B, strip, first, skew, ring, constant_B, False
                )

    def selective_scan_backward(
        grid: Grid,
        spilled: Array,
        inputs: Inputs,
        entering: Array,
        leaving: Array,
        d_y: Array,
        checkpoints: Array,
        gradients: tuple[Array, Array, Array],
        step_partials: Array,
        channel_partials: Array,
    ) -> None:
        """A block owns up to 128 channels of a chunk, and takes its adjoint from `entering` to `leaving`.

        It writes the gradients of u, delta and z whole, and its share of the others for `totals_kernel` to add up.
        """
        u, delta, A, B, C, D, z, delta_bias, _ = inputs
        d_u, d_delta, d_z = gradients
        chunk_id, block, strip = find_work(grid)
        lane = lane_id()
        warp = warp_id()
        channel = strip.channel
        active = strip.channel < strip.channel_end
        skew = lane // copies
        group_B = group_of(B, strip, u.shape[2])
        group_C = group_of(C, strip, u.shape[2])
        skip = real(load(D, (channel,), active))
        bias = real(load(delta_bias, (channel,), active))
        d_skip = real(0)
        d_bias = real(0)
        checkpoint_base = first_checkpoint(grid, strip)

        table = shared_table(warp) if spilled is None else spilled[warp_in_grid()]
        swap = shared_swap(warp)
        parked = shared_parked(warp)
        rates = table[RATE]
        hs = table[STATE]
        adjoints = table[ADJOINT]
        dt = cuda.local.array(TILE, real)
        drive = cuda.local.array(TILE, real)
        d_out = cuda.local.array(TILE, real)
        d_dt = cuda.local.array(TILE, real)
        d_drive = cuda.local.array(TILE, real)
        out = cuda.local.array(TILE, real)
        b = cuda.local.array(TILE, scalar)
        c = cuda.local.array(TILE, scalar)
        d_b = cuda.local.array(TILE, scalar)
        d_c = cuda.local.array(TILE, scalar)
        decay = cuda.local.array(TILE, scalar)
        before = cuda.local.array(TILE, scalar)

        start_table(rates, adjoints, A, entering, chunk_id, strip, skew, ring, real(LOG2_E))
        for kind in range(sums):
            for row in range(table.shape[1]):
                table[D_A + kind, row, lane] = 0

        for step in range((strip.chunk.steps - 1) & -TILE, -1, -TILE):
            fetched_u = fetch_tile(u, strip, step, u_time_last)
            fetched_delta = fetch_tile(delta, strip, step, delta_time_last)
            fetched_d_y = fetch_tile(d_y, strip, step, d_y_time_last)
            fetched_z = fetch_tile(z, strip, step, z_time_last)
            fetched_B = fetch_ring(B, group_B, strip, step, 0, constant_B)
            fetched_C = fetch_ring(C, group_C, strip, step, 0, constant_C)
            checkpoint = checkpoint_base + step // CHECKPOINT_STEPS
            recover_states(hs, rates, inputs, checkpoints, checkpoint, strip, step, group_B, bias)
            prefetch_tile(u, strip, step - 2 * TILE, u_time_last)
            prefetch_tile(delta, strip, step - 2 * TILE, delta_time_last)
            prefetch_tile(d_y, strip, step - TILE, d_y_time_last)
            prefetch_tile(z, strip, step - TILE, z_time_last)
            for first in range(0, states, WARP):
                wanted = (step >= CHECKPOINT_STEPS) & (first + lane < states) & (channel - lane < strip.channel_end)
                prefetch(checkpoints, (checkpoint - 1, first + lane, channel - lane), wanted)
                # Each ring waits for its own read of B and C, and with many states no other warp fills the gap.
                if states > ring and not constant_B:
                    prefetch_matrix(B, group_B, strip, step - 2 * TILE, first)
                if states > ring and not constant_C:
                    prefetch_matrix(C, group_C, strip, step - TILE, first)

            unpack_tile(drive, fetched_u, u_time_last, swap)
            unpack_tile(dt, fetched_delta, delta_time_last, swap)
            unpack_tile(d_out, fetched_d_y, d_y_time_last, swap)
            if gated:
                unpack_tile(out, fetched_z, z_time_last, swap)
                for i in range(TILE):
                    opening = sigmoid(out[i])
                    parked[GATE_SLOPE, i, lane] = d_out[i] * opening * (real(1) + out[i] * (real(1) - opening))
                    d_out[i] *= out[i] * opening
            if through_softplus:
                for i in range(TILE):
                    parked[SOFTPLUS_SLOPE, i, lane] = sigmoid(dt[i] + bias)
            make_step_sizes(dt, bias, through_softplus, strip, step)
            for i in range(TILE):
                parked[U, i, lane] = drive[i]
                d_skip += d_out[i] * drive[i]
                out[i] = skip * drive[i]
                d_dt[i] = 0
                d_drive[i] = 0
                drive[i] *= dt[i]

            for first in range(0, states, ring):
                share_ring(shared_B(warp), fetched_B)
                share_ring(shared_C(warp), fetched_C)
                for i in range(TILE):
                    d_b[i], d_c[i] = 0, 0
                next_rate = rates[first, lane]  # read a turn ahead, so that the exponentials start at once
                for turn in range(ring):
                    row = first + turn
                    rate = next_rate
                    next_rate = rates[first + (turn + 1) % ring, lane]
                    h = hs[row, lane]
                    d_h = adjoints[row, lane]
                    d_rate = table[D_A, row, lane]
                    read_state(b, shared_B(warp), B, strip, first, state_at(turn, skew, ring), constant_B)
                    read_state(c, shared_C(warp), C, strip, first, state_at(turn, skew, ring), constant_C)
                    for i in range(TILE):
                        decay[i] = exp2(dt[i] * rate)
                        before[i] = h
                        h = decay[i] * h + drive[i] * b[i]
                        out[i] += twice * (c[i] * h).real
                        if constant_C:
                            table[D_C, row, lane] += twice * d_out[i] * conjugate(h)
                        else:
                            d_c[i] = shuffle(d_c[i], lane + copies) + twice * d_out[i] * conjugate(h)
                    for i in range(TILE - 1, -1, -1):
                        d_h += twice * d_out[i] * conjugate(c[i])
                        if constant_B:
                            table[D_B, row, lane] += d_h * drive[i]
                        else:
                            d_b[i] = shuffle(d_b[i], lane + copies) + d_h * drive[i]
                        d_drive[i] += (d_h * conjugate(b[i])).real
                        d_h *= conjugate(decay[i])
                        d_exponent = d_h * conjugate(before[i])
                        d_dt[i] += (d_exponent * conjugate(rate)).real
                        d_rate += d_exponent * dt[i]
                    adjoints[row, lane], table[D_A, row, lane] = d_h, d_rate

                if states > ring:
                    fetched_B = fetch_ring(B, group_B, strip, step, first + ring, constant_B)
                    fetched_C = fetch_ring(C, group_C, strip, step, first + ring, constant_C)
                add_up_block(step_partials, block, strip, step, first, d_b, d_c)

            for i in range(TILE):
                d_dt[i] = d_dt[i] * real(LN_2) + d_drive[i] * parked[U, i, lane]
                if through_softplus:
                    d_dt[i] *= parked[SOFTPLUS_SLOPE, i, lane]
                d_drive[i] = d_drive[i] * dt[i] + d_out[i] * skip
            if delta_bias is not None:
                clear_past_end(d_dt, strip, step)
                for i in range(TILE):
                    d_bias += d_dt[i]
            write_tile(d_u, strip, step, d_drive, u_time_last, swap)
            write_tile(d_delta, strip, step, d_dt, delta_time_last, swap)
            if gated:
                for i in range(TILE):
                    out[i] *= parked[GATE_SLOPE, i, lane]
                write_tile(d_z, strip, step, out, z_time_last, swap)

        write_states(leaving, chunk_id, strip, adjoints, skew, ring, states)
        for kind in range(sums):
            write_states(channel_partials[kind], chunk_id, strip, table[D_A + kind], skew, ring, states)
        store(channel_partials, (0, chunk_id, channel, states), d_skip, active)
        store(channel_partials, (0, chunk_id, channel, states + 1), d_bias, active)

    return Kernel(selective_scan_backward, shared, MAX_WARPS, min_blocks=2)
