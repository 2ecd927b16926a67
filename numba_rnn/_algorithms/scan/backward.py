"""The backward kernel: for each tile, last to first, it recomputes the states and scans their adjoints back."""

from ..._cuda.language import Array, Kernel, cuda
from ..._cuda.language.primitives import store
from ..._cuda.tiles.chunks import quotient
from .forward import Parts
from .recurrence import scalars
from .skeleton import Grid, Variant, checkpoint_index, skeleton, steps_left


def backward_kernel(variant: Variant) -> Kernel:
    shared, find_work, fetch, receive, send, idle_past_end, get, put, read, write, scan, scan_back = skeleton(variant)
    forward, _, _, _, adjoint, mirrored, linearised, gradients = variant.recurrence(variant.number)
    (parts, empty, advance, _), (_, _, retreat, join_back) = forward, adjoint
    (_, number), steps, steady = scalars(variant.number), variant.steps, variant.steady

    def scan_backward(
        grid: Grid,
        gate: Array,
        x: Array,
        initial: Array,
        checkpoints: Parts,
        d_y: Array,
        d_final: Array,
        summaries: Parts | None,
        d_gate: Array,
        d_x: Array,
        d_initial: Array,
        summary: Parts,
    ) -> None:
        """A block owns some columns of one chunk. Its adjoint starts from `d_final` and the later chunks' `summaries`.

        Without those and the gradients, it is the parallel algorithm's first pass. Tiles open on checkpoints.
        """
        work = find_work(grid, grid.shape[-2])
        seat, tile, column = work.seat, work.seat.segments * steps, (*work.outer, work.inner)
        a, values, d = cuda.local.array(steps, number), cuda.local.array(steps, number), cuda.local.array(steps, number)
        mine, carried = cuda.local.array((parts, 1), number), cuda.local.array((parts, 1), number)
        opening, d_steady = cuda.local.array((parts, 1), number), number(0)

        last_step = (quotient(work.chunk.steps + tile - 1, tile) - 1) * tile
        next_a, next_x, next_d = fetch(gate, work, last_step), fetch(x, work, last_step), fetch(d_y, work, last_step)
        place, kept = checkpoint_index(work, 0, last_step)
        next_opening = read(checkpoints, place, kept)
        start = empty() if initial is None else read((initial, None, None), (*column, work.state), work.active)
        put(carried, 0, empty() if d_final is None else read((d_final, None, None), (*column, work.state), work.active))
        if summaries is not None:
            share = quotient(work.end_slot - work.slot + seat.segments - 2, seat.segments)
            first, run = work.slot + 1 + seat.segment * share, empty()
            for slot in range(min(first + share, work.end_slot) - 1, first - 1, -1):
                run = join_back(run, read(summaries, (*column, slot), work.active))
            put(mine, 0, run)
            scan_back(mine, carried, seat)

        for step in range(last_step, -1, -tile):
            if gate is not None:
                receive(a, next_a)
            receive(values, next_x)
            receive(d, next_d)
            put(opening, 0, next_opening if kept else start)
            ahead = step - tile
            next_a, next_x, next_d = fetch(gate, work, ahead), fetch(x, work, ahead), fetch(d_y, work, ahead)
            place, kept = checkpoint_index(work, 0, ahead)
            next_opening = read(checkpoints, place, kept)
            count = steps_left(work, step + seat.segment * steps)
            idle_past_end(a, values, count)

            run = empty()
            for i in range(steps):
                run = advance(run, a[i], values[i])
            put(mine, 0, run)
            scan(mine, opening, seat)
            before = get(mine, 0)
            for i in range(steps):
                after = advance(before, a[i], values[i])
                a[i], d[i], values[i] = linearised(before, after, a[i], values[i], d[i])
                before = after

            run = mirrored(run)
            for i in range(steps - 1, -1, -1):
                run = retreat(run, a[i], d[i])
            put(mine, 0, run)
            scan_back(mine, carried, seat)
            if d_x is not None:
                before = get(mine, 0)
                for i in range(steps - 1, -1, -1):
                    after = retreat(before, a[i], d[i])
                    a[i], values[i] = gradients(before, after, d[i], values[i])
                    before = after
                send(d_x, work, step, values)
                if steady:
                    for i in range(steps):
                        d_steady += a[i] if i < count else number(0)
                elif d_gate is not None:
                    send(d_gate, work, step, a)

        writes, opens = work.active & (seat.segment == 0), work.slot == work.first_slot
        write(summary, (*column, work.slot), get(carried, 0), writes)
        write((d_initial, None, None), (*column, work.state), get(carried, 0), writes & opens)
        if steady:
            store(d_gate, (*column, work.slot * seat.segments + seat.segment), d_steady, work.active)

    return Kernel(scan_backward, shared, variant.max_warps, variant.min_blocks)
