"""The dot products of the rows of two arrays, a tile of columns at a time."""

from collections.abc import Callable

from ...._cuda.language import Array, SharedArray, SharedMemory, cuda, device_function
from ...._cuda.tiles.accumulators import TILE, GlobalTile
from ...._cuda.tiles.indices import ceil_div
from ...._cuda.tiles.operands import TileType, tiles_of
from ...._cuda.tiles.pipeline import Pipeline, Source


@device_function
def _left(pair: tuple[GlobalTile, GlobalTile], step: int, _: int) -> GlobalTile:
    return GlobalTile(pair[0].array, pair[0].rows, pair[0].head, step * TILE)


@device_function
def _right(pair: tuple[GlobalTile, GlobalTile], step: int, _: int) -> GlobalTile:
    return GlobalTile(pair[1].array, pair[1].rows, pair[1].head, step * TILE)


def row_multiplier(tile_type: TileType, shared: SharedMemory) -> tuple[Callable[..., None], SharedArray]:
    """A device function, and the memory that is free between its calls."""
    tiles = tiles_of(tile_type)
    pipeline = Pipeline(tile_type, shared, (Source(_left), Source(_right)), most=tile_type.stages(1))
    advance, (left, right) = pipeline.advance, pipeline.readers

    @device_function
    def add_row_products(accumulator: Array, left_rows: GlobalTile, right_rows: GlobalTile) -> None:
        """Adds the dot product of each left row with each right row, over all the left array's columns."""
        pair, steps = (left_rows, right_rows), ceil_div(left_rows.array.shape[3], TILE)
        cuda.syncthreads()
        for step in range(steps):
            advance(pair, step, steps)
            tiles.mma(accumulator, left(pair, step, 0), right(pair, step, 0), transpose_right=True)

    return add_row_products, pipeline.buffer
