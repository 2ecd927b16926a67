"""What the algorithm that is parallel over time adds: a summary of each chunk, and a scan over the summaries.

A chunk maps the state h that enters it to `exp(elapsed * A) * h + summary`, where `elapsed` is its sum of dt and
`summary` what it makes of a zero state. It does the same to the adjoint, backwards. Once the scan has found what
enters each chunk, the sequential kernels run on all chunks at once.
"""

from ...._core.numerics import LOG2_E
from ...._cuda.language import Array, Kernel, SharedMemory, cuda
from ...._cuda.language.activations import sigmoid
from ...._cuda.language.primitives import conjugate, exp2, load, store
from ...._cuda.tiles.chunks import first_chunk_id
from ...._cuda.tiles.indices import div32, warp_in_grid
from ...._cuda.tiles.strips import SWAP_SHAPE, TILE, fetch_tile, unpack_tile
from ..contract import Inputs
from .parts import (
    RING_SHAPE,
    Grid,
    Variant,
    advance_ring,
    fetch_ring,
    find_work,
    group_of,
    make_step_sizes,
    share_ring,
    start_table,
    write_states,
)

TABLE_KINDS = 2
CARRY_WARPS = 4


def state_summary_kernel(variant: Variant) -> Kernel:
    return _summary_kernel(variant, adjoint=False)


def adjoint_summary_kernel(variant: Variant) -> Kernel:
    return _summary_kernel(variant, adjoint=True)


def _summary_kernel(variant: Variant, adjoint: bool) -> Kernel:
    states = variant.states
    ring = variant.ring
    through_softplus = variant.softplus
    real, scalar = variant.scalars
    twice = variant.twice
    gated = variant.gated and adjoint
    constant = variant.constant[adjoint]
    stride = -TILE if adjoint else TILE
    _, delta_time_last, z_time_last, _ = variant.time_last
    source_time_last = variant.time_last[3 if adjoint else 0]

    shared = SharedMemory()
    shared_table = shared.array(variant.resident_shape(TABLE_KINDS), scalar)
    shared_ring = shared.array(RING_SHAPE, scalar)
    shared_swap = shared.array(SWAP_SHAPE if any(variant.time_last) else (0, 0), real)  # room here limits the warps

    def selective_scan_summary(
        grid: Grid,
        spilled: Array,
        inputs: Inputs,
        source: Array,
        matrix: Array,
        summaries: Array,
        elapsed: Array,
        skipped_steps: int,
    ) -> None:
        """A block is one warp. `source` and `matrix` are u and B, or for the adjoint the cotangent of y and C."""
        chunk_id, _block, strip = find_work(grid)
        active = strip.channel < strip.channel_end
        group = group_of(matrix, strip, inputs.u.shape[2])
        bias = real(load(inputs.delta_bias, (strip.channel,), active))
        table = shared_table(0) if spilled is None else spilled[warp_in_grid()]
        swap = shared_swap(0)
        total = real(0)
        rates, values = table[0], table[1]
        dt = cuda.local.array(TILE, real)
        drive = cuda.local.array(TILE, real)
        gate = cuda.local.array(TILE, real)

        tiles = 0 if strip.chunk.first_step < skipped_steps else (strip.chunk.steps + TILE - 1) // TILE
        step = max(tiles - 1, 0) * TILE if adjoint else 0
        next_source = fetch_tile(source, strip, step, source_time_last)
        next_delta = fetch_tile(inputs.delta, strip, step, delta_time_last)
        next_z = fetch_tile(inputs.z, strip, step, z_time_last)
        next_ring = fetch_ring(matrix, group, strip, step, 0, constant)
        start_table(rates, values, inputs.A, None, chunk_id, strip, 0, ring, real(LOG2_E))

        for _tile in range(tiles):
            unpack_tile(drive, next_source, source_time_last, swap)
            unpack_tile(dt, next_delta, delta_time_last, swap)
            make_step_sizes(dt, bias, through_softplus, strip, step)
            if gated:
                unpack_tile(gate, next_z, z_time_last, swap)
                for i in range(TILE):
                    drive[i] *= gate[i] * sigmoid(gate[i])
            tile_total = real(0)
            for i in range(TILE):
                drive[i] *= twice if adjoint else dt[i]
                tile_total += dt[i]
            total += tile_total

            following = max(step + stride, 0)
            for first in range(0, states, ring):
                share_ring(shared_ring(0), next_ring)
                if first + ring >= states:
                    next_source = fetch_tile(source, strip, following, source_time_last)
                    next_delta = fetch_tile(inputs.delta, strip, following, delta_time_last)
                    next_z = fetch_tile(inputs.z, strip, following, z_time_last)
                next_step, next_first = (step, first + ring) if first + ring < states else (following, 0)
                next_ring = fetch_ring(matrix, group, strip, next_step, next_first, constant)
                advance_ring(values, rates, dt, drive, shared_ring(0), matrix, strip, first, 0, ring, constant, adjoint)
            step = following

        write_states(summaries, chunk_id, strip, values, 0, ring, states)
        store(elapsed, (chunk_id, strip.channel), total, active)

    return Kernel(selective_scan_summary, shared, max_warps=1, min_blocks=12)


def carry_kernel(variant: Variant) -> Kernel:
    real, scalar = variant.scalars

    def selective_scan_carry(
        grid: Grid,
        parts: int,
        adjoint: bool,
        A: Array,
        summaries: Array,
        elapsed: Array,
        start: Array,
        entering: Array,
        end: Array,
    ) -> None:
        """A thread carries one state of one channel of one sequence from `start` to `end`, chunk by chunk.

        Each chunk of the grid was summarised in `parts` parts.
        """
        item = cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x
        channels, states = A.shape
        sequence = item // (channels * states)
        state = item // channels % states
        channel = item % channels
        if sequence >= grid.sequences.seqs:
            return
        rate = scalar(load(A, (channel, state), True)) * real(LOG2_E)
        rate = conjugate(rate) if adjoint else rate
        value = scalar(load(start, (sequence, channel, state), True))
        first = first_chunk_id(grid.sequences, sequence, grid.chunk_steps)
        count = first_chunk_id(grid.sequences, sequence + 1, grid.chunk_steps) - first
        first_part = first_chunk_id(grid.sequences, sequence, div32(grid.chunk_steps, parts))
        end_part = first_chunk_id(grid.sequences, sequence + 1, div32(grid.chunk_steps, parts))
        for i in range(count):
            chunk = count - 1 - i if adjoint else i
            store(entering, (first + chunk, channel, state), value, True)
            for k in range(parts):
                part = first_part + chunk * parts + (parts - 1 - k if adjoint else k)
                decay = exp2(load(elapsed, (part, channel), part < end_part) * rate)
                value = decay * value + load(summaries, (part, channel, state), part < end_part)
        store(end, (sequence, channel, state), value, True)

    return Kernel(selective_scan_carry, max_warps=CARRY_WARPS)
