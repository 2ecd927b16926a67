"""Which chunks a block of the fused `gradients` takes, and the pipelines that bring their tiles."""

from collections.abc import Callable
from typing import Any, NamedTuple

from numpy import int32, uint32

from ...._core.sequences import Sequences
from ...._cuda.language import Array, SharedMemory, cuda, device_function, viewing_function
from ...._cuda.tiles.accumulators import TILE, GlobalTile, tile_at
from ...._cuda.tiles.chunks import Chunk, chunk_by_id
from ...._cuda.tiles.indices import div32, divmod32
from ...._cuda.tiles.pipeline import Pipeline, Source
from ...._cuda.tiles.ring import stage_of
from ..backward import Backward
from ..plan import Variant


class Inputs(NamedTuple):
    rows: Pipeline  # the queries, keys and factors, in two stages
    steps: Pipeline  # the output's cotangent, the new values and the values' gradient, in one
    states: Pipeline  # the state and its gradient. Each tile of keys has a stage, and its own turns.


class Item(NamedTuple):
    """A chunk of one head. Registers are scarce, so each number has 32 bits."""

    steps: Any
    row: Any
    origin: Any
    direction: Any
    chunk_id: Any
    head: Any
    key_head: Any


@device_function
def item_at(arrays: Backward, sequences: Sequences, n: int, together: int) -> Item:
    """This block's nth. Beyond its last, and before its first, they have no steps.

    A share has so many heads `together`, and a block takes those one after another.
    """
    heads = arrays.d_out.shape[2]
    done, member = divmod32(max(n, 0), together)
    chunk_id, head = divmod32((cuda.blockIdx.x + done * cuda.gridDim.x) * together + member, heads)
    _, _, steps, row, origin, direction = chunk_by_id(sequences, min(chunk_id, arrays.sums.shape[0] - 1), TILE)
    key_head = div32(head, div32(heads, arrays.q.shape[2]))
    steps = steps if n >= 0 and chunk_id < arrays.sums.shape[0] else 0
    return Item(int32(steps), int32(row), int32(origin), int32(direction), chunk_id, int32(head), key_head)


@device_function
def chunk_of(item: Item) -> Chunk:
    return Chunk(0, 0, item.steps, item.row, item.origin, item.direction)


def inputs_of(variant: Variant, shared: SharedMemory) -> Inputs:
    """A source's work is an item and the arrays."""

    def of_steps(name: str, is_key: bool = False) -> Source:
        field = Backward._fields.index(name)

        @device_function
        def find(work: tuple[Backward, Item], turn: int, i: int) -> GlobalTile:
            arrays, item = work
            return GlobalTile(arrays[field], chunk_of(item), item.key_head if is_key else item.head, i * TILE)

        return Source(find, 2)

    def of_states(name: str) -> Source:
        field = Backward._fields.index(name)

        @device_function
        def find(work: tuple[Backward, Item], turn: int, i: int) -> GlobalTile:
            arrays, item = work
            return tile_at(arrays[field], item.chunk_id, i * TILE, item.head, (turn & 1) * TILE)

        return Source(find, 2)

    @device_function
    def find_factors(work: tuple[Backward, Item], turn: int) -> tuple[Array, int, int]:
        return work[0].factors, work[1].chunk_id, work[1].head

    tile_type, factors = variant.tile_type, Source(find_factors, variant.step_factors)
    return Inputs(
        rows=Pipeline(tile_type, shared, (of_steps("q", True), of_steps("k", True)), factors, most=2),
        steps=Pipeline(tile_type, shared, (of_steps("d_out"), of_steps("new_values"), of_steps("d_values")), most=1),
        states=Pipeline(tile_type, shared, (of_states("states"), of_states("d_states")), most=2),
    )


def pairs_of(pipeline: Pipeline) -> list[Callable[..., Array]]:
    """For each source, a function of the turn that gives its two tiles."""
    buffer, stages, sources = pipeline.buffer, pipeline.count, len(pipeline.readers)

    def pair_reader(source: int) -> Callable[..., Array]:
        @viewing_function
        def pair(turn: int) -> Array:
            return buffer()[uint32(2 * (stage_of(turn, stages) * sources + source)) :]

        return pair

    return [*map(pair_reader, range(sources))]
