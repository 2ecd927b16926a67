"""The chunked form: launches its kernels. Only the scores are kept for backward, which makes the states again."""

from typing import Any

from ...._core.sequences import Sequences
from ...._cuda.language import Array, Device, KernelFactory
from ...._cuda.language.views import permuted
from ...._cuda.tiles.accumulators import TILE
from ...._cuda.tiles.group import WARPS
from ..contract import Inputs
from .chunks import Chunks
from .gates import Side, gates_kernel
from .outputs import Terms
from .reading import Operands, Reading, Variant
from .scores import scores_kernel
from .scores_backward import scores_backward_kernel
from .states import Walk

HK_AXES, HV_AXES = (0, 3, 1, 2), (0, 2, 1, 3)  # to (seqs, slots, heads, channels)
SHARED_BYTES = 90 * 1024  # of the largest kernel


def obstacle(device: Device, acc_dtype: str) -> str | None:
    if acc_dtype == "float64":
        return "an input is float64"
    if device.capability < (8, 0) or device.shared_bytes < SHARED_BYTES:
        return "it needs a card of compute capability 8.0 or later"
    return None


def forward(
    device: Device, inputs: Inputs, sequences: Sequences, scale: float, outputs: Any, scores: Array, acc_dtype: str
) -> None:
    q, k, v, s, g = inputs[:5]
    o, final_hk, final_hv = outputs
    chunks = Chunks(device, sequences, s, g, (q, k, v, o))
    probabilities = _operands(chunks, q, plain=False)

    hk, hv = chunks.states(
        _walk(chunks, HK_AXES, chunks.weights, k, inputs.initial_hk, final_hk),
        _walk(chunks, HV_AXES, chunks.weights, v, inputs.initial_hv, final_hv),
    )
    _read(chunks, scores_kernel, Reading(q, k, hk, s, g, scores), probabilities, sequences, scale)
    chunks.outputs(o, Terms(probabilities.weights, hv, probabilities.mixing, v))


def backward(
    device: Device,
    inputs: Inputs,
    sequences: Sequences,
    scale: float,
    scores: Array,
    cotangents: Any,
    gradients: Inputs,
    acc_dtype: str,
) -> None:
    q, k, v, s, g = inputs[:5]
    d_o, d_final_hk, d_final_hv = cotangents
    chunks = Chunks(device, sequences, s, g, (q, k, v, d_o, gradients.q, gradients.k, gradients.v))
    probabilities = _operands(chunks, q, plain=True)
    d_scores = _operands(chunks, q, plain=True)
    taken = chunks.for_each_step(q.shape[2], chunks.rows, "float32")

    hk, hv = chunks.states(
        _walk(chunks, HK_AXES, chunks.weights, k, inputs.initial_hk, None),
        _walk(chunks, HV_AXES, chunks.weights, v, inputs.initial_hv, None),
    )
    reading = Reading(d_o, v, hv, s, g, None)
    _read(chunks, scores_backward_kernel, reading, scores, probabilities, d_scores, taken, sequences, scale)
    chunks.outputs(gradients.q, Terms(d_scores.weights, hk, d_scores.mixing, k))

    d_hk, d_hv = chunks.states(
        _walk(chunks, HK_AXES, d_scores.weights, q, d_final_hk, gradients.initial_hk),
        _walk(chunks, HV_AXES, probabilities.weights, d_o, d_final_hv, gradients.initial_hv),
        back=True,
    )
    chunks.outputs(gradients.k, Terms(chunks.weights, d_hk, d_scores.mixing, q), back=True)
    chunks.outputs(gradients.v, Terms(chunks.weights, d_hv, probabilities.mixing, d_o), back=True)

    keys = Side(k, q, d_scores.plain, hk, d_hk)
    values = Side(v, d_o, probabilities.plain, hv, d_hv)
    arrays = keys, values, s, g, taken, gradients.s, gradients.g
    device.launch(gates_kernel, chunks.tile_type, chunks.count * chunks.heads * chunks.down, WARPS, *arrays, sequences)


def _operands(chunks: Chunks, q: Array, plain: bool) -> Operands:
    heads = q.shape[2]
    return Operands(
        weights=chunks.for_each_step(heads, chunks.rows, chunks.stored),
        mixing=chunks.for_each_step(heads, chunks.down * TILE, chunks.stored),
        plain=chunks.for_each_step(heads, chunks.rows, "float32") if plain else None,
    )


def _walk(chunks: Chunks, axes: tuple[int, ...], weights: Array, channels: Array, *ends: Array) -> Walk:
    start, finish = (None if end is None else permuted(chunks.device, end, *axes) for end in ends)
    return chunks.walk(weights, channels, start, finish)


def _read(chunks: Chunks, kernel: KernelFactory, reading: Reading, *rest: Any) -> None:
    heads = reading.readers.shape[2]
    variant = Variant(chunks.tile_type, several=chunks.down > 1)
    if reading.found is None and variant.several:
        reading = reading._replace(found=chunks.for_each_step(heads, chunks.rows, "float32"))
    chunks.device.launch(kernel, variant, chunks.count * heads, WARPS, reading, *rest)
