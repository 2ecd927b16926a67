"""The norm's kernels. A few threads, or a block, own one group of values through a span of steps."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..._algorithms.sums import add_groups
from ..._core.sequences import Sequences
from ..._cuda.language import WARP, Array, Device, Kernel, SharedMemory, cuda, device_function, unrolled
from ..._cuda.language.activations import sigmoid, silu_slope
from ..._cuda.language.primitives import clear, load_patch, prefetch, reciprocal, rsqrt, store_patch, unpack
from ..._cuda.language.views import in_vectors, unflattened
from ..._cuda.tiles.chunks import Chunk
from ..._cuda.tiles.indices import ceil_div, div32, divmod32, lane_id, power_above, warp_id
from ..._cuda.tiles.lanes import WARP_LEVELS, sum_over_lanes
from ..._cuda.tiles.steps import runs_of
from .contract import Inputs, Options

OWN = 8  # values of a thread
AHEAD = 2  # steps
LEAST_THREADS = 128
RESIDENT_THREADS = 1280, 640  # on a multiprocessor, forward and backward: as many as the registers allow


class Variant(NamedTuple):
    acc_dtype: str
    lanes: int  # the threads that share a group
    aligned: bool
    norm_before_gate: bool
    sigmoid: bool
    back: bool

    @property
    def warps(self) -> int:
        return (self.lanes if self.lanes > WARP else LEAST_THREADS) // WARP

    @property
    def resident_blocks(self) -> int:
        return max(RESIDENT_THREADS[self.back] // WARP // self.warps, 1)


class Place(NamedTuple):
    steps: Chunk
    span_id: int
    group: int
    column: int


class Rows(NamedTuple):
    shared: SharedMemory
    place: Callable[..., Place]
    load: Callable[..., None]
    store: Callable[..., None]
    add_up: Callable[..., None]


@functools.cache
def _rows_of(variant: Variant) -> Rows:
    real = np.dtype(variant.acc_dtype).type
    lanes, warps = variant.lanes, variant.warps
    steps = runs_of(1, OWN, OWN if variant.aligned else 1)
    levels = min(lanes, WARP).bit_length() - 1
    count = 2 if variant.back else 1
    shared = SharedMemory(per_warp=False)
    of_warps = shared.array((2, count, WARP), real)

    @device_function
    def place(x: Array, span: int) -> Place:
        batch, time, groups, _ = x.shape
        item, lane = divmod32(cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x, lanes)
        span_id, group = divmod32(item, groups)
        row, n = divmod32(span_id, div32(time + span - 1, span))
        length: Any = np.int32(min(time - n * span, span) if row < batch else 0)
        return Place(Chunk(0, 0, length, row, n * span, 1), span_id, group, lane * OWN)

    @device_function
    def load(values: Array, array: Array, own: Place, n: int) -> None:
        """Step n, while a later one comes into the cache."""
        wanted = (n + AHEAD < own.steps.steps) & (own.column < array.shape[3])
        prefetch(array, (own.steps.row, own.steps.origin + n + AHEAD, own.group, own.column), wanted)
        steps.load(values, array, own.steps, n, own.group, own.column)

    @device_function
    def store(array: Array, own: Place, n: int, values: Array) -> None:
        steps.store(array, own.steps, n, own.group, own.column, values)

    @device_function
    def add_up(sums: Array, n: int) -> None:
        """Over the group's threads. Steps take turns with the shared memory, so that one barrier serves each."""
        for i in unrolled(count):
            sums[i] = sum_over_lanes(sums[i], levels)
        if lanes > WARP:
            if lane_id() == 0:
                for i in unrolled(count):
                    of_warps()[n & 1, i, warp_id()] = sums[i]
            cuda.syncthreads()
            for i in unrolled(count):
                of_warp = of_warps()[n & 1, i, lane_id()] if lane_id() < warps else real(0)
                sums[i] = sum_over_lanes(of_warp, WARP_LEVELS)

    return Rows(shared, place, load, store, add_up)


@device_function
def _load_weight(values: Array, weight: Array, own: Place) -> None:
    unpack(values, load_patch(weight, (own.group, own.column), columns=weight.shape[1] - own.column, width=OWN))


def forward_kernel(variant: Variant) -> Kernel:
    real = np.dtype(variant.acc_dtype).type
    shared, place, load, store, add_up = _rows_of(variant)
    norm_before_gate, is_sigmoid = variant.norm_before_gate, variant.sigmoid

    def gated_norm(inputs: Inputs, y: Array, span: int, eps: float) -> None:
        own = place(y, span)
        values = cuda.local.array((3, OWN), real)
        x, z, weight = values[0], values[1], values[2]
        squares = cuda.local.array(1, real)
        _load_weight(weight, inputs.weight, own)
        inverse_width = reciprocal(real(y.shape[3]))
        for n in range(span):
            load(x, inputs.x, own, n)
            load(z, inputs.z, own, n)
            squares[0] = 0
            for i in unrolled(OWN):
                gated = (x[i] if is_sigmoid else x[i] * z[i]) * sigmoid(z[i])
                squares[0] += x[i] * x[i] if norm_before_gate else gated * gated
                x[i] = gated * weight[i]
            add_up(squares, n)
            scale = rsqrt(squares[0] * inverse_width + real(eps))
            for i in unrolled(OWN):
                x[i] *= scale
            store(y, own, n, x)

    return Kernel(gated_norm, shared, variant.warps, min_blocks=variant.resident_blocks)


def backward_kernel(variant: Variant) -> Kernel:
    real = np.dtype(variant.acc_dtype).type
    shared, place, load, store, add_up = _rows_of(variant)
    norm_before_gate, is_sigmoid = variant.norm_before_gate, variant.sigmoid

    def gated_norm_back(
        inputs: Inputs, d_y: Array, d_x: Array, d_z: Array, parts: Array, span: int, eps: float
    ) -> None:
        """`parts` is (spans, groups, width), for each one's share of the weight's gradient."""
        own = place(d_y, span)
        values = cuda.local.array((7, OWN), real)
        x, z, d_out, weight, d_weight = values[0], values[1], values[2], values[3], values[4]
        gate, slope = values[5], values[6]
        sums = cuda.local.array(2, real)  # of the squares, and of the output times its gradient
        _load_weight(weight, inputs.weight, own)
        clear(d_weight, OWN)
        inverse_width = reciprocal(real(d_y.shape[3]))
        for n in range(span):
            load(x, inputs.x, own, n)
            load(z, inputs.z, own, n)
            load(d_out, d_y, own, n)
            clear(sums, 2)
            for i in unrolled(OWN):
                gate[i] = sigmoid(z[i]) if is_sigmoid else z[i] * sigmoid(z[i])
                slope[i] = gate[i] * sigmoid(-z[i]) if is_sigmoid else silu_slope(z[i])
                gated = x[i] * gate[i]
                sums[0] += x[i] * x[i] if norm_before_gate else gated * gated
                sums[1] += d_out[i] * weight[i] * gated
            add_up(sums, n)
            scale = rsqrt(sums[0] * inverse_width + real(eps))
            d_squares = -sums[1] * inverse_width * scale * scale * scale  # times two
            for i in unrolled(OWN):
                gated = x[i] * gate[i]
                d_weight[i] += d_out[i] * gated * scale if n < own.steps.steps else real(0)  # or eps = 0 gives NaN
                d_gated = d_out[i] * weight[i] * scale + (real(0) if norm_before_gate else d_squares * gated)
                z[i] = d_gated * x[i] * slope[i]
                x[i] = d_gated * gate[i] + (d_squares * x[i] if norm_before_gate else real(0))
            store(d_x, own, n, x)
            store(d_z, own, n, z)
        columns = parts.shape[2] - own.column if own.steps.steps else 0
        store_patch(parts, (own.span_id, own.group, own.column), d_weight, columns=columns, width=OWN)

    return Kernel(gated_norm_back, shared, variant.warps, min_blocks=variant.resident_blocks)


class Plan(NamedTuple):
    variant: Variant
    span: int  # steps
    spans: int
    blocks: int


def _plan(device: Device, inputs: Inputs, options: Options, acc_dtype: str, back: bool, *others: Array) -> Plan:
    batch, time, groups, width = inputs.x.shape
    threads = ceil_div(width, OWN)
    lanes = power_above(threads) if threads <= WARP else WARP * ceil_div(threads, WARP)
    aligned = in_vectors(device, OWN, inputs.x, inputs.z, *others)
    variant = Variant(acc_dtype, lanes, aligned, options.norm_before_gate, options.sigmoid, back)
    resident = device.multiprocessors * variant.resident_blocks * variant.warps * WARP
    span = ceil_div(time, max(resident // (batch * groups * lanes), 1))
    spans = batch * ceil_div(time, span)
    return Plan(variant, span, spans, ceil_div(spans * groups * lanes, variant.warps * WARP))


def forward(
    inputs: Inputs, sequences: Sequences, options: Options, outputs: Any, saved: Any, acc_dtype: str, device: Device
) -> None:
    variant, span, _, blocks = _plan(device, inputs, options, acc_dtype, False, *outputs)
    device.launch(forward_kernel, variant, blocks, variant.warps, inputs, *outputs, span, options.eps)


def backward(
    inputs: Inputs,
    sequences: Sequences,
    options: Options,
    saved: Any,
    cotangents: Any,
    gradients: Inputs,
    acc_dtype: str,
    device: Device,
) -> None:
    [d_y] = cotangents
    if d_y is None:
        zeros = device.scratch(inputs.x.shape[3:], acc_dtype, zeroed=True)
        d_y = device.view(zeros, inputs.x.shape, (0, 0, 0, zeros.itemsize))
    arrays = d_y, gradients.x, gradients.z
    variant, span, spans, blocks = _plan(device, inputs, options, acc_dtype, True, *arrays)
    parts = device.scratch((spans, *inputs.weight.shape), acc_dtype)
    device.launch(backward_kernel, variant, blocks, variant.warps, inputs, *arrays, parts, span, options.eps)
    divisor = max(each for each in range(1, math.isqrt(spans) + 1) if spans % each == 0)  # two short sums, for speed
    subtotals = device.scratch((divisor, *inputs.weight.shape), acc_dtype)
    add_groups(device, subtotals, parts, 0, acc_dtype)
    add_groups(device, unflattened(device, gradients.weight, 0, 1, inputs.weight.shape[0]), subtotals, 0, acc_dtype)
