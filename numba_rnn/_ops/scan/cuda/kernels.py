"""The general kernel on a GPU. A *team* of threads owns one lane.

With a state, the team is a block, and goes through a whole sequence. Its inputs are fetched a step ahead, and staged in
the workspace. With none it is a *map*: a team takes a few steps, and reads and writes the arrays directly, in vectors.
The workspace is in shared memory, as far as that goes, and then in global memory.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...._algorithms.persistent.product import THREADS
from ...._cuda.language import WARP, Kernel, SharedMemory, cuda, unrolled
from ...._cuda.language.clusters import cluster_sync
from ...._cuda.language.primitives import load, load_patch, prefetch, shuffle, store, store_patch, unpack
from ...._cuda.tiles.chunks import chunk_by_id, first_chunk_id, longest_in_warp, whole_sequence
from ...._cuda.tiles.indices import ceil_div, divmod32, power_above
from ...._steps import source
from ...._steps.graph import REDUCTIONS
from ...._steps.on_gpu import FUNCTIONS
from ...._steps.units import REMEMBERED_STEPS
from ..schedule import SPAN, Index, Linear, Loop, Nest, Schedule, Statement, flat, spread_over, strides_of
from ..writer import Writer
from .barriers import Access, clash, shift_of
from .products import multiplier
from .weights import Weight

VECTOR = 8
MOST_THREADS = 256
_MAP_THREADS = 128  # of a block of small teams
_MOST_UNROLLED = 8  # turns of a loop
_SPARE_BYTES = 256
_FAR = 4  # steps ahead that inputs are brought into the L2 cache, since one step can be shorter than memory's latency
_NAMES = dict(cuda=cuda, unrolled=unrolled, uint32=np.uint32, int32=np.int32) | {
    function.__name__: function
    for function in (
        *(load, load_patch, prefetch, shuffle, store, store_patch, unpack, cluster_sync),
        *(chunk_by_id, first_chunk_id, longest_in_warp, whole_sequence, divmod32),
    )
}


class Variant(NamedTuple):
    loop: Loop  # whose only products are those by the `weights`
    acc_dtype: str
    room: int  # bytes of shared memory
    vectors: tuple[int, ...] = ()  # for each array of a map, how many adjacent values move in one access
    weights: tuple[tuple[int, Weight], ...] = ()  # by the product's node

    @property
    def members(self) -> int:
        return max((weight.members for _, weight in self.weights), default=1)


def _power_below(amount: int) -> int:
    return 1 << max(amount, 1).bit_length() - 1


class GpuWriter(Writer):
    def __init__(self, variant: Variant) -> None:
        loop = variant.loop
        self.is_map = not loop.states
        super().__init__(loop, staged=not self.is_map)
        self.variant, self.weights = variant, dict(variant.weights)
        self.vectors = dict(zip(self.array_names(), variant.vectors, strict=False))
        nests = [nest for schedule in (self.main, self.remaking) for phase in schedule.phases for nest in phase]
        self.threads = self._team_size(nests)
        self.teams = max(_MAP_THREADS // self.threads, 1) if self.is_map and self.threads <= WARP else 1
        self._loads: dict[str, str] = {}  # of the nest that is being written
        self._width = 1
        self._item: Linear | None = None  # of that nest, where item i falls to thread `i % threads`
        self._touched: dict[str, Access] = {}  # by the part that is being written
        self._pending: set[Access] = set()  # since the last barrier
        self._after_product: set[Access] | None = None  # which has a barrier of its own
        # Each warp that shares a reduction leaves its own term, and the readers add them.
        self.terms = {
            each.target: ceil_div(self._sharing(nest), WARP)
            for nest in nests
            for each in nest.statements
            if nest.reduced and each.action in REDUCTIONS
        }
        self.actions = {
            each.target: each.action for nest in nests for each in nest.statements if each.action in REDUCTIONS
        }
        self._place_buffers()

    def _team_size(self, nests: Sequence[Nest]) -> int:
        if self.weights:
            return THREADS
        items = max((math.prod(nest.shape) // self._vector_of(nest) for nest in nests), default=1)
        if not self.is_map:
            return min(max(power_above(items), WARP), MOST_THREADS)
        # Within a warp, a barrier costs nothing.
        return min(power_above(items), WARP if self.buffers and items <= 4 * WARP else MOST_THREADS)

    def _vector_of(self, nest: Nest) -> int:
        has_vectors = self.is_map and nest.shape and (not nest.reduced or len(nest.shape) - 1 in nest.reduced)
        return math.gcd(nest.shape[-1], VECTOR) if has_vectors else 1

    def _sharing(self, nest: Nest) -> int:
        """How many threads share each total of a reduction."""
        terms = math.prod(nest.shape[axis] for axis in nest.reduced)
        items, totals = terms // self._vector_of(nest), math.prod(nest.shape) // max(terms, 1)
        spare = max(self.threads // power_above(totals), 1)
        if len(nest.shape) - 1 not in nest.reduced:
            return min(spare, power_above(items), WARP)
        adjacent = min(WARP, self.threads, power_above(items) if self.is_map else _power_below(items // 4))
        return min(max(spare, adjacent), power_above(items))

    def _place_buffers(self) -> None:
        self.shared = SharedMemory(per_warp=False)
        acc_dtype = self.variant.acc_dtype
        self.multipliers = {i: multiplier(weight, acc_dtype, self.shared) for i, weight in self.weights.items()}
        sizes = {buffer: size * self.terms.get(buffer, 1) for buffer, size in self.buffers.items()}
        sizes |= {i: 2 * weight.result_size for i, weight in self.weights.items()}
        is_read = self.main.read | self.remaking.read
        sizes = {
            buffer: size for buffer, size in sizes.items() if buffer not in self.loop.constants or buffer in is_read
        }
        operands = [
            each.target
            for phase in self.main.phases
            for nest in phase
            for each in nest.statements
            if each.action == "multiply"
        ]
        room = (self.variant.room - self.shared.bytes - _SPARE_BYTES) // np.dtype(acc_dtype).itemsize // self.teams
        self.ends = dict(w=0, g=0)
        self.offsets: dict[Hashable, tuple[str, int]] = {}
        for buffer in sorted(sizes, key=lambda each: (each not in (*self.weights, *operands), sizes[each])):
            memory = "w" if self.ends["w"] + sizes[buffer] <= room else "g"
            self.offsets[buffer] = memory, self.ends[memory]
            self.ends[memory] += ceil_div(sizes[buffer], 4) * 4
        self.fits = all(self.offsets[buffer][0] == "w" for buffer in (*self.weights, *operands))
        self.workspace = self.shared.array((self.teams * max(self.ends["w"], 1),), np.dtype(acc_dtype))

    def at(self, buffer: Hashable, place: Linear) -> str:
        memory, offset = self.offsets[buffer]
        extra = f" + (done & 1) * {self.weights[buffer].result_size}" if buffer in self.weights else ""
        extra += " + own" * (memory == "w" and self.teams > 1)
        text = f"{memory}[uint32({place._replace(constant=place.constant + offset)}{extra})]"
        item = Linear.of("entry") if "entry" in dict(place.terms) else self._item
        self._touched[text] = Access(buffer, shift_of(place, item, self.threads), writes=False)
        return text

    def read(self, i: int, index: Index, place: Linear) -> str:
        if self.is_map and i in self.loop.inputs:
            return self._read_directly(i, index)
        if weight := self.weights.get(i):
            apart = weight.members * weight.share
            terms = [self.at(i, Linear.combined([place], [1], n * apart)) for n in range(weight.terms)]
        else:
            count = self.terms.get(i, 1)
            terms = [self.at(i, Linear.combined([place], [count], n)) for n in range(count)]
        while len(terms) > 1:
            pattern = "maximum({}, {})" if self.actions.get(i) == "max" else "({} + {})"
            terms = [pattern.format(*terms[n : n + 2]) for n in range(0, len(terms), 2)]
        return terms[0]

    def _first_of_vector(self, array: str, i: int, index: Index) -> tuple[str, int] | None:
        """If a thread's values lie side by side in an array: the index of the first, and how many move at once."""
        long = [axis for axis, size in enumerate(self.nodes[i].shape) if size != 1]
        if (
            not long
            or ("e", 1) not in index[long[-1]].terms
            or any("e" in dict(index[axis].terms) for axis in long[:-1])
        ):
            return None
        first = index[long[-1]]._replace(terms=tuple(term for term in index[long[-1]].terms if term[0] != "e"))
        alignment = math.gcd(
            self._width, self.vectors[array], first.constant, *(n for name, n in first.terms if name != "j")
        )
        return self.index_in_array("row, time", i, (*index[: long[-1]], first, *index[long[-1] + 1 :])), alignment

    def _read_directly(self, i: int, index: Index) -> str:
        """The loads come before the loop over a thread's values, where they can."""
        array = f"input{self.loop.inputs.index(i)}"
        one = f"real(load({array}, ({self.index_in_array('row, time', i, index)}), is_live))"
        if not any("e" in dict(each.terms) for each in index):
            return self._loads.setdefault(one, f"x{len(self.lines)}_{len(self._loads)}")
        if (vector := self._first_of_vector(array, i, index)) is None:
            return one
        patch = f"load_patch({array}, ({vector[0]}), 1, int32(is_live), {self._width}, 1, {self._width}, {vector[1]})"
        return self._loads.setdefault(patch, f"x{len(self.lines)}_{len(self._loads)}") + "[e]"

    def barrier(self) -> None:
        if self.buffers:
            self.line("cuda.syncthreads()" if self.threads > WARP else "cuda.syncwarp()")
        self._pending = set()

    @contextlib.contextmanager
    def part(self) -> Iterator[None]:
        start, self._touched, self._after_product = len(self.lines), {}, None
        yield
        body, self.lines[start:] = self.lines[start:], []
        targets = {line.partition(" = ")[0].lstrip() for line in body}
        accesses = {access._replace(writes=text in targets) for text, access in self._touched.items()}
        if clash(self._pending, accesses):
            self.barrier()
        self._pending = self._pending | accesses if self._after_product is None else self._after_product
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

    @contextlib.contextmanager
    def turns(self, name: str, count: int, first: str, apart: int, guarded: bool = True) -> Iterator[None]:
        """Threads take turns at `count` items."""
        turns = ceil_div(count, apart)
        with contextlib.ExitStack() as stack:
            stack.enter_context(
                self.block(f"for {name}_turn in {'unrolled' if turns <= _MOST_UNROLLED else 'range'}({turns})")
            )
            self.line(f"{name} = {first} + {name}_turn * {apart}")
            if guarded and count % apart:
                stack.enter_context(self.block(f"if {name} < {count}"))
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

    def _early_loads(self, inputs: Sequence[int]) -> Iterator[tuple[int, str, str, str]]:
        """For each value that a thread fetches a step ahead: its node, its entry, whether it exists, and its name."""
        for i in inputs:
            turns = ceil_div(self.nodes[i].size, self.threads)
            for turn in range(turns if turns <= _MOST_UNROLLED else 0):
                entry = f"thread + {turn * self.threads}"
                yield i, entry, f"{entry} < {self.nodes[i].size}", f"early{i}_{turn}"

    def open_step(self, inputs: Sequence[int], towards: int) -> None:
        self.line(f"next_time = time + direction * {towards}", "goes_on = done + 1 < count")
        self.line(f"far_time = time + direction * {_FAR * towards}", f"goes_far = done + {_FAR} < count")
        for i, entry, exists, name in self._early_loads(inputs):
            index = self._entry_in("row, next_time", i, entry)
            self.line(
                f"{name} = load_patch(input{self.loop.inputs.index(i)}, {index}, 1, int32(goes_on), int32({exists}))"
            )
            self.line(
                f"prefetch(input{self.loop.inputs.index(i)}, {index.replace('next_', 'far_')}, goes_far & ({exists}))"
            )

    def close_step(self, inputs: Sequence[int]) -> None:
        early = list(self._early_loads(inputs))
        for i, entry, exists, name in early:
            with self.block(f"if {exists}"):
                self.line(f"entry = {entry}", f"unpack(one, {name})", f"{self.at(i, Linear.of('entry'))} = one[0]")
        for i in (i for i in inputs if i not in [each[0] for each in early]):
            self.copy_in(f"input{self.loop.inputs.index(i)}", "row, next_time", i, "goes_on")

    @contextlib.contextmanager
    def own_values(self, width: int) -> Iterator[None]:
        """The loop of `e` over a thread's adjacent values, after the loads that it turns out to need."""
        self._loads, self._width, start = {}, width, len(self.lines)
        with self.block(f"for e in unrolled({width})"):
            yield
        body, self.lines[start:] = self.lines[start:], []
        for text, name in self._loads.items():
            is_patch = text.startswith("load_patch")
            self.line(
                *(
                    [f"{name} = cuda.local.array({width}, real)", f"unpack({name}, {text})"]
                    if is_patch
                    else [f"{name} = {text}"]
                )
            )
        self.lines += body

    def _items(self, shape: Sequence[int], width: int) -> contextlib.AbstractContextManager[None]:
        return self.turns("item", math.prod(shape) // width, "thread", self.threads)

    def write_nest(self, schedule: Schedule, nest: Nest) -> None:
        first = nest.statements[0]
        if first.action == "multiply":
            i = first.source
            operand, result = self.offsets[first.target][1], self.offsets[i][1]
            self.line(f"multiply{i}(w, {operand}, {result}, registers{i}, weight{i}, member, done)")
            self._touched["operand"] = Access(first.target, 0 if self.weights[i].tiling else None, writes=False)
            self._after_product = set() if self.variant.members > 1 else {Access(i, None, writes=True)}
        elif first.action in REDUCTIONS:
            self._reduce(schedule, nest)
        else:
            self._compute(schedule, nest)

    def _compute(self, schedule: Schedule, nest: Nest) -> None:
        width, stores = self._vector_of(nest), []
        self._item = flat(tuple(self.variables(nest.shape)), nest.shape)
        outputs = [each for each in nest.statements if each.action == "output" and width > 1]
        self.line(*(f"y{each.target} = cuda.local.array({width}, real)" for each in outputs))
        with self._items(nest.shape, width):
            self.unravel("item", nest.shape, range(len(nest.shape)), width)
            with self.own_values(width):
                for each, value, index in self.evaluated(schedule, nest, self.variables(nest.shape, width)):
                    array = f"output{each.target}"
                    if each in outputs:
                        place, access = self._first_of_vector(array, each.source, index) or ("", 1)
                        self.line(f"y{each.target}[e] = {value}")
                        patch = f"1, int32(is_live), {width}, 1, {width}, {access}"
                        stores.append(f"store_patch({array}, ({place}), y{each.target}, {patch})")
                    elif each.action == "output":
                        place = self.index_in_array("row, time", each.source, index)
                        self.line(f"store({array}, ({place}), {value}, is_live)")
                    elif each.action == "add":
                        self.line(f"sums{each.target}[item_turn, e] += {value} if is_live else real(0)")
                    else:
                        self.keep(each, value, index)
            self.line(*stores)

    def _reduce(self, schedule: Schedule, nest: Nest) -> None:
        shape, reduced, statements = nest
        width, sharing = self._vector_of(nest), self._sharing(nest)
        kept = [axis for axis in range(len(shape)) if axis not in reduced]
        totals, terms = (math.prod(shape[axis] for axis in axes) for axes in (kept, reduced))
        combined = ["{0} + {1}" if each.action == "sum" else "maximum({0}, {1})" for each in statements]
        variables = self.variables(shape, width)
        self._item = flat(tuple(variables), shape) if totals == 1 and sharing == self.threads else None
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
                self._item = None
                self.line(f"warp = thread >> 5 & {ceil_div(sharing, WARP) - 1}")
                for n, each in enumerate(statements):
                    place = Linear.combined(spread_over(self.nodes[each.source].shape, variables), each.strides)
                    place = Linear.combined([place, Linear.of("warp")], [self.terms[each.target], 1])
                    self.line(f"{self.at(each.target, place)} = t{n}")

    def _sums(self) -> Iterator[tuple[Statement, tuple[int, ...], int]]:
        """Each thread adds up its own entries in a local array."""
        for nest in (nest for phase in self.main.phases for nest in phase):
            yield from ((each, nest.shape, self._vector_of(nest)) for each in nest.statements if each.action == "add")

    def _write_map(self) -> None:
        self.line("chunk_id, lane = divmod32(team, lanes)", "exists = chunk_id < chunks")
        self.line(
            "chunk = chunk_by_id(sequences, chunk_id if exists else 0, span)", "steps = chunk.steps if exists else 0"
        )
        self.write_lanes("divmod32")
        self.line("row = chunk.row")
        with self.block(f"for step in range({'longest_in_warp(steps)' if self.threads < WARP else 'steps'})"):
            self.line("is_live = step < steps", "time = chunk.origin + chunk.direction * step")
            for phase in self.main.phases:
                for nest in phase:
                    self.write_nest(self.main, nest)
                self.barrier()

    def _write_loop(self) -> None:
        self.line(f"team, member = divmod32(team, {self.variant.members})", "chunk_id, lane = divmod32(team, lanes)")
        self.line("sequence = chunk_id", "chunk = whole_sequence(sequences, sequence)", "is_live = member == 0")
        self.line("row, origin, direction, steps = chunk.row, chunk.origin, chunk.direction, chunk.steps")
        self.line(f"first_checkpoint = first_chunk_id(sequences, sequence, {SPAN})", "history = histories[team]")
        self.line("one = cuda.local.array(1, real)")
        self.write_lanes("divmod32")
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
        """A map's grid may have chunks beyond the last, whose sums are 0."""
        self.line(f"thread = cuda.threadIdx.x & {self.threads - 1}", f"lanes = {math.prod(self.loop.lanes)}")
        self.line(
            f"own = cuda.threadIdx.x >> {self.threads.bit_length() - 1}", f"team = cuda.blockIdx.x * {self.teams} + own"
        )
        self.line(f"own *= {self.ends['w']}", "w = workspace()", *["g = space[team]"] * (self.ends["g"] > 0))
        for each, shape, width in self._sums():
            turns = ceil_div(math.prod(shape) // width, self.threads)
            self.line(f"sums{each.target} = cuda.local.array(({turns}, {width}), real)")
            with self.turns("entry", turns * width, "0", 1):
                self.line(f"sums{each.target}[entry // {width}, entry % {width}] = 0")
        self._write_map() if self.is_map else self._write_loop()
        for each, shape, width in self._sums():
            with self._items(shape, width):
                self.unravel("item", shape, range(len(shape)), width)
                index = spread_over(self.nodes[each.source].shape, self.variables(shape, width))
                array, place = f"total{each.target}", self.index_in_array("chunk_id, 0", each.source, index)
                exists = f"chunk_id < {array}.shape[0]" if self.is_map else "is_live"
                with self.block(f"for e in unrolled({width})"):
                    self.line(f"store({array}, ({place}), sums{each.target}[item_turn, e], {exists})")
        own = (
            "span, chunks"
            if self.is_map
            else ", ".join(["checkpoints, histories", *(f"weight{i}" for i in self.weights)])
        )
        header = (
            f"def general_{'map' if self.is_map else 'loop'}(sequences, space, {own}, {', '.join(self.array_names())}):"
        )
        return "\n".join([header, *self.lines])


writer_of = functools.lru_cache(REMEMBERED_STEPS)(GpuWriter)


@functools.lru_cache(REMEMBERED_STEPS)
def general_kernel(variant: Variant) -> Kernel:
    writer = GpuWriter(variant)
    names: dict[str, Any] = FUNCTIONS | _NAMES | dict(real=np.dtype(variant.acc_dtype).type, workspace=writer.workspace)
    for i, (start, multiply, _) in writer.multipliers.items():
        names |= {f"start_weight{i}": start, f"multiply{i}": multiply}
    function = source.defined(writer.source(), names)["general_map" if writer.is_map else "general_loop"]
    return Kernel(function, writer.shared, writer.threads * writer.teams // WARP, cluster=variant.members)
