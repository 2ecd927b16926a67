"""What the kernels share that turn the states and their gradients into those of the queries, keys and gates.

Chunks are independent here. A block owns one chunk of a *share*: some adjacent heads that have the same key head.
Under the delta rule, a key also reads the state, as a query would whose cotangent is minus the values' gradient.
"""

from typing import NamedTuple

from ..._core.sequences import Sequences
from ..._cuda.language import Array, device_function
from ..._cuda.tiles.accumulators import TILE, GlobalTile, tile_at
from ..._cuda.tiles.chunks import Chunk, chunk_by_id
from ..._cuda.tiles.indices import div32, divmod32


class Backward(NamedTuple):
    q: Array
    k: Array
    d_out: Array
    new_values: Array
    d_values: Array
    factors: Array
    scores: Array
    states: Array
    d_states: Array
    d_scores: Array  # (chunks, 64, shares, 64): the gradient of `q[t] @ k[j]`, with j down and t across
    d_system: Array  # the same of `k[t] @ k[j]`
    sums: Array  # (chunks, vectors, heads, 64)
    d_q: Array  # (batch, time, shares, keys)
    d_k: Array
    erase: Array  # these two are None where the erase keys are the keys
    d_erase: Array


class Work(NamedTuple):
    """A block's steps go through its heads, and in each through the tiles of values."""

    arrays: Backward
    chunk: Chunk
    chunk_id: int
    share: int
    key_head: int
    first_head: int
    heads: int
    value_tiles: int  # a constant, so that dividing by it is cheap
    key_tile: int


@device_function
def find_work(arrays: Backward, sequences: Sequences, block: int, key_tile: int, value_tiles: int) -> Work:
    shares, key_heads = arrays.d_scores.shape[2], arrays.q.shape[2]
    heads = arrays.d_out.shape[2]
    chunk_id, share = divmod32(block, shares)
    parts = div32(shares, key_heads)
    key_head, part = divmod32(share, parts)
    group = div32(heads, key_heads)
    first = div32(part * group, parts)
    count = div32((part + 1) * group, parts) - first
    chunk = chunk_by_id(sequences, chunk_id, TILE)
    first_head = key_head * group + first
    return Work(arrays, chunk, chunk_id, share, key_head, first_head, count, value_tiles, key_tile)


@device_function
def at_key_tile(work: Work, key_tile: int) -> Work:
    arrays, chunk, chunk_id, share, key_head, first_head, heads, value_tiles, _ = work
    return Work(arrays, chunk, chunk_id, share, key_head, first_head, heads, value_tiles, key_tile)


@device_function
def head_and_top(work: Work, step: int) -> tuple[int, int]:
    done, down = divmod32(step, work.value_tiles)
    return work.first_head + done, down * TILE


@device_function
def _steps_of(array: Array, work: Work, step: int) -> GlobalTile:
    head, top = head_and_top(work, step)
    return GlobalTile(array, work.chunk, head, top)


@device_function
def _state_of(array: Array, work: Work, step: int) -> GlobalTile:
    head, top = head_and_top(work, step)
    return tile_at(array, work.chunk_id, top, head, work.key_tile * TILE)


@device_function
def find_d_out(work: Work, step: int, _: int) -> GlobalTile:
    return _steps_of(work.arrays.d_out, work, step)


@device_function
def find_new_values(work: Work, step: int, _: int) -> GlobalTile:
    return _steps_of(work.arrays.new_values, work, step)


@device_function
def find_d_values(work: Work, step: int, _: int) -> GlobalTile:
    return _steps_of(work.arrays.d_values, work, step)


@device_function
def find_state(work: Work, step: int, _: int) -> GlobalTile:
    return _state_of(work.arrays.states, work, step)


@device_function
def find_d_state(work: Work, step: int, _: int) -> GlobalTile:
    return _state_of(work.arrays.d_states, work, step)


@device_function
def find_factors(work: Work, step: int) -> tuple[Array, int, int]:
    return work.arrays.factors, work.chunk_id, head_and_top(work, step)[0]


@device_function
def key_tile_of(array: Array, work: Work, head: int) -> GlobalTile:
    return GlobalTile(array, work.chunk, head, work.key_tile * TILE)
