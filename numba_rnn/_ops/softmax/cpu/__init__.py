"""Softmax on the CPU: brings the arrays to the working type, and runs the kernels on several threads."""

from typing import Any

from ...._core.columns import as_columns, host_view
from ...._core.sequences import Sequences
from ...._cpu.columns import RANK, WIDTH, run_on_columns
from ...._cpu.memory import deliver, source, target
from ...._cpu.threads import Threads
from ..contract import Inputs, Options
from .kernels import kernel

SHORTEST_ROW = 32  # that fills the vector instructions
TASK_VALUES = 2**10  # in the rows of one task, which must stay in the nearest cache


def forward(
    inputs: Inputs, sequences: Sequences, options: Options, outputs: Any, saved: Any, acc_dtype: str, device: Threads
) -> None:
    _run(inputs.x, None, outputs[0], options.axis, acc_dtype, device, backward=False)


def backward(
    inputs: Inputs,
    sequences: Sequences,
    options: Options,
    saved: Any,
    cotangents: Any,
    gradients: Inputs,
    acc_dtype: str,
    device: Threads,
) -> None:
    _run(inputs.x, cotangents[0], gradients.x, options.axis, acc_dtype, device, backward=True)


def _run(x: Any, d_y: Any, out: Any, axis: int, acc_dtype: str, device: Threads, backward: bool) -> None:
    result = target(out, (), acc_dtype)
    length = x.shape[axis]
    arrays = [result, source(x, (), acc_dtype), source(d_y, x.shape, acc_dtype)]
    contiguous = length >= SHORTEST_ROW and all(a.strides[axis] == a.itemsize for a in arrays[: 2 + backward])
    width = max(TASK_VALUES // length, 1) if contiguous else WIDTH
    views = as_columns(arrays, axis % x.ndim, False, RANK, host_view)
    run_on_columns(device, kernel(acc_dtype, backward, contiguous), 1, width, (), *views)
    deliver(out, result)
