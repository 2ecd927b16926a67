"""The kernel for one token, as in generation. It is bound by memory, and reads and writes each state once."""

from ...._core.numerics import LOG2_E
from ...._cuda.language import Array, Kernel, cuda
from ...._cuda.language.activations import sigmoid, softplus
from ...._cuda.language.primitives import exp2, load, store
from ...._cuda.tiles.lanes import QUAD_LEVELS, sum_over_lanes
from ..contract import Inputs
from .parts import Variant

WARPS = 4
LANES = 2**QUAD_LEVELS  # that share a channel


def token_kernel(variant: Variant) -> Kernel:
    states = variant.states
    through_softplus = variant.softplus
    gated = variant.gated
    real, scalar = variant.scalars
    twice = variant.twice
    constant_B, constant_C = variant.constant

    def selective_scan_token(inputs: Inputs, y: Array, final_state: Array) -> None:
        """Adjacent lanes own interleaved states of a channel. `final_state` may be the initial state's array."""
        u, delta, A, B, C, D, z, delta_bias, initial_state = inputs
        thread = cuda.threadIdx.x
        batch, _, channels = u.shape
        item = (cuda.blockIdx.x * cuda.blockDim.x + thread) // LANES
        offset = thread % LANES
        row = item // channels
        channel = item - row * channels
        active = row < batch
        row_B, group_B = (0, channel) if constant_B else (row, channel * B.shape[2] // channels)
        row_C, group_C = (0, channel) if constant_C else (row, channel * C.shape[2] // channels)

        x = real(load(u, (row, 0, channel), active))
        dt = real(load(delta, (row, 0, channel), active)) + load(delta_bias, (channel,), active)
        dt = softplus(dt) if through_softplus else dt
        out = real(0)
        for first in range(0, states, LANES):
            state = first + offset
            valid = active & (state < states)
            decay = exp2(dt * real(LOG2_E) * scalar(load(A, (channel, state), valid)))
            h = decay * load(initial_state, (row, channel, state), valid)
            h += dt * x * load(B, (row_B, 0, group_B, state), valid)
            store(final_state, (row, channel, state), h, valid)
            out += (load(C, (row_C, 0, group_C, state), valid) * h).real

        out = twice * sum_over_lanes(out, QUAD_LEVELS) + load(D, (channel,), active) * x
        if gated:
            gate = real(load(z, (row, 0, channel), active))
            out *= gate * sigmoid(gate)
        store(y, (row, 0, channel), out, active & (offset == 0))

    return Kernel(selective_scan_token, max_warps=WARPS)
