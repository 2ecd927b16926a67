"""The pipelined loop: each step's tiles, and a few vectors of 64 values, travel while earlier steps compute.

It keeps as many steps in shared memory as there is room for. With room for one, another block must hide the wait:
prefetching the next step into the L2 cache is slower than waiting. With room for none, it loads each tile when it is
asked for, so that a kernel needs no second form for wide heads. Copies go by TMA or by `cp_async`, as the type says.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from numpy import dtype, float32, uint32

from ..language import Array, SharedArray, SharedMemory, cuda, device_function, unrolled, viewing_function
from ..language.mbarriers import mbarrier_track_copies
from ..language.primitives import cp_async, cp_async_commit, cp_async_wait
from ..language.tma import tma_load, tma_load_run
from ..language.warpgroups import wgmma_fence
from .accumulators import TILE, GlobalTile, index_in
from .group import THREADS, WARPS, is_leader, thread_in_group
from .operands import TileType, tiles_of
from .registers import registers_of
from .ring import ring_of, stage_of

_VECTOR_LANES = TILE // 4
_RESERVED_BYTES = 1024  # by the driver, for each block
_RING_BYTES = 32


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

    If it is `optional`, tiles with no rows are not loaded. Those that `otherwise` finds, if any, take their place.
    """

    find: Callable[..., Any]
    tiles: int = 1
    optional: bool = False
    otherwise: Callable[..., Any] | None = None


@device_function
def _nothing(work: Any, step: int, stage: int) -> None:
    pass


class Pipeline:
    """Takes as much of `shared` as `most` steps need, or the rest of its first `room` bytes. A lone group writes

        for step in range(steps):
            vectors = advance(work, step, steps)
            tile = first_source(work, step, 0)

    where `first_source` is `readers[0]`. With TMA that loop runs only once. Where room may lack, only two tiles may be
    in use at once: one of an even source and one of an odd. It gives up all steps but one, if that lets so many
    `blocks` share a multiprocessor. `vectors.find(work, step)` gives an array of (chunks, vectors, heads, 64) in which
    a head's vectors are adjacent, a chunk and a head.

    Where groups have roles, the block calls `open()` before a barrier. One group then calls `fetch(work, step)` once
    that step's stage is free, and any group calls `acquire(step)` before it reads the stage.
    """

    def __init__(
        self,
        tile_type: TileType,
        shared: SharedMemory,
        sources: Sequence[Source],
        vectors: Source | None = None,
        *,
        most: int,
        room: int | None = None,
        blocks: int = 1,
        over: SharedArray | None = None,
    ) -> None:
        self._tiles = tiles = tiles_of(tile_type)
        self._registers = registers_of(tile_type)
        self._per_stage = per_stage = sum(source.tiles for source in sources)
        vectors = vectors or Source(_nothing, 0)
        size = per_stage * math.prod(tiles.shape) * dtype(tiles.dtype).itemsize + 4 * vectors.tiles * TILE
        self.count = most if room is None else min(_room_of(shared, tile_type, room, blocks, size) // size, most)
        self._stages = stages = max(self.count, 1)
        self._tma = tile_type.tma and self.count > 0
        self.vectors = shared.array((stages, vectors.tiles, TILE), float32)
        self._ring: Any = ring_of(shared, stages, 1 if self._tma else WARPS) if self._tma or tile_type.roles else None
        self.buffer = tiles.array(shared, max(self.count * per_stage, 2), over=over)

        start = self._vector_starter(vectors)
        self.readers = []
        first = 0
        for position, source in enumerate(sources):
            if source.tiles and not self.count:
                self.readers.append(self._on_demand(source, position % 2))
            else:
                start = self._then_starting(start, source, first) if source.tiles else start
                self.readers.append(self._resident(first))
            first += source.tiles
        if self._ring:
            self.open, self.fetch, self.acquire = self._ring.open, self._fetcher(start), self._acquirer()
        self.advance = self._advancer(self._mover_by_ring() if self._ring else self._mover_by_groups(start))

    def _vector_starter(self, source: Source) -> Callable[..., None]:
        find, count, vectors = source.find, source.tiles, self.vectors
        size = source.tiles * TILE
        barriers: Any = self._tma and self._ring.barriers

        @device_function
        def by_group(work: Any, step: int, stage: int) -> None:
            array, chunk_id, head = find(work, step)
            fetch_vectors(vectors()[stage], array, chunk_id, head, count)

        @device_function
        def by_tma(work: Any, step: int, stage: int) -> None:
            array, chunk_id, head = find(work, step)
            tma_load_run(vectors()[stage], array, (chunk_id, 0, head, 0), size, barriers(), stage)

        return _nothing if not count else by_tma if self._tma else by_group

    def _starter(self, find: Callable[..., GlobalTile], count: int, first: int) -> Callable[..., None]:
        load, buffer, per_stage = self._tiles.load, self.buffer, self._per_stage
        barriers: Any = self._tma and self._ring.barriers

        @device_function
        def by_group(work: Any, step: int, stage: int) -> None:
            for i in unrolled(count):
                load(buffer()[uint32(stage * per_stage + first + i)], find(work, step, i))

        @device_function
        def by_tma(work: Any, step: int, stage: int) -> None:
            for i in unrolled(count):
                source, target = find(work, step, i), buffer()[uint32(stage * per_stage + first + i)]
                tma_load(target, source.array, index_in(source, 0, 0), source.rows.steps, barriers(), stage)

        return by_tma if self._tma else by_group

    def _then_starting(self, before: Any, source: Source, first: int) -> Callable[..., None]:
        find, count, optional, otherwise = source
        start = self._starter(find, count, first)
        start_other = self._starter(otherwise, count, first) if otherwise else _nothing

        @device_function
        def start_all(work: Any, step: int, stage: int) -> None:
            before(work, step, stage)
            if not optional or find(work, step, 0).rows.steps > 0:
                start(work, step, stage)
            else:
                start_other(work, step, stage)

        return start_all

    def _resident(self, first: int) -> Callable[..., Array]:
        buffer, stages, per_stage = self.buffer, self._stages, self._per_stage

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

    def _fetcher(self, start: Callable[..., None]) -> Callable[..., None]:
        stages, arrive, barriers = self._stages, self._ring.arrive, self._ring.barriers

        @device_function
        def by_group(work: Any, step: int) -> None:
            start(work, step, stage_of(step, stages))
            mbarrier_track_copies(barriers(), stage_of(step, stages))
            arrive(step)

        @device_function
        def by_tma(work: Any, step: int) -> None:
            if is_leader():
                start(work, step, stage_of(step, stages))
                arrive(step)

        return by_tma if self._tma else by_group

    def _acquirer(self) -> Callable[..., None]:
        wait = self._ring.wait

        @device_function
        def wait_for_threads(step: int) -> None:
            wait(step)
            wgmma_fence()

        return wait if self._tma else wait_for_threads

    def _mover_by_ring(self) -> Callable[..., None]:
        open_ring, fetch, acquire, barrier = self.open, self.fetch, self.acquire, self._registers.barrier
        ahead = self._stages - 1

        @device_function
        def move_on(work: Any, step: int, steps: int) -> None:
            if step == 0:
                open_ring()
            barrier()  # all warps have finished with the last step
            for coming in range(step + ahead if step else 0, min(step + ahead + 1, steps)):
                fetch(work, coming)
            acquire(step)

        return move_on

    def _mover_by_groups(self, start: Callable[..., None]) -> Callable[..., None]:
        barrier, wait, stages = self._registers.barrier, self._registers.wait, self._stages
        ahead = stages - 1
        pending = max(ahead - 1, 0)

        @device_function
        def move_on(work: Any, step: int, steps: int) -> None:
            for coming in range(step + ahead if step else 0, step + ahead + 1):
                if coming == step + ahead:  # this step has arrived, and all warps have finished with the last
                    cp_async_wait(pending)
                    barrier()
                if coming < steps:
                    start(work, coming, stage_of(coming, stages))
                cp_async_commit()
            if not ahead:
                wait()

        return move_on

    def _advancer(self, move_on: Callable[..., None]) -> Callable[..., Array]:
        vectors, stages = self.vectors, self._stages

        @viewing_function
        def advance(work: Any, step: int, steps: int) -> Array:
            move_on(work, step, steps)
            return vectors()[stage_of(step, stages)]

        return advance


def _room_of(shared: SharedMemory, tile_type: TileType, room: int, blocks: int, size: int) -> int:
    """What is left for the stages, each of that `size`: of a block's share of the multiprocessor, if one fits there."""
    taken = shared.bytes + tiles_of(tile_type).alignment + _RING_BYTES * tile_type.tma
    share = (room + _RESERVED_BYTES) // blocks - _RESERVED_BYTES
    return (share if taken + size <= share else room) - taken
