"""For `g=None`: the weights and gates that make each slot the mean so far, weighted by `exp(s)`, and their gradient.

With Z the running logsumexp and d = s[t] - Z[t-1], the weight is sigmoid(d), the gate -softplus(d), and Z grows by
softplus(d). Unlike a difference of two values of Z, that keeps a small gate's digits. Z is held as the largest s and
the rest, so that a large s costs none either. The first step whose s is above -inf has weight 1 and gate 0.
"""

import numpy as np

from ...._core.sequences import Sequences
from ...._cuda.language import Array, Device, Kernel, cuda, unrolled
from ...._cuda.language.activations import sigmoid, softplus
from ...._cuda.language.primitives import exp
from ...._cuda.tiles.chunks import backwards
from ...._cuda.tiles.steps import runs_of
from ..contract import Inputs
from .slots import STEPS, blocks_of_slots, own_slot


def means_kernel(acc_dtype: str) -> Kernel:
    real = np.dtype(acc_dtype).type
    steps = runs_of(STEPS)

    def attention_means(s: Array, weights: Array, gates: Array, sequences: Sequences) -> None:
        """A thread owns one slot of one sequence."""
        chunk, head, slot = own_slot(s, sequences)
        values = cuda.local.array(STEPS, real)
        logs = cuda.local.array(STEPS, real)
        nothing = real(-np.inf)
        peak = nothing
        rest = real(0)
        for first in range(0, chunk.steps, STEPS):
            steps.load(values, s, chunk, first, head, slot)
            for i in unrolled(STEPS):
                given = values[i]
                lead = nothing if given == nothing else given - peak - rest
                values[i] = sigmoid(lead)
                logs[i] = real(0) if peak == nothing else -softplus(lead)
                rest = softplus(-lead) if given > peak else rest + softplus(lead)
                peak = max(peak, given)
            steps.store(weights, chunk, first, head, slot, values)
            steps.store(gates, chunk, first, head, slot, logs)

    return Kernel(attention_means, max_warps=1)


def means_backward_kernel(acc_dtype: str) -> Kernel:
    real = np.dtype(acc_dtype).type
    steps = runs_of(STEPS)

    def attention_means_backward(
        d_s: Array, weights: Array, gates: Array, d_weights: Array, d_gates: Array, sequences: Sequences
    ) -> None:
        """A thread owns one slot of one sequence, and carries the gradient of Z back through it."""
        chunk, head, slot = own_slot(d_s, sequences)
        chunk = backwards(chunk)
        weight = cuda.local.array(STEPS, real)
        gate = cuda.local.array(STEPS, real)
        d_weight = cuda.local.array(STEPS, real)
        d_gate = cuda.local.array(STEPS, real)
        d_lead = cuda.local.array(STEPS, real)
        d_total = real(0)
        for first in range(0, chunk.steps, STEPS):
            steps.load(weight, weights, chunk, first, head, slot)
            steps.load(gate, gates, chunk, first, head, slot)
            steps.load(d_weight, d_weights, chunk, first, head, slot)
            steps.load(d_gate, d_gates, chunk, first, head, slot)
            for i in unrolled(STEPS):
                opens = (weight[i] == real(1)) & (gate[i] == real(0))
                d_lead[i] = d_total if opens else weight[i] * (d_weight[i] * exp(gate[i]) - d_gate[i] + d_total)
                d_total -= d_lead[i]
            steps.store(d_s, chunk, first, head, slot, d_lead)

    return Kernel(attention_means_backward, max_warps=1)


def with_gates(device: Device, inputs: Inputs, sequences: Sequences, acc_dtype: str) -> Inputs:
    weights, gates = (device.scratch(inputs.s.shape, acc_dtype) for _ in range(2))
    device.launch(means_kernel, acc_dtype, blocks_of_slots(inputs.s, sequences), 1, inputs.s, weights, gates, sequences)
    return inputs._replace(s=weights, g=gates)


def gather_gradient(
    device: Device, d_s: Array, gated: Inputs, gradients: Inputs, sequences: Sequences, acc_dtype: str
) -> None:
    arrays = d_s, gated.s, gated.g, gradients.s, gradients.g
    device.launch(means_backward_kernel, acc_dtype, blocks_of_slots(d_s, sequences), 1, *arrays, sequences)
