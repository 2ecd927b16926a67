"""The kernel for one token, as in generation. The final state may be the initial state's array."""

from collections.abc import Callable

import numpy as np

from ...._cuda.language import Array, Kernel, Scalar, cuda, device_function, unrolled
from ...._cuda.language.activations import sigmoid
from ...._cuda.language.primitives import load, store
from ..contract import Inputs

WARPS = 4


def token_convolver(acc_dtype: str, width: int, silu: bool) -> Callable[..., Scalar]:
    real = np.dtype(acc_dtype).type

    @device_function
    def convolve_token(inputs: Inputs, final_state: Array, row: int, channel: int) -> Scalar:
        """Shifts the token into the state, which may hold older inputs than are needed, and returns the output."""
        spare = final_state.shape[2] - (width - 1)
        window = cuda.local.array(width, real)
        for j in unrolled(width - 1):
            window[j] = load(inputs.initial_state, (row, channel, spare + j), True)
        window[width - 1] = load(inputs.x, (row, 0, channel), True)
        total = real(load(inputs.bias, (channel,), True))
        for j in unrolled(width):
            total += load(inputs.weight, (channel, j), True) * window[j]

        for j in range(spare - 1):
            store(final_state, (row, channel, j), load(inputs.initial_state, (row, channel, j + 1), True), True)
        for j in unrolled(width):
            store(final_state, (row, channel, spare - 1 + j), window[j], spare + j > 0)
        return total * sigmoid(total) if silu else total

    return convolve_token


def token_kernel(variant: tuple[str, int, bool]) -> Kernel:
    convolve_token = token_convolver(*variant)

    def conv_token(inputs: Inputs, y: Array, final_state: Array) -> None:
        """A thread owns one channel of one sequence."""
        batch, _, channels = y.shape
        row, channel = divmod(cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x, channels)
        if row < batch:
            store(y, (row, 0, channel), convolve_token(inputs, final_state, row, channel), True)

    return Kernel(conv_token, max_warps=WARPS)
