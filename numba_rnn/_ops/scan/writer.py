"""Writes a general loop as Python: what the CPU's kernel and the GPU's share.

Each array has two axes in front, then the lanes', and then those of its node that have more than one entry.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence

from ..._steps.graph import squeezed
from .schedule import SPAN, Expressions, Index, Linear, Loop, Nest, Schedule, Statement, sinks_of


class Writer:
    """A subclass says where buffers lie, and how threads share a loop. `staged` inputs are first copied to buffers."""

    def __init__(self, loop: Loop, staged: bool) -> None:
        self.loop, self.nodes = loop, loop.nodes
        self.lines: list[str] = []
        self._depth = 1
        self.main = Schedule(loop.nodes, loop.given, sinks_of(loop, loop.states, loop.updates, True), staged)
        self.remaking = Schedule(loop.nodes, loop.given, sinks_of(loop, loop.remade, loop.remaking, False), staged)
        self.buffers: dict[Hashable, int] = {i: loop.nodes[i].size for i in loop.given if staged}
        self.buffers |= self.main.buffers | self.remaking.buffers
        self.remade_size = sum(loop.nodes[i].size for i in loop.remade)

    def array_names(self) -> list[str]:
        loop = self.loop
        roles = dict(start=loop.states, input=loop.inputs, constant=loop.constants)
        roles |= dict(output=loop.outputs, final=loop.finals, total=loop.sums)
        return [f"{role}{j}" for role, ids in roles.items() for j in range(len(ids))]

    def line(self, *texts: str) -> None:
        self.lines += ["    " * self._depth + text for text in texts]

    @contextlib.contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(f"{header}:")
        self._depth += 1
        count = len(self.lines)
        yield
        if len(self.lines) == count:
            self.line("pass")
        self._depth -= 1

    def index_in_array(self, leading: str, i: int, index: Index) -> str:
        own = [str(each) for each, size in zip(index, self.nodes[i].shape, strict=True) if size != 1]
        return ", ".join([leading, *(f"lane{axis}" for axis in range(len(self.loop.lanes))), *own])

    def evaluated(
        self, schedule: Schedule, nest: Nest, variables: Sequence[Linear]
    ) -> Iterator[tuple[Statement, str, Index]]:
        """Each statement, with its value and its index, once the lines that compute it are written."""
        expressions = Expressions(schedule, self.read)
        for statement in nest.statements:
            written = len(expressions.lines)
            value, index = expressions.source_of(statement, variables)
            self.line(*expressions.lines[written:])
            yield statement, f"real({value})" if self.nodes[statement.source].is_condition else value, index

    def keep(self, statement: Statement, value: str, index: Index) -> None:
        """For a statement that names or copies."""
        if statement.target in self.buffers:
            self.line(
                f"{self.at(statement.target, Linear.combined(index, statement.strides, statement.offset))} = {value}"
            )

    def read(self, i: int, index: Index, place: Linear) -> str:
        return self.at(i, place)

    def at(self, buffer: Hashable, place: Linear) -> str:
        raise NotImplementedError

    def each_entry(self, size: int) -> contextlib.AbstractContextManager[None]:
        """A loop of `entry` over that many."""
        raise NotImplementedError

    def copy_in(self, array: str, leading: str, i: int) -> None:
        raise NotImplementedError

    def copy_out(self, array: str, leading: str, i: int, buffer: Hashable) -> None:
        raise NotImplementedError

    def write_nest(self, schedule: Schedule, nest: Nest) -> None:
        raise NotImplementedError

    def write_phase(self, schedule: Schedule, phase: Sequence[Nest]) -> None:
        for nest in phase:
            with self.part():
                self.write_nest(schedule, nest)

    def barrier(self) -> None:
        """Only a GPU has any."""

    def part(self) -> contextlib.AbstractContextManager[None]:
        """Of a step. It may use what the earlier parts have written."""
        return contextlib.nullcontext()

    def repeat(self, write_step: Callable[[], None]) -> None:
        """The body of a loop, whose first parts follow its last."""
        write_step()

    def before_steps(self, inputs: Sequence[int], step: str) -> None:
        """These three get each step's inputs to their buffers."""

    def open_step(self, inputs: Sequence[int], towards: int) -> None:
        pass

    def close_step(self, inputs: Sequence[int]) -> None:
        pass

    def _copy_states(self, states: Sequence[int], array: str, to_array: bool) -> None:
        """`array` is a line with room for them all."""
        offset = 0
        for i in states:
            with self.each_entry(self.nodes[i].size):
                sides = array.format(f"{offset} + entry"), self.at(i, Linear.of("entry"))
                self.line(" = ".join(sides if to_array else sides[::-1]))
            offset += self.nodes[i].size

    def _steps(self, schedule: Schedule, states: Sequence[int], descending: bool) -> None:
        """`count` of them from the `first` on."""
        inputs = [i for i in self.loop.inputs if i in schedule.read]
        self.before_steps(inputs, "first + count - 1" if descending else "first")
        self.barrier()
        with self.block("for done in range(count)"):
            self.repeat(lambda: self._step(schedule, states, inputs, descending))
        self.barrier()

    def _step(self, schedule: Schedule, states: Sequence[int], inputs: Sequence[int], descending: bool) -> None:
        loop = self.loop
        self.line(f"step = {'first + count - 1 - done' if descending else 'first + done'}")
        self.line("time = origin + direction * step")
        self.open_step(inputs, -1 if descending else 1)
        if loop.keeps_checkpoints:
            with self.part(), self.block(f"if step % {SPAN} == 0"):
                self._copy_states(states, f"checkpoints[first_checkpoint + step // {SPAN}, lane, {{}}]", True)
        if loop.remade:
            with self.part():
                self._copy_states(loop.remade, "history[step - first, {}]", to_array=not descending)
        for phase in schedule.phases:
            self.write_phase(schedule, phase)
        with self.part():
            for i in (i for i in states if ("new", i) in self.buffers):
                with self.each_entry(self.nodes[i].size):
                    self.line(f"{self.at(i, Linear.of('entry'))} = {self.at(('new', i), Linear.of('entry'))}")
            self.close_step(inputs)

    def write_sequence(self) -> None:
        """One lane of one sequence, which has `steps` steps."""
        self.write_start()
        self.write_steps()
        self.write_finish()

    def write_start(self) -> None:
        for j, i in enumerate(self.loop.states):
            self.copy_in(f"start{j}", "sequence, 0", i)

    def write_steps(self) -> None:
        loop = self.loop
        if loop.remade:
            with self.block(f"for span in range((steps + {SPAN - 1}) // {SPAN} - 1, -1, -1)"):
                self.line(f"first = span * {SPAN}", f"count = min(steps - first, {SPAN})")
                self._copy_states(loop.remade, "checkpoints[first_checkpoint + span, lane, {}]", False)
                self._steps(self.remaking, loop.remade, descending=False)
                self._steps(self.main, loop.states, descending=True)
        else:
            self.line("first = 0", "count = steps")
            self._steps(self.main, loop.states, loop.backward)

    def write_finish(self) -> None:
        for j, i in enumerate(self.loop.finals):
            self.copy_out(f"final{j}", "sequence, 0", i, i)

    def write_lanes(self, division: str) -> None:
        """From `lane`, the index along each of the lanes' axes."""
        self.line("rest = lane")
        for axis in reversed(range(len(self.loop.lanes))):
            self.line(f"rest, lane{axis} = {division}(rest, {self.loop.lanes[axis]})")

    def long_shape(self, i: int) -> tuple[int, ...]:
        return squeezed(self.nodes[i].shape)
