"""The forward time loop, in one kernel. The input's projection is ready before it starts."""

import numpy as np

from ..._cuda.activations import sigmoid
from ..._cuda.chunks import quotient
from ..._cuda.language import Array, Kernel, cuda, unrolled
from ..._cuda.primitives import load, load_run, store_run, tanh, unpack
from ..._cuda.team_plan import WARPS, Team, Workspace
from ..._cuda.teams import arrive, team_functions, wait_for_team
from ..._interop.sequences import Sequences
from .contract import TRACE_DECAY, TRACE_GAIN, Inputs, Outputs
from .cuda_seats import LANES, cells_within, jobs_of, seating


def forward_kernel(team: Team) -> Kernel:
    real, units, turns = np.dtype(team.number).type, team.shape.units, team.turns
    shared, load_slab, multiply, product, post = team_functions(team, 1)
    deep, across, take_seats, seat_of = seating(team, shared, backward=False)

    def egru_forward(
        inputs: Inputs, gates: Array, outputs: Outputs, space: Workspace, sequences: Sequences, keep: float
    ) -> None:
        """`gates` is (batch, time, 3, padded hidden), and holds the projections. With 4, it takes z, r, g and qg.

        A thread keeps h and the trace of its cells in registers. Round 0 only posts the initial y.
        """
        hidden, number = inputs.thr.shape[0], quotient(cuda.blockIdx.x, space.members)
        member, lane, meetings = cuda.blockIdx.x - number * space.members, cuda.threadIdx.x % LANES, 0
        h, trace = cuda.local.array((turns, deep, across), real), cuda.local.array((turns, deep, across), real)
        y, fired = cuda.local.array(across, real), cuda.local.array(across, real)
        cells, constants = cuda.local.array((deep, 5, across), real), cuda.local.array((turns, 5, across), real)
        load_slab(space, 0, member)
        for k in range(turns):
            for i in unrolled(across):
                unit = (member + k * space.members) * units + lane + i * LANES
                for gate in unrolled(3):
                    own = real(load(inputs.bias, (gate * hidden + unit,), unit < hidden))
                    recurrent = real(load(inputs.recurrent_bias, (gate * hidden + unit,), unit < hidden))
                    constants[k, gate, i], constants[k, 3, i] = own + recurrent if gate < 2 else own, recurrent
                constants[k, 4, i] = load(inputs.thr, (unit,), unit < hidden)

        for job in range(number, jobs_of(sequences, space), space.counters.shape[0]):
            for step in range(-1, take_seats(sequences, space, job)):
                for k in range(turns):
                    slab = member + k * space.members
                    unit, count = slab * units + lane, cells_within(slab * units + lane, hidden)
                    for j in unrolled(deep):
                        seat = seat_of(sequences, j, step)
                        live = count if (step >= 0) & (seat.left > 0) else 0
                        for gate in unrolled(3):
                            index = seat.batch, seat.time, gate, unit
                            unpack(cells[j, gate], load_run(gates, index, 3, LANES, live, across))
                        place = seat.batch, seat.time, unit
                        unpack(cells[j, 4], load_run(inputs.zoneout_mask, place, 2, LANES, live, across))
                    wait_for_team(space, number, meetings)
                    if step >= 0:
                        multiply(space, 0, slab, number, meetings)

                    for j in unrolled(deep):
                        seat, cell = seat_of(sequences, j, step), cells[j]
                        place, end = (seat.batch, seat.time, unit), (seat.sequence, unit)
                        if seat.left <= 0:
                            continue
                        if step < 0:
                            unpack(y, load_run(inputs.initial_y, end, 1, LANES, count, across))
                            unpack(h[k, j], load_run(inputs.initial_h, end, 1, LANES, count, across))
                            unpack(trace[k, j], load_run(inputs.initial_trace, end, 1, LANES, count, across))
                        else:
                            for i in unrolled(across):
                                column, thr = lane + i * LANES, constants[k, 4, i]
                                z = sigmoid(cell[0, i] + constants[k, 0, i] + product(seat.row, column))
                                r = sigmoid(cell[1, i] + constants[k, 1, i] + product(seat.row, units + column))
                                qg = constants[k, 3, i] + product(seat.row, 2 * units + column)
                                g = tanh(cell[2, i] + constants[k, 2, i] + r * qg)
                                m = real(keep) if inputs.zoneout_mask is None else cell[4, i]
                                c = h[k, j, i] + m * (real(1) - z) * (g - h[k, j, i])
                                fired[i] = real(1) if c > thr else real(0)
                                y[i], h[k, j, i] = fired[i] * c, c - thr if c > thr else c
                                trace[k, j, i] = real(TRACE_DECAY) * trace[k, j, i] + real(TRACE_GAIN) * y[i]
                                cell[0, i], cell[1, i], cell[2, i], cell[3, i] = z, r, g, qg
                        for i in unrolled(across):
                            post(space, number, meetings + 1, seat.row, unit + i * LANES, y[i:], i < count)
                        if step >= 0:
                            store_run(outputs.y, place, 2, LANES, count, across, y)
                            store_run(outputs.h, place, 2, LANES, count, across, h[k, j])
                            store_run(outputs.output_gate, place, 2, LANES, count, across, fired)
                            store_run(outputs.trace, place, 2, LANES, count, across, trace[k, j])
                            if gates.shape[2] == 4:
                                for gate in unrolled(4):
                                    store_run(
                                        gates, (seat.batch, seat.time, gate, unit), 3, LANES, count, across, cell[gate]
                                    )
                        if seat.left == 1:
                            store_run(outputs.final_y, end, 1, LANES, count, across, y)
                            store_run(outputs.final_h, end, 1, LANES, count, across, h[k, j])
                            store_run(outputs.final_trace, end, 1, LANES, count, across, trace[k, j])
                arrive(space, number)
                meetings += 1

    return Kernel(egru_forward, shared, WARPS, cooperative=True)
