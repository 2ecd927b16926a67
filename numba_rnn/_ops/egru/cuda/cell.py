"""One step of one unit of the event-based GRU, forward and backward, for the persistent loop."""

import functools

import numpy as np

from ...._algorithms.persistent.cell import Cell
from ...._cuda.language import Array, device_function, unrolled
from ...._cuda.language.activations import sigmoid
from ...._cuda.language.primitives import tanh
from ..contract import TRACE_DECAY, TRACE_GAIN

SAVED = 4  # z, r, h - g and qg
SUMS = 5  # over all steps: Az, Ar, Ag, r * Ag, and the threshold's gradient


@functools.cache
def forward_cell(acc_dtype: str) -> Cell:
    """It reads the projections and the mask. Its constants are the two biases and the threshold."""
    real = np.dtype(acc_dtype).type

    @device_function
    def step(state: Array, given: Array, gates: Array, constants: Array, settings: Array, results: Array) -> None:
        h = state[1]
        m = real(settings[0]) + given[3]  # one of the two is 0
        thr = constants[6]
        z = sigmoid(given[0] + (constants[0] + constants[3]) + gates[0])
        r = sigmoid(given[1] + (constants[1] + constants[4]) + gates[1])
        qg = constants[5] + gates[2]
        g = tanh(given[2] + constants[2] + r * qg)
        c = h + m * (real(1) - z) * (g - h)
        fired = real(1) if c > thr else real(0)
        state[0] = fired * c
        state[1] = c - thr if c > thr else c
        state[2] = real(TRACE_DECAY) * state[2] + real(TRACE_GAIN) * state[0]

        results[0] = state[0]
        results[1] = state[1]
        results[2] = fired
        results[3] = state[2]
        results[4] = z
        results[5] = r
        results[6] = h - g
        results[7] = qg

    return Cell(step, False, acc_dtype, 3, gates=3, reads=(3, 1), writes=(1, 1, 1, 1, SAVED), constants=(3, 3, 1))


@functools.cache
def backward_cell(acc_dtype: str) -> Cell:
    """It reads what was saved, h, the output gate, the mask and the four cotangents. Its constant is the threshold."""
    real = np.dtype(acc_dtype).type

    @device_function
    def step(state: Array, given: Array, gates: Array, constants: Array, settings: Array, results: Array) -> None:
        z = given[0]
        r = given[1]
        gap = given[2]  # the earlier h, less g
        qg = given[3]
        fired = given[5]
        m = real(settings[0]) + given[6]  # one of the two is 0
        thr = constants[0]
        c = given[4] + thr if fired > real(0) else given[4]
        opening = m * (real(1) - z)
        g = c - (real(1) - opening) * gap

        E = given[10] + state[2]
        Y = given[7] + state[0] + real(TRACE_GAIN) * E
        S = given[8] + state[1]
        triangle = real(settings[1]) * max(real(0), real(1) - real(settings[2]) * abs(c - thr))
        V = triangle * (given[9] + c * Y - thr * S)
        C = fired * Y + S + V
        Ag = opening * C * (real(1) - g * g)
        gates[0] = opening * C * gap * z
        gates[1] = Ag * qg * r * (real(1) - r)
        gates[2] = r * Ag
        state[0] = 0  # all of y's gradient comes by way of the weight
        state[1] = C - opening * C
        state[2] = real(TRACE_DECAY) * E

        for first in unrolled(0, 8, 4):  # to be written, and to be summed
            results[first] = gates[0]
            results[first + 1] = gates[1]
            results[first + 2] = Ag
            results[first + 3] = gates[2]
        results[8] = -(V + fired * S)

    return Cell(step, True, acc_dtype, 3, gates=3, reads=(SAVED, *[1] * 7), writes=(4,), sums=SUMS)
