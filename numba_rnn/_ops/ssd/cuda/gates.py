"""What is Mamba-2's own: the step size, and the gradients through it and through the output's gate."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ...._algorithms.sums import add_many
from ...._core.dtypes import name_of
from ...._core.sequences import Sequences
from ...._cuda.language import WARP, Array, Device, Index, Kernel, Scalar, cuda, device_function, unrolled
from ...._cuda.language.activations import sigmoid, silu_slope, softplus, softplus_slope
from ...._cuda.language.primitives import load, store
from ...._cuda.language.views import in_vectors, indexed
from ...._cuda.tiles.chunks import chunk_by_id
from ...._cuda.tiles.indices import ceil_div, divmod32
from ...._cuda.tiles.steps import runs_of
from ..contract import Inputs

WARPS = 4
STEPS = 8  # of a thread
WIDTH = 4


class Gates(NamedTuple):
    delta: Array
    A: Array
    bias: Array
    softplus: bool
    low: float
    high: float


@functools.cache
def _step_size(acc_dtype: str) -> Callable[..., Any]:
    real = np.dtype(acc_dtype).type

    @device_function
    def step_size(gates: Gates, index: Index, valid: bool) -> tuple[Scalar, Scalar]:
        """dt, and its derivative."""
        raw = real(load(gates.delta, index, valid)) + real(load(gates.bias, (index[2],), valid))
        dt = softplus(raw) if gates.softplus else raw
        slope = softplus_slope(raw) if gates.softplus else real(1)
        low, high = real(gates.low), real(gates.high)
        return low if dt < low else high if dt > high else dt, real(0) if (dt < low) | (dt > high) else slope

    return step_size


@functools.cache
def gate(acc_dtype: str) -> Callable[..., Any]:
    step_size = _step_size(acc_dtype)

    @device_function
    def decay_and_strength(gates: Gates, index: Index, valid: bool) -> tuple[Scalar, Scalar]:
        dt, _ = step_size(gates, index, valid)
        return dt * load(gates.A, (index[2],), valid), dt

    return decay_and_strength


def step_size_kernel(acc_dtype: str) -> Kernel:
    real = np.dtype(acc_dtype).type
    step_size = _step_size(acc_dtype)

    def ssd_step_size_back(
        gates: Gates, d_g: Array, d_dt: Array, d_delta: Array, parts: Array, sequences: Sequences
    ) -> None:
        """A thread owns a few steps of one head. `parts` takes its sums for the gradients of A and of the bias."""
        chunk_id, head = divmod32(cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x, d_g.shape[2])
        if chunk_id >= parts.shape[1]:
            return
        chunk = chunk_by_id(sequences, chunk_id, STEPS)
        rate = load(gates.A, (head,), True)
        d_A = d_bias = real(0)
        found = cuda.local.array(STEPS, real)
        for i in unrolled(STEPS):
            index, valid = (chunk.row, chunk.origin + chunk.direction * i, head), i < chunk.steps
            dt, slope = step_size(gates, index, valid)
            d_log = load(d_g, index, valid)
            found[i] = slope * (load(d_dt, index, valid) + d_log * rate)
            d_A += d_log * dt
            d_bias += found[i]
        for i in unrolled(STEPS):
            store(d_delta, (chunk.row, chunk.origin + chunk.direction * i, head), found[i], i < chunk.steps)
        parts[0, chunk_id, head, 0] = d_A
        parts[1, chunk_id, head, 0] = d_bias

    return Kernel(ssd_step_size_back, max_warps=WARPS)


def through_step_size(
    device: Device, gates: Gates, d_g: Array, d_dt: Array, gradients: Inputs, sequences: Sequences, acc_dtype: str
) -> None:
    count, heads = sequences.chunks(STEPS), d_g.shape[2]
    parts = device.scratch((2, count, heads, 1), acc_dtype)
    blocks = ceil_div(count * heads, WARPS * WARP)
    device.launch(step_size_kernel, acc_dtype, blocks, WARPS, gates, d_g, d_dt, gradients.delta, parts, sequences)
    for which, total in enumerate((gradients.A, gradients.delta_bias)):
        add_many(device, total, indexed(device, parts, 0, which), acc_dtype)


def silu_kernel(variant: tuple[str, bool]) -> Kernel:
    acc_dtype, aligned = variant
    real = np.dtype(acc_dtype).type
    steps = runs_of(STEPS, WIDTH, WIDTH if aligned else 1)
    own = STEPS * WIDTH

    def ssd_silu_back(out: Array, z: Array, d_y: Array, d_out: Array, d_z: Array, sequences: Sequences) -> None:
        """A block owns a few steps, and a thread some columns. `out` is the output before its gate."""
        chunk = chunk_by_id(sequences, cuda.blockIdx.x, STEPS)
        values = cuda.local.array((3, own), real)
        outs, gates, cotangents = values[0], values[1], values[2]
        pieces = ceil_div(out.shape[3], WIDTH)
        for item in range(cuda.threadIdx.x, out.shape[2] * pieces, cuda.blockDim.x):
            head, piece = divmod32(item, pieces)
            steps.load(outs, out, chunk, 0, head, piece * WIDTH)
            steps.load(gates, z, chunk, 0, head, piece * WIDTH)
            steps.load(cotangents, d_y, chunk, 0, head, piece * WIDTH)
            for i in unrolled(own):
                outs[i] *= cotangents[i] * silu_slope(gates[i])
                cotangents[i] *= gates[i] * sigmoid(gates[i])
            steps.store(d_z, chunk, 0, head, piece * WIDTH, outs)
            steps.store(d_out, chunk, 0, head, piece * WIDTH, cotangents)

    return Kernel(ssd_silu_back, max_warps=WARPS)


def through_silu(
    device: Device, out: Array, z: Array, d_y: Array, d_z: Array, sequences: Sequences, acc_dtype: str
) -> Array:
    """Writes `d_z`, and returns the gradient of `out`."""
    d_out = device.scratch(out.shape, name_of(out.dtype))
    variant = acc_dtype, in_vectors(device, WIDTH, out, z, d_y, d_z)
    device.launch(silu_kernel, variant, sequences.chunks(STEPS), WARPS, out, z, d_y, d_out, d_z, sequences)
    return d_out
