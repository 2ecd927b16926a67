"""Runs a `chunked.problem.Problem` on a GPU or in the emulator: chooses the form."""

from collections.abc import Sequence

from .._core.sequences import Sequences
from .._cuda.language import Array, Device
from .chunked import backward_pass, passes
from .chunked.problem import Gradients, Problem, Rule
from .recurrent import backward as recurrent_backward
from .recurrent import forward as recurrent_forward

SHORTEST_CHUNKED = 8  # steps of the average sequence; below that a chunk would be nearly empty
SHARED_BYTES = 98 * 1024  # of the largest chunked kernel


def forward(
    device: Device,
    rule: Rule,
    problem: Problem,
    sequences: Sequences,
    outputs: Sequence[Array],
    saved: Sequence[Array],
    algorithm: str,
    acc_dtype: str,
) -> None:
    if _in_chunks(device, problem, sequences, algorithm, acc_dtype):
        passes.forward(device, rule, problem, sequences, outputs, saved)
    else:
        recurrent_forward.forward(device, rule, problem, sequences, outputs[0], outputs[1], acc_dtype)


def backward(
    device: Device,
    rule: Rule,
    problem: Problem,
    sequences: Sequences,
    saved: Sequence[Array],
    cotangents: Sequence[Array],
    gradients: Gradients,
    algorithm: str,
    acc_dtype: str,
) -> None:
    cotangents = or_zeros(device, cotangents[0], problem), cotangents[1]
    if _in_chunks(device, problem, sequences, algorithm, acc_dtype):
        backward_pass.backward(device, rule, problem, sequences, saved, cotangents, gradients)
    else:
        recurrent_backward.backward(device, rule, problem, sequences, cotangents, gradients, acc_dtype)


def or_zeros(device: Device, d_out: Array, problem: Problem) -> Array:
    if d_out is not None:
        return d_out
    zeros = device.scratch(problem.v.shape[3:], problem.dtype, zeroed=True)
    return device.view(zeros, problem.v.shape, (0, 0, 0, zeros.itemsize))


def _in_chunks(device: Device, problem: Problem, sequences: Sequences, algorithm: str, acc_dtype: str) -> bool:
    obstacle = None
    if acc_dtype == "float64":
        obstacle = "an input is float64"
    elif device.capability < (8, 0) or device.shared_bytes < SHARED_BYTES:
        obstacle = "it needs a card of compute capability 8.0 or later"
    if algorithm == "chunked" and obstacle:
        raise ValueError(f"algorithm is 'chunked', but {obstacle}; expected 'recurrent' or 'auto'")
    if algorithm == "recurrent" or obstacle or not (problem.k.size and problem.v.size):
        return False
    return algorithm == "chunked" or problem.v.shape[0] * sequences.time >= SHORTEST_CHUNKED * sequences.seqs
