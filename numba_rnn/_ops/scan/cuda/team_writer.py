"""Writes a general kernel for a GPU: what a loop and a map share. A *team* of threads owns one lane.

The workspace is in shared memory, as far as that goes, and then in global memory.
"""

import contextlib
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...._cuda.language import WARP, SharedMemory
from ...._cuda.tiles.indices import ceil_div, power_above
from ...._steps.graph import REDUCTIONS
from ..schedule import Index, Linear, Loop, Nest, Schedule, Statement, flat, spread_over, strides_of
from ..writer import Writer
from .weights import Weight

MOST_THREADS = 256
_SPARE_BYTES = 256


class Variant(NamedTuple):
    loop: Loop  # whose only products are those by the `weights`
    acc_dtype: str
    room: int  # bytes of shared memory
    strides: tuple[tuple[int, ...], ...] = ()  # for each array, its `Strided.fixed_strides`
    vectors: tuple[int, ...] = ()  # for each array of a map, how many adjacent values move in one access
    weights: tuple[tuple[int, Weight], ...] = ()  # by the product's node

    @property
    def members(self) -> int:
        return max((weight.members for _, weight in self.weights), default=1)


def power_below(amount: int) -> int:
    return 1 << max(amount, 1).bit_length() - 1


class TeamWriter(Writer):
    """A subclass chooses `threads` and `teams`, and then calls `place_buffers`."""

    name: str  # of the kernel
    threads: int  # of a team
    teams = 1  # of a block
    most_unrolled = 8  # turns of a loop

    def __init__(self, variant: Variant, staged: bool) -> None:
        super().__init__(variant.loop, staged)
        self.variant, self.shared = variant, SharedMemory(per_warp=False)
        self.nests = [nest for schedule in (self.main, self.remaking) for phase in schedule.phases for nest in phase]
        self.item: Linear | None = None  # of the nest that is being written, where item i falls to thread `i % threads`
        self.functions: dict[str, Any] = {}  # what the source calls, beyond the primitives

    def vector_of(self, nest: Nest) -> int:
        """How many adjacent values a thread takes at once."""
        return 1

    def least_sharing(self, items: int) -> int:
        """How many threads share a total of that many items, even where the team has none to spare."""
        raise NotImplementedError

    def _sharing(self, nest: Nest) -> int:
        """How many threads share each total of a reduction."""
        terms = math.prod(nest.shape[axis] for axis in nest.reduced)
        items, totals = terms // self.vector_of(nest), math.prod(nest.shape) // max(terms, 1)
        spare = max(self.threads // power_above(totals), 1)
        if len(nest.shape) - 1 not in nest.reduced:
            return min(spare, power_above(items), WARP)
        adjacent = min(WARP, self.threads, self.least_sharing(items))
        return min(max(spare, adjacent), power_above(items))

    def place_buffers(self, more: dict[Hashable, int], first: Sequence[Hashable]) -> None:
        """With `more` sizes. The variant `fits` if the `first` buffers are in shared memory."""
        reductions = [(nest, each) for nest in self.nests for each in nest.statements if each.action in REDUCTIONS]
        # Each warp that shares a reduction leaves its own term, and the readers add them.
        self.terms = {each.target: ceil_div(self._sharing(nest), WARP) for nest, each in reductions}
        self.actions = {each.target: each.action for _, each in reductions}
        unread = set(self.loop.constants) - self.main.read - self.remaking.read
        sizes = {buffer: size * self.terms.get(buffer, 1) for buffer, size in self.buffers.items()} | more
        dtype = np.dtype(self.variant.acc_dtype)
        room = (self.variant.room - self.shared.bytes - _SPARE_BYTES) // dtype.itemsize // self.teams
        self.ends = dict(w=0, g=0)
        self.offsets: dict[Hashable, tuple[str, int]] = {}
        for buffer in sorted(sizes, key=lambda each: (each not in first, sizes[each])):
            if buffer not in unread:
                memory = "w" if self.ends["w"] + sizes[buffer] <= room else "g"
                self.offsets[buffer] = memory, self.ends[memory]
                self.ends[memory] += ceil_div(sizes[buffer], 4) * 4
        self.fits = all(self.offsets[buffer][0] == "w" for buffer in first)
        self.functions["workspace"] = self.shared.array((self.teams * max(self.ends["w"], 1),), dtype)

    def at(self, buffer: Hashable, place: Linear, extra: str = "") -> str:
        memory, offset = self.offsets[buffer]
        extra += " + own" * (memory == "w" and self.teams > 1)
        return f"{memory}[uint32({place._replace(constant=place.constant + offset)}{extra})]"

    def places_of_terms(self, i: int, place: Linear) -> list[Linear]:
        count = self.terms.get(i, 1)
        return [Linear.combined([place], [count], n) for n in range(count)]

    def read(self, i: int, index: Index, place: Linear) -> str:
        terms = [self.at(i, each) for each in self.places_of_terms(i, place)]
        while len(terms) > 1:
            pattern = "maximum({}, {})" if self.actions.get(i) == "max" else "({} + {})"
            terms = [pattern.format(*terms[n : n + 2]) for n in range(0, len(terms), 2)]
        return terms[0]

    def barrier(self) -> None:
        if self.buffers:
            self.line("cuda.syncthreads()" if self.threads > WARP else "cuda.syncwarp()")

    @contextlib.contextmanager
    def turns(self, name: str, count: int, first: str, apart: int, guarded: bool = True) -> Iterator[None]:
        """Threads take turns at `count` items."""
        turns = ceil_div(count, apart)
        with self.block(f"for {name}_turn in {'unrolled' if turns <= self.most_unrolled else 'range'}({turns})"):
            self.line(f"{name} = {first} + {name}_turn * {apart}")
            with self.block(f"if {name} < {count}") if guarded and count % apart else contextlib.nullcontext():
                yield

    def each_entry(self, size: int) -> contextlib.AbstractContextManager[None]:
        return self.turns("entry", size, "thread", self.threads)

    def unravel(self, item: str, shape: Sequence[int], axes: Sequence[int], width: int = 1) -> None:
        """Sets `i0` and so on, for those axes. With vectors, the last is `j`, the first of a thread's values."""
        sizes = [shape[axis] // (width if axis == len(shape) - 1 else 1) for axis in axes]
        for n, (axis, size, stride) in enumerate(zip(axes, sizes, strides_of(tuple(sizes)), strict=True)):
            index = f"uint32({item}) // uint32({stride})" if stride > 1 else item
            index = f"uint32({index}) % uint32({size})" if n else index
            self.line(
                f"j = int32({index}) * {width}" if width > 1 and axis == len(shape) - 1 else f"i{axis} = int32({index})"
            )

    @staticmethod
    def variables(shape: Sequence[int], width: int = 1) -> list[Linear]:
        return [
            Linear.of("j", "e") if width > 1 and axis == len(shape) - 1 else Linear.of(f"i{axis}")
            for axis in range(len(shape))
        ]

    def own_values(self, width: int) -> contextlib.AbstractContextManager[None]:
        """The loop of `e` over a thread's adjacent values, where it has several."""
        return contextlib.nullcontext()

    def _items(self, shape: Sequence[int], width: int) -> contextlib.AbstractContextManager[None]:
        return self.turns("item", math.prod(shape) // width, "thread", self.threads)

    def write_nest(self, schedule: Schedule, nest: Nest) -> None:
        if nest.statements[0].action in REDUCTIONS:
            self._reduce(schedule, nest)
        else:
            self._compute(schedule, nest)

    def store(self, output: Statement, value: str, index: Index) -> None:
        place = self.index_in_array("row, time", output.source, index)
        self.line(f"store(output{output.target}, ({place}), {value}, is_live)")

    def _compute(self, schedule: Schedule, nest: Nest) -> None:
        width = self.vector_of(nest)
        self.item = flat(tuple(self.variables(nest.shape)), nest.shape)
        with self._items(nest.shape, width):
            self.unravel("item", nest.shape, range(len(nest.shape)), width)
            with self.own_values(width):
                for each, value, index in self.evaluated(schedule, nest, self.variables(nest.shape, width)):
                    if each.action == "output":
                        self.store(each, value, index)
                    elif each.action == "add":
                        self.line(f"sums{each.target}[item_turn, {_own(width)}] += {value} if is_live else real(0)")
                    else:
                        self.keep(each, value, index)

    def _reduce(self, schedule: Schedule, nest: Nest) -> None:
        shape, reduced, statements = nest
        width, sharing = self.vector_of(nest), self._sharing(nest)
        kept = [axis for axis in range(len(shape)) if axis not in reduced]
        totals, terms = (math.prod(shape[axis] for axis in axes) for axes in (kept, reduced))
        combined = ["{0} + {1}" if each.action == "sum" else "maximum({0}, {1})" for each in statements]
        variables = self.variables(shape, width)
        self.item = flat(tuple(variables), shape) if totals == 1 and sharing == self.threads else None
        # Every lane must reach the shuffles, so one beyond the last total repeats it.
        with self.turns(
            "item", totals, f"(thread >> {sharing.bit_length() - 1})", self.threads // sharing, guarded=False
        ):
            self.unravel(f"min(item, {totals - 1})", shape, kept)
            self.line(*(f"t{n} = real({'0' if each.action == 'sum' else '-inf'})" for n, each in enumerate(statements)))
            with self.turns("term", terms // width, f"(thread & {sharing - 1})", sharing):
                self.unravel("term", shape, reduced, width)
                with self.own_values(width):
                    for n, (_, value, _) in enumerate(self.evaluated(schedule, nest, variables)):
                        self.line(f"t{n} = {combined[n].format(f't{n}', value)}")
            for level in range(min(sharing, WARP).bit_length() - 1):
                for n, pattern in enumerate(combined):
                    self.line(f"t{n} = {pattern.format(f't{n}', f'shuffle(t{n}, cuda.threadIdx.x ^ {1 << level})')}")
            with self.block(f"if thread & {min(sharing, WARP) - 1} == 0 and item < {totals}"):
                self.item = None
                self.line(f"warp = thread >> 5 & {ceil_div(sharing, WARP) - 1}")
                for n, each in enumerate(statements):
                    place = Linear.combined(spread_over(self.nodes[each.source].shape, variables), each.strides)
                    place = Linear.combined([place, Linear.of("warp")], [self.terms[each.target], 1])
                    self.line(f"{self.at(each.target, place)} = t{n}")

    def _sums(self) -> Iterator[tuple[Statement, tuple[int, ...], int]]:
        """Each thread adds up its own entries in a local array."""
        for nest in (nest for phase in self.main.phases for nest in phase):
            yield from ((each, nest.shape, self.vector_of(nest)) for each in nest.statements if each.action == "add")

    def write_team(self) -> None:
        raise NotImplementedError

    def _store_sums(self, exists: str) -> None:
        for each, shape, width in self._sums():
            with self._items(shape, width):
                self.unravel("item", shape, range(len(shape)), width)
                index = spread_over(self.nodes[each.source].shape, self.variables(shape, width))
                place = self.index_in_array("chunk_id, 0", each.source, index)
                with self.own_values(width):
                    value = f"sums{each.target}[item_turn, {_own(width)}]"
                    self.line(f"store(total{each.target}, ({place}), {value}, {exists})")

    def source_with(self, parameters: Sequence[str], has_sums: str) -> str:
        """Those parameters come before the arrays. A team stores its sums if `has_sums` holds."""
        for array, strides in zip(self.array_names(), self.variant.strides, strict=True):
            if strides:
                self.line(f"{array} = with_last_strides({array}_given, {strides})")
        self.line(f"thread = cuda.threadIdx.x & {self.threads - 1}", f"lanes = {math.prod(self.loop.lanes)}")
        if self.teams > 1:
            self.line(f"own = cuda.threadIdx.x >> {self.threads.bit_length() - 1}")
            self.line(f"team = cuda.blockIdx.x * {self.teams} + own", f"own *= {self.ends['w']}")
        else:  # the assembler then knows that all threads have the same sequence and step
            self.line("team = cuda.blockIdx.x")
        self.line("w = workspace()", *["g = space[team]"] * (self.ends["g"] > 0))
        for each, shape, width in self._sums():
            turns = ceil_div(math.prod(shape) // width, self.threads)
            self.line(f"sums{each.target} = cuda.local.array(({turns}, {width}), real)")
            with self.turns("entry", turns * width, "0", 1):
                self.line(f"sums{each.target}[entry // {width}, entry % {width}] = 0")
        self.write_team()
        self._store_sums(has_sums)
        pairs = zip(self.array_names(), self.variant.strides, strict=True)
        arrays = [array + "_given" * bool(strides) for array, strides in pairs]
        return "\n".join([f"def {self.name}(sequences, space, {', '.join([*parameters, *arrays])}):", *self.lines])


def _own(width: int) -> str:
    """A value's place among a thread's adjacent ones."""
    return "e" if width > 1 else "0"
