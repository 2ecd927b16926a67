"""A scan on the CPU. Its loops are kernels, and what lies outside them is NumPy's work, on all steps at once."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...._core.columns import host_view
from ...._core.dtypes import numpy_dtype
from ...._core.sequences import Sequences
from ...._cpu.memory import deliver, source, target
from ...._cpu.products import in_panels
from ...._steps.graph import Shape, Symbol
from ...._steps.on_arrays import value_of
from ..execution import Executor, Job
from ..program import STEPS, STORED, Extent
from ..schedule import SPAN, Loop
from ..strided import Strided
from .kernels import WIDTH, is_narrow, loop_kernel, members_of, side_by_side, work_of


def _in_groups(array: np.ndarray, first: int, groups: int) -> np.ndarray:
    """With the sequences of each group along a new last axis. A constant repeats."""
    own = array[first:] if len(array) > 1 else array
    apart = array.strides[0] * (len(array) > 1)
    shape, strides = (groups, *array.shape[1:], WIDTH), (WIDTH * apart, *array.strides[1:], apart)
    return np.lib.stride_tricks.as_strided(own, shape, strides, writeable=array.flags.writeable)


class _Host(Executor):
    back_end = "cpu"

    def allocate(self, shape: Shape, dtype: str, zeroed: bool = False) -> Any:
        return (np.zeros if zeroed else np.empty)(shape, numpy_dtype(dtype))

    def plain(self, view: Strided) -> Any:
        start = host_view(view.array, (2,), (view.offset,))[1:] if view.offset else view.array
        return host_view(start, view.sizes, view.strides)

    def _within(self, i: int, rank: int) -> Any:
        """Whether each step of a node's array is no padding."""
        sequences = self.extent.sequences
        if not self.is_padded or self.graph.domain(i) != STEPS:
            return True
        return (np.arange(sequences.time) < sequences.lengths[:, None]).reshape(
            sequences.seqs, sequences.time, *[1] * rank
        )

    def _values(self, wanted: Sequence[int]) -> dict[int, np.ndarray]:
        """Each is dropped after its last use, so that few are held at once."""
        nodes, acc_dtype = self.graph.nodes, self.options.acc_dtype
        stored = [i for i, node in enumerate(nodes) if node.operation in STORED]
        order = self.graph.reached(wanted, stored)
        last_use = {operand: i for i in order if nodes[i].operation not in STORED for operand in nodes[i].operands}
        values: dict[int, np.ndarray] = {}
        for i in order:
            node = nodes[i]
            if node.operation in STORED:
                values[i] = source(self.plain(self.target(self.graph[i])), (), acc_dtype)
                continue
            operands = [values[each] for each in node.operands]
            values[i] = operands[0] if node.operation == "spread" else value_of(node, operands, acc_dtype)
            for each in {each for each in node.operands if last_use[each] == i}.difference(wanted):
                del values[each]
        return values

    @np.errstate(all="ignore")
    def fill(self, jobs: Sequence[Job]) -> None:
        sources = [y.node.operands[0] if y.node.operation == "total" else y.id for y, _ in jobs]
        values = self._values(sources)
        for (y, view), i in zip(jobs, sources, strict=True):
            value, within = values[i], self._within(i, len(y.shape))
            if y.node.operation == "total":
                steps = np.broadcast_to(value, (*self.extent.of(self.graph.domain(i)), *y.shape))
                value, within = steps.sum((0, 1), np.float64, keepdims=True, where=within), True
            np.copyto(self.plain(view), value, "unsafe", within)

    @np.errstate(all="ignore")
    def multiply(self, y: Symbol) -> None:
        values, leading = self._values(y.node.operands), self.extent.of(self.graph.domain(y.node.operands[0]))

        def by_head(i: int) -> np.ndarray:
            """(heads, the rows of all steps, columns), with zeros for padding."""
            x = np.broadcast_to(values[i], leading + self.graph.nodes[i].shape)
            x = np.where(self._within(i, 3), x, 0) if self.is_padded else x
            return x.transpose(2, 0, 1, 3, 4).reshape(x.shape[2], x.shape[0] * x.shape[1] * x.shape[3], x.shape[4])

        left, right = y.node.operands
        if y.node.operation == "pairs":
            deliver(self.plain(self.target(y)), by_head(left).mT @ by_head(right))
        else:
            found = (by_head(left) @ values[right][0, 0]).reshape(y.shape[0], *leading, *y.shape[1:])
            deliver(self.plain(self.target(y)), found.transpose(1, 2, 0, 3, 4))

    def loop(self, loop: Loop, operands: Sequence[Symbol], targets: Sequence[Strided], checkpoints: Any) -> None:
        acc_dtype, sequences = self.options.acc_dtype, self.extent.sequences
        views = *self.arrays(operands, [acc_dtype] * len(operands)), *targets
        arrays = [self.plain(view.squeeze(len(loop.lanes))) for view in views]
        read = [each.view() for each in arrays[: len(operands)]]
        for each in read:
            each.flags.writeable = False  # so that all have one type
        written = [target(each, (), acc_dtype) for each in arrays[len(operands) :]]
        checkpoints = np.empty((0, 0, 0), acc_dtype) if checkpoints is None else checkpoints
        has_one_length = sequences.cu_seqlens is None and sequences.lengths is None
        if has_one_length and sequences.seqs >= WIDTH and is_narrow(loop):
            whole, rest = divmod(sequences.seqs, WIDTH)
            # A last group overlaps the one before it, and writes the same values again.
            for first, groups in [(0, whole), *[(sequences.seqs - WIDTH, 1)] * (rest > 0)]:
                grouped = [_in_groups(each, first, groups) for each in (*read, *written)]
                self._run(side_by_side(loop), sequences._replace(seqs=groups), checkpoints, grouped)
        else:
            self._run(loop, sequences, checkpoints, [*read, *written])
        for pair in zip(arrays[len(operands) :], written, strict=True):
            deliver(*pair)

    def _run(self, loop: Loop, sequences: Sequences, checkpoints: np.ndarray, arrays: list[np.ndarray]) -> None:
        spans, acc_dtype = sequences.spans(SPAN), self.options.acc_dtype
        settings = spans, np.argsort(-spans[:, 2], kind="stable"), -1 if sequences.reverse else 1, checkpoints
        given = dict(zip((*loop.states, *loop.inputs, *loop.constants), arrays, strict=False))
        weights = [in_panels(given[loop.nodes[i].operands[1]][0, 0], acc_dtype) for i in loop.weighted()]
        for each in weights:
            each.flags.writeable = False
        work = Extent(sequences).batch * sequences.time * work_of(loop)
        tasks = -(-sequences.seqs // members_of(loop)) * math.prod(loop.lanes)
        self.device.run(loop_kernel(loop, acc_dtype), tasks, work, *settings, tuple(weights), tuple(arrays))

    def shift(self, values: Strided, first: Strided, shifted: Strided | None, last: Strided, backward: bool) -> None:
        sequences = self.extent.sequences._replace(reverse=self.extent.sequences.reverse != backward)
        steps, starts, ends = map(self.plain, (values, first, last))
        for n, (row, origin, length, _) in enumerate(sequences.spans(1)):
            positions = origin + np.arange(length) * (-1 if sequences.reverse else 1)
            ends[n, 0] = (steps[row, positions[-1]] if length else starts[n, 0]).reshape(last.shape)
            if shifted and length:
                self.plain(shifted)[row, origin] = starts[n, 0].reshape(shifted.shape)
                self.plain(shifted)[row, positions[1:]] = steps[row, positions[:-1]].reshape(length - 1, *shifted.shape)

    def add_up(self, totals: Strided, parts: Strided) -> None:
        axes = tuple(axis for axis in range(2) if totals.sizes[axis] == 1)
        deliver(self.plain(totals), self.plain(parts).sum(axes, np.float64, keepdims=True))

    def with_substeps(self, count: int) -> Sequences:
        seqs, time, *boundaries, reverse = self.extent.sequences
        cu_seqlens, lengths = (None if each is None else count * each.astype(np.int64) for each in boundaries)
        return Sequences(seqs, count * time, cu_seqlens, lengths, reverse)


forward, backward = _Host.forward, _Host.backward
