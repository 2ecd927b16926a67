"""For `g=None`: the weights and gates that make each slot the mean so far, weighted by `exp(s)`, and their gradient.

With Z the running logsumexp and d = s[t] - Z[t-1], the weight is sigmoid(d), the gate -softplus(d), and Z grows by
softplus(d). Unlike a difference of two values of Z, that keeps a small gate's digits.
"""

import numpy as np

from ...._core.sequences import Sequences
from ...._cuda.language import Array, Kernel, Machine, cuda, unrolled
from ...._cuda.language.activations import sigmoid, softplus
from ...._cuda.language.primitives import exp, load_patch, store_patch, unpack
from ...._cuda.tiles.chunks import backwards
from ..contract import Inputs
from .slots import STEPS, blocks_of_slots, own_slot


def means_kernel(number: str) -> Kernel:
    real = np.dtype(number).type

    def attention_means(s: Array, weights: Array, gates: Array, sequences: Sequences) -> None:
        """A thread owns one slot of one sequence."""
        chunk, head, slot, wanted = own_slot(s, sequences)
        values, logs, total = cuda.local.array(STEPS, real), cuda.local.array(STEPS, real), real(0)
        for first in range(0, chunk.steps, STEPS):
            index, left = (chunk.row, chunk.origin + chunk.direction * first, head, slot), chunk.steps - first
            unpack(values, load_patch(s, index, chunk.direction, left, wanted, STEPS, 1, 1))
            for i in unrolled(STEPS):
                if first + i == 0:
                    total, values[i], logs[i] = values[i], 1, 0
                else:
                    lead = values[i] - total
                    total = max(total, values[i]) + softplus(-abs(lead))
                    values[i], logs[i] = sigmoid(lead), -softplus(lead)
            store_patch(weights, index, chunk.direction, left, wanted, STEPS, 1, 1, values)
            store_patch(gates, index, chunk.direction, left, wanted, STEPS, 1, 1, logs)

    return Kernel(attention_means, max_warps=1)


def means_backward_kernel(number: str) -> Kernel:
    real = np.dtype(number).type

    def attention_means_backward(
        d_s: Array, weights: Array, gates: Array, d_weights: Array, d_gates: Array, sequences: Sequences
    ) -> None:
        """A thread owns one slot of one sequence, and carries the gradient of Z back through it."""
        chunk, head, slot, wanted = own_slot(d_s, sequences)
        chunk, values, d_total = backwards(chunk), cuda.local.array((4, STEPS), real), real(0)
        for first in range(0, chunk.steps, STEPS):
            index, left = (chunk.row, chunk.origin + chunk.direction * first, head, slot), chunk.steps - first
            for j in unrolled(4):
                array = (weights, gates, d_weights, d_gates)[j]
                unpack(values[j], load_patch(array, index, chunk.direction, left, wanted, STEPS, 1, 1))
            for i in unrolled(STEPS):
                d_lead = values[0, i] * (values[2, i] * exp(values[1, i]) - values[3, i] + d_total)
                values[0, i] = d_total if i == left - 1 else d_lead
                d_total -= d_lead
            store_patch(d_s, index, chunk.direction, left, wanted, STEPS, 1, 1, values)

    return Kernel(attention_means_backward, max_warps=1)


def with_gates(machine: Machine, inputs: Inputs, sequences: Sequences, number: str) -> Inputs:
    weights, gates = (machine.scratch(inputs.s.shape, number) for _ in range(2))
    machine.launch(means_kernel, number, blocks_of_slots(inputs.s, sequences), 1, inputs.s, weights, gates, sequences)
    return inputs._replace(s=weights, g=gates)


def gather_gradient(
    machine: Machine, d_s: Array, gated: Inputs, gradients: Inputs, sequences: Sequences, number: str
) -> None:
    arrays = d_s, gated.s, gated.g, gradients.s, gradients.g
    machine.launch(means_backward_kernel, number, blocks_of_slots(d_s, sequences), 1, *arrays, sequences)
