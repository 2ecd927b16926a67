"""The step's two kernels. `x_proj` sums over all channels, so the scan must wait for a second launch.

Both are bound by latency: each starts all of its reads before it waits for any.
"""

from typing import Any, NamedTuple

import numpy as np

from ..._core.numerics import LOG2_E
from ..._core.sequences import Sequences
from ..._cuda.language import WARP, Array, Device, Kernel, SharedMemory, cuda, unrolled
from ..._cuda.language.activations import sigmoid, softplus
from ..._cuda.language.primitives import exp, exp2, load, load_patch, load_run, read_vector, store, store_patch, unpack
from ..._cuda.language.views import in_vectors
from ..._cuda.tiles.indices import ceil_div, divmod32, lane_id, warp_id
from ..._cuda.tiles.lanes import QUAD_LEVELS, halve_over_lanes, sum_over_lanes
from ..causal_conv1d.contract import Inputs as ConvInputs
from ..causal_conv1d.cuda.token import token_convolver
from .contract import Inputs, Options

WARPS = 8
THREADS = WARPS * WARP
VECTOR = 4
BAND = WARP * VECTOR  # channels of a block of the first kernel
OUTPUTS = 16  # of `x_proj`, that a warp takes at once
LANES = 2**QUAD_LEVELS  # that share a channel in the second
BANDS_AT_ONCE = 16


class Variant(NamedTuple):
    acc_dtype: str
    width: int
    rank: int
    states: int
    aligned: bool


def project_kernel(variant: Variant) -> Kernel:
    real = np.dtype(variant.acc_dtype).type
    convolve_token = token_convolver(variant.acc_dtype, variant.width, silu=True)
    outputs = variant.rank + 2 * variant.states
    vector = VECTOR if variant.aligned else 1
    shared = SharedMemory(per_warp=False)
    shared_u = shared.array((BAND,), real)

    def mamba_step_project(conv: ConvInputs, conv_state: Array, x_proj: Array, u: Array, partials: Array) -> None:
        """A block convolves a band of one sequence's channels, and multiplies by `x_proj`, (1, outputs, channels)."""
        channels = u.shape[1]
        row, band = divmod32(cuda.blockIdx.x, partials.shape[1])
        column = band * BAND + lane_id() * VECTOR
        weights = cuda.local.array((OUTPUTS, VECTOR), real)
        own_u = cuda.local.array(VECTOR, real)
        sums = cuda.local.array(OUTPUTS, real)

        for first in range(0, outputs, WARPS * OUTPUTS):
            output = first + warp_id()
            rows = ceil_div(outputs - output, WARPS)
            fetched = load_patch(x_proj, (0, output, column), WARPS, rows, channels - column, OUTPUTS, VECTOR, vector)
            if first == 0:
                if cuda.threadIdx.x < BAND:
                    channel = band * BAND + cuda.threadIdx.x
                    value = convolve_token(conv, conv_state, row, channel) if channel < channels else real(0)
                    shared_u()[cuda.threadIdx.x] = value
                    store(u, (row, channel), value, channel < channels)
                cuda.syncthreads()
            read_vector(own_u, shared_u(), (lane_id() * VECTOR,), VECTOR)
            unpack(weights, fetched)
            for i in unrolled(OUTPUTS):
                sums[i] = 0
                for j in unrolled(VECTOR):
                    sums[i] += weights[i, j] * own_u[j]
            halve_over_lanes(sums, 8, 16)
            halve_over_lanes(sums, 4, 8)
            halve_over_lanes(sums, 2, 4)
            halve_over_lanes(sums, 1, 2)
            total = sum_over_lanes(sums[0], 1)
            output += lane_id() // 2 * WARPS
            store(partials, (row, band, output), total, (output < outputs) & (lane_id() % 2 == 0))

    return Kernel(mamba_step_project, shared, WARPS, min_blocks=3)


def scan_kernel(variant: Variant) -> Kernel:
    real = np.dtype(variant.acc_dtype).type
    rank = variant.rank
    states = variant.states
    outputs = rank + 2 * states
    vector = VECTOR if variant.aligned else 1
    own_rank = ceil_div(rank, LANES * VECTOR) * VECTOR
    own_states = ceil_div(states, LANES * VECTOR) * VECTOR
    shared = SharedMemory(per_warp=False)
    projected = shared.array((outputs + LANES * max(own_rank, own_states),), real)  # dt, B and C, and room to overrun

    def mamba_step_scan(inputs: Inputs, u: Array, partials: Array, y: Array, ssm_state: Array) -> None:
        """A quad of lanes owns one channel of one sequence. `dt_proj` and `A_log` have a first axis of 1."""
        channels = u.shape[1]
        row, block = divmod32(cuda.blockIdx.x, ceil_div(channels, THREADS // LANES))
        channel = (block * THREADS + cuda.threadIdx.x) // LANES
        active = channel < channels
        first_rank = cuda.threadIdx.x % LANES * own_rank
        first_state = cuda.threadIdx.x % LANES * own_states
        rank_left = rank - first_rank if active else 0
        states_left = states - first_state if active else 0

        fetched_weights = load_patch(inputs.dt_proj, (0, channel, first_rank), 1, 1, rank_left, 1, own_rank, vector)
        fetched_logs = load_patch(inputs.A_log, (0, channel, first_state), 1, 1, states_left, 1, own_states, vector)
        fetched_h = load_patch(inputs.ssm_state, (row, channel, first_state), 1, 1, states_left, 1, own_states, vector)
        x = load(u, (row, channel), active)
        gate = real(load(inputs.xz, (row, 0, channels + channel), active))
        bias = load(inputs.dt_bias, (channel,), active)
        skip = load(inputs.D, (channel,), active)

        parts = cuda.local.array(BANDS_AT_ONCE, real)
        for output in range(cuda.threadIdx.x, outputs, THREADS):
            total = real(0)
            for band in range(0, partials.shape[1], BANDS_AT_ONCE):
                count = partials.shape[1] - band
                unpack(parts, load_run(partials, (row, band, output), axis=1, count=count, size=BANDS_AT_ONCE))
                for i in range(BANDS_AT_ONCE):
                    total += parts[i]
            projected()[output] = total
        cuda.syncthreads()

        weights = cuda.local.array(own_rank, real)
        unpack(weights, fetched_weights)
        dt = real(0)
        for i in unrolled(own_rank):
            dt += weights[i] * projected()[first_rank + i] if i < rank_left else real(0)
        dt = softplus(sum_over_lanes(dt, QUAD_LEVELS) + bias)

        logs = cuda.local.array(own_states, real)
        h = cuda.local.array(own_states, real)
        unpack(logs, fetched_logs)
        unpack(h, fetched_h)
        out = real(0)
        for i in unrolled(own_states):
            b = projected()[rank + first_state + i]
            c = projected()[rank + states + first_state + i]
            h[i] = exp2(-dt * real(LOG2_E) * exp(logs[i])) * h[i] + dt * x * b
            out += c * h[i] if i < states_left else real(0)
        store_patch(ssm_state, (row, channel, first_state), h, columns=states_left, width=own_states, vector=vector)
        out = (sum_over_lanes(out, QUAD_LEVELS) + skip * x) * gate * sigmoid(gate)
        store(y, (row, 0, channel), out, active & (first_state == 0))

    return Kernel(mamba_step_scan, shared, WARPS, min_blocks=4 if own_rank + 2 * own_states <= 32 else 1)


def forward(
    inputs: Inputs, sequences: Sequences, options: Options, outputs: Any, saved: Any, acc_dtype: str, device: Device
) -> None:
    y, conv_state, ssm_state = outputs
    batch, _, channels = y.shape
    matrices = inputs.x_proj, inputs.dt_proj, inputs.A_log
    aligned = in_vectors(device, VECTOR, *matrices, inputs.ssm_state, ssm_state)
    variant = Variant(acc_dtype, inputs.conv_weight.shape[1], inputs.dt_proj.shape[1], inputs.A_log.shape[1], aligned)
    x_proj, dt_proj, A_log = (device.view(each, (1, *each.shape), (0, *each.strides)) for each in matrices)

    bands = ceil_div(channels, BAND)
    u = device.scratch((batch, channels), acc_dtype)
    partials = device.scratch((batch, bands, x_proj.shape[1]), acc_dtype)
    conv = ConvInputs(inputs.xz, inputs.conv_weight, inputs.conv_bias, inputs.conv_state)
    device.launch(project_kernel, variant, batch * bands, WARPS, conv, conv_state, x_proj, u, partials)

    needed = inputs._replace(
        dt_proj=dt_proj, A_log=A_log, x_proj=None, conv_weight=None, conv_bias=None, conv_state=None
    )
    blocks = batch * ceil_div(channels, THREADS // LANES)
    device.launch(scan_kernel, variant, blocks, WARPS, needed, u, partials, y, ssm_state)
