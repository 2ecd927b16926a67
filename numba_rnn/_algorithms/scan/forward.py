"""The forward kernel of every scan. It is bound by memory: each value is read once and written once."""

from ..._cuda.language import Array, Kernel, cuda
from ..._cuda.tiles.indices import div32
from .recurrence import scalars
from .skeleton import Grid, Variant, checkpoint_index, skeleton, steps_left

Parts = tuple[Array, Array, Array]  # an array for each part of a summary, or None


def forward_kernel(variant: Variant) -> Kernel:
    threads = skeleton(variant)
    recurrence = variant.recurrence(variant.acc_dtype)
    forward = recurrence.forward
    parts = forward.parts
    _, scalar = scalars(variant.acc_dtype)
    width = variant.width
    steps = variant.steps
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
        work = threads.find_work(grid, x.shape[-2])
        own = work.own
        tile = work.own.segments * steps
        a = cuda.local.array(held, scalar)
        values = cuda.local.array(held, scalar)
        mine = cuda.local.array((parts, width), scalar)
        carried = cuda.local.array((parts, width), scalar)
        next_a = threads.fetch(gate, work, 0)
        next_x = threads.fetch(x, work, 0)  # a tile ahead, so that memory never waits

        for w in range(width):
            index = (*work.outer, work.inner + w, work.state)
            threads.put(
                carried,
                w,
                forward.empty() if initial is None else threads.read((initial, None, None), index, work.active),
            )
        if summaries is not None:
            share = div32(work.chunk_id - work.first_chunk_id + own.segments - 1, own.segments)
            first = work.first_chunk_id + own.segment * share
            for w in range(width):
                threads.put(mine, w, forward.empty())
            for chunk_id in range(first, min(first + share, work.chunk_id)):
                for w in range(width):
                    threads.put(
                        mine,
                        w,
                        forward.join(
                            threads.get(mine, w),
                            threads.read(summaries, (*work.outer, work.inner + w, chunk_id), work.active),
                        ),
                    )
            threads.scan_forward(mine, carried, own)

        for step in range(0, work.chunk.steps, tile):
            if gate is not None:
                threads.receive(a, next_a)
            threads.receive(values, next_x)
            next_a = threads.fetch(gate, work, step + tile)
            next_x = threads.fetch(x, work, step + tile)
            own_step = step + own.segment * steps
            threads.idle_past_end(a, values, steps_left(work, own_step))

            for w in range(width):
                run = forward.empty()
                for i in range(steps):
                    run = forward.step(run, a[i * width + w], values[i * width + w])
                threads.put(mine, w, run)
            threads.scan_forward(mine, carried, own)

            if y is not None:
                for w in range(width):
                    state = threads.get(mine, w)
                    checkpoint, kept = checkpoint_index(work, w, own_step)
                    threads.write(checkpoints, checkpoint, state, kept)
                    for i in range(steps):
                        state = forward.step(state, a[i * width + w], values[i * width + w])
                        values[i * width + w] = recurrence.output(state)
                threads.store_tile(y, work, step, values)

        writes = work.active & (own.segment == 0)
        ends = work.chunk_id == work.end_chunk_id - 1
        for w in range(width):
            threads.write(summary, (*work.outer, work.inner + w, work.chunk_id), threads.get(carried, w), writes)
            threads.write(
                (final, None, None), (*work.outer, work.inner + w, work.state), threads.get(carried, w), writes & ends
            )

    return Kernel(scan_forward, threads.shared, variant.max_warps, variant.min_blocks)
