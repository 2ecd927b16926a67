"""The skeleton's moving parts: where a thread works, how its values travel, and the scan across threads.

A block walks a chunk of the axis a tile at a time. In a tile, each thread holds a segment: `steps` consecutive steps of
one column, or of `width` adjacent ones. It summarises them, learns from the other threads what came before, and
then runs through them again from the right state.
"""

import functools
from typing import Any, NamedTuple

from numpy import int32

from ..._core.sequences import Sequences
from ..._cuda.language import WARP, Array, Index, Scalar, SharedMemory, cuda, device_function
from ..._cuda.language.primitives import Run, load, load_run, shuffle, store, store_run, unpack
from ..._cuda.tiles.chunks import Chunk, chunk_by_id, first_chunk_id
from ..._cuda.tiles.columns import ThreadLayout, ThreadPosition, column_finder, thread_position
from ..._cuda.tiles.indices import div32, lane_id, warp_id
from . import CHECKPOINT_STEPS
from .recurrence import Monoid, RecurrenceFactory, Summary, scalars


class Variant(NamedTuple):
    """What is fixed when a kernel is compiled, beside the types of its arguments."""

    recurrence: RecurrenceFactory
    acc_dtype: str
    rank: int  # of the columns
    contiguous: bool  # whether the axis is
    lanes: int  # of a warp that share a column
    width: int
    steps: int
    max_warps: int
    min_blocks: int
    steady: bool = False  # whether the gate is the same at every step, so that threads add up its gradient


class Grid(NamedTuple):
    sequences: Sequences
    chunk_steps: int
    layout: ThreadLayout
    shape: Index  # that the threads are numbered in: the arrays', with the innermost columns perhaps padded


class Work(NamedTuple):
    """A thread's share. Its column w has the indices `(*outer, inner + w, ...)`."""

    own: ThreadPosition
    active: bool
    chunk: Chunk
    outer: Index
    inner: int
    state: int  # where its sequence's states are, on the last axis
    chunk_id: int  # likewise its chunk's summary,
    first_chunk_id: int  # and those of its sequence
    end_chunk_id: int


@device_function
def steps_left(work: Work, step: int) -> int:
    count: Any = int32(work.chunk.steps - step if work.active and step >= 0 else 0)
    return count


@device_function
def checkpoint_index(work: Work, w: int, step: int) -> tuple[Index, bool]:
    """Where the state before a step of the chunk is kept, and whether it is."""
    chunk = work.chunk
    elapsed = work.chunk.first_step + step
    position = chunk.origin + chunk.direction * step - (CHECKPOINT_STEPS if chunk.direction > 0 else 0)
    kept = (elapsed > 0) & (elapsed & (CHECKPOINT_STEPS - 1) == 0) & (steps_left(work, step) > 0)
    return (*work.outer, work.inner + w, div32(max(position, 0), CHECKPOINT_STEPS)), kept


class Skeleton(NamedTuple):
    """The device functions of one variant, which `skeleton` describes."""

    shared: SharedMemory
    find_work: Any
    fetch: Any
    receive: Any
    store_tile: Any
    idle_past_end: Any
    get: Any
    put: Any
    read: Any
    write: Any
    scan_forward: Any
    scan_back: Any


@functools.cache
def skeleton(variant: Variant) -> Skeleton:
    recurrence = variant.recurrence(variant.acc_dtype)
    real, scalar = scalars(variant.acc_dtype)
    contiguous = variant.contiguous
    width = variant.width
    steps = variant.steps
    axis = variant.rank + 1
    parts = recurrence.forward.parts
    idle = recurrence.idle
    find_column = column_finder(variant.rank)
    lanes = variant.lanes
    lane_bits = variant.lanes.bit_length() - 1
    peers = WARP // variant.lanes
    spacing = lanes if contiguous else 1
    total_column = peers * width

    shared = SharedMemory()
    shared_stage = shared.array((WARP * (steps + 1) * contiguous,), scalar)  # segments padded, against bank conflicts
    shared_table = shared.array((parts, 2 * total_column), scalar)  # a warp's summaries; in warp 0, also the block's

    @device_function
    def find_work(grid: Grid, innermost: int) -> Work:
        sequences = grid.sequences
        chunk_id = div32(cuda.blockIdx.x, grid.layout.blocks)
        own = thread_position(grid.layout, cuda.blockIdx.x - chunk_id * grid.layout.blocks, lane_bits, contiguous)
        chunk = chunk_by_id(sequences, chunk_id, grid.chunk_steps)
        index = find_column(own.column * width, grid.shape)
        first = first_chunk_id(sequences, chunk.sequence, grid.chunk_steps)
        end = first_chunk_id(sequences, chunk.sequence + 1, grid.chunk_steps)
        state, base = (0, first) if sequences.cu_seqlens is None else (chunk.sequence, 0)
        active = own.active & (index[-1] < innermost)
        outer = (chunk.row, *index[:-1])
        return Work(own, active, chunk, outer, index[-1], state, chunk_id - base, first - base, end - base)

    @device_function
    def accesses(work: Work, step: int) -> tuple[Index, int]:
        """Where this thread's accesses to the tile at `step` begin, and how many there are.

        Along a contiguous axis, the lanes of a column take turns, so that together they touch adjacent addresses.
        """
        turn = work.own.segment & (spacing - 1)
        step += (work.own.segment - turn) * steps + turn
        index = (*work.outer, work.inner, work.chunk.origin + work.chunk.direction * step)
        return index, div32(max(steps_left(work, step), 0) + spacing - 1, spacing)

    @device_function
    def staged(i: int) -> int:
        """The index, among its warp's segments, of this lane's access i."""
        turn = cuda.threadIdx.x & (spacing - 1)
        first = (lane_id() - turn) * (steps + 1)
        return first + turn + div32(turn, steps) + i * spacing + div32(i * spacing, steps)

    @device_function
    def fetch(array: Array, work: Work, step: int) -> Run:
        """Starts reading the tile that opens at `step`."""
        index, count = accesses(work, step)
        return load_run(
            array, index, axis=axis, direction=work.chunk.direction * spacing, count=count, size=steps, width=width
        )

    @device_function
    def receive(values: Array, fetched: Run) -> None:
        """Leaves step i of the segment's column w in `values[i * width + w]`."""
        unpack(values, fetched)
        if contiguous:
            stage = shared_stage(warp_id())
            lane = lane_id()
            cuda.syncwarp()
            for i in range(steps):
                stage[staged(i)] = values[i]
            cuda.syncwarp()
            for i in range(steps):
                values[i] = stage[lane * (steps + 1) + i]

    @device_function
    def store_tile(array: Array, work: Work, step: int, values: Array) -> None:
        """The reverse of `fetch` and `receive`. It leaves `values` undefined."""
        if contiguous:
            stage = shared_stage(warp_id())
            lane = lane_id()
            cuda.syncwarp()
            for i in range(steps):
                stage[lane * (steps + 1) + i] = values[i]
            cuda.syncwarp()
            for i in range(steps):
                values[i] = stage[staged(i)]
        index, count = accesses(work, step)
        store_run(
            array,
            index,
            values,
            axis=axis,
            direction=work.chunk.direction * spacing,
            count=count,
            size=steps,
            width=width,
        )

    @device_function
    def idle_past_end(a: Array, x: Array, count: int) -> None:
        for i in range(steps):
            for w in range(width):
                a[i * width + w] = a[i * width + w] if i < count else scalar(1)
                x[i * width + w] = x[i * width + w] if i < count else idle

    @device_function
    def get(table: Array, column: int) -> Summary:
        """From a local or shared array of shape (parts, columns)."""
        exponent = table[1, column].real if parts > 1 else real(0)
        return Summary(table[0, column], exponent, table[2, column] if parts > 2 else scalar(0))

    @device_function
    def put(table: Array, column: int, summary: Summary) -> None:
        table[0, column] = summary.value
        if parts > 1:
            table[1, column] = summary.exponent
        if parts > 2:
            table[2, column] = summary.scale

    @device_function
    def read(arrays: tuple[Array, Array, Array], index: Index, valid: bool) -> Summary:
        """From an array in global memory for each part, or None."""
        value = load(arrays[0], index, valid)
        exponent = load(arrays[1], index, valid)
        return Summary(scalar(value), real(exponent.real), scalar(load(arrays[2], index, valid)))

    @device_function
    def write(arrays: tuple[Array, Array, Array], index: Index, summary: Summary, valid: bool) -> None:
        store(arrays[0], index, summary.value, valid)
        store(arrays[1], index, summary.exponent, valid)
        store(arrays[2], index, summary.scale, valid)

    @device_function
    def shuffled(summary: Summary, lane: int) -> Summary:
        exponent: Scalar = shuffle(summary.exponent, lane) if parts > 1 else real(0)
        return Summary(shuffle(summary.value, lane), exponent, shuffle(summary.scale, lane) if parts > 2 else scalar(0))

    def scanner(monoid: Monoid, backwards: bool) -> Any:
        _, empty, _, join = monoid

        @device_function
        def scan_segments(mine: Array, carried: Array, own: ThreadPosition) -> None:
            """Turns the summary of each segment into the state that enters it, and takes `carried` past them all."""
            lane = lane_id()
            warp = warp_id()
            warps = cuda.blockDim.x >> 5
            rank = (~own.segment if backwards else own.segment) & (lanes - 1)
            onward = -own.lane_stride if backwards else own.lane_stride
            totals = cuda.local.array((parts, width), scalar)
            for w in range(width):
                running = get(mine, w)
                earlier = empty()
                for bit in range(lane_bits):
                    earlier = shuffled(running, lane - (onward << bit))
                    if rank >= 1 << bit:
                        running = join(earlier, running)
                if lanes > 1:
                    earlier = shuffled(running, lane - onward)
                    running = shuffled(running, lane + onward * (lanes - 1 - rank))
                put(mine, w, earlier if rank else empty())
                put(totals, w, running)

            if own.segments > lanes:
                cuda.syncwarp()
                if rank == 0:
                    for w in range(width):
                        put(shared_table(warp), w * peers + own.peer, get(totals, w))
                cuda.syncthreads()
                for column in range(cuda.threadIdx.x, width * peers, cuda.blockDim.x):
                    running = empty()
                    for turn in range(warps):
                        table = shared_table(warps - 1 - turn if backwards else turn)
                        following = get(table, column)
                        put(table, column, running)
                        running = join(running, following)
                    put(shared_table(0), total_column + column, running)
                cuda.syncthreads()
                for w in range(width):
                    earlier = get(shared_table(warp), w * peers + own.peer)
                    put(mine, w, join(earlier, get(mine, w)) if lanes > 1 else earlier)
                    put(totals, w, get(shared_table(0), total_column + w * peers + own.peer))

            for w in range(width):
                put(mine, w, join(get(carried, w), get(mine, w)))
                put(carried, w, join(get(carried, w), get(totals, w)))

        return scan_segments

    scan_back = recurrence.adjoint and scanner(recurrence.adjoint, backwards=True)
    tools = find_work, fetch, receive, store_tile, idle_past_end, get, put, read, write
    return Skeleton(shared, *tools, scanner(recurrence.forward, backwards=False), scan_back)
