"""The forward time loop, in one kernel. The input's projection is ready before it starts."""

import numpy as np

from ..._cuda.activations import sigmoid
from ..._cuda.chunks import quotient
from ..._cuda.language import Array, Kernel, Number, cuda, device_function, unrolled
from ..._cuda.primitives import load, load_run, store_run, tanh, unpack
from ..._cuda.team_plan import WARPS, Team, Workspace
from ..._cuda.teams import arrive, team_functions, wait_for_team
from ..._interop.sequences import Sequences
from .contract import TRACE_DECAY, TRACE_GAIN, Inputs, Outputs
from .cuda_seats import LANES, cells_within, jobs_of, seating


# A cell opens with its projections and its mask, and ends with what backward needs, and two of the outputs.
Z, R, G, QG, FIRED, Y, FIELDS = range(7)
MASK = QG
RECURRENT_G, THR, CONSTANTS = range(3, 6)  # a unit's constants, after the biases of Z, R and G


def forward_kernel(team: Team) -> Kernel:
    real, units, turns = np.dtype(team.number).type, team.shape.units, team.turns
    shared, load_slab, multiply, product, post = team_functions(team, 1)
    deep, across, take_seats, seat_of = seating(team, shared, backward=False)

    @device_function
    def load_constants(constants: Array, inputs: Inputs, first: int) -> None:
        hidden = inputs.thr.shape[0]
        for i in unrolled(across):
            unit = first + i * LANES
            for gate in unrolled(3):
                own = real(load(inputs.bias, (gate * hidden + unit,), unit < hidden))
                recurrent = real(load(inputs.recurrent_bias, (gate * hidden + unit,), unit < hidden))
                constants[gate, i], constants[RECURRENT_G, i] = own if gate == G else own + recurrent, recurrent
            constants[THR, i] = load(inputs.thr, (unit,), unit < hidden)

    @device_function
    def advance(cell: Array, h: Array, trace: Array, constants: Array, row: int, keep: Number) -> None:
        """One step of one sequence's cells. Of `keep` and the mask, one is 0."""
        for i in unrolled(across):
            column, thr = cuda.threadIdx.x % LANES + i * LANES, constants[THR, i]
            z = sigmoid(cell[Z, i] + constants[Z, i] + product(row, column))
            r = sigmoid(cell[R, i] + constants[R, i] + product(row, units + column))
            qg = constants[RECURRENT_G, i] + product(row, 2 * units + column)
            g = tanh(cell[G, i] + constants[G, i] + r * qg)
            c = h[i] + (keep + cell[MASK, i]) * (real(1) - z) * (g - h[i])
            fired = real(1) if c > thr else real(0)
            h[i], trace[i] = c - thr if c > thr else c, real(TRACE_DECAY) * trace[i] + real(TRACE_GAIN) * fired * c
            cell[Z, i], cell[R, i], cell[G, i], cell[QG, i], cell[FIRED, i], cell[Y, i] = z, r, g, qg, fired, fired * c

    def egru_forward(
        inputs: Inputs, gates: Array, outputs: Outputs, space: Workspace, sequences: Sequences, keep: float
    ) -> None:
        """`gates` is (batch, time, 3, padded hidden), and holds the projections. With 4, it takes z, r, g and qg.

        A thread keeps h and the trace of its cells in registers. Step -1 only posts the initial y.
        """
        hidden, number = inputs.thr.shape[0], quotient(cuda.blockIdx.x, space.members)
        member, lane, meetings = cuda.blockIdx.x - number * space.members, cuda.threadIdx.x % LANES, 0
        h, trace = cuda.local.array((turns, deep, across), real), cuda.local.array((turns, deep, across), real)
        cells, constants = (
            cuda.local.array((deep, FIELDS, across), real),
            cuda.local.array((turns, CONSTANTS, across), real),
        )
        unmasked = real(keep) if inputs.zoneout_mask is None else real(0)
        load_slab(space, 0, member)
        for k in range(turns):
            load_constants(constants[k], inputs, (member + k * space.members) * units + lane)

        for job in range(number, jobs_of(sequences, space), space.counters.shape[0]):
            for step in range(-1, take_seats(sequences, space, job)):
                for k in range(turns):
                    slab = member + k * space.members
                    unit, count = slab * units + lane, cells_within(slab * units + lane, hidden)
                    for j in unrolled(deep):
                        seat = seat_of(sequences, j, step)
                        live, place = count if (step >= 0) & (seat.left > 0) else 0, (seat.batch, seat.time, unit)
                        for gate in unrolled(3):
                            index = seat.batch, seat.time, gate, unit
                            unpack(cells[j, gate], load_run(gates, index, 3, LANES, live, across))
                        unpack(cells[j, MASK], load_run(inputs.zoneout_mask, place, 2, LANES, live, across))
                    wait_for_team(space, number, meetings)
                    if step >= 0:
                        multiply(space, 0, slab, number, meetings)
                    else:
                        for j in unrolled(deep):
                            seat = seat_of(sequences, j, step)
                            live, start = count if seat.left > 0 else 0, (seat.sequence, unit)
                            unpack(cells[j, Y], load_run(inputs.initial_y, start, 1, LANES, live, across))
                            unpack(h[k, j], load_run(inputs.initial_h, start, 1, LANES, live, across))
                            unpack(trace[k, j], load_run(inputs.initial_trace, start, 1, LANES, live, across))

                    for j in unrolled(deep):
                        seat = seat_of(sequences, j, step)
                        if (step >= 0) & (seat.left > 0):
                            advance(cells[j], h[k, j], trace[k, j], constants[k], seat.row, unmasked)
                        for i in unrolled(across):
                            valid = (i < count) & (seat.left > 0)
                            post(space, number, meetings + 1, seat.row, unit + i * LANES, cells[j, Y, i:], valid)
                    if k == turns - 1:
                        arrive(space, number)  # before the stores below, which the team need not wait for

                    for j in unrolled(deep):
                        seat = seat_of(sequences, j, step)
                        if (step >= 0) & (seat.left > 0):
                            place = seat.batch, seat.time, unit
                            store_run(outputs.y, place, 2, LANES, count, across, cells[j, Y])
                            store_run(outputs.h, place, 2, LANES, count, across, h[k, j])
                            store_run(outputs.output_gate, place, 2, LANES, count, across, cells[j, FIRED])
                            store_run(outputs.trace, place, 2, LANES, count, across, trace[k, j])
                    for j in unrolled(deep):
                        seat = seat_of(sequences, j, step)
                        if (step >= 0) & (seat.left > 0) & (gates.shape[2] == 4):
                            for gate in unrolled(4):
                                index = seat.batch, seat.time, gate, unit
                                store_run(gates, index, 3, LANES, count, across, cells[j, gate])
                    for j in unrolled(deep):
                        seat = seat_of(sequences, j, step)
                        if seat.left == 1:
                            end = seat.sequence, unit
                            store_run(outputs.final_y, end, 1, LANES, count, across, cells[j, Y])
                            store_run(outputs.final_h, end, 1, LANES, count, across, h[k, j])
                            store_run(outputs.final_trace, end, 1, LANES, count, across, trace[k, j])
                meetings += 1

    return Kernel(egru_forward, shared, WARPS, cooperative=True)
