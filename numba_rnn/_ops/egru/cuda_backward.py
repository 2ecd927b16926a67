"""The backward time loop, in one kernel. The gradients of x and of the two weights are products made after it."""

from typing import NamedTuple

import numpy as np
from numpy import int32

from ..._cuda.chunks import quotient
from ..._cuda.language import Array, Kernel, cuda, device_function, unrolled
from ..._cuda.primitives import clear, load_run, store_run, unpack
from ..._cuda.team_plan import WARPS, Team, Workspace
from ..._cuda.teams import arrive, team_functions, wait_for_team
from ..._interop.sequences import Sequences
from .contract import TRACE_DECAY, TRACE_GAIN, Outputs
from .cuda_seats import LANES, ROWS_AT_ONCE, Seat, cells_within, jobs_of, seating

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
    deep, across, take_seats, seat_of = seating(team, shared, backward=True)
    all_sums = turns * 5 * across

    @device_function
    def read(cell: Array, record: Record, cotangents: Outputs, seat: Seat, unit: int, earlier: int) -> None:
        live = cells_within(unit, record.thr.shape[0]) if seat.left > 0 else 0
        place = seat.batch, seat.time, unit
        for gate in unrolled(4):
            unpack(cell[gate], load_run(record.gates, (seat.batch, seat.time, gate, unit), 3, LANES, live, across))
        unpack(cell[FIRED], load_run(record.output_gate, place, 2, LANES, live, across))
        unpack(cell[H], load_run(record.h, place, 2, LANES, live, across))
        if seat.left == 1:
            unpack(cell[H_BEFORE], load_run(record.initial_h, (seat.sequence, unit), 1, LANES, live, across))
        else:
            unpack(cell[H_BEFORE], load_run(record.h, (seat.batch, seat.time + earlier, unit), 2, LANES, live, across))
        unpack(cell[MASK], load_run(record.zoneout_mask, place, 2, LANES, live, across))
        unpack(cell[D_Y], load_run(cotangents.y, place, 2, LANES, live, across))
        unpack(cell[D_H], load_run(cotangents.h, place, 2, LANES, live, across))
        unpack(cell[D_FIRED], load_run(cotangents.output_gate, place, 2, LANES, live, across))
        unpack(cell[D_TRACE], load_run(cotangents.trace, place, 2, LANES, live, across))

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
        d_y, thresholds = cuda.local.array(across, real), cuda.local.array((turns, across), real)
        cells, sums = cuda.local.array((deep, READINGS, across), real), cuda.local.array((turns, 5, across), real)
        earlier = 1 if sequences.reverse else -1
        load_slab(space, 0, member)
        clear(sums, all_sums)
        for k in range(turns):
            unit = (member + k * space.members) * units + lane
            unpack(thresholds[k], load_run(record.thr, (unit,), 0, LANES, cells_within(unit, hidden), across))

        for job in range(number, jobs_of(sequences, space), space.counters.shape[0]):
            for step in range(take_seats(sequences, space, job) + 1):
                for k in range(turns):
                    slab = member + k * space.members
                    unit = slab * units + lane
                    count, padded_count = cells_within(unit, hidden), cells_within(unit, pitch)
                    # The product leaves registers for one sequence's readings.
                    read(cells[0], record, cotangents, seat_of(sequences, int32(0), step), unit, earlier)
                    wait_for_team(space, number, meetings)
                    if step > 0:
                        multiply(space, 0, slab, number, meetings)
                    for j in unrolled(1, deep):
                        read(cells[j], record, cotangents, seat_of(sequences, j, step), unit, earlier)

                    for j in unrolled(deep):
                        seat, cell = seat_of(sequences, j, step), cells[j]
                        if seat.left < 0:
                            continue
                        if step == 0:
                            end = seat.sequence, unit
                            unpack(d_y, load_run(cotangents.final_y, end, 1, LANES, count, across))
                            unpack(d_h[k, j], load_run(cotangents.final_h, end, 1, LANES, count, across))
                            unpack(d_trace[k, j], load_run(cotangents.final_trace, end, 1, LANES, count, across))
                        else:
                            for i in unrolled(across):
                                d_y[i] = product(seat.row, lane + i * LANES)
                        if seat.left == 0:
                            store_run(findings.d_state, (0, seat.sequence, unit), 2, LANES, count, across, d_y)
                            store_run(findings.d_state, (1, seat.sequence, unit), 2, LANES, count, across, d_h[k, j])
                            store_run(
                                findings.d_state, (2, seat.sequence, unit), 2, LANES, count, across, d_trace[k, j]
                            )
                            continue

                        for i in unrolled(across):
                            z, r, g, qg, fired, thr = (
                                cell[0, i],
                                cell[1, i],
                                cell[2, i],
                                cell[3, i],
                                cell[FIRED, i],
                                thresholds[k, i],
                            )
                            c = cell[H, i] + thr if fired > real(0) else cell[H, i]
                            E = cell[D_TRACE, i] + d_trace[k, j, i]
                            Y, S = cell[D_Y, i] + d_y[i] + real(TRACE_GAIN) * E, cell[D_H, i] + d_h[k, j, i]
                            triangle = real(height) * max(real(0), real(1) - real(support) * abs(c - thr))
                            V = triangle * (cell[D_FIRED, i] + c * Y - thr * S)
                            C = fired * Y + S + V
                            opened = C * (real(1) - z) * (real(keep) if record.zoneout_mask is None else cell[MASK, i])
                            Ag = opened * (real(1) - g * g)
                            cell[0, i], cell[1, i] = opened * (cell[H_BEFORE, i] - g) * z, Ag * qg * r * (real(1) - r)
                            cell[2, i], cell[3, i] = Ag, r * Ag
                            d_h[k, j, i], d_trace[k, j, i] = C - opened, real(TRACE_DECAY) * E
                            sums[k, 4, i] -= V + fired * S
                            for gate in unrolled(4):
                                sums[k, gate, i] += cell[gate, i]
                            for band in unrolled(3):
                                position, values = band * pitch + unit + i * LANES, cell[band + band // 2, i:]
                                post(space, number, meetings + 1, seat.row, position, values, i < count)
                        for gate in unrolled(4):
                            index = seat.batch, seat.time, gate, unit
                            store_run(findings.d_gates, index, 3, LANES, padded_count, across, cell[gate])
                arrive(space, number)
                meetings += 1

        for k in range(turns):
            unit, share = (member + k * space.members) * units + lane, number * ROWS_AT_ONCE + cuda.threadIdx.x // LANES
            for part in unrolled(SUMS):
                values = sums[k, part if part < 3 else part - 3 if part < 5 else part - 2]
                store_run(findings.sums, (share, part, unit), 2, LANES, cells_within(unit, hidden), across, values)

    return Kernel(egru_backward, shared, WARPS, cooperative=True)
