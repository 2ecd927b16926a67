"""The backward time loop, in one kernel. The gradients of x and of the two weights are products made after it."""

from typing import NamedTuple

import numpy as np
from numpy import int32

from ...._algorithms.persistent.block_group import arrive, team_functions, wait_for_team
from ...._algorithms.persistent.plan import WARPS, Team, Workspace
from ...._core.sequences import Sequences
from ...._cuda.language import Array, Kernel, Number, cuda, device_function, unrolled
from ...._cuda.language.primitives import clear
from ...._cuda.tiles.chunks import quotient
from ..contract import TRACE_DECAY, TRACE_GAIN, Outputs
from .thread_layout import LANES, ROWS_AT_ONCE, Seat, jobs_of, seating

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
    sums: Array  # (teams * ROWS_AT_ONCE, SUMS, hidden)


def backward_kernel(team: Team) -> Kernel:
    real, units, turns = np.dtype(team.number).type, team.shape.units, team.turns
    shared, load_slab, multiply, product, post = team_functions(team, 1)
    deep, across, take_seats, seat_of, read, write = seating(team, shared, backward=True)
    all_sums = turns * 5 * across

    @device_function
    def read_step(cell: Array, record: Record, cotangents: Outputs, seat: Seat, earlier: int) -> None:
        place, unit, end = (seat.batch, seat.time), seat.unit, record.thr.shape[0] if seat.left > 0 else 0
        for gate in unrolled(4):
            read(cell[gate], record.gates, (seat.batch, seat.time, gate), unit, end)
        read(cell[FIRED], record.output_gate, place, unit, end)
        read(cell[H], record.h, place, unit, end)
        read(cell[H_BEFORE], record.h, (seat.batch, int32(seat.time + earlier)), unit, end if seat.left > 1 else 0)
        read(cell[MASK], record.zoneout_mask, place, unit, end)
        read(cell[D_Y], cotangents.y, place, unit, end)
        read(cell[D_H], cotangents.h, place, unit, end)
        read(cell[D_FIRED], cotangents.output_gate, place, unit, end)
        read(cell[D_TRACE], cotangents.trace, place, unit, end)

    @device_function
    def retreat(
        cell: Array,
        d_y: Array,
        d_h: Array,
        d_trace: Array,
        sums: Array,
        thresholds: Array,
        settings: tuple[Number, ...],
    ) -> None:
        """One step back of one sequence's cells, whose first four fields become Az, Ar, Ag and r * Ag."""
        keep, height, support = settings  # of `keep` and the mask, one is 0
        for i in unrolled(across):
            z, r, g, qg, fired, thr = cell[0, i], cell[1, i], cell[2, i], cell[3, i], cell[FIRED, i], thresholds[i]
            c = cell[H, i] + thr if fired > real(0) else cell[H, i]
            E = cell[D_TRACE, i] + d_trace[i]
            Y, S = cell[D_Y, i] + d_y[i] + real(TRACE_GAIN) * E, cell[D_H, i] + d_h[i]
            V = height * max(real(0), real(1) - support * abs(c - thr)) * (cell[D_FIRED, i] + c * Y - thr * S)
            C = fired * Y + S + V
            opened = (keep + cell[MASK, i]) * C * (real(1) - z)
            Ag = opened * (real(1) - g * g)
            cell[0, i], cell[1, i] = opened * (cell[H_BEFORE, i] - g) * z, Ag * qg * r * (real(1) - r)
            cell[2, i], cell[3, i] = Ag, r * Ag
            d_h[i], d_trace[i] = C - opened, real(TRACE_DECAY) * E
            for gate in unrolled(4):
                sums[gate, i] += cell[gate, i]
            sums[4, i] -= V + fired * S

    def egru_backward(
        record: Record, cotangents: Outputs, findings: Findings, space: Workspace, sequences: Sequences,
        keep: float, height: float, support: float,
    ) -> None:  # fmt: skip
        """A thread carries the gradients of h and the trace in registers. That of y is the team's product.

        Step 0 starts from the final state's cotangent. One round after a sequence's first step, it has the initial's.
        """
        hidden, pitch, number = record.thr.shape[0], findings.d_gates.shape[3], quotient(cuda.blockIdx.x, space.members)
        member, lane, meetings = cuda.blockIdx.x - number * space.members, cuda.threadIdx.x % LANES, 0
        d_h, d_trace = cuda.local.array((turns, deep, across), real), cuda.local.array((turns, deep, across), real)
        d_y, thresholds = cuda.local.array((deep, across), real), cuda.local.array((turns, across), real)
        cells, sums = cuda.local.array((deep, READINGS, across), real), cuda.local.array((turns, 5, across), real)
        earlier = 1 if sequences.reverse else -1
        settings = real(keep) if record.zoneout_mask is None else real(0), real(height), real(support)
        load_slab(space, 0, member)
        clear(sums, all_sums)
        for k in range(turns):
            read(thresholds[k], record.thr, (), (member + k * space.members) * units + lane, hidden)

        for job in range(number, jobs_of(sequences, space), space.counters.shape[0]):
            for step in range(take_seats(sequences, space, job, member) + 1):
                for k in range(turns):
                    # The product leaves registers for one sequence's readings.
                    read_step(cells[0], record, cotangents, seat_of(sequences, space, k, int32(0), step), earlier)
                    wait_for_team(space, number, meetings)
                    if step > 0:
                        multiply(space, 0, member + k * space.members, number, meetings)
                    for j in unrolled(1, deep):
                        read_step(cells[j], record, cotangents, seat_of(sequences, space, k, j, step), earlier)

                    for j in unrolled(deep):
                        seat = seat_of(sequences, space, k, j, step)
                        for i in unrolled(across):
                            d_y[j, i] = product(seat.row, lane + i * LANES)
                        if (step == 0) & (seat.left >= 0):
                            read(d_y[j], cotangents.final_y, (seat.sequence,), seat.unit, hidden)
                            read(d_h[k, j], cotangents.final_h, (seat.sequence,), seat.unit, hidden)
                            read(d_trace[k, j], cotangents.final_trace, (seat.sequence,), seat.unit, hidden)
                        if seat.left == 1:
                            read(cells[j, H_BEFORE], record.initial_h, (seat.sequence,), seat.unit, hidden)
                    for j in unrolled(deep):
                        seat = seat_of(sequences, space, k, j, step)
                        if seat.left > 0:
                            retreat(cells[j], d_y[j], d_h[k, j], d_trace[k, j], sums[k], thresholds[k], settings)
                            for i in unrolled(3 * across):
                                band, unit = i // across, seat.unit + i % across * LANES
                                values = cells[j, band + band // 2, i % across :]
                                post(space, number, meetings + 1, seat.row, band * pitch + unit, values, unit < hidden)
                    if k == turns - 1:
                        arrive(space, number)  # before the stores below, which the team need not wait for

                    for j in unrolled(deep):
                        seat = seat_of(sequences, space, k, j, step)
                        if seat.left > 0:
                            for gate in unrolled(4):
                                write(findings.d_gates, (seat.batch, seat.time, gate), seat.unit, pitch, cells[j, gate])
                        elif seat.left == 0:
                            write(findings.d_state[0], (seat.sequence,), seat.unit, hidden, d_y[j])
                            write(findings.d_state[1], (seat.sequence,), seat.unit, hidden, d_h[k, j])
                            write(findings.d_state[2], (seat.sequence,), seat.unit, hidden, d_trace[k, j])
                meetings += 1

        share = number * ROWS_AT_ONCE + cuda.threadIdx.x // LANES
        for k in range(turns):
            for part in unrolled(SUMS):
                values = sums[k, part if part < 3 else part - 3 if part < 5 else part - 2]
                write(findings.sums, (share, part), (member + k * space.members) * units + lane, hidden, values)

    return Kernel(egru_backward, shared, WARPS, cooperative=True)
