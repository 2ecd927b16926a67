"""A pipelined loop whose steps each read many tiles, and a few vectors of 64 values.

It keeps as many steps in shared memory as there is room for. With room for one, another block must hide the wait:
prefetching the next step into the L2 cache is slower than waiting. With room for none, it loads each tile when it is
asked for, so that a kernel needs no second form for wide heads.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from numpy import dtype, float32, uint32

from ..language import Array, SharedMemory, cuda, device_function, unrolled, viewing_function
from ..language.primitives import cp_async, cp_async_commit, cp_async_wait
from .accumulators import TILE
from .group import THREADS, thread_in_group
from .operands import TileType, tiles_of
from .registers import registers_of

_VECTOR_LANES = TILE // 4
_RESERVED_BYTES = 1024  # by the driver, for each block


@device_function
def fetch_vectors(target: Array, array: Array, chunk_id: int, head: int, count: int) -> None:
    """Starts copying the first `count` of `array[chunk_id, :, head]` to shared memory."""
    column = thread_in_group() % _VECTOR_LANES * 4
    for first in unrolled(0, count, THREADS // _VECTOR_LANES):
        row = first + thread_in_group() // _VECTOR_LANES
        if row < count:
            cp_async(array, (chunk_id, row, head, column), 1, 1, 4, 1, 4, target, row, column, 1)


class Source(NamedTuple):
    """`find(work, step, i)` gives the `GlobalTile` of each of its `tiles`.

    If it is `optional`, tiles with no rows are not loaded.
    """

    find: Callable[..., Any]
    tiles: int = 1
    optional: bool = False


@device_function
def _nowhere(work: Any, step: int, stage: int) -> None:
    pass


class Stages:
    """Takes the rest of the first `room` bytes of `shared`, or as much as `most` steps need. A kernel writes

        for step in range(steps):
            vectors = advance(work, step, steps)
            tile = first_source(work, step, 0)

    where `first_source` is `readers[0]`. Only two tiles may be in use at once: one of an even source and one of an odd.
    `vectors.find(work, step)` gives an array of (chunks, vectors, heads, 64), a chunk and a head.
    It gives up all steps but one, if that lets so many `blocks` share a multiprocessor.
    """

    def __init__(
        self,
        tile_type: TileType,
        shared: SharedMemory,
        sources: Sequence[Source],
        vectors: Source | None,
        room: int,
        most: int,
        blocks: int = 1,
    ) -> None:
        self._tiles = tiles = tiles_of(tile_type)
        self._registers = registers_of(tile_type)
        vectors = vectors or Source(_nowhere, 0)
        count = sum(source.tiles for source in sources)
        size = count * math.prod(tiles.shape) * dtype(tiles.dtype).itemsize + 4 * max(vectors.tiles, 1) * TILE
        taken = shared.bytes + tiles.alignment
        share = (room + _RESERVED_BYTES) // blocks - _RESERVED_BYTES
        self.count = min(((share if taken + size <= share else room) - taken) // size, most)
        self._vectors = shared.array((max(self.count, 1), max(vectors.tiles, 1), TILE), float32)
        self.buffer = tiles.array(shared, max(self.count * count, 2))

        fetch = self._vector_fetcher(vectors)
        self.readers = []
        first = 0
        for position, source in enumerate(sources):
            if source.tiles and not self.count:
                self.readers.append(self._on_demand(source, position % 2))
            else:
                fetch = self._then_fetching(fetch, source, first, count) if source.tiles else fetch
                self.readers.append(self._resident(first, count))
            first += source.tiles
        self.advance = self._advancer(fetch)

    def _vector_fetcher(self, source: Source) -> Callable[..., None]:
        find, count, _ = source
        if not count:
            return _nowhere
        vectors = self._vectors

        @device_function
        def fetch(work: Any, step: int, stage: int) -> None:
            array, chunk_id, head = find(work, step)
            fetch_vectors(vectors()[stage], array, chunk_id, head, count)

        return fetch

    def _then_fetching(self, before: Any, source: Source, first: int, per_stage: int) -> Callable[..., None]:
        find, count, optional = source
        load, buffer = self._tiles.load, self.buffer

        @device_function
        def fetch(work: Any, step: int, stage: int) -> None:
            before(work, step, stage)
            if not optional or find(work, step, 0).rows.steps > 0:
                for i in unrolled(count):
                    load(buffer()[uint32(stage * per_stage + first + i)], find(work, step, i))

        return fetch

    def _resident(self, first: int, per_stage: int) -> Callable[..., Array]:
        buffer, stages = self.buffer, max(self.count, 1)

        @viewing_function
        def resident(work: Any, step: int, i: int) -> Array:
            return buffer()[uint32(stage_of(step, stages) * per_stage + first + i)]

        return resident

    def _on_demand(self, source: Source, slot: int) -> Callable[..., Array]:
        find, load, wait, buffer = source.find, self._tiles.load, self._registers.wait, self.buffer

        @viewing_function
        def on_demand(work: Any, step: int, i: int) -> Array:
            cuda.syncthreads()
            load(buffer()[slot], find(work, step, i))
            wait()
            return buffer()[slot]

        return on_demand

    def _advancer(self, fetch: Callable[..., None]) -> Callable[..., Array]:
        vectors, barrier, wait = self._vectors, self._registers.barrier, self._registers.wait
        stages = max(self.count, 1)
        ahead = stages - 1
        pending = max(ahead - 1, 0)

        @device_function
        def move_on(work: Any, step: int, steps: int) -> None:
            for coming in range(step + ahead if step else 0, step + ahead + 1):
                if coming == step + ahead:  # this step has arrived, and all warps have finished with the last
                    cp_async_wait(pending)
                    barrier()
                if coming < steps:
                    fetch(work, coming, stage_of(coming, stages))
                cp_async_commit()
            if not ahead:
                wait()

        @viewing_function
        def advance(work: Any, step: int, steps: int) -> Array:
            move_on(work, step, steps)
            return vectors()[stage_of(step, stages)]

        return advance


@device_function
def stage_of(step: int, stages: int) -> Any:
    """Unsigned, which spares each use of it as an index a test for negative numbers."""
    return uint32(uint32(step) % uint32(stages))
