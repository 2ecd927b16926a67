"""The pipelined loop: each step's pair of tiles is on its way to shared memory while earlier steps compute."""

from collections.abc import Callable
from typing import Any

from ..language import Array, SharedArray, SharedMemory, cuda, device_function
from ..language.primitives import cp_async_commit, cp_async_wait
from ..language.warpgroups import TILE_ALIGNMENT, wgmma_fence
from .accumulators import TILE, GlobalTile
from .indices import ceil_div
from .operands import Tiles


class Pipeline:
    """Room in shared memory for `stages` pairs of tiles."""

    def __init__(self, tiles: Tiles, shared: SharedMemory, stages: int, over: SharedArray | None = None) -> None:
        self.tiles = tiles
        self.buffer = tiles.array(shared, stages, 2, over=over)

    def loop(self, fetch: Callable[..., None]) -> Callable[..., tuple[Array, Array]]:
        """Given the device function `fetch(work, step, left, right)`, which loads a step's two tiles, a kernel writes

        for step in range(steps):
            left, right = advance(work, step, steps)
        """
        buffer = self.buffer
        stages = buffer.shape[0]
        ahead = stages - 1
        warpgroup = self.tiles.alignment == TILE_ALIGNMENT

        @device_function
        def advance(work: Any, step: int, steps: int) -> tuple[Array, Array]:
            cuda.syncthreads()  # all warps have finished with the stage that is filled next
            for coming in range(step + ahead if step else 0, step + ahead + 1):
                if coming < steps:
                    fetch(work, coming, buffer()[coming % stages, 0], buffer()[coming % stages, 1])
                cp_async_commit()
            cp_async_wait(ahead)
            if warpgroup:
                wgmma_fence()
            cuda.syncthreads()
            return buffer()[step % stages, 0], buffer()[step % stages, 1]

        return advance

    def row_products(self) -> Callable[..., None]:
        tiles = self.tiles

        @device_function
        def fetch(pair: tuple[GlobalTile, GlobalTile], step: int, left: Array, right: Array) -> None:
            tiles.load(left, GlobalTile(pair[0].array, pair[0].rows, pair[0].head, step * TILE))
            tiles.load(right, GlobalTile(pair[1].array, pair[1].rows, pair[1].head, step * TILE))

        advance = self.loop(fetch)

        @device_function
        def add_row_products(accumulator: Array, left_rows: GlobalTile, right_rows: GlobalTile) -> None:
            """Adds the dot product of each left row with each right row, over all the left array's columns."""
            steps = ceil_div(left_rows.array.shape[3], TILE)
            for step in range(steps):
                left, right = advance((left_rows, right_rows), step, steps)
                tiles.mma(accumulator, left, right, transpose_right=True)

        return add_row_products
