"""Writes the general kernel with a state. Its team is a block, and goes through a whole sequence.

The inputs are fetched a step ahead, and staged in the workspace. While a product travels among the blocks of a cluster,
they do what does not depend on it.
"""

import contextlib
import math
from collections.abc import Callable, Hashable, Iterator, Sequence

from ...._algorithms.persistent.product import THREADS
from ...._cuda.language import WARP
from ...._cuda.tiles.indices import ceil_div, power_above
from ..schedule import SPAN, Index, Linear, Nest, Schedule, Statement, spread_over
from .barriers import Access, clash, shift_of
from .products import multiplier
from .team_writer import MOST_THREADS, TeamWriter, Variant, power_below

_FAR = 4  # steps ahead that inputs are brought into the L2 cache, since one step can be shorter than memory's latency


def _is_product(nest: Nest) -> bool:
    return nest.statements[0].action == "multiply"


class LoopWriter(TeamWriter):
    name = "general_loop"

    def __init__(self, variant: Variant) -> None:
        super().__init__(variant, staged=True)
        self.weights = dict(variant.weights)
        items = max((math.prod(nest.shape) for nest in self.nests), default=1)
        self.threads = THREADS if self.weights else min(max(power_above(items), WARP), MOST_THREADS)
        self.multipliers = {i: multiplier(weight, variant.acc_dtype, self.shared) for i, weight in self.weights.items()}
        for i, (start, send, receive, _) in self.multipliers.items():
            self.functions |= {f"start_weight{i}": start, f"multiply{i}": send, f"receive{i}": receive}
        self._touched: dict[str, Access] = {}  # by the part that is being written
        self._pending: set[Access] = set()  # since the last barrier
        self._fetches: list[str] = []  # lines that wait for a product to hide behind
        operands = [nest.statements[0].target for nest in self.nests if _is_product(nest)]
        results: dict[Hashable, int] = {i: 2 * weight.result_size for i, weight in self.weights.items()}
        self.place_buffers(results, [*results, *operands])

    def least_sharing(self, items: int) -> int:
        """Adding four terms is quicker than the shuffles that would share them."""
        return power_below(items // 4)

    def at(self, buffer: Hashable, place: Linear, extra: str = "") -> str:
        extra += f" + (done & 1) * {self.weights[buffer].result_size}" if buffer in self.weights else ""
        text = super().at(buffer, place, extra)
        item = Linear.of("entry") if "entry" in dict(place.terms) else self.item
        self._touched[text] = Access(buffer, shift_of(place, item, self.threads), writes=False)
        return text

    def places_of_terms(self, i: int, place: Linear) -> list[Linear]:
        if weight := self.weights.get(i):
            return [Linear.combined([place], [1], n * weight.members * weight.share) for n in range(weight.terms)]
        return super().places_of_terms(i, place)

    def barrier(self) -> None:
        super().barrier()
        self._pending = set()

    @contextlib.contextmanager
    def part(self) -> Iterator[None]:
        start, self._touched = len(self.lines), {}
        yield
        body, self.lines[start:] = self.lines[start:], []
        targets = {line.partition(" = ")[0].lstrip() for line in body}
        accesses = {access._replace(writes=text in targets) for text, access in self._touched.items()}
        if clash(self._pending, accesses):
            self.barrier()
        self._pending = self._pending | accesses
        self.lines += body

    def repeat(self, write_step: Callable[[], None]) -> None:
        """A first draft shows what the last parts leave pending. If the second leaves more, a barrier ends it."""
        start = len(self.lines)
        write_step()
        del self.lines[start:]
        assumed = self._pending
        write_step()
        if not self._pending <= assumed:
            self.barrier()

    def write_phase(self, schedule: Schedule, phase: Sequence[Nest]) -> None:
        products = [nest.statements[0] for nest in phase if _is_product(nest)]
        for _, i, operand, _, _ in products:
            with self.part():
                places = f"{self.offsets[operand][1]}, {self.offsets[i][1]}"
                self.line(f"multiply{i}(w, {places}, registers{i}, weight{i}, member, done)")
                self._touched["operand"] = Access(operand, 0 if self.weights[i].tiling else None, writes=False)
            self._pending = set()  # the product has a barrier of its own
        if products:
            self.line(*self._fetches)
            self._fetches = []
        super().write_phase(schedule, [nest for nest in phase if not _is_product(nest)])
        if self.variant.members > 1:
            self.line(*(f"receive{each.source}(done)" for each in products))
        else:
            self._pending = self._pending | {Access(each.source, None, writes=True) for each in products}

    def _entry_in(self, leading: str, i: int, item: str = "entry") -> str:
        shape = self.long_shape(i)
        self.unravel(item, shape, range(len(shape)))
        return f"({self.index_in_array(leading, i, spread_over(self.nodes[i].shape, self.variables(shape)))})"

    def copy_in(self, array: str, leading: str, i: int, valid: str = "True") -> None:
        with self.each_entry(self.nodes[i].size):
            self.line(f"{self.at(i, Linear.of('entry'))} = load({array}, {self._entry_in(leading, i)}, {valid})")

    def copy_out(self, array: str, leading: str, i: int, buffer: Hashable) -> None:
        with self.each_entry(self.nodes[i].size):
            self.line(f"store({array}, {self._entry_in(leading, i)}, {self.at(buffer, Linear.of('entry'))}, is_live)")

    def before_steps(self, inputs: Sequence[int], step: str) -> None:
        for i in inputs:
            self.copy_in(f"input{self.loop.inputs.index(i)}", f"row, origin + direction * ({step})", i, "count > 0")

    def _write_own_row(self, array: str, i: int) -> None:
        """`{array}_row` starts at this sequence and lane, and in a vector at this thread's first entry."""
        rank = len(self.long_shape(i))
        own = [f"lane{axis}" for axis in range(len(self.loop.lanes))] + ["thread" if rank == 1 else "0"] * rank
        self.line(f"{array}_row = rebased({array}, ({', '.join(['row', '0', *own])}))")

    def _at_time(self, array: str, i: int, time: str) -> str:
        return f"rebased({array}_row, (0, {time}{', 0' * (len(self.loop.lanes) + len(self.long_shape(i)))}))"

    def _index_at_time(self, i: int, turn: int | str) -> str:
        """In that array, of the thread's entry in that turn. Unless it is a vector, the entry must be unravelled."""
        rank = len(self.long_shape(i))
        own = [f"{turn} * {self.threads}"] if rank == 1 else [f"i{axis}" for axis in range(rank)]
        return f"({', '.join(['0'] * (2 + len(self.loop.lanes)) + own)})"

    def store(self, output: Statement, value: str, index: Index) -> None:
        array, i = f"output{output.target}", output.source
        self.line(f"store({self._at_time(array, i, 'time')}, {self._index_at_time(i, 'item_turn')}, {value}, is_live)")

    def _early_turns(self, i: int) -> range:
        """Those in which the threads fetch an input a step ahead: all or none."""
        turns = ceil_div(self.nodes[i].size, self.threads)
        return range(turns if turns <= self.most_unrolled else 0)

    def open_step(self, inputs: Sequence[int], towards: int) -> None:
        """Near the end it fetches the last step again, which is cheaper than a condition on each load."""
        start = len(self.lines)
        self.line("left = count - 1 - done", f"next_time = time + direction * {towards} * min(left, 1)")
        self.line(f"far_time = time + direction * {towards} * min(left, {_FAR})")
        for i in filter(self._early_turns, inputs):
            array, shape = f"input{self.loop.inputs.index(i)}", self.long_shape(i)
            self.line(*(f"{when}{i} = {self._at_time(array, i, f'{when}_time')}" for when in ("next", "far")))
            for turn in self._early_turns(i):
                entry, index = f"thread + {turn * self.threads}", self._index_at_time(i, turn)
                exists = f"{entry} < {self.nodes[i].size}"
                self.unravel(entry, shape, range(len(shape)))
                self.line(f"early{i}_{turn} = load_patch(next{i}, {index}, 1, 1, int32({exists}))")
                self.line(f"prefetch(far{i}, {index}, {exists})")
        if self.variant.members > 1:
            self._fetches, self.lines[start:] = [line.lstrip() for line in self.lines[start:]], []

    def close_step(self, inputs: Sequence[int]) -> None:
        for i in inputs:
            for turn in self._early_turns(i):
                self.line(f"entry = thread + {turn * self.threads}")
                with self.block(f"if entry < {self.nodes[i].size}"):
                    self.line(f"unpack(one, early{i}_{turn})", f"{self.at(i, Linear.of('entry'))} = one[0]")
            if not self._early_turns(i):
                self.copy_in(f"input{self.loop.inputs.index(i)}", "row, next_time", i)

    def write_team(self) -> None:
        self.line(f"team, member = divmod32(team, {self.variant.members})", "chunk_id, lane = divmod32(team, lanes)")
        self.line("sequence = chunk_id", "chunk = whole_sequence(sequences, sequence)", "is_live = member == 0")
        self.line("row, origin, direction, steps = chunk.row, chunk.origin, chunk.direction, chunk.steps")
        self.line(f"first_checkpoint = first_chunk_id(sequences, sequence, {SPAN})", "history = histories[team]")
        self.line("one = cuda.local.array(1, real)")
        self.write_lanes("divmod32")
        for role, ids in dict(input=self.loop.inputs, output=self.loop.outputs).items():
            for j, i in enumerate(ids):
                self._write_own_row(f"{role}{j}", i)
        for j, i in enumerate(self.loop.constants):
            if i in self.offsets:
                self.copy_in(f"constant{j}", "0, 0", i)
        for i, each in self.multipliers.items():
            self.line(f"registers{i} = cuda.local.array({each.words}, uint32)")
            self.line(f"start_weight{i}(registers{i}, weight{i}, member)")
        self.line(*["cluster_sync()"] * (self.variant.members > 1))
        self.write_sequence()
        self.line(*["cluster_sync()"] * (self.variant.members > 1))

    def source(self) -> str:
        return self.source_with(["checkpoints", "histories", *(f"weight{i}" for i in self.weights)], "is_live")
