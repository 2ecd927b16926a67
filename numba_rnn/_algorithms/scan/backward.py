"""The backward kernel: for each tile, last to first, it recomputes the states and scans their adjoints back."""

from ..._cuda.language import Array, Kernel, cuda
from ..._cuda.language.primitives import store
from ..._cuda.tiles.indices import div32
from .forward import Parts
from .recurrence import scalars
from .skeleton import Grid, Variant, checkpoint_index, skeleton, steps_left


def backward_kernel(variant: Variant) -> Kernel:
    threads = skeleton(variant)
    recurrence = variant.recurrence(variant.acc_dtype)
    forward = recurrence.forward
    adjoint = recurrence.adjoint
    parts = forward.parts
    _, scalar = scalars(variant.acc_dtype)
    steps = variant.steps
    steady = variant.steady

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
        work = threads.find_work(grid, grid.shape[-2])
        own = work.own
        tile = work.own.segments * steps
        column = (*work.outer, work.inner)
        a = cuda.local.array(steps, scalar)
        values = cuda.local.array(steps, scalar)
        d = cuda.local.array(steps, scalar)
        mine = cuda.local.array((parts, 1), scalar)
        carried = cuda.local.array((parts, 1), scalar)
        opening = cuda.local.array((parts, 1), scalar)
        d_steady = scalar(0)

        last_step = (div32(work.chunk.steps + tile - 1, tile) - 1) * tile
        next_a = threads.fetch(gate, work, last_step)
        next_x = threads.fetch(x, work, last_step)
        next_d = threads.fetch(d_y, work, last_step)
        checkpoint, kept = checkpoint_index(work, 0, last_step)
        next_opening = threads.read(checkpoints, checkpoint, kept)
        start = (
            forward.empty()
            if initial is None
            else threads.read((initial, None, None), (*column, work.state), work.active)
        )
        threads.put(
            carried,
            0,
            forward.empty()
            if d_final is None
            else threads.read((d_final, None, None), (*column, work.state), work.active),
        )
        if summaries is not None:
            share = div32(work.end_chunk_id - work.chunk_id + own.segments - 2, own.segments)
            first = work.chunk_id + 1 + own.segment * share
            run = forward.empty()
            for chunk_id in range(min(first + share, work.end_chunk_id) - 1, first - 1, -1):
                run = adjoint.join(run, threads.read(summaries, (*column, chunk_id), work.active))
            threads.put(mine, 0, run)
            threads.scan_back(mine, carried, own)

        for step in range(last_step, -1, -tile):
            if gate is not None:
                threads.receive(a, next_a)
            threads.receive(values, next_x)
            threads.receive(d, next_d)
            threads.put(opening, 0, next_opening if kept else start)
            ahead = step - tile
            next_a = threads.fetch(gate, work, ahead)
            next_x = threads.fetch(x, work, ahead)
            next_d = threads.fetch(d_y, work, ahead)
            checkpoint, kept = checkpoint_index(work, 0, ahead)
            next_opening = threads.read(checkpoints, checkpoint, kept)
            count = steps_left(work, step + own.segment * steps)
            threads.idle_past_end(a, values, count)

            run = forward.empty()
            for i in range(steps):
                run = forward.step(run, a[i], values[i])
            threads.put(mine, 0, run)
            threads.scan_forward(mine, opening, own)
            before = threads.get(mine, 0)
            for i in range(steps):
                after = forward.step(before, a[i], values[i])
                a[i], d[i], values[i] = recurrence.linearised(before, after, a[i], values[i], d[i])
                before = after

            run = recurrence.mirrored(run)
            for i in range(steps - 1, -1, -1):
                run = adjoint.step(run, a[i], d[i])
            threads.put(mine, 0, run)
            threads.scan_back(mine, carried, own)
            if d_x is not None:
                before = threads.get(mine, 0)
                for i in range(steps - 1, -1, -1):
                    after = adjoint.step(before, a[i], d[i])
                    a[i], values[i] = recurrence.gradients(before, after, d[i], values[i])
                    before = after
                threads.store_tile(d_x, work, step, values)
                if steady:
                    for i in range(steps):
                        d_steady += a[i] if i < count else scalar(0)
                elif d_gate is not None:
                    threads.store_tile(d_gate, work, step, a)

        writes = work.active & (own.segment == 0)
        opens = work.chunk_id == work.first_chunk_id
        threads.write(summary, (*column, work.chunk_id), threads.get(carried, 0), writes)
        threads.write((d_initial, None, None), (*column, work.state), threads.get(carried, 0), writes & opens)
        if steady:
            store(d_gate, (*column, work.chunk_id * own.segments + own.segment), d_steady, work.active)

    return Kernel(scan_backward, threads.shared, variant.max_warps, variant.min_blocks)
