"""The forward kernel of every scan. It is bound by memory: each value is read once and written once."""

from ..._cuda.language import Array, Kernel, cuda
from ..._cuda.tiles.chunks import quotient
from .recurrence import scalars
from .skeleton import Grid, Variant, checkpoint_index, skeleton, steps_left

Parts = tuple[Array, Array, Array]  # an array for each part of a summary, or None


def forward_kernel(variant: Variant) -> Kernel:
    shared, find_work, fetch, receive, send, idle_past_end, get, put, read, write, scan, _ = skeleton(variant)
    (parts, empty, advance, join), _, output, *_ = variant.recurrence(variant.number)
    (_, number), width, steps = scalars(variant.number), variant.width, variant.steps
    held = steps * width

    def scan_forward(
        grid: Grid,
        gate: Array,
        x: Array,
        initial: Array,
        summaries: Parts | None,
        y: Array,
        checkpoints: Parts,
        final: Array,
        summary: Parts,
    ) -> None:
        """A block owns some columns of one chunk. It starts from `initial` and the earlier chunks' `summaries`.

        Without those and `y`, it is the parallel algorithm's first pass, which writes only the chunk's `summary`.
        """
        work = find_work(grid, x.shape[-2])
        seat, tile = work.seat, work.seat.segments * steps
        a, values = cuda.local.array(held, number), cuda.local.array(held, number)
        mine, carried = cuda.local.array((parts, width), number), cuda.local.array((parts, width), number)
        next_a, next_x = fetch(gate, work, 0), fetch(x, work, 0)  # a tile ahead, so that memory never waits

        for w in range(width):
            index = (*work.outer, work.inner + w, work.state)
            put(carried, w, empty() if initial is None else read((initial, None, None), index, work.active))
        if summaries is not None:
            share = quotient(work.slot - work.first_slot + seat.segments - 1, seat.segments)
            first = work.first_slot + seat.segment * share
            for w in range(width):
                put(mine, w, empty())
            for slot in range(first, min(first + share, work.slot)):
                for w in range(width):
                    put(mine, w, join(get(mine, w), read(summaries, (*work.outer, work.inner + w, slot), work.active)))
            scan(mine, carried, seat)

        for step in range(0, work.chunk.steps, tile):
            if gate is not None:
                receive(a, next_a)
            receive(values, next_x)
            next_a, next_x = fetch(gate, work, step + tile), fetch(x, work, step + tile)
            own_step = step + seat.segment * steps
            idle_past_end(a, values, steps_left(work, own_step))

            for w in range(width):
                run = empty()
                for i in range(steps):
                    run = advance(run, a[i * width + w], values[i * width + w])
                put(mine, w, run)
            scan(mine, carried, seat)

            if y is not None:
                for w in range(width):
                    state, (place, kept) = get(mine, w), checkpoint_index(work, w, own_step)
                    write(checkpoints, place, state, kept)
                    for i in range(steps):
                        state = advance(state, a[i * width + w], values[i * width + w])
                        values[i * width + w] = output(state)
                send(y, work, step, values)

        writes, ends = work.active & (seat.segment == 0), work.slot == work.end_slot - 1
        for w in range(width):
            write(summary, (*work.outer, work.inner + w, work.slot), get(carried, w), writes)
            write((final, None, None), (*work.outer, work.inner + w, work.state), get(carried, w), writes & ends)

    return Kernel(scan_forward, shared, variant.max_warps, variant.min_blocks)
