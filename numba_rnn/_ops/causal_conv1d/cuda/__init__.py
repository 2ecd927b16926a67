"""The causal convolution on a GPU or in the emulator: chooses the patches and the chunks."""

from typing import Any, NamedTuple

from ...._core.checks import is_time_last
from ...._core.sequences import Sequences
from ...._cuda.language import VECTOR_BYTES, WARP, Array, Device
from ...._cuda.language.views import in_vectors, permuted
from ...._cuda.tiles.indices import ceil_div
from ..contract import Inputs, Options
from . import backward_pass, forward_pass, token
from .patches import WARPS, Variant

LARGEST_AXIS = 2**30  # kernels count steps in 32 bits; addresses have 64
BLOCKS_TO_FILL = 8  # a multiprocessor


class Tuning(NamedTuple):
    channels: int  # of a patch, where they are contiguous
    steps: int
    patches: int  # the most of a thread, over which it spreads the cost of the weights
    min_blocks: int


# Across channels, and along time.
FORWARD = Tuning(2, 16, 2, 8), Tuning(1, 16, 2, 8)
BACKWARD = Tuning(2, 16, 8, 4), Tuning(1, 32, 2, 3)
WIDE = Tuning(1, 8, 8, 2)  # for widths above 4


def forward(
    inputs: Inputs, sequences: Sequences, options: Options, outputs: Any, saved: Any, acc_dtype: str, device: Device
) -> None:
    y, final_state = outputs
    if sequences.time == 1 and sequences.cu_seqlens is None and sequences.lengths is None:
        settings = acc_dtype, inputs.weight.shape[1], options.silu
        blocks = ceil_div(y.size, token.WARPS * WARP)
        device.launch(token.token_kernel, settings, blocks, token.WARPS, inputs, y, final_state)
        return
    variant, patches = _variant(device, inputs, sequences, options, acc_dtype, FORWARD, y)
    chunk_steps, blocks = _chunks(device, variant, sequences, y.shape[2], patches)
    device.launch(forward_pass.forward_kernel, variant, blocks, WARPS, inputs, y, final_state, sequences, chunk_steps)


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
    d_y, d_final_state = cotangents
    channels, width = inputs.weight.shape
    variant, patches = _variant(device, inputs, sequences, options, acc_dtype, BACKWARD, d_y, gradients.x)
    chunk_steps, blocks = _chunks(device, variant, sequences, channels, patches)
    partials = device.scratch((sequences.chunks(chunk_steps), width + 1, channels), acc_dtype)
    arrays = inputs, d_y, d_final_state, gradients.x, gradients.initial_state, partials
    device.launch(backward_pass.backward_kernel, variant, blocks, WARPS, *arrays, sequences, chunk_steps)

    blocks = (width + 1) * ceil_div(channels, WARP)
    arrays_of_totals = partials, gradients.weight, gradients.bias
    device.launch(backward_pass.totals_kernel, acc_dtype, blocks, backward_pass.TOTAL_WARPS, *arrays_of_totals)


def _variant(
    device: Device,
    inputs: Inputs,
    sequences: Sequences,
    options: Options,
    acc_dtype: str,
    tunings: tuple[Tuning, Tuning],
    *others: Array,
) -> tuple[Variant, int]:
    x = inputs.x
    if sequences.time > LARGEST_AXIS:
        raise ValueError(f"x has shape {x.shape}; expected at most {LARGEST_AXIS} steps on a GPU")
    width = inputs.weight.shape[1]
    arrays = [array for array in (x, *others) if array is not None]
    widest = VECTOR_BYTES // max(array.itemsize for array in arrays) if acc_dtype == "float32" else 1
    along_time = is_time_last(x.shape, x.strides) and sequences.time >= WARP
    tuning = tunings[along_time] if width <= 4 and acc_dtype == "float32" else WIDE
    if along_time:
        vector = widest
        plain = sequences.cu_seqlens is None and sequences.lengths is None and not sequences.reverse
        aligned = plain and in_vectors(device, vector, *(permuted(device, array, 0, 2, 1) for array in arrays))
    else:
        vector = min(tuning.channels, widest)
        aligned = in_vectors(device, vector, *arrays)
    patch = along_time, vector if aligned else 1, tuning.steps
    return Variant(acc_dtype, width, options.silu, *patch, tuning.min_blocks), tuning.patches


def _chunks(device: Device, variant: Variant, sequences: Sequences, channels: int, patches: int) -> tuple[int, int]:
    """The steps of a chunk, as many as still fill the card, and the blocks."""

    def blocks(patches: int) -> int:
        return sequences.chunks(patches * variant.stride) * ceil_div(channels, variant.block_channels)

    while patches > 1 and blocks(patches) < BLOCKS_TO_FILL * device.multiprocessors:
        patches //= 2
    return patches * variant.stride, blocks(patches)
