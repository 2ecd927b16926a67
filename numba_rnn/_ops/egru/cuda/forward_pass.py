"""The forward time loop, in one kernel. The input's projection is ready before it starts."""

import numpy as np
from numpy import int32

from ...._algorithms.persistent.block_group import arrive, team_functions, wait_for_team
from ...._algorithms.persistent.plan import WARPS, Team, Workspace
from ...._core.sequences import Sequences
from ...._cuda.language import Array, Kernel, Number, cuda, device_function, unrolled
from ...._cuda.language.activations import sigmoid
from ...._cuda.language.primitives import load, prefetch, tanh
from ...._cuda.tiles.chunks import quotient
from ..contract import TRACE_DECAY, TRACE_GAIN, Inputs, Outputs
from .thread_layout import LANES, Seat, jobs_of, seating

# A cell opens with its projections and its mask, and ends with what backward needs, and two of the outputs.
Z, R, G, QG, FIRED, Y, FIELDS = range(7)
MASK = QG
RECURRENT_G, THR, CONSTANTS = range(3, 6)  # a unit's constants, after the biases of Z, R and G


def forward_kernel(team: Team) -> Kernel:
    real, units, turns = np.dtype(team.number).type, team.shape.units, team.turns
    shared, load_slab, multiply, product, post = team_functions(team, 1)
    deep, across, take_seats, seat_of, read, write = seating(team, shared, backward=False)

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
    def read_step(cell: Array, gates: Array, mask: Array, seat: Seat, hidden: int) -> None:
        end = hidden if seat.left > 0 else 0
        for gate in unrolled(3):
            read(cell[gate], gates, (seat.batch, seat.time, gate), seat.unit, end)
        read(cell[MASK], mask, (seat.batch, seat.time), seat.unit, end)

    @device_function
    def write_step(outputs: Outputs, gates: Array, seat: Seat, cell: Array, h: Array, trace: Array) -> None:
        place, hidden = (seat.batch, seat.time), outputs.y.shape[2]
        write(outputs.y, place, seat.unit, hidden, cell[Y])
        write(outputs.h, place, seat.unit, hidden, h)
        write(outputs.output_gate, place, seat.unit, hidden, cell[FIRED])
        write(outputs.trace, place, seat.unit, hidden, trace)
        if gates.shape[2] == 4:
            for gate in unrolled(4):
                write(gates, (seat.batch, seat.time, gate), seat.unit, gates.shape[3], cell[gate])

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
        mask, unmasked = inputs.zoneout_mask, real(keep) if inputs.zoneout_mask is None else real(0)
        load_slab(space, 0, member)
        for k in range(turns):
            load_constants(constants[k], inputs, (member + k * space.members) * units + lane)

        for job in range(number, jobs_of(sequences, space), space.counters.shape[0]):
            for step in range(-1, take_seats(sequences, space, job, member)):
                for k in range(turns):
                    if step >= 0:
                        # The product leaves registers for one sequence's projections. The others' wait in the L2 cache.
                        read_step(cells[0], gates, mask, seat_of(sequences, space, k, int32(0), step), hidden)
                        for j in unrolled(1, deep):
                            seat = seat_of(sequences, space, k, j, step)
                            sector = seat.unit - lane + lane * LANES
                            for gate in unrolled(3):
                                valid = (lane < across) & (sector < hidden) & (seat.left > 0)
                                prefetch(gates, (seat.batch, seat.time, gate, sector), valid)
                        wait_for_team(space, number, meetings)
                        multiply(space, 0, member + k * space.members, number, meetings)
                        for j in unrolled(1, deep):
                            read_step(cells[j], gates, mask, seat_of(sequences, space, k, j, step), hidden)
                    else:
                        wait_for_team(space, number, meetings)
                        for j in unrolled(deep):
                            seat = seat_of(sequences, space, k, j, step)
                            end = hidden if seat.left > 0 else 0
                            read(cells[j, Y], inputs.initial_y, (seat.sequence,), seat.unit, end)
                            read(h[k, j], inputs.initial_h, (seat.sequence,), seat.unit, end)
                            read(trace[k, j], inputs.initial_trace, (seat.sequence,), seat.unit, end)

                    for j in unrolled(deep):
                        seat = seat_of(sequences, space, k, j, step)
                        if seat.left > 0:
                            if step >= 0:
                                advance(cells[j], h[k, j], trace[k, j], constants[k], seat.row, unmasked)
                            for i in unrolled(across):
                                unit = seat.unit + i * LANES
                                post(space, number, meetings + 1, seat.row, unit, cells[j, Y, i:], unit < hidden)
                    if k == turns - 1:
                        arrive(space, number)  # before the stores below, which the team need not wait for

                    for j in unrolled(deep):
                        seat = seat_of(sequences, space, k, j, step)
                        if (step >= 0) & (seat.left > 0):
                            write_step(outputs, gates, seat, cells[j], h[k, j], trace[k, j])
                        if seat.left == 1:
                            write(outputs.final_y, (seat.sequence,), seat.unit, hidden, cells[j, Y])
                            write(outputs.final_h, (seat.sequence,), seat.unit, hidden, h[k, j])
                            write(outputs.final_trace, (seat.sequence,), seat.unit, hidden, trace[k, j])
                meetings += 1

    return Kernel(egru_forward, shared, WARPS, cooperative=True)
