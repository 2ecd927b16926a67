"""Writes a *map*, the general kernel with no state. A team takes a few steps, and moves their values in vectors."""

import contextlib
import math
from collections.abc import Iterator

from ...._cuda.language import WARP
from ...._cuda.tiles.indices import power_above
from ..schedule import Index, Linear, Nest, Statement
from .team_writer import MOST_THREADS, TeamWriter, Variant, power_below

VECTOR = 8
_BLOCK_THREADS = 128  # where teams are small


def _widest_vector(nest: Nest) -> int:
    has_vectors = nest.shape and (not nest.reduced or len(nest.shape) - 1 in nest.reduced)
    return math.gcd(nest.shape[-1], VECTOR) if has_vectors else 1


class MapWriter(TeamWriter):
    name = "general_map"
    most_unrolled = 16  # the loads of all turns are then in flight at once

    def __init__(self, variant: Variant) -> None:
        super().__init__(variant, staged=False)
        self.vectors = dict(zip(self.array_names(), variant.vectors, strict=False))
        items = max((math.prod(nest.shape) // _widest_vector(nest) for nest in self.nests), default=1)
        # Within a warp, a barrier costs nothing.
        self.threads = min(power_above(items), WARP if self.buffers and items <= 4 * WARP else MOST_THREADS)
        self.teams = _BLOCK_THREADS // self.threads if self.threads <= WARP else 1
        self._width = 1  # this and the rest are of the nest that is being written
        self._loads: dict[str, str] = {}
        self._stores: dict[str, str] = {}
        self.place_buffers({}, ())

    def vector_of(self, nest: Nest) -> int:
        """A small nest gets short vectors, so that a few threads do not keep the rest of the team waiting."""
        return min(_widest_vector(nest), power_below(math.prod(nest.shape) // self.threads))

    def least_sharing(self, items: int) -> int:
        return power_above(items)

    def _first_of_vector(self, array: str, i: int, index: Index) -> tuple[str, int] | None:
        """If a thread's values lie side by side in an array: the index of the first, and how many move at once."""
        long = [axis for axis, size in enumerate(self.nodes[i].shape) if size != 1]
        along = [dict(index[axis].terms).get("e", 0) for axis in long]
        if along[-1:] != [1] or any(along[:-1]):
            return None
        last = long[-1]
        first = index[last]._replace(terms=tuple(term for term in index[last].terms if term[0] != "e"))
        multiples = [multiple for name, multiple in first.terms if name != "j"]
        alignment = math.gcd(self._width, self.vectors[array], first.constant, *multiples)
        return self.index_in_array("row, time", i, (*index[:last], first, *index[last + 1 :])), alignment

    def _patch(self, access: int) -> str:
        """The last arguments of a call that moves a thread's values."""
        return f"1, int32(is_live), {self._width}, 1, {self._width}, {access}"

    def read(self, i: int, index: Index, place: Linear) -> str:
        """An input's loads come before the loop over a thread's values, where they can."""
        if i not in self.loop.inputs:
            return super().read(i, index, place)
        array, name = f"input{self.loop.inputs.index(i)}", f"x{len(self.lines)}_{len(self._loads)}"
        one = f"real(load({array}, ({self.index_in_array('row, time', i, index)}), is_live))"
        if not any("e" in dict(each.terms) for each in index):
            return self._loads.setdefault(one, name)
        if (vector := self._first_of_vector(array, i, index)) is None:
            return one
        return self._loads.setdefault(f"load_patch({array}, ({vector[0]}), {self._patch(vector[1])})", name) + "[e]"

    def store(self, output: Statement, value: str, index: Index) -> None:
        array, name = f"output{output.target}", f"y{output.target}"
        if vector := self._first_of_vector(array, output.source, index):
            self.line(f"{name}[e] = {value}")
            self._stores[name] = f"store_patch({array}, ({vector[0]}), {name}, {self._patch(vector[1])})"
        else:
            super().store(output, value, index)

    @contextlib.contextmanager
    def own_values(self, width: int) -> Iterator[None]:
        """After the loads that it turns out to need, and before its stores."""
        self._loads, self._stores, self._width, start = {}, {}, width, len(self.lines)
        with self.block(f"for e in unrolled({width})") if width > 1 else contextlib.nullcontext():
            yield
        body, self.lines[start:] = self.lines[start:], []
        for text, name in self._loads.items():
            if text.startswith("load_patch"):
                self.line(f"{name} = cuda.local.array({width}, real)", f"unpack({name}, {text})")
            else:
                self.line(f"{name} = {text}")
        self.line(*(f"{name} = cuda.local.array({width}, real)" for name in self._stores))
        self.lines += body
        self.line(*self._stores.values())

    def write_team(self) -> None:
        self.line("chunk_id, lane = divmod32(team, lanes)", "exists = chunk_id < chunks")
        self.line("chunk = chunk_by_id(sequences, chunk_id if exists else 0, span)")
        self.line("steps = chunk.steps if exists else 0", "row = chunk.row")
        self.write_lanes("divmod32")
        with self.block(f"for step in range({'longest_in_warp(steps)' if self.threads < WARP else 'steps'})"):
            self.line("is_live = step < steps", "time = chunk.origin + chunk.direction * step")
            for phase in self.main.phases:
                for nest in phase:
                    self.write_nest(self.main, nest)
                self.barrier()

    def source(self) -> str:
        """The grid may have chunks beyond the last, whose sums are 0."""
        return self.source_with(["span", "chunks"], "chunk_id < total0.shape[0]")
