"""The RNN as a cell of the persistent loop, for heads too wide for the `narrow` kernel."""

import functools

from ...._algorithms.persistent import cell as persistent
from ...._algorithms.persistent import loop as persistent_loop
from ...._core.sequences import Sequences
from ...._cuda.language import Array, Device, device_function
from ...._cuda.language.views import unflattened
from ..contract import Loop
from .cell import Cell, cell_functions


@functools.cache
def _as_persistent(cell: Cell) -> persistent.Cell:
    activate, _ = cell_functions(cell)
    real = cell.real

    @device_function
    def forward(state: Array, given: Array, gates: Array, constants: Array, settings: Array, results: Array) -> None:
        h = activate(gates[0] + given[0], real(0), real(0))
        state[0] = h
        results[0] = h

    @device_function
    def backward(state: Array, given: Array, gates: Array, constants: Array, settings: Array, results: Array) -> None:
        d_x = activate(state[0] + given[0], given[1], real(settings[0]))
        state[0] = 0  # all of h's gradient comes by way of the weight
        gates[0] = d_x
        results[0] = d_x

    step = backward if cell.backward else forward
    return persistent.Cell(step, cell.backward, cell.acc_dtype, states=1, gates=1, reads=(1, 1), writes=(1,))


def run(
    device: Device, cell: Cell, loop: Loop, weight: Array, sequences: Sequences, sharing: int, limit: float
) -> None:
    _, _, heads, size = loop.results.shape
    given, y, start, results, finish = (persistent.as_fields(device, array, heads=None) for array in loop)
    persistent_loop.run(
        device,
        _as_persistent(cell._replace(aligned=False)),
        persistent.Arrays((given, y), (results,), (start,), (finish,), settings=(limit,)),
        unflattened(device, weight, 2, 1, size),
        cell.operand,
        sequences,
        persistent_loop.Heads(heads, size, sharing),
    )
