"""The general loop on the CPU. A task is one lane of one sequence, and works in buffers that stay in the cache.

If the step has a large weight, a task is a few sequences, its *members*. They take each step in turn, and meet at each
product, so that the weight is read once for them all.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np
from numba import types

from ...._cpu.jit import array, compile_kernel, helper
from ...._cpu.memory import aligned
from ...._cpu.primitives import copy_row
from ...._cpu.products import ROWS, add_product, panel_width
from ...._steps import source
from ...._steps.graph import REDUCTIONS, squeezed
from ...._steps.on_cpu import FUNCTIONS
from ...._steps.units import REMEMBERED_STEPS
from ..schedule import SPAN, Index, Linear, Loop, Nest, Schedule, Statement, flat, spread_over
from ..writer import Writer

_ALIGNMENT = 16  # of each buffer, in values
_SHORTEST_ROW = 8  # that is worth a test for a dense copy
WIDTH = 16  # sequences that run side by side, where the rows of one are shorter

run_task: Any = None  # each kernel has its own, in a copy of these globals: numba cannot cache a closure over one


@helper
def add(total: Any, term: Any) -> Any:
    """Unlike the step's own arithmetic, a reduction may be reordered, and so vectorises."""
    return total + term


@helper
def multiply(work: Any, result: int, operand: int, panels: Any, members: int) -> None:
    """Each member's row of `work` holds its operand and its result, at those offsets."""
    count, depth, width = panels.shape
    for member in range(members):
        for column in range(count * width):
            work[member, result + column] = 0
    for j in range(count):
        add_product(work[:, result + j * width :], work[:, operand:], panels[j], members, width, depth)


class _Writer(Writer):
    def __init__(self, loop: Loop, weighted: Sequence[int], acc_dtype: str) -> None:
        super().__init__(loop, staged=True)
        self.weighted = weighted
        self._members = contextlib.ExitStack()
        self._innermost = ""
        self.constants = [i for i in loop.constants if i in self.main.read | self.remaking.read]
        self.buffers |= dict.fromkeys(set(loop.constants).difference(self.constants), 0)
        self.buffers |= {i: self.nodes[i].size + panel_width(self.nodes[i].size, acc_dtype) for i in weighted}
        self.buffers |= {("output", j): self.nodes[i].size for j, i in enumerate(loop.outputs)}
        self.buffers |= {("total", j): self.nodes[i].size for j, i in enumerate(loop.sums)}
        ends = np.cumsum([0, *(-(-size // _ALIGNMENT) * _ALIGNMENT for size in self.buffers.values())]).tolist()
        self.offsets, self.size = dict(zip(self.buffers, ends, strict=False)), ends[-1]

    def at(self, buffer: Hashable, place: Linear) -> str:
        return f"w[{place._replace(constant=place.constant + self.offsets[buffer])}]"

    def each_entry(self, size: int) -> contextlib.AbstractContextManager[None]:
        return self.block(f"for entry in range({size})")

    @contextlib.contextmanager
    def loops(self, shape: Sequence[int], axes: Sequence[int]) -> Iterator[list[Linear]]:
        with contextlib.ExitStack() as stack:
            for axis in axes:
                stack.enter_context(self.block(f"for i{axis} in range({shape[axis]})"))
            self._innermost = f"i{axes[-1]}" if axes else ""
            yield [Linear.of(f"i{axis}") for axis in range(len(shape))]

    def read(self, i: int, index: Index, place: Linear) -> str:
        """What the innermost loop does not index is read before it. LLVM cannot tell that the loop leaves it alone."""
        if not self._innermost or self._innermost in dict(place.terms):
            return self.at(i, place)
        header = next(n for n in reversed(range(len(self.lines))) if f"for {self._innermost} " in self.lines[n])
        name = f"fixed{len(self.lines)}"
        self.lines.insert(header, f"{self.lines[header].partition('for')[0]}{name} = {self.at(i, place)}")
        return name

    def _copy(self, name: str, leading: str, i: int, buffer: Hashable, inward: bool) -> None:
        shape, whole = self.long_shape(i), self.nodes[i].shape
        by_rows = bool(shape) and shape[-1] >= _SHORTEST_ROW
        with self.loops(shape, range(len(shape) - by_rows)) as variables:
            index = spread_over(whole, [*variables[:-1], Linear()] if by_rows else variables)
            ours, theirs = self.at(buffer, flat(index, whole)), f"{name}[{self.index_in_array(leading, i, index)}]"
            if by_rows:
                ours, theirs = f"{ours[:-1]}:][:{shape[-1]}]", f"{theirs.rpartition(',')[0]}]"
            sides = (ours, theirs) if inward else (theirs, ours)
            self.line(("copy_row({}, {})" if by_rows else "{} = {}").format(*sides))

    def copy_in(self, array: str, leading: str, i: int) -> None:
        self._copy(array, leading, i, i, inward=True)

    def copy_out(self, array: str, leading: str, i: int, buffer: Hashable) -> None:
        self._copy(array, leading, i, buffer, inward=False)

    def _open_members(self, in_step: bool) -> None:
        """The lines from here until `_members` is closed run for each member, or within a step for each that has it."""
        self._members.enter_context(self.block(f"for member in range({'running' if in_step else 'len(members)'})"))
        self.line("w, sequence = work[member], members[member]")
        self.line("row, origin, steps, first_checkpoint = spans[sequence]")
        if in_step:
            self.line(f"step = {'steps - 1 - done' if self.loop.backward else 'done'}")
            self.line("time = origin + direction * step")

    def open_step(self, inputs: Sequence[int], towards: int) -> None:
        if self.weighted:
            with self.block("while spans[members[running - 1], 2] == done"):
                self.line("running -= 1")
            self._open_members(in_step=True)
        for i in inputs:
            self.copy_in(f"input{self.loop.inputs.index(i)}", "row, time", i)

    def close_step(self, inputs: Sequence[int]) -> None:
        self._members.close()

    def _multiply(self, statement: Statement) -> None:
        result, operand = self.offsets[statement.source], self.offsets[statement.target]
        self._members.close()
        self.line(f"multiply(work, {result}, {operand}, weights[{self.weighted.index(statement.source)}], running)")
        self._open_members(in_step=True)

    def write_nest(self, schedule: Schedule, nest: Nest) -> None:
        if nest.statements[0].action == "multiply":
            self._multiply(nest.statements[0])
            return
        if nest.statements[0].action in REDUCTIONS:
            self._reduce(schedule, nest)
            return
        with self.loops(nest.shape, range(len(nest.shape))) as variables:
            for statement, value, index in self.evaluated(schedule, nest, variables):
                place = flat(index, self.nodes[statement.source].shape)
                if statement.action == "output":
                    self.line(f"{self.at(('output', statement.target), place)} = {value}")
                elif statement.action == "add":
                    self.line(f"{self.at(('total', statement.target), place)} += {value}")
                else:
                    self.keep(statement, value, index)
        for statement in (each for each in nest.statements if each.action == "output"):
            self.copy_out(f"output{statement.target}", "row, time", statement.source, ("output", statement.target))

    def _reduce(self, schedule: Schedule, nest: Nest) -> None:
        """The last axis stays innermost. If it is reduced, each total is a local, and otherwise a row of its buffer."""
        shape, reduced, statements = nest
        kept = [axis for axis in range(len(shape)) if axis not in reduced]
        is_local = len(shape) - 1 in reduced
        outer, last = (kept, []) if is_local else (kept[:-1], kept[-1:])
        with self.loops(shape, outer) as variables:
            places = [
                Linear.combined(spread_over(self.nodes[each.source].shape, variables), each.strides)
                for each in statements
            ]
            targets = [self.at(each.target, place) for each, place in zip(statements, places, strict=True)]
            totals = [f"total_{n}" for n in range(len(statements))] if is_local else targets
            with self.loops(shape, last):
                for each, total in zip(statements, totals, strict=True):
                    self.line(f"{total} = real({'0' if each.action == 'sum' else '-inf'})")
            with self.loops(shape, [*reduced, *last]):
                for (each, value, _), total in zip(self.evaluated(schedule, nest, variables), totals, strict=True):
                    self.line(f"{total} = {'add' if each.action == 'sum' else 'maximum'}({total}, {value})")
            self.line(*(f"{target} = {total}" for target, total in zip(targets, totals, strict=True) if is_local))

    def source(self) -> str:
        """`order` lists the sequences longest first, so that the members that are still running lead."""
        self.line(f"{', '.join(self.array_names())}, = arrays")
        with self.block("for task in range(first_task, end_task)"):
            self.line("lane, group = divmod(task, (len(order) + len(work) - 1) // len(work))")
            self.line("members = order[group * len(work) :][: len(work)]")
            self.line("is_new_lane = task == first_task or group == 0")
            self._write_task()
        parameters = "first_task, end_task, spans, order, direction, checkpoints, weights, arrays, work, history"
        return "\n".join([f"def general_loop({parameters}):", *self.lines])

    def _write_task(self) -> None:
        loop = self.loop
        self.write_lanes("divmod")
        with self.block("for member in range(len(work) * is_new_lane)"):
            self.line("w = work[member]")
            for i in self.constants:
                self.copy_in(f"constant{loop.constants.index(i)}", "0, 0", i)

        self._open_members(in_step=False)
        for j, i in enumerate(loop.sums):
            with self.each_entry(self.nodes[i].size):
                self.line(f"{self.at(('total', j), Linear.of('entry'))} = 0")
        self.write_start()
        self._members.close()

        self.line("w, running = work[0], len(members)")
        self.line("row, origin, steps, first_checkpoint = spans[members[0]]")
        self.write_steps()

        self._open_members(in_step=False)
        self.write_finish()
        for j, i in enumerate(loop.sums):
            self.copy_out(f"total{j}", "sequence, 0", i, ("total", j))
        self._members.close()


def members_of(loop: Loop) -> int:
    return ROWS if loop.weighted() else 1


@functools.lru_cache(REMEMBERED_STEPS)
def loop_kernel(given: Loop, acc_dtype: str) -> Callable[..., None]:
    loop, ids = given.in_sums(given.weighted())
    writer, real = _Writer(loop, [ids[i] for i in given.weighted()], acc_dtype), np.dtype(acc_dtype).type
    helpers = dict(real=real, add=add, copy_row=copy_row, multiply=multiply)
    # numba caches only a function that names a file. A helper that a fixed kernel called would be compiled twice.
    function = source.defined(writer.source(), FUNCTIONS | helpers, __file__)["general_loop"]
    read, written = (*loop.states, *loop.inputs, *loop.constants), (*loop.outputs, *loop.finals, *loop.sums)
    ranks = [2 + len(loop.lanes) + len(writer.long_shape(i)) for i in (*read, *written)]
    arrays = types.BaseTuple.from_types([array(acc_dtype, rank, j >= len(read)) for j, rank in enumerate(ranks)])
    settings = array("int64", 2), array("int64", 1), types.int64, array(acc_dtype, 3, writable=True)
    weights = types.BaseTuple.from_types([array(acc_dtype, 3)] * len(writer.weighted))
    scratch = [types.Array(getattr(types, acc_dtype), 2, "C")] * 2
    kernel = compile_kernel(function, (acc_dtype, *ranks), *settings, weights, arrays, *scratch, keeps_order=True)
    shapes = (members_of(given), writer.size), (SPAN, writer.remade_size)
    # A kernel that allocates must count references to every view.
    return lambda *arguments: kernel(*arguments, *(aligned(shape, acc_dtype) for shape in shapes))


def work_of(loop: Loop) -> int:
    """Roughly, of one step of one sequence."""
    return math.prod(loop.lanes) * sum(node.size for node in loop.nodes)


def is_narrow(loop: Loop) -> bool:
    rows = (squeezed(node.shape)[-1:] for node in loop.nodes)
    return not (loop.remade or loop.keeps_checkpoints) and all(row < (_SHORTEST_ROW,) for row in rows)


@functools.lru_cache(REMEMBERED_STEPS)
def side_by_side(given: Loop) -> Loop:
    """The same loop for `WIDTH` sequences, which lie along a new last axis, so that it vectorises."""
    loop, _ = given.in_sums()
    nodes = [node._replace(shape=(*node.shape, WIDTH)) for node in loop.nodes]
    for i, node in enumerate(nodes):
        if node.operation == "transpose":
            nodes[i] = node._replace(value=(*node.value, len(node.value)))
    return loop._replace(nodes=tuple(nodes))
