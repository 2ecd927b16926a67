"""The norm's kernels. A *team* of threads owns one group of values, and reads its next row as it works."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..._algorithms.sums import add_groups
from ..._core.sequences import Sequences
from ..._cuda.language import WARP, Array, Device, Kernel, Scalar, SharedMemory, cuda, device_function, unrolled
from ..._cuda.language.activations import sigmoid, silu_slope
from ..._cuda.language.primitives import Run, clear, load_patch, rsqrt, store_patch, unpack
from ..._cuda.language.views import in_vectors, unflattened
from ..._cuda.tiles.indices import ceil_div, div32, divmod32, lane_id, power_above, warp_id
from ..._cuda.tiles.lanes import WARP_LEVELS, sum_over_lanes
from .contract import Inputs, Options

OWN = 8  # values of a thread
LEAST_THREADS = 128
RESIDENT_THREADS = 1024  # on a multiprocessor, about


class Variant(NamedTuple):
    acc_dtype: str
    team: int  # threads
    aligned: bool
    norm_before_gate: bool

    @property
    def warps(self) -> int:
        return (self.team if self.team > WARP else LEAST_THREADS) // WARP


class Place(NamedTuple):
    first_row: int
    group: int
    column: int
    apart: int  # its rows
    rounds: int


class Team(NamedTuple):
    shared: SharedMemory
    place: Callable[..., Place]
    fetch: Callable[..., Run]
    store: Callable[..., None]
    total: Callable[..., Scalar]


@functools.cache
def _team_of(variant: Variant) -> Team:
    real = np.dtype(variant.acc_dtype).type
    size, warps = variant.team, variant.warps
    vector = OWN if variant.aligned else 1
    levels = min(size, WARP).bit_length() - 1
    shared = SharedMemory(per_warp=False)
    of_warps = shared.array((4, WARP), real)

    @device_function
    def place(x: Array, apart: int) -> Place:
        team, member = divmod32(cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x, size)
        first_row, group = divmod32(team, x.shape[2])
        rows = x.shape[0] * x.shape[1]
        return Place(
            first_row if first_row < apart else rows, group, member * OWN, apart, div32(rows + apart - 1, apart)
        )

    @device_function
    def site(array: Array, own: Place, n: int) -> tuple[tuple[int, ...], int]:
        row, time = divmod32(own.first_row + n * own.apart, array.shape[1])
        return (row, time, own.group, own.column), array.shape[3] - own.column if row < array.shape[0] else 0

    @device_function
    def fetch(array: Array, own: Place, n: int) -> Run:
        index, columns = site(array, own, n)
        return load_patch(array, index, columns=columns, width=OWN, vector=vector)

    @device_function
    def store(array: Array, own: Place, n: int, values: Array) -> None:
        index, columns = site(array, own, n)
        store_patch(array, index, values, columns=columns, width=OWN, vector=vector)

    @device_function
    def total(value: Scalar, turn: int) -> Scalar:
        """Over the team. Calls that follow each other take different turns, so that one barrier serves each."""
        value = sum_over_lanes(value, levels)
        if size <= WARP:
            return value
        if lane_id() == 0:
            of_warps()[turn & 3, warp_id()] = value
        cuda.syncthreads()
        return sum_over_lanes(of_warps()[turn & 3, lane_id()] if lane_id() < warps else real(0), WARP_LEVELS)

    return Team(shared, place, fetch, store, total)


@device_function
def _load_weight(values: Array, weight: Array, own: Place) -> None:
    unpack(values, load_patch(weight, (own.group, own.column), columns=weight.shape[1] - own.column, width=OWN))


def forward_kernel(variant: Variant) -> Kernel:
    real = np.dtype(variant.acc_dtype).type
    shared, place, fetch, store, total = _team_of(variant)
    norm_before_gate = variant.norm_before_gate

    def gated_norm(inputs: Inputs, y: Array, apart: int, eps: float) -> None:
        own = place(y, apart)
        values = cuda.local.array((3, OWN), real)
        x, z, weight = values[0], values[1], values[2]
        _load_weight(weight, inputs.weight, own)
        coming = fetch(inputs.x, own, 0), fetch(inputs.z, own, 0)
        for n in range(own.rounds):
            unpack(x, coming[0])
            unpack(z, coming[1])
            coming = fetch(inputs.x, own, n + 1), fetch(inputs.z, own, n + 1)
            squares = real(0)
            for i in unrolled(OWN):
                gated = x[i] * z[i] * sigmoid(z[i])
                squares += x[i] * x[i] if norm_before_gate else gated * gated
                x[i] = gated * weight[i]
            scale = rsqrt(total(squares, n) / real(y.shape[3]) + real(eps))
            for i in unrolled(OWN):
                x[i] *= scale
            store(y, own, n, x)

    return Kernel(gated_norm, shared, variant.warps, min_blocks=max(RESIDENT_THREADS // WARP // variant.warps, 1))


def backward_kernel(variant: Variant) -> Kernel:
    real = np.dtype(variant.acc_dtype).type
    shared, place, fetch, store, total = _team_of(variant)
    norm_before_gate = variant.norm_before_gate

    def gated_norm_back(inputs: Inputs, d_y: Array, d_x: Array, d_z: Array, parts: Array, eps: float) -> None:
        """`parts` is (rows apart, groups, width), for each team's share of the weight's gradient."""
        own = place(d_y, parts.shape[0])
        values = cuda.local.array((6, OWN), real)
        x, z, d_out, weight, d_weight, gate = values[0], values[1], values[2], values[3], values[4], values[5]
        _load_weight(weight, inputs.weight, own)
        clear(d_weight, OWN)
        inverse_width = real(1) / real(d_y.shape[3])
        coming = fetch(inputs.x, own, 0), fetch(inputs.z, own, 0), fetch(d_y, own, 0)
        for n in range(own.rounds):
            unpack(x, coming[0])
            unpack(z, coming[1])
            unpack(d_out, coming[2])
            coming = fetch(inputs.x, own, n + 1), fetch(inputs.z, own, n + 1), fetch(d_y, own, n + 1)
            squares = along = real(0)
            for i in unrolled(OWN):
                gate[i] = z[i] * sigmoid(z[i])
                gated = x[i] * gate[i]
                squares += x[i] * x[i] if norm_before_gate else gated * gated
                along += d_out[i] * weight[i] * gated
            scale = rsqrt(total(squares, 2 * n) * inverse_width + real(eps))
            d_squares = -total(along, 2 * n + 1) * inverse_width * scale * scale * scale  # times two
            for i in unrolled(OWN):
                gated = x[i] * gate[i]
                d_weight[i] += d_out[i] * gated * scale
                d_gated = d_out[i] * weight[i] * scale + (real(0) if norm_before_gate else d_squares * gated)
                z[i] = d_gated * x[i] * silu_slope(z[i])
                x[i] = d_gated * gate[i] + (d_squares * x[i] if norm_before_gate else real(0))
            store(d_x, own, n, x)
            store(d_z, own, n, z)
        columns = parts.shape[2] - own.column if own.first_row < own.apart else 0
        store_patch(parts, (own.first_row, own.group, own.column), d_weight, columns=columns, width=OWN)

    return Kernel(gated_norm_back, shared, variant.warps)


def _plan(device: Device, inputs: Inputs, options: Options, acc_dtype: str, *others: Array) -> tuple[Variant, int, int]:
    """The variant, how many rows are worked on at once, and the blocks."""
    batch, time, groups, width = inputs.x.shape
    threads = ceil_div(width, OWN)
    team = power_above(threads) if threads <= WARP else WARP * ceil_div(threads, WARP)
    variant = Variant(acc_dtype, team, in_vectors(device, OWN, inputs.x, inputs.z, *others), options.norm_before_gate)
    teams = device.multiprocessors * max(RESIDENT_THREADS // team, 1)
    apart = min(max(teams // groups, 1), batch * time)
    return variant, apart, ceil_div(apart * groups * team, variant.warps * WARP)


def forward(
    inputs: Inputs, sequences: Sequences, options: Options, outputs: Any, saved: Any, acc_dtype: str, device: Device
) -> None:
    variant, apart, blocks = _plan(device, inputs, options, acc_dtype, *outputs)
    device.launch(forward_kernel, variant, blocks, variant.warps, inputs, *outputs, apart, options.eps)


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
    variant, apart, blocks = _plan(device, inputs, options, acc_dtype, *arrays)
    parts = device.scratch((apart, *inputs.weight.shape), acc_dtype)
    device.launch(backward_kernel, variant, blocks, variant.warps, inputs, *arrays, parts, options.eps)
    divisor = max(each for each in range(1, math.isqrt(apart) + 1) if apart % each == 0)  # two short sums, for speed
    subtotals = device.scratch((divisor, *inputs.weight.shape), acc_dtype)
    add_groups(device, subtotals, parts, 0, acc_dtype)
    add_groups(device, unflattened(device, gradients.weight, 0, 1, inputs.weight.shape[0]), subtotals, 0, acc_dtype)
