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

    def __init__(self, sequences: Sequences, inputs: Inputs, number: str, machine: Threads) -> None:
        self.machine, self.number, self.hidden = machine, number, len(inputs.thr)
        spans = sequences.spans(1)
        self.order = np.argsort(-spans[:, 2], kind="stable")
        self.spans, self.direction = spans[self.order], -1 if sequences.reverse else 1

    def state(self, parts: Any) -> np.ndarray:
        """A copy as (seqs, parts, hidden), in the tasks' order."""
        state = np.empty((len(self.order), len(parts), self.hidden), self.number)
        for i, part in enumerate(parts):
            state[:, i] = 0 if part is None else part[self.order]
        return state

    def parts(self, state: np.ndarray) -> np.ndarray:
        return state[np.argsort(self.order)].swapaxes(0, 1)

    def run(self, kernel: Any, *arguments: Any) -> None:
        seqs, work = len(self.spans), int(self.spans[:, 2].sum()) * self.hidden * (4 + self.hidden // 8)
        if seqs and self.hidden:
            together = min(-(-seqs // self.machine.count), MOST_TOGETHER)
            self.machine.run(
                kernel(self.number), -(-seqs // together), work, self.spans, together, self.direction, *arguments
            )


def _mask(inputs: Inputs, options: Options, shape: tuple[int, ...], number: str) -> np.ndarray:
    if inputs.zoneout_mask is None:
        return np.broadcast_to(np.full(shape[2], 1 - options.zoneout, number), shape)
    return source(inputs.zoneout_mask, shape, number)


def _rows(array: np.ndarray) -> np.ndarray:
    return array.reshape(array.shape[0] * array.shape[1], array.shape[2])


@np.errstate(all="ignore")
def forward(
    inputs: Inputs, sequences: Sequences, options: Options, outputs: Any, saved: Any, number: str, machine: Threads
) -> None:
    tasks, shape = Tasks(sequences, inputs, number, machine), outputs[0].shape
    x, kernel, weight = (source(array, (), number) for array in inputs[:3])
    gates = target(saved[0], (*shape[:2], 3 * shape[2]), number)
    np.matmul(_rows(x), kernel, out=_rows(gates)[:, : 3 * shape[2]])
    gates[..., 4 * shape[2] :] = 0  # the GPU's padding

    timed, state = tuple(target(output, (), number) for output in outputs[:4]), tasks.state(inputs[-3:])
    constants = np.concatenate([source(array, (), number) for array in inputs[3:6]])
    arrays = np.ascontiguousarray(weight), constants, _mask(inputs, options, shape, number), gates, timed, state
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
    number: str,
    machine: Threads,
) -> None:
    tasks = Tasks(sequences._replace(reverse=not sequences.reverse), inputs, number, machine)
    (gates, y, h, fired), hidden, shape, real = saved, tasks.hidden, saved[1].shape, np.dtype(number).type
    x, kernel, weight = (source(array, (), number) for array in inputs[:3])
    panels = in_panels(weight.T, number)

    timed = [
        source(array, shape, number) for array in (h, fired, _mask(inputs, options, shape, number), *cotangents[:4])
    ]
    d_gates, d_state = np.zeros((*shape[:2], 4 * hidden), number), tasks.state(cotangents[4:])
    d_thr, start = np.zeros((sequences.seqs, hidden), number), tasks.state([inputs.initial_h])[:, 0]
    arrays = panels, np.array(inputs.thr, number), gates, tuple(timed), start, d_gates, d_state, d_thr
    tasks.run(backward_kernel, *map(real, options[:2]), *arrays)

    if sequences.lengths is not None:
        x = np.where((np.arange(shape[1]) < sequences.lengths[:, None])[..., None], x, 0)
    d_gates, earlier = _rows(d_gates), _rows(_earlier(y, inputs.initial_y, sequences, number))
    P, sums, d_state = d_gates[:, : 3 * hidden], d_gates.sum(0, np.float64), tasks.parts(d_state)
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


def _earlier(y: np.ndarray, initial_y: Any, sequences: Sequences, number: str) -> np.ndarray:
    """The y that each step read."""
    earlier, spans = np.roll(source(y, (), number), -1 if sequences.reverse else 1, axis=1), sequences.spans(1)
    begun = spans[:, 2] > 0
    earlier[spans[begun, 0], spans[begun, 1]] = 0 if initial_y is None else initial_y[begun]
    return earlier
