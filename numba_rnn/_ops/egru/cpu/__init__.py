"""The event-based GRU on the CPU: NumPy makes the large products, and the kernels run the time loops."""

from typing import Any

import numpy as np

from ...._core.sequences import Sequences
from ...._cpu.memory import deliver, source, target
from ...._cpu.products import in_panels
from ...._cpu.threads import Threads
from ..contract import NORM_FLOOR, Inputs, Options
from .kernels import backward_kernel, forward_kernel

MOST_TOGETHER = 16  # sequences of a task


class Tasks:
    """The sequences from the longest to the shortest, so that those of a task that still run come first."""

    def __init__(self, sequences: Sequences, inputs: Inputs, acc_dtype: str, device: Threads) -> None:
        self.device = device
        self.acc_dtype = acc_dtype
        self.hidden = len(inputs.thr)
        spans = sequences.spans(1)
        self.order = np.argsort(-spans[:, 2], kind="stable")
        self.spans = spans[self.order]
        self.direction = -1 if sequences.reverse else 1

    def state(self, parts: Any) -> np.ndarray:
        """A copy as (seqs, parts, hidden), in the tasks' order."""
        state = np.empty((len(self.order), len(parts), self.hidden), self.acc_dtype)
        for i, part in enumerate(parts):
            state[:, i] = 0 if part is None else part[self.order]
        return state

    def parts(self, state: np.ndarray) -> np.ndarray:
        return state[np.argsort(self.order)].swapaxes(0, 1)

    def run(self, kernel: Any, *arguments: Any) -> None:
        seqs = len(self.spans)
        work = int(self.spans[:, 2].sum()) * self.hidden * (4 + self.hidden // 8)
        if seqs and self.hidden:
            together = min(-(-seqs // self.device.count), MOST_TOGETHER)
            self.device.run(
                kernel(self.acc_dtype), -(-seqs // together), work, self.spans, together, self.direction, *arguments
            )


def _mask(inputs: Inputs, options: Options, shape: tuple[int, ...], acc_dtype: str) -> np.ndarray:
    if inputs.zoneout_mask is None:
        return np.broadcast_to(np.full(shape[2], 1 - options.zoneout, acc_dtype), shape)
    return source(inputs.zoneout_mask, shape, acc_dtype)


def _rows(array: np.ndarray) -> np.ndarray:
    return array.reshape(array.shape[0] * array.shape[1], array.shape[2])


@np.errstate(all="ignore")
def forward(
    inputs: Inputs, sequences: Sequences, options: Options, outputs: Any, saved: Any, acc_dtype: str, device: Threads
) -> None:
    tasks = Tasks(sequences, inputs, acc_dtype, device)
    shape = outputs[0].shape
    x, kernel, weight = (source(array, (), acc_dtype) for array in inputs[:3])
    gates = target(saved[0], (*shape[:2], 3 * shape[2]), acc_dtype)
    np.matmul(_rows(x), kernel, out=_rows(gates)[:, : 3 * shape[2]])
    gates[..., 4 * shape[2] :] = 0  # the GPU's padding

    timed = tuple(target(output, (), acc_dtype) for output in outputs[:4])
    state = tasks.state(inputs[-3:])
    constants = np.concatenate([source(array, (), acc_dtype) for array in inputs[3:6]])
    arrays = np.ascontiguousarray(weight), constants, _mask(inputs, options, shape, acc_dtype), gates, timed, state
    tasks.run(forward_kernel, saved[0] is not None, *arrays)
    for output, value in zip(outputs, (*timed, *tasks.parts(state)), strict=True):
        deliver(output, value)


@np.errstate(all="ignore")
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
    tasks = Tasks(sequences._replace(reverse=not sequences.reverse), inputs, acc_dtype, device)
    gates, y, h, fired = saved
    hidden = tasks.hidden
    shape = saved[1].shape
    real = np.dtype(acc_dtype).type
    x, kernel, weight = (source(array, (), acc_dtype) for array in inputs[:3])
    panels = in_panels(weight.T, acc_dtype)

    timed = [
        source(array, shape, acc_dtype)
        for array in (h, fired, _mask(inputs, options, shape, acc_dtype), *cotangents[:4])
    ]
    d_gates = np.zeros((*shape[:2], 4 * hidden), acc_dtype)
    d_state = tasks.state(cotangents[4:])
    d_thr = np.zeros((sequences.seqs, hidden), acc_dtype)
    start = tasks.state([inputs.initial_h])[:, 0]
    arrays = panels, np.array(inputs.thr, acc_dtype), gates, tuple(timed), start, d_gates, d_state, d_thr
    tasks.run(backward_kernel, *map(real, options[:2]), *arrays)

    if sequences.lengths is not None:
        x = np.where((np.arange(shape[1]) < sequences.lengths[:, None])[..., None], x, 0)
    d_gates = _rows(d_gates)
    earlier = _rows(_earlier(y, inputs.initial_y, sequences, acc_dtype))
    P = d_gates[:, : 3 * hidden]
    sums = d_gates.sum(0, np.float64)
    d_state = tasks.parts(d_state)
    deliver(gradients.x, (P @ kernel.T).reshape(x.shape))
    parts = slice(2 * hidden), slice(3 * hidden, None)  # of Q
    counted = [_rows(x).T @ P, np.hstack([earlier.T @ d_gates[:, part] for part in parts]), sums[: 3 * hidden]]
    counted += [np.hstack([sums[part] for part in parts]), d_thr.sum(0, np.float64), d_state[0]]

    values = [*counted, *d_state[1:]]
    if options.max_grad_norm > 0:
        norm = np.sqrt(sum(np.square(value, dtype=np.float64).sum() for value in counted))
        factor = real(np.minimum(options.max_grad_norm / (norm + NORM_FLOOR), 1))
        values = [value * factor for value in values]
    for gradient, value in zip((*gradients[1:6], *gradients[-3:]), values, strict=True):
        deliver(gradient, value)


def _earlier(y: np.ndarray, initial_y: Any, sequences: Sequences, acc_dtype: str) -> np.ndarray:
    """The y that each step read."""
    earlier = np.roll(source(y, (), acc_dtype), -1 if sequences.reverse else 1, axis=1)
    spans = sequences.spans(1)
    begun = spans[:, 2] > 0
    earlier[spans[begun, 0], spans[begun, 1]] = 0 if initial_y is None else initial_y[begun]
    return earlier
