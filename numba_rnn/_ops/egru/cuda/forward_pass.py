"""The forward time loop, in one kernel. The input's projection is ready before it starts."""

import numpy as np
from numpy import int32

from ...._algorithms.persistent.block_group import arrive, group_functions, wait_for_group
from ...._algorithms.persistent.plan import WARPS, BlockGroup, Workspace
from ...._core.sequences import Sequences
from ...._cuda.language import Array, Kernel, Scalar, cuda, device_function, unrolled
from ...._cuda.language.activations import sigmoid
from ...._cuda.language.primitives import load, prefetch, tanh
from ...._cuda.tiles.indices import divmod32
from ..contract import TRACE_DECAY, TRACE_GAIN, Inputs, Outputs
from .thread_layout import LANES, OwnCells, cell_layout, jobs_of

# A cell opens with its projections and its mask, and ends with what backward needs, and two of the outputs.
Z, R, G, QG, FIRED, Y, FIELDS = range(7)
MASK = QG
RECURRENT_G, THR, CONSTANTS = range(3, 6)  # a unit's constants, after the biases of Z, R and G


def forward_kernel(group: BlockGroup) -> Kernel:
    real = np.dtype(group.acc_dtype).type
    units = group.shape.units
    turns = group.turns
    block = group_functions(group, 1)
    layout = cell_layout(group, block.shared, backward=False)
    deep = layout.deep
    across = layout.across

    @device_function
    def load_constants(constants: Array, inputs: Inputs, first: int) -> None:
        hidden = inputs.thr.shape[0]
        for i in unrolled(across):
            unit = first + i * LANES
            for gate in unrolled(3):
                own = real(load(inputs.bias, (gate * hidden + unit,), unit < hidden))
                recurrent = real(load(inputs.recurrent_bias, (gate * hidden + unit,), unit < hidden))
                constants[gate, i] = own if gate == G else own + recurrent
                constants[RECURRENT_G, i] = recurrent
            constants[THR, i] = load(inputs.thr, (unit,), unit < hidden)

    @device_function
    def read_step(cell: Array, gates: Array, mask: Array, own: OwnCells, hidden: int) -> None:
        end = hidden if own.left > 0 else 0
        for gate in unrolled(3):
            layout.read(cell[gate], gates, (own.batch, own.time, gate), own.unit, end)
        layout.read(cell[MASK], mask, (own.batch, own.time), own.unit, end)

    @device_function
    def write_step(outputs: Outputs, gates: Array, own: OwnCells, cell: Array, h: Array, trace: Array) -> None:
        index, hidden = (own.batch, own.time), outputs.y.shape[2]
        layout.write(outputs.y, index, own.unit, hidden, cell[Y])
        layout.write(outputs.h, index, own.unit, hidden, h)
        layout.write(outputs.output_gate, index, own.unit, hidden, cell[FIRED])
        layout.write(outputs.trace, index, own.unit, hidden, trace)
        if gates.shape[2] == 4:
            for gate in unrolled(4):
                layout.write(gates, (own.batch, own.time, gate), own.unit, gates.shape[3], cell[gate])

    @device_function
    def advance(cell: Array, h: Array, trace: Array, constants: Array, row: int, keep: Scalar) -> None:
        """One step of one sequence's cells. Of `keep` and the mask, one is 0."""
        for i in unrolled(across):
            column = cuda.threadIdx.x % LANES + i * LANES
            thr = constants[THR, i]
            z = sigmoid(cell[Z, i] + constants[Z, i] + block.product(row, column))
            r = sigmoid(cell[R, i] + constants[R, i] + block.product(row, units + column))
            qg = constants[RECURRENT_G, i] + block.product(row, 2 * units + column)
            g = tanh(cell[G, i] + constants[G, i] + r * qg)
            c = h[i] + (keep + cell[MASK, i]) * (real(1) - z) * (g - h[i])
            fired = real(1) if c > thr else real(0)
            h[i] = c - thr if c > thr else c
            trace[i] = real(TRACE_DECAY) * trace[i] + real(TRACE_GAIN) * fired * c
            cell[Z, i] = z
            cell[R, i] = r
            cell[G, i] = g
            cell[QG, i] = qg
            cell[FIRED, i] = fired
            cell[Y, i] = fired * c

    def egru_forward(
        inputs: Inputs, gates: Array, outputs: Outputs, space: Workspace, sequences: Sequences, keep: float
    ) -> None:
        """`gates` is (batch, time, 3, padded hidden), and holds the projections. With 4, it takes z, r, g and qg.

        A thread keeps h and the trace of its cells in registers. Step -1 only posts the initial y.
        """
        hidden = inputs.thr.shape[0]
        group_id, member = divmod32(cuda.blockIdx.x, space.members)
        lane = cuda.threadIdx.x % LANES
        phases = 0
        h = cuda.local.array((turns, deep, across), real)
        trace = cuda.local.array((turns, deep, across), real)
        cells = cuda.local.array((deep, FIELDS, across), real)
        constants = cuda.local.array((turns, CONSTANTS, across), real)
        mask = inputs.zoneout_mask
        unmasked = real(keep) if inputs.zoneout_mask is None else real(0)
        block.load_shard(space, 0, member)
        for k in range(turns):
            load_constants(constants[k], inputs, (member + k * space.members) * units + lane)

        for job in range(group_id, jobs_of(sequences, space), space.counters.shape[0]):
            for step in range(-1, layout.assign_rows(sequences, space, job, member)):
                for k in range(turns):
                    if step >= 0:
                        # The product leaves registers for one sequence's projections. The others' wait in the L2 cache.
                        read_step(cells[0], gates, mask, layout.own_cells(sequences, space, k, int32(0), step), hidden)
                        for j in unrolled(1, deep):
                            own = layout.own_cells(sequences, space, k, j, step)
                            sector = own.unit - lane + lane * LANES
                            for gate in unrolled(3):
                                valid = (lane < across) & (sector < hidden) & (own.left > 0)
                                prefetch(gates, (own.batch, own.time, gate, sector), valid)
                        wait_for_group(space, group_id, phases)
                        block.multiply(space, 0, member + k * space.members, group_id, phases)
                        for j in unrolled(1, deep):
                            read_step(cells[j], gates, mask, layout.own_cells(sequences, space, k, j, step), hidden)
                    else:
                        wait_for_group(space, group_id, phases)
                        for j in unrolled(deep):
                            own = layout.own_cells(sequences, space, k, j, step)
                            end = hidden if own.left > 0 else 0
                            layout.read(cells[j, Y], inputs.initial_y, (own.sequence,), own.unit, end)
                            layout.read(h[k, j], inputs.initial_h, (own.sequence,), own.unit, end)
                            layout.read(trace[k, j], inputs.initial_trace, (own.sequence,), own.unit, end)

                    for j in unrolled(deep):
                        own = layout.own_cells(sequences, space, k, j, step)
                        if own.left > 0:
                            if step >= 0:
                                advance(cells[j], h[k, j], trace[k, j], constants[k], own.row, unmasked)
                            for i in unrolled(across):
                                unit = own.unit + i * LANES
                                block.post(space, group_id, phases + 1, own.row, unit, cells[j, Y, i:], unit < hidden)
                    if k == turns - 1:
                        arrive(space, group_id)  # before the stores below, which the block group need not wait for

                    for j in unrolled(deep):
                        own = layout.own_cells(sequences, space, k, j, step)
                        if (step >= 0) & (own.left > 0):
                            write_step(outputs, gates, own, cells[j], h[k, j], trace[k, j])
                        if own.left == 1:
                            layout.write(outputs.final_y, (own.sequence,), own.unit, hidden, cells[j, Y])
                            layout.write(outputs.final_h, (own.sequence,), own.unit, hidden, h[k, j])
                            layout.write(outputs.final_trace, (own.sequence,), own.unit, hidden, trace[k, j])
                phases += 1

    return Kernel(egru_forward, block.shared, WARPS, cooperative=True)
