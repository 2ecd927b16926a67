"""The backward time loop, in one kernel. The gradients of x and of the two weights are products made after it."""

from typing import NamedTuple

import numpy as np
from numpy import int32

from ...._algorithms.persistent.block_group import arrive, group_functions, wait_for_group
from ...._algorithms.persistent.plan import WARPS, BlockGroup, Workspace
from ...._core.sequences import Sequences
from ...._cuda.language import Array, Kernel, Scalar, cuda, device_function, unrolled
from ...._cuda.language.primitives import clear
from ...._cuda.tiles.indices import divmod32
from ..contract import TRACE_DECAY, TRACE_GAIN, Outputs
from .thread_layout import LANES, ROWS_AT_ONCE, OwnCells, cell_layout, jobs_of

# What a cell reads in each step, after z, r, g and qg.
FIRED, H, H_BEFORE, MASK, D_Y, D_H, D_FIRED, D_TRACE, READINGS = range(4, 13)
SUMS = 7  # over all steps: three parts of the bias, three of the recurrent bias, and the threshold


class Record(NamedTuple):
    """What the forward pass read and left."""

    gates: Array
    h: Array
    output_gate: Array
    thr: Array
    zoneout_mask: Array
    initial_h: Array


class Findings(NamedTuple):
    d_gates: Array  # (batch, time, 4, padded hidden): Az, Ar, Ag and r * Ag
    d_state: Array  # (3, seqs, hidden)
    sums: Array  # (block groups * ROWS_AT_ONCE, SUMS, hidden)


def backward_kernel(group: BlockGroup) -> Kernel:
    real = np.dtype(group.acc_dtype).type
    units = group.shape.units
    turns = group.turns
    block = group_functions(group, 1)
    layout = cell_layout(group, block.shared, backward=True)
    deep = layout.deep
    across = layout.across
    all_sums = turns * 5 * across

    @device_function
    def read_step(cell: Array, record: Record, cotangents: Outputs, own: OwnCells, earlier: int) -> None:
        index = (own.batch, own.time)
        unit = own.unit
        end = record.thr.shape[0] if own.left > 0 else 0
        for gate in unrolled(4):
            layout.read(cell[gate], record.gates, (own.batch, own.time, gate), unit, end)
        layout.read(cell[FIRED], record.output_gate, index, unit, end)
        layout.read(cell[H], record.h, index, unit, end)
        layout.read(cell[H_BEFORE], record.h, (own.batch, int32(own.time + earlier)), unit, end if own.left > 1 else 0)
        layout.read(cell[MASK], record.zoneout_mask, index, unit, end)
        layout.read(cell[D_Y], cotangents.y, index, unit, end)
        layout.read(cell[D_H], cotangents.h, index, unit, end)
        layout.read(cell[D_FIRED], cotangents.output_gate, index, unit, end)
        layout.read(cell[D_TRACE], cotangents.trace, index, unit, end)

    @device_function
    def retreat(
        cell: Array,
        d_y: Array,
        d_h: Array,
        d_trace: Array,
        sums: Array,
        thresholds: Array,
        settings: tuple[Scalar, ...],
    ) -> None:
        """One step back of one sequence's cells, whose first four fields become Az, Ar, Ag and r * Ag."""
        keep, height, support = settings  # of `keep` and the mask, one is 0
        for i in unrolled(across):
            z = cell[0, i]
            r = cell[1, i]
            g = cell[2, i]
            qg = cell[3, i]
            fired = cell[FIRED, i]
            thr = thresholds[i]
            c = cell[H, i] + thr if fired > real(0) else cell[H, i]
            E = cell[D_TRACE, i] + d_trace[i]
            Y = cell[D_Y, i] + d_y[i] + real(TRACE_GAIN) * E
            S = cell[D_H, i] + d_h[i]
            V = height * max(real(0), real(1) - support * abs(c - thr)) * (cell[D_FIRED, i] + c * Y - thr * S)
            C = fired * Y + S + V
            opened = (keep + cell[MASK, i]) * C * (real(1) - z)
            Ag = opened * (real(1) - g * g)
            cell[0, i] = opened * (cell[H_BEFORE, i] - g) * z
            cell[1, i] = Ag * qg * r * (real(1) - r)
            cell[2, i] = Ag
            cell[3, i] = r * Ag
            d_h[i] = C - opened
            d_trace[i] = real(TRACE_DECAY) * E
            for gate in unrolled(4):
                sums[gate, i] += cell[gate, i]
            sums[4, i] -= V + fired * S

    def egru_backward(
        record: Record, cotangents: Outputs, findings: Findings, space: Workspace, sequences: Sequences,
        keep: float, height: float, support: float,
    ) -> None:  # fmt: skip
        """A thread carries the gradients of h and the trace in registers. That of y is the block group's product.

        Step 0 starts from the final state's cotangent. One round after a sequence's first step, it has the initial's.
        """
        hidden = record.thr.shape[0]
        pitch = findings.d_gates.shape[3]
        group_id, member = divmod32(cuda.blockIdx.x, space.members)
        lane = cuda.threadIdx.x % LANES
        phases = 0
        d_h = cuda.local.array((turns, deep, across), real)
        d_trace = cuda.local.array((turns, deep, across), real)
        d_y = cuda.local.array((deep, across), real)
        thresholds = cuda.local.array((turns, across), real)
        cells = cuda.local.array((deep, READINGS, across), real)
        sums = cuda.local.array((turns, 5, across), real)
        earlier = 1 if sequences.reverse else -1
        settings = real(keep) if record.zoneout_mask is None else real(0), real(height), real(support)
        block.load_shard(space, 0, member)
        clear(sums, all_sums)
        for k in range(turns):
            layout.read(thresholds[k], record.thr, (), (member + k * space.members) * units + lane, hidden)

        for job in range(group_id, jobs_of(sequences, space), space.counters.shape[0]):
            for step in range(layout.assign_rows(sequences, space, job, member) + 1):
                for k in range(turns):
                    # The product leaves registers for one sequence's readings.
                    read_step(
                        cells[0], record, cotangents, layout.own_cells(sequences, space, k, int32(0), step), earlier
                    )
                    wait_for_group(space, group_id, phases)
                    if step > 0:
                        block.multiply(space, 0, member + k * space.members, group_id, phases)
                    for j in unrolled(1, deep):
                        read_step(cells[j], record, cotangents, layout.own_cells(sequences, space, k, j, step), earlier)

                    for j in unrolled(deep):
                        own = layout.own_cells(sequences, space, k, j, step)
                        for i in unrolled(across):
                            d_y[j, i] = block.product(own.row, lane + i * LANES)
                        if (step == 0) & (own.left >= 0):
                            layout.read(d_y[j], cotangents.final_y, (own.sequence,), own.unit, hidden)
                            layout.read(d_h[k, j], cotangents.final_h, (own.sequence,), own.unit, hidden)
                            layout.read(d_trace[k, j], cotangents.final_trace, (own.sequence,), own.unit, hidden)
                        if own.left == 1:
                            layout.read(cells[j, H_BEFORE], record.initial_h, (own.sequence,), own.unit, hidden)
                    for j in unrolled(deep):
                        own = layout.own_cells(sequences, space, k, j, step)
                        if own.left > 0:
                            retreat(cells[j], d_y[j], d_h[k, j], d_trace[k, j], sums[k], thresholds[k], settings)
                            for i in unrolled(3 * across):
                                band = i // across
                                unit = own.unit + i % across * LANES
                                values = cells[j, band + band // 2, i % across :]
                                block.post(
                                    space, group_id, phases + 1, own.row, band * pitch + unit, values, unit < hidden
                                )
                    if k == turns - 1:
                        arrive(space, group_id)  # before the stores below, which the block group need not wait for

                    for j in unrolled(deep):
                        own = layout.own_cells(sequences, space, k, j, step)
                        if own.left > 0:
                            for gate in unrolled(4):
                                layout.write(
                                    findings.d_gates, (own.batch, own.time, gate), own.unit, pitch, cells[j, gate]
                                )
                        elif own.left == 0:
                            layout.write(findings.d_state[0], (own.sequence,), own.unit, hidden, d_y[j])
                            layout.write(findings.d_state[1], (own.sequence,), own.unit, hidden, d_h[k, j])
                            layout.write(findings.d_state[2], (own.sequence,), own.unit, hidden, d_trace[k, j])
                phases += 1

        share = group_id * ROWS_AT_ONCE + cuda.threadIdx.x // LANES
        for k in range(turns):
            for part in unrolled(SUMS):
                values = sums[k, part if part < 3 else part - 3 if part < 5 else part - 2]
                layout.write(findings.sums, (share, part), (member + k * space.members) * units + lane, hidden, values)

    return Kernel(egru_backward, block.shared, WARPS, cooperative=True)
