"""The step's two kernels. `x_proj` sums over all channels, so the scan must wait for a second launch.

Both are bound by latency: each warms the cache while the kernel before it ends, and then starts all of its reads
before it waits for any. In a large batch a block takes several sequences, so that all blocks run at once.
"""

from typing import Any, NamedTuple

import numpy as np

from ..._core.numerics import LOG2_E
from ..._core.sequences import Sequences
from ..._cuda.language import WARP, Array, Device, Kernel, KernelFactory, SharedMemory, cuda, device_function, unrolled
from ..._cuda.language.activations import sigmoid, softplus
from ..._cuda.language.primitives import (
    clear,
    exp,
    exp2,
    load_patch,
    load_run,
    prefetch,
    read_vector,
    store,
    store_patch,
    store_run,
    unpack,
    wait_for_previous_kernel,
)
from ..._cuda.language.views import in_vectors, permuted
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
PROJECT_ROWS, SCAN_ROWS = THREADS // BAND, 4
PREFETCHED_STATES = 16  # by one request
RESIDENT = 3  # blocks of a multiprocessor


class Variant(NamedTuple):
    acc_dtype: str
    width: int
    rank: int
    states: int
    bands: int  # whose partial sums a thread reads at once
    aligned: bool
    rows: int  # of the batch, that a block takes


def project_kernel(variant: Variant) -> Kernel:
    real = np.dtype(variant.acc_dtype).type
    convolve_token = token_convolver(variant.acc_dtype, variant.width, silu=True)
    states = variant.states
    outputs = variant.rank + 2 * states
    own_outputs = min(ceil_div(outputs, WARPS), OUTPUTS)
    vector = VECTOR if variant.aligned else 1
    shared = SharedMemory(per_warp=False)
    rows = variant.rows
    shared_u = shared.array((rows, BAND), real)

    def mamba_step_project(
        conv: ConvInputs, conv_state: Array, x_proj: Array, u: Array, partials: Array, ssm_state: Array
    ) -> None:
        """A block convolves a band of its sequences' channels, and multiplies by `x_proj`, (1, outputs, channels).

        It also prefetches the scan's state, since the scan's own blocks may find no room until these have ended.
        """
        batch, channels = u.shape
        block, band = divmod32(cuda.blockIdx.x, partials.shape[1])
        column = band * BAND + lane_id() * VECTOR
        own_row = cuda.threadIdx.x // BAND
        row = block * rows + own_row
        channel = band * BAND + cuda.threadIdx.x % BAND
        active = (own_row < rows) & (row < batch) & (channel < channels)
        weights = cuda.local.array((own_outputs, VECTOR), real)
        own_u = cuda.local.array(VECTOR, real)
        sums = cuda.local.array(OUTPUTS, real)

        if block == 0:  # the others need the same weights
            for output in range(warp_id(), outputs, WARPS):
                prefetch(x_proj, (0, output, column), column < channels)
            prefetch(conv.weight, (channel, 0), active)
            prefetch(conv.bias, (channel,), active)
        prefetch(conv_state, (row, channel, 0), active & (conv_state.shape[2] > 0))
        wait_for_previous_kernel()

        for first in range(0, outputs, WARPS * OUTPUTS):
            output = first + warp_id()
            count = ceil_div(outputs - output, WARPS)
            fetched = load_patch(
                x_proj, (0, output, column), direction=WARPS, rows=count, columns=channels - column,
                height=own_outputs, width=VECTOR, vector=vector,
            )  # fmt: skip
            if first == 0:
                value = convolve_token(conv, conv_state, row, channel) if active else real(0)
                store(u, (row, channel), value, active)
                for state in range(0, states, PREFETCHED_STATES):
                    prefetch(ssm_state, (row, channel, state), active)
                if own_row < rows:
                    shared_u()[own_row, cuda.threadIdx.x % BAND] = value
                cuda.syncthreads()

            output += lane_id() // 2 * WARPS
            for r in range(rows):
                read_vector(own_u, shared_u(), (r, lane_id() * VECTOR), VECTOR)
                unpack(weights, fetched)
                clear(sums, OUTPUTS)
                for i in unrolled(own_outputs):
                    for j in unrolled(VECTOR):
                        sums[i] += weights[i, j] * own_u[j]
                halve_over_lanes(sums, 8, 16)
                halve_over_lanes(sums, 4, 8)
                halve_over_lanes(sums, 2, 4)
                halve_over_lanes(sums, 1, 2)
                writes = (block * rows + r < batch) & (output < outputs) & (lane_id() % 2 == 0)
                store(partials, (block * rows + r, band, output), sum_over_lanes(sums[0], 1), writes)

    return Kernel(mamba_step_project, shared, WARPS, RESIDENT, overlaps=True)


def scan_kernel(variant: Variant) -> Kernel:
    real = np.dtype(variant.acc_dtype).type
    rank = variant.rank
    states = variant.states
    rows = variant.rows
    outputs = rank + 2 * states
    vector = VECTOR if variant.aligned else 1
    own_rank = ceil_div(rank, LANES * VECTOR) * VECTOR
    own_states = ceil_div(states, LANES * VECTOR) * VECTOR
    first_B = LANES * own_rank
    first_C = first_B + LANES * own_states
    padded = first_C + LANES * own_states
    bands = variant.bands
    shared = SharedMemory(per_warp=False)
    projected = shared.array((rows, padded), real)  # dt, B and C, each padded with zeros

    @device_function
    def add_up_bands(partials: Array, first_row: int) -> None:
        parts = cuda.local.array(bands, real)
        for item in range(cuda.threadIdx.x, rows * padded, THREADS):
            r, column = divmod32(item, padded)
            if column < first_B:
                output, end = column, rank
            elif column < first_C:
                output, end = column - first_B + rank, rank + states
            else:
                output, end = column - first_C + rank + states, outputs
            count = partials.shape[1] if (output < end) & (first_row + r < partials.shape[0]) else 0
            total = real(0)
            for band in range(0, partials.shape[1], bands):
                unpack(parts, load_run(partials, (first_row + r, band, output), axis=1, count=count - band, size=bands))
                for i in unrolled(bands):
                    total += parts[i]
            projected()[r, column] = total

    def mamba_step_scan(inputs: Inputs, u: Array, partials: Array, y: Array, ssm_state: Array) -> None:
        """A quad of lanes owns one channel of its block's sequences.

        `dt_proj` and `A_log` have a first axis of 1. The states are (channels, batch, states).
        """
        batch, channels = u.shape
        block, part = divmod32(cuda.blockIdx.x, ceil_div(channels, THREADS // LANES))
        first_row = block * rows
        channel = (part * THREADS + cuda.threadIdx.x) // LANES
        active = channel < channels
        own_rows = batch - first_row if active else 0
        first_rank = cuda.threadIdx.x % LANES * own_rank
        first_state = cuda.threadIdx.x % LANES * own_states
        rank_left = rank - first_rank if active else 0
        states_left = states - first_state if active else 0

        if block == 0:
            prefetch(inputs.dt_proj, (0, channel, first_rank), rank_left > 0)
            prefetch(inputs.A_log, (0, channel, first_state), states_left > 0)
            prefetch(inputs.dt_bias, (channel,), active)
            prefetch(inputs.D, (channel,), active)
        wait_for_previous_kernel()

        weight_index = 0, channel, first_rank
        log_index = 0, channel, first_state
        state_index = channel, first_row, first_state
        fetched_weights = load_patch(inputs.dt_proj, weight_index, columns=rank_left, width=own_rank, vector=vector)
        fetched_logs = load_patch(inputs.A_log, log_index, columns=states_left, width=own_states, vector=vector)
        fetched_h = load_patch(
            inputs.ssm_state,
            state_index,
            rows=own_rows,
            columns=states_left,
            height=rows,
            width=own_states,
            vector=vector,
        )
        fetched_x = load_run(u, (first_row, channel), axis=0, count=own_rows, size=rows)
        fetched_gate = load_run(inputs.xz, (first_row, 0, channels + channel), axis=0, count=own_rows, size=rows)
        fetched_bias = load_run(inputs.dt_bias, (channel,), axis=0, count=own_rows, size=1)
        fetched_skip = load_run(inputs.D, (channel,), axis=0, count=own_rows, size=1)
        add_up_bands(partials, first_row)
        cuda.syncthreads()

        weights = cuda.local.array(own_rank, real)
        low_rank = cuda.local.array(own_rank, real)
        rate = cuda.local.array(own_states, real)
        b = cuda.local.array(own_states, real)
        c = cuda.local.array(own_states, real)
        h = cuda.local.array((rows, own_states), real)
        x = cuda.local.array(rows, real)
        gate = cuda.local.array(rows, real)
        out = cuda.local.array(rows, real)
        bias = cuda.local.array(1, real)
        skip = cuda.local.array(1, real)
        unpack(weights, fetched_weights)
        unpack(rate, fetched_logs)
        unpack(h, fetched_h)
        unpack(x, fetched_x)
        unpack(gate, fetched_gate)
        unpack(bias, fetched_bias)
        unpack(skip, fetched_skip)
        for i in unrolled(own_states):
            rate[i] = -exp(rate[i]) * real(LOG2_E)

        for r in unrolled(rows):
            read_vector(low_rank, projected(), (r, first_rank), own_rank)
            read_vector(b, projected(), (r, first_B + first_state), own_states)
            read_vector(c, projected(), (r, first_C + first_state), own_states)
            dt = real(0)
            for i in unrolled(own_rank):
                dt += weights[i] * low_rank[i]
            dt = softplus(sum_over_lanes(dt, QUAD_LEVELS) + bias[0])
            total = real(0)
            for i in unrolled(own_states):
                h[r, i] = exp2(dt * rate[i]) * h[r, i] + dt * x[r] * b[i]
                total += c[i] * h[r, i]
            out[r] = (sum_over_lanes(total, QUAD_LEVELS) + skip[0] * x[r]) * gate[r] * sigmoid(gate[r])
        store_patch(
            ssm_state, state_index, h, rows=own_rows, columns=states_left, height=rows, width=own_states, vector=vector
        )
        store_run(y, (first_row, 0, channel), out, axis=0, count=own_rows if first_state == 0 else 0, size=rows)

    is_small = variant.acc_dtype == "float32" and own_rank + rows * own_states <= 32
    return Kernel(mamba_step_scan, shared, WARPS, RESIDENT if is_small else 1, overlaps=True)


def forward(
    inputs: Inputs, sequences: Sequences, options: Options, outputs: Any, saved: Any, acc_dtype: str, device: Device
) -> None:
    y, conv_state, ssm_state = outputs
    batch, _, channels = y.shape
    matrices = inputs.x_proj, inputs.dt_proj, inputs.A_log
    bands = ceil_div(channels, BAND)
    aligned = in_vectors(device, VECTOR, *matrices, inputs.ssm_state, ssm_state)
    sizes = inputs.conv_weight.shape[1], inputs.dt_proj.shape[1], inputs.A_log.shape[1]
    x_proj, dt_proj, A_log = (device.view(each, (1, *each.shape), (0, *each.strides)) for each in matrices)

    def launch(kernel: KernelFactory, blocks_of_row: int, most_rows: int, *arguments: Any) -> None:
        rows = most_rows if batch * blocks_of_row > RESIDENT * device.multiprocessors else 1
        variant = Variant(acc_dtype, *sizes, min(max(bands, 1), BANDS_AT_ONCE), aligned, rows)
        device.launch(kernel, variant, ceil_div(batch, rows) * blocks_of_row, WARPS, *arguments)

    u = device.scratch((batch, channels), acc_dtype)
    partials = device.scratch((batch, bands, x_proj.shape[1]), acc_dtype)
    conv = ConvInputs(inputs.xz, inputs.conv_weight, inputs.conv_bias, inputs.conv_state)
    launch(project_kernel, bands, PROJECT_ROWS, conv, conv_state, x_proj, u, partials, inputs.ssm_state)

    before, after = (permuted(device, state, 1, 0, 2) for state in (inputs.ssm_state, ssm_state))
    needed = Inputs(inputs.xz, None, None, None, dt_proj, inputs.dt_bias, A_log, inputs.D, None, before)
    launch(scan_kernel, ceil_div(channels, THREADS // LANES), SCAN_ROWS, needed, u, partials, y, after)
